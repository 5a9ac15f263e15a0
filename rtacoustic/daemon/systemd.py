"""systemd integration: readiness, watchdog and journal."""

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_PRIORITIES = {logging.DEBUG: 7, logging.INFO: 6, logging.WARNING: 4, logging.ERROR: 3}


def notify_systemd(*assignments: str) -> None:
    """Send assignments such as READY=1, as sd_notify(3) does. A no-op without systemd."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        text = "\n".join(line.replace("\n", " ") for line in assignments)
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket, suppress(OSError):
            target = "\0" + address[1:] if address[0] == "@" else address
            notify_socket.sendto(text.encode(errors="replace"), socket.MSG_DONTWAIT, target)


class _JournalFormatter(logging.Formatter):
    """Prefixes each line with its syslog priority. The journal adds the timestamp."""

    def format(self, record: logging.LogRecord) -> str:
        prefix = f"<{_PRIORITIES.get(record.levelno, 2)}>"
        return prefix + super().format(record).replace("\n", "\n" + prefix)


@contextmanager
def configure_service_log() -> Iterator[None]:
    """Log to a duplicate of stderr, because descriptor 2 is redirected to silence PortAudio."""
    handlers = [
        handler
        for handler in logging.getLogger("rtacoustic").handlers
        if isinstance(handler, logging.StreamHandler)
    ]
    with os.fdopen(os.dup(2), "w", errors="backslashreplace") as stream:
        stderr_stat = os.fstat(2)
        if os.environ.get("JOURNAL_STREAM") == f"{stderr_stat.st_dev}:{stderr_stat.st_ino}":
            for handler in handlers:
                handler.setFormatter(_JournalFormatter())
        previous_streams = [handler.setStream(stream) for handler in handlers]
        try:
            yield
        finally:
            for handler, previous_stream in zip(handlers, previous_streams, strict=True):
                handler.setStream(previous_stream)
