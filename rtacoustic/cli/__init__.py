"""The command-line interface. Each module without a leading underscore defines one command."""

import io
import logging
import os
import sys
from collections.abc import Callable, Sequence
lazy from importlib import metadata

# Lazy, so that `main` catches a KeyboardInterrupt during the import.
lazy import typer

from rtacoustic.errors import InputError
lazy from rtacoustic.cli.analyze import analyze_recordings
lazy from rtacoustic.cli.calibrate import run_calibration
lazy from rtacoustic.cli.calibrator import derive_calibration
lazy from rtacoustic.cli.check import check_config
lazy from rtacoustic.cli.demo import run_demo
lazy from rtacoustic.cli.devices import list_devices
lazy from rtacoustic.cli.evaluate import evaluate_model
lazy from rtacoustic.cli.events import list_events
lazy from rtacoustic.cli.fuse import fuse_bearings
lazy from rtacoustic.cli.init import init_config
lazy from rtacoustic.cli.keygen import generate_keys
lazy from rtacoustic.cli.listen import stream_source_audio
lazy from rtacoustic.cli.mqtt import run_mqtt_bridge
lazy from rtacoustic.cli.record import record_audio
lazy from rtacoustic.cli.replay import replay_recordings
lazy from rtacoustic.cli.run import run_daemon
lazy from rtacoustic.cli.separate import separate_recordings
lazy from rtacoustic.cli.service import write_systemd_unit
lazy from rtacoustic.cli.simulate import simulate_scene
lazy from rtacoustic.cli.soundscape import compute_soundscape
lazy from rtacoustic.cli.sub import print_messages
lazy from rtacoustic.cli.train import train_app
lazy from rtacoustic.cli.web import run_web_server
lazy from rtacoustic.config.urls import redact_url_paths

# Calling an entry imports its module, so start-up pays only for the invoked command.
COMMANDS: dict[str, Callable[[], Callable[..., None]]] = {
    "analyze": lambda: analyze_recordings,
    "calibrate": lambda: run_calibration,
    "calibrator": lambda: derive_calibration,
    "check": lambda: check_config,
    "demo": lambda: run_demo,
    "devices": lambda: list_devices,
    "evaluate": lambda: evaluate_model,
    "events": lambda: list_events,
    "fuse": lambda: fuse_bearings,
    "init": lambda: init_config,
    "keygen": lambda: generate_keys,
    "listen": lambda: stream_source_audio,
    "mqtt": lambda: run_mqtt_bridge,
    "record": lambda: record_audio,
    "replay": lambda: replay_recordings,
    "run": lambda: run_daemon,
    "separate": lambda: separate_recordings,
    "service": lambda: write_systemd_unit,
    "simulate": lambda: simulate_scene,
    "soundscape": lambda: compute_soundscape,
    "sub": lambda: print_messages,
    "train": lambda: train_app,
    "web": lambda: run_web_server,
}


class _LevelPrefixFormatter(logging.Formatter):
    """Prefixes the level name to log records above INFO, and redacts URLs."""

    def format(self, record: logging.LogRecord) -> str:
        level_prefix = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        return level_prefix + redact_url_paths(super().format(record))


def add_command(app: typer.Typer, name: str, command: Callable[..., None]) -> None:
    """Register `command`, with its untruncated first docstring line as the short help."""
    app.command(name, short_help=str(command.__doc__).splitlines()[0])(command)


def _build_app(arguments: Sequence[str]) -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )

    @app.callback(invoke_without_command=True)
    def handle_global_options(
        version: bool = typer.Option(False, "--version", help="Print the version."),
    ) -> None:
        """Real-time sound classification and localisation for microphone arrays and hydrophones."""
        if version:
            print(f"rtacoustic {metadata.version('rtacoustic')}")
            raise typer.Exit

    for name in [arguments[0]] if arguments and arguments[0] in COMMANDS else COMMANDS:
        command = COMMANDS[name]()
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            add_command(app, name, command)
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    """Run one command and exit: 0 on success, 2 on invalid input, 1 on other errors."""
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    # The matrices are small, and idle BLAS threads busy-wait.
    for variable in ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"):
        os.environ.setdefault(variable, "1")
    if isinstance(sys.stdout, io.TextIOWrapper):  # escape characters the locale cannot encode
        sys.stdout.reconfigure(errors="backslashreplace")
    handler = logging.StreamHandler()
    handler.setFormatter(_LevelPrefixFormatter())
    logger = logging.getLogger("rtacoustic")
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        _build_app(arguments)(arguments, prog_name="rtacoustic")
    except InputError as error:
        logger.error("%s", error)
        sys.exit(2)
    except OSError as error:
        logger.error("%s", error)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        logger.removeHandler(handler)
