"""Human-readable formatting of messages and tables for a terminal."""

import sys
from collections.abc import Sequence

from rtacoustic.messages.base import Message
from rtacoustic.messages.codec import encode_json_lines


def print_message(message: Message) -> None:
    """Write and flush one line to stdout: human-readable on a TTY, otherwise JSON."""
    if sys.stdout.isatty():
        print(format_message(message), flush=True)
    else:
        sys.stdout.buffer.write(encode_json_lines([message]))
        sys.stdout.buffer.flush()


def format_message(message: Message) -> str:
    """Return one line: the local time (or stream time), the topic and the main fields."""
    time = message.time.astimezone() if message.time else None
    timestamp = (
        f"{time:%H:%M:%S}.{time.microsecond // 10000:02}" if time else f"{message.start_s:9.2f} s"
    )
    return sanitize_text(
        f"{timestamp}  {message.topic:<8}  {'  '.join(filter(None, message.format_fields()))}"
    )


def sanitize_text(text: str) -> str:
    """Replace non-printable characters with "?", to prevent terminal escape injection."""
    return text if text.isprintable() else "".join(c if c.isprintable() else "?" for c in text)


def format_columns(rows: Sequence[Sequence[str]]) -> str:
    """Format rows of cells as left-aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows)
    return "\n".join(map(sanitize_text, lines))
