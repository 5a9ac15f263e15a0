"""SIGINT and SIGTERM handling for long-running commands."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def interrupt_on_sigterm() -> Iterator[None]:
    """Raise KeyboardInterrupt on SIGTERM within the block, so that cleanup code runs."""
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


@contextmanager
def suppress_stop_signals() -> Iterator[None]:
    """Exit the block without an error on SIGINT or SIGTERM, so that the command succeeds."""
    with interrupt_on_sigterm(), suppress(KeyboardInterrupt):
        yield


@contextmanager
def defer_stop_signals() -> Iterator[threading.Event]:
    """Yield an event that SIGINT and SIGTERM set, instead of interrupting the block."""
    interrupted = threading.Event()
    previous_handlers = {
        signal_number: signal.signal(signal_number, lambda *_: interrupted.set())
        for signal_number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield interrupted
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
