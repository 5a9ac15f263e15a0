"""`rtacoustic run`."""

from rtacoustic.cli._options import ConfigOption
lazy from rtacoustic.capture.inputs import create_source
lazy from rtacoustic.capture.source import CaptureSource
lazy from rtacoustic.config import Config
lazy from rtacoustic.daemon.process import run_daemon_process


def run_daemon(config_path: ConfigOption) -> None:
    """Capture from an input device or a network stream and publish the results.

    If the input is absent, the daemon waits for it. SIGTERM or Ctrl-C stops the daemon; SIGHUP
    reloads the configuration and its models.
    """
    run_daemon_process(config_path, _create_source)


def _create_source(config: Config) -> CaptureSource:
    return create_source(config)  # imported only now, after the signal handlers are installed
