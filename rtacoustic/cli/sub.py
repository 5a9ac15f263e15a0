"""`rtacoustic sub`."""

from itertools import islice
from typing import Annotated

import typer

from rtacoustic.cli._options import ClientKeyOption, EndpointArgument, ServerKeyOption, TopicsOption
from rtacoustic.cli._stopping import suppress_stop_signals
from rtacoustic.config.station import DEFAULT_ENDPOINT
lazy from rtacoustic.messages.terminal import print_message
lazy from rtacoustic.transport.subscriber import subscribe


def print_messages(
    endpoint: EndpointArgument = DEFAULT_ENDPOINT,
    topics: TopicsOption = None,
    count: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Exit after N messages.")
    ] = None,
    timeout_s: Annotated[
        float | None,
        typer.Option(min=0, metavar="S", help="Fail after S seconds without a message."),
    ] = None,
    server_key: ServerKeyOption = None,
    client_key: ClientKeyOption = None,
) -> None:
    """Print a daemon's messages: formatted text on a terminal, JSON Lines in a pipe."""
    with (
        suppress_stop_signals(),
        subscribe(
            endpoint, topics, timeout_s=timeout_s, server_key=server_key, client_key=client_key
        ) as subscription,
    ):
        for message in islice(subscription, count):
            print_message(message)
