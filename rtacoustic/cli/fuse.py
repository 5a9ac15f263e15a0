"""`rtacoustic fuse`."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from rtacoustic.cli._options import ClientKeyOption, ServerKeyOption
from rtacoustic.cli._stopping import suppress_stop_signals
from rtacoustic.errors import InputError
lazy from rtacoustic.config.station import Publish
lazy from rtacoustic.daemon.fusion_loop import run_fusion
lazy from rtacoustic.fusion.core import TOPICS, BearingFusion
lazy from rtacoustic.fusion.rays import PoseError
lazy from rtacoustic.messages.terminal import print_message
lazy from rtacoustic.transport.access import check_endpoint, is_local
lazy from rtacoustic.transport.publisher import Publisher
lazy from rtacoustic.transport.subscriber import subscribe


def fuse_bearings(
    endpoints: Annotated[
        list[str], typer.Argument(metavar="ENDPOINT", help="Two or more daemon endpoints.")
    ],
    publish: Annotated[
        str | None,
        typer.Option(metavar="ENDPOINT", help="Publish fixes and status here instead of printing."),
    ] = None,
    node: Annotated[str, typer.Option(metavar="NAME", help="Node name of the fixes.")] = "fusion",
    origin_error_m: Annotated[
        float, typer.Option(metavar="M", help="Standard deviation of each array.origin_m.")
    ] = 0.02,
    heading_error_deg: Annotated[
        float, typer.Option(metavar="DEG", help="Standard deviation of each array.heading_deg.")
    ] = 1.0,
    server_key: ServerKeyOption = None,
    client_key: ClientKeyOption = None,
    secret_key: Annotated[
        Path | None,
        typer.Option(metavar="NAME.key_secret", help="For --publish: as publish.secret_key."),
    ] = None,
    clients: Annotated[
        Path | None, typer.Option(metavar="DIR", help="For --publish: as publish.clients.")
    ] = None,
    allow_unauthenticated: Annotated[
        bool, typer.Option("--open", help="For --publish: as publish.open.")
    ] = False,
) -> None:
    """Triangulate positions from the bearings of several arrays.

    Each daemon needs array.heading_deg, and array.origin_m or array.origin_wgs84.
    Fixes are x east, y north.
    """
    _check_endpoints([check_endpoint(endpoint) for endpoint in endpoints])
    if not (0 <= origin_error_m <= 1000 and 0 <= heading_error_deg <= 10):
        raise InputError(
            f"--origin-error-m is {origin_error_m:g} and --heading-error-deg is "
            f"{heading_error_deg:g}; give 0 to 1000, and 0 to 10"
        )
    if not publish and (secret_key or clients or allow_unauthenticated):
        raise InputError("--secret-key, --clients and --open need --publish; add it")
    if publish and not (is_local(check_endpoint(publish)) or secret_key or allow_unauthenticated):
        raise InputError(
            f"{publish} allows unauthenticated network access; give --secret-key and --clients "
            "(see `rtacoustic keygen`), or allow it with --open"
        )
    fusion = BearingFusion(node, PoseError(origin_error_m, heading_error_deg))
    with suppress_stop_signals(), ExitStack() as stack:
        publisher = None
        if publish:
            publish_config = Publish(
                endpoint=publish, secret_key=secret_key, clients=clients, open=allow_unauthenticated
            )
            publisher = stack.enter_context(Publisher(publish_config))
        subscription = subscribe(endpoints, TOPICS, server_key=server_key, client_key=client_key)
        for message in run_fusion(stack.enter_context(subscription), fusion):
            if publisher:
                publisher.send_message(message)
            elif message.topic == "fix":
                print_message(message)


def _check_endpoints(endpoints: list[str]) -> None:
    if len(endpoints) < 2:
        raise InputError(f"cannot triangulate from {endpoints[0]} alone; name two daemons or more")
    for endpoint in endpoints:
        if endpoints.count(endpoint) > 1:
            raise InputError(f"{endpoint} is named twice; name each daemon once")
