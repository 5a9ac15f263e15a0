"""Capture from a hardware device, which may be absent, unplugged, renumbered or stalled."""

import threading
from contextlib import nullcontext
from typing import Any

from rtacoustic.capture.clock import get_monotonic_s
from rtacoustic.capture.portaudio import DeviceSelector, DeviceUnavailableError, open_input_stream
from rtacoustic.capture.ring import RingBuffer, compile_portaudio_callback
from rtacoustic.capture.server_route import ServerRoute
from rtacoustic.capture.source import CaptureSource
from rtacoustic.capture.wakeup_pipe import WakeupPipe
from rtacoustic.config import Config
from rtacoustic.config.section import MIN_RATE_HZ
from rtacoustic.errors import InputError

_POLL_INTERVAL_S = 0.5
_MAX_STALLED_POLLS = 3  # a count, so that suspending the process causes no timeout
_RETRY_INTERVAL_S = 1.0
_HANG_TIMEOUT_S = 30.0
_CLOSE_TIMEOUT_S = 2.0


class DeviceSource(CaptureSource):
    """Keeps the configured device open on a dedicated thread, because PortAudio can hang.

    A configuration error is fatal until audio has been captured once. After that only the hardware
    can have changed, so the error is retried like any other fault.
    """

    def __init__(self, response_timeout_s: float = 2.0) -> None:
        self._response_timeout_s = response_timeout_s  # a slower PortAudio call sets `problem`
        self._started = threading.Event()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run_reconnect_loop, name="device", daemon=True)
        self._fatal_error: BaseException | None = None
        self._has_captured = False
        self._heartbeat_s: float | None = None  # when the thread last ran outside PortAudio

    def open(self, config: Config, wakeup_pipe: WakeupPipe) -> None:
        self._config, self._wakeup_pipe = config, wakeup_pipe
        self._selector, self._route = DeviceSelector(config.input.device), ServerRoute()
        self._thread.start()

    def start_capture(self) -> None:
        self._started.set()

    def wait_for_audio(self, timeout_s: float) -> None:
        self._wakeup_pipe.wait(timeout_s)
        if self._fatal_error:
            raise self._fatal_error
        if (
            self.ring is None
            and self.problem is None
            and self._get_heartbeat_age_s() > self._response_timeout_s
        ):
            self.problem = (
                "the sound system is not responding; if this persists, restart its server"
            )

    def close(self) -> None:
        self._closed.set()
        self._started.set()
        if self._thread.is_alive():
            self._thread.join(_CLOSE_TIMEOUT_S)

    @property
    def is_hung(self) -> bool:
        return self._get_heartbeat_age_s() > _HANG_TIMEOUT_S

    def _get_heartbeat_age_s(self) -> float:
        return 0.0 if self._heartbeat_s is None else get_monotonic_s() - self._heartbeat_s

    def _run_reconnect_loop(self) -> None:
        try:
            # Compile first, so that compilation is not mistaken for a hang.
            compile_portaudio_callback()
            RingBuffer(MIN_RATE_HZ, 1, self._wakeup_pipe)
            while not self._closed.is_set():
                self._open_and_capture()
                self._closed.wait(_RETRY_INTERVAL_S)
        except BaseException as error:
            self._fatal_error = error
            self._wakeup_pipe.wake_up()

    def _open_and_capture(self) -> None:
        self._heartbeat_s = get_monotonic_s()
        try:
            self._route.request_pinned_source()
            opened = open_input_stream(self._config, self._selector, self._wakeup_pipe)
            with opened as (device, ring, stream):
                self.name = device.name
                self._run_stream(ring, stream, is_plugin=device.channel_count is None)
        except InputError as error:
            if not self._has_captured and not isinstance(error, DeviceUnavailableError):
                raise
            self._set_state(None, str(error))

    def _run_stream(self, ring: RingBuffer, stream: Any, is_plugin: bool) -> None:
        """Start `stream`, and return when the source is closed or the stream fails."""
        self._set_state(ring, self.problem)
        while not self._started.wait(_POLL_INTERVAL_S):
            self._heartbeat_s = get_monotonic_s()
        if self._closed.is_set():
            return
        stream.start()
        with self._route.watch_stream() if is_plugin else nullcontext():
            try:
                self._monitor_ring(ring)
            except DeviceUnavailableError as error:
                self._set_state(None, str(error))  # at once: another microphone is being captured

    def _wait_poll_interval(self) -> bool:
        """Handle sound server events for one interval; return whether the source is closed."""
        deadline_s = get_monotonic_s() + _POLL_INTERVAL_S
        while self._route.is_watching and (timeout_s := deadline_s - get_monotonic_s()) > 0:
            self._route.check_events(timeout_s)
        return self._closed.wait(max(deadline_s - get_monotonic_s(), 0))

    def _monitor_ring(self, ring: RingBuffer) -> None:
        """Return when the source is closed or the sample count stalls."""
        written_count = stalled_poll_count = 0
        while stalled_poll_count < _MAX_STALLED_POLLS and not self._wait_poll_interval():
            self._heartbeat_s = get_monotonic_s()
            previous_count, written_count = written_count, ring.written_count
            stalled_poll_count = stalled_poll_count + 1 if written_count == previous_count else 0
            if written_count:
                self._has_captured, self.problem = True, None
        self._set_state(None, f"'{self.name}' sends no audio; check its cable and its sound server")

    def _set_state(self, ring: RingBuffer | None, problem: str | None) -> None:
        self.problem, self.ring = problem, ring
        self._wakeup_pipe.wake_up()
