"""`rtacoustic demo`."""

import logging
from collections.abc import Iterable
from contextlib import ExitStack
from enum import StrEnum
from itertools import takewhile
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from rtacoustic.cli._progress import show_progress
from rtacoustic.cli._stopping import suppress_stop_signals
from rtacoustic.errors import InputError
lazy from rtacoustic.demo import air, sea
lazy from rtacoustic.demo.history import add_event_store
lazy from rtacoustic.demo.playback import DemoScorer, play_scenario
lazy from rtacoustic.messages.base import Message
lazy from rtacoustic.web.server import serve_live_view

logger = logging.getLogger(__name__)


class Environment(StrEnum):
    air = "air"
    sea = "sea"


def run_demo(
    setting: Annotated[
        Environment,
        typer.Argument(help="air: moving sources, four microphones. sea: a ship, one hydrophone."),
    ] = Environment.air,
    seconds: Annotated[
        float | None, typer.Option(min=3, max=600, metavar="N", help="Scene duration.")
    ] = None,
    web: Annotated[
        bool,
        typer.Option(
            "--web", help="Serve the live view too. Without --seconds, play until Ctrl-C."
        ),
    ] = False,
    port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, metavar="N", help="HTTP port. Default: a free one."),
    ] = None,
    speed: Annotated[
        float, typer.Option(metavar="X", help="Playback speed, as a multiple of real time.")
    ] = 1,
) -> None:
    """Simulate a scene, train on other sounds, and compare the results with ground truth."""
    demo_module = air if setting is Environment.air else sea
    loop, seconds = web and seconds is None, seconds or demo_module.DEFAULT_DURATION_S
    if not (speed > 0 and seconds > 0):
        raise InputError(f"--speed {speed:g} and --seconds {seconds:g} must both be above 0")
    if port is not None and not web:
        raise InputError("--port is the port of the live view; add --web")
    with suppress_stop_signals(), ExitStack() as stack:
        directory = Path(stack.enter_context(TemporaryDirectory(prefix="rtacoustic-demo-")))
        with show_progress() as progress:
            scenario = demo_module.prepare_demo(directory, seconds, progress)
        store_directory = directory / "store"
        if web:
            scenario = add_event_store(scenario, store_directory)
        endpoint, messages = stack.enter_context(play_scenario(scenario, speed, loop))
        if web:
            url = stack.enter_context(
                serve_live_view([endpoint], port or 0, store_directory=store_directory)
            )
            print(f"Live view: {url}", flush=True)
        _print_results(
            scenario.scorer, takewhile(lambda message: message.start_s < seconds, messages)
        )
        if loop:
            logger.info("The scene repeats at %s until Ctrl-C", url)
        for _ in messages:
            pass


def _print_results(scorer: DemoScorer, messages: Iterable[Message]) -> None:
    """Print the scorer's rows as messages arrive, then its summary, even if interrupted."""
    pending_header = f"\n{scorer.header}\n"  # deferred, so that no log line precedes the first row
    try:
        for row in filter(None, map(scorer.score_message, messages)):
            print(pending_header + row, flush=True)
            pending_header = ""
    finally:
        print(f"\n{scorer.format_summary()}", flush=True)
