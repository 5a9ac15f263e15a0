"""Process-level setup of the daemon: signal handling and logging.

Slow imports are deferred, so that signals are handled from the start.
"""

import gc
import os
import signal
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from rtacoustic.daemon.systemd import configure_service_log
lazy from rtacoustic.capture.source import CaptureSource
lazy from rtacoustic.config import Config, load_config
lazy from rtacoustic.daemon.loop import Daemon


def run_daemon_process[S: CaptureSource](
    config_path: Path, make_source: Callable[[Config], S], wait_for_subscriber: bool = False
) -> S:
    """Run the daemon and return the source once it has ended.

    SIGTERM and SIGINT exit the process; SIGHUP reloads the configuration.
    """
    # The handlers are restored last: a second signal must not interrupt closing the store.
    with ExitStack() as exit_stack:
        signal_handlers = _SignalHandlers(config_path, exit_stack)
        config = load_config(config_path)
        source = make_source(config)
        gc.freeze()  # so that garbage collections do not scan Numba's modules
        with configure_service_log(), Daemon(config, source, wait_for_subscriber) as daemon:
            signal_handlers.attach_daemon(daemon)
            daemon.run()
        if signal_handlers.stop_requested:
            os._exit(0)  # a normal exit would finalise LLVM while a thread may be compiling
    return source


class _SignalHandlers:
    def __init__(self, config_path: Path, exit_stack: ExitStack) -> None:
        self._config_path, self._exit_stack = config_path, exit_stack
        self._daemon: Daemon | None = None
        self._reload_pending = self.stop_requested = False
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            exit_stack.callback(
                signal.signal, signal_number, signal.signal(signal_number, self._handle_stop)
            )
        exit_stack.callback(
            signal.signal, signal.SIGHUP, signal.signal(signal.SIGHUP, self._handle_reload)
        )

    def attach_daemon(self, daemon: Daemon) -> None:
        self._daemon = daemon
        # A signal delivered to another thread would not interrupt the main thread's wait.
        previous_fd = signal.set_wakeup_fd(daemon.wakeup_pipe.fd, warn_on_full_buffer=False)
        self._exit_stack.callback(signal.set_wakeup_fd, previous_fd)
        if self._reload_pending:
            self._handle_reload()

    def _handle_stop(self, *_: object) -> None:
        if self._daemon is None:
            os._exit(0)  # no audio to save yet, and an exception would interrupt an import
        self.stop_requested = True
        self._daemon.stop()

    def _handle_reload(self, *_: object) -> None:
        self._reload_pending = self._daemon is None
        if self._daemon is not None:
            self._daemon.request_reload(partial(load_config, self._config_path))
