"""`rtacoustic web`."""

import os
import threading
from pathlib import Path
from typing import Annotated

import typer

from rtacoustic.cli._options import ClientKeyOption, ServerKeyOption
from rtacoustic.cli._stopping import suppress_stop_signals
lazy from rtacoustic.config.station import DEFAULT_ENDPOINT
lazy from rtacoustic.web.guard import TOKEN_VARIABLE
lazy from rtacoustic.web.server import serve_live_view


def run_web_server(
    endpoints: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="ENDPOINT",
            help="Of daemons or fuse. Default: tcp://127.0.0.1:5556, or none with --store.",
        ),
    ] = None,
    port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="N", help="HTTP port; 0 picks a free port.")
    ] = 8556,
    host: Annotated[
        str,
        typer.Option(
            metavar="ADDRESS",
            help="Bind address. A non-loopback one, such as 0.0.0.0, needs RTACOUSTIC_WEB_TOKEN.",
        ),
    ] = "127.0.0.1",
    store: Annotated[
        Path | None,
        typer.Option(
            metavar="DIRECTORY", help="Event store to review. Default: those of local daemons."
        ),
    ] = None,
    server_key: ServerKeyOption = None,
    client_key: ClientKeyOption = None,
) -> None:
    """Serve a live view and the stored events, and Prometheus metrics at /metrics."""
    token = os.environ.get(TOKEN_VARIABLE) or None
    with (
        suppress_stop_signals(),
        serve_live_view(
            endpoints or ([] if store else [DEFAULT_ENDPOINT]),
            port,
            host=host,
            token=token,
            server_keys=server_key or (),
            client_key=client_key,
            store_directory=store,
        ) as url,
    ):
        # Print only the variable's name, to keep the token out of logs.
        print(f"{url}?token=${TOKEN_VARIABLE}" if token else url, flush=True)
        threading.Event().wait()
