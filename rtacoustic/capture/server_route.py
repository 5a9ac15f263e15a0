"""Keeps a stream on one source of a PulseAudio-compatible sound server.

When a microphone is unplugged, or the default changes, the server moves the stream to another one,
and PortAudio does not notice. `pactl` reports it. Without `pactl` or a server, nothing is checked.
"""

import os
import re
import select
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rtacoustic.capture.portaudio import DeviceUnavailableError

_QUERY_TIMEOUT_S = 5.0


class ServerRoute:
    """Pins the source to which this process's first stream was connected."""

    def __init__(self) -> None:
        self._source_name: str | None = None
        self._source_index = self._output_index = ""  # the server's, for the current stream
        self._event_fd: int | None = None

    def request_pinned_source(self) -> None:
        """Route the next stream to the pinned source; raise DeviceUnavailableError if absent."""
        if self._source_name is None:
            return
        if (names := _list_source_names()) and self._source_name not in names.values():
            raise self._make_error()
        os.environ.update(PULSE_SOURCE=self._source_name, PIPEWIRE_NODE=self._source_name)

    @contextmanager
    def watch_stream(self) -> Iterator[None]:
        """Pin or verify the source of the started stream, and subscribe to the server's events."""
        if not self._verify_source():
            yield
            return
        with subprocess.Popen(
            ["pactl", "subscribe"],
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"LC_ALL": "C"},
        ) as process:
            self._event_fd = process.stdout.fileno() if process.stdout else None
            try:
                self._verify_source()  # it may have moved before the subscription
                yield
            finally:
                self._event_fd = None
                process.kill()

    @property
    def is_watching(self) -> bool:
        return self._event_fd is not None

    def check_events(self, timeout_s: float) -> None:
        """Wait for the server's next events; raise DeviceUnavailableError if the stream moved."""
        if self._event_fd is None or not select.select([self._event_fd], [], [], timeout_s)[0]:
            return
        if not (events := os.read(self._event_fd, 1 << 16).decode()):
            self._event_fd = None  # the server has exited, so the stream will stall
        elif f"'remove' on source #{self._source_index}\n" in events:
            raise self._make_error()
        elif f"'change' on source-output #{self._output_index}\n" in events:
            self._verify_source()

    def _verify_source(self) -> bool:
        """Return whether the server has a stream of this process; raise if on another source."""
        for description in _run_pactl("list", "source-outputs").split("Source Output #")[1:]:
            match = re.match(r"(\d+).*?\tSource: (\d+)", description, re.DOTALL)
            if match and f'application.process.id = "{os.getpid()}"' in description:
                self._output_index, self._source_index = match.groups()
                name = _list_source_names().get(self._source_index)
                self._source_name = self._source_name or name
                if name and name != self._source_name:
                    raise self._make_error()
                return True
        return False

    def _make_error(self) -> DeviceUnavailableError:
        return DeviceUnavailableError(
            f"the sound server no longer supplies '{self._source_name}', on which capture started; "
            "plug it in, or restart to use another microphone"
        )


def _list_source_names() -> dict[str, str]:
    """Return the server's source names by index."""
    return dict(
        re.findall(r"^(\d+)\t([^\t]+)", _run_pactl("list", "short", "sources"), re.MULTILINE)
    )


def _run_pactl(*arguments: str) -> str:
    """Return the output of `pactl`, which is empty if it is missing or fails."""
    with suppress(OSError, subprocess.TimeoutExpired):
        return subprocess.run(
            ["pactl", *arguments],
            capture_output=True,
            env=os.environ | {"LC_ALL": "C"},
            timeout=_QUERY_TIMEOUT_S,
            check=False,
        ).stdout.decode(errors="replace")
    return ""
