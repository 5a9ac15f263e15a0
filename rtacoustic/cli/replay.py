"""`rtacoustic replay`."""

from pathlib import Path
from typing import Annotated

import typer

from rtacoustic.cli._options import ConfigOption
lazy from rtacoustic.capture.replay import ReplaySource
lazy from rtacoustic.daemon.process import run_daemon_process


def replay_recordings(
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE", help="Audio files or directories.")
    ],
    config_path: ConfigOption,
    speed: Annotated[float, typer.Option(metavar="X", help="Multiple of real time.")] = 1.0,
    loop: Annotated[bool, typer.Option("--loop", help="Repeat indefinitely.")] = False,
    wait_for_subscriber: Annotated[
        bool, typer.Option("--wait-for-subscriber", help="Start when a subscriber connects.")
    ] = False,
) -> None:
    """Run the daemon on a simulated device that plays files.

    The files are concatenated into one stream, at their highest sample rate unless
    input.sample_rate is set.
    """

    def create_source(_: object) -> ReplaySource:
        return ReplaySource(files, speed, loop)

    if run_daemon_process(config_path, create_source, wait_for_subscriber).damaged_paths:
        raise typer.Exit(2)
