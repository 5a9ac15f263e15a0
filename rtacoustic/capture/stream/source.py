"""Capture from a network stream, which may be down, stall, or deliver audio in bursts."""

import math
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np
import soxr

from rtacoustic.capture.clock import get_monotonic_s
from rtacoustic.capture.ring import RingBuffer
from rtacoustic.capture.source import CaptureSource
from rtacoustic.capture.stream.network import READ_TIMEOUT_S, CredentialsError, NetworkStream
from rtacoustic.capture.stream.timeline import StreamTimeline, TimedBlock
from rtacoustic.capture.wakeup_pipe import WakeupPipe
from rtacoustic.config import Config
from rtacoustic.config.section import MAX_CHANNELS, MAX_RATE_HZ, MIN_RATE_HZ
from rtacoustic.errors import InputError

_RETRY_INTERVAL_S = 1.0
_CREDENTIALS_RETRY_INTERVAL_S = 30.0  # cameras lock an account after repeated failures
_MAX_WRITE_S = 0.25  # for one block, and for each call of `wait_for_audio`
_MAX_BACKLOG_S = 15.0  # in addition to the initial burst
_CLOSE_TIMEOUT_S = 0.5


@dataclass
class _Session:
    """The audio of one connection in one format, or (without a ring) why there is none."""

    ring: RingBuffer | None
    problem: str | None = None
    blocks: deque[TimedBlock] = field(default_factory=deque)
    max_backlog_s: float = _MAX_BACKLOG_S
    is_started: bool = False  # a reader has attached to `ring`


class StreamSource(CaptureSource):
    """Receives on a dedicated thread, which reconnects after every failure.

    The audio is queued, and written to the ring buffer in `wait_for_audio` at the reader's pace, so
    a burst can be longer than the ring buffer. Audio captured before the monotonic `start_time_s`
    is discarded, as is audio that a server sends again after a reconnection.
    """

    def __init__(self, start_time_s: float = -math.inf) -> None:
        self._received_until_s = start_time_s
        self._sessions = deque([_Session(None)])  # the thread appends, and the reader removes
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run_reconnect_loop, name="stream", daemon=True)
        self._fatal_error: BaseException | None = None

    def open(self, config: Config, wakeup_pipe: WakeupPipe) -> None:
        self._settings, self._wakeup_pipe = config.input, wakeup_pipe
        self._stream = NetworkStream(config.input)
        self.name = self._stream.name
        self._thread.start()

    def start_capture(self) -> None:
        self._sessions[0].is_started = True
        self._wakeup_pipe.wake_up()

    def wait_for_audio(self, timeout_s: float) -> None:
        session = self._sessions[0]
        has_work = len(self._sessions) > 1 or (session.is_started and session.blocks)
        self._wakeup_pipe.wait(0.0 if has_work else timeout_s)
        if self._fatal_error:
            raise self._fatal_error
        has_successor = len(self._sessions) > 1  # read first: `blocks` is then complete
        if session.ring and session.is_started and session.blocks:
            self._write_blocks(session, session.ring)
            self.problem = None
        elif has_successor:
            self._sessions.popleft()
            self.ring = self._sessions[0].ring
            self.problem = self._sessions[0].problem or self.problem
        else:
            while _is_backlog_too_long(session):
                session.blocks.popleft()

    def close(self) -> None:
        self._closed.set()
        if self._thread.is_alive():
            self._thread.join(_CLOSE_TIMEOUT_S)  # FFmpeg cannot be interrupted in a stalled read

    def _write_blocks(self, session: _Session, ring: RingBuffer) -> None:
        blocks = session.blocks
        # An overloaded reader gets the whole backlog, so that it overruns as it does with a device.
        max_duration_s = math.inf if _is_backlog_too_long(session) else _MAX_WRITE_S
        end_time_s = blocks[0].end_time_s + max_duration_s
        while blocks and blocks[0].end_time_s <= end_time_s:
            block = blocks.popleft()
            ring.write(block.samples, block.end_time_s, block.follows_gap)
            if block.follows_gap and math.isfinite(end_time_s):
                break  # the reader takes one contiguous segment for each call

    def _run_reconnect_loop(self) -> None:
        try:
            while not self._closed.is_set():
                retry_interval_s = _RETRY_INTERVAL_S
                try:
                    self._receive_audio()
                except InputError as error:
                    self._add_session(_Session(None, f"no audio from {self.name}: {error}"))
                    if isinstance(error, CredentialsError):
                        retry_interval_s = _CREDENTIALS_RETRY_INTERVAL_S
                self._closed.wait(retry_interval_s)
        except BaseException as error:
            self._fatal_error = error
            self._wakeup_pipe.wake_up()

    def _receive_audio(self) -> None:
        """Queue the audio of one connection. Returns on `close`; otherwise raises InputError."""
        timeline, converter = StreamTimeline(), None
        deadline_s = math.inf
        with closing(self._stream.iter_frames()) as frames:
            for frame in frames:
                if self._closed.is_set():
                    return
                now_s = get_monotonic_s()
                if frame is not None or math.isinf(deadline_s):
                    deadline_s = now_s + READ_TIMEOUT_S
                if now_s > deadline_s:
                    raise InputError("it sends data, but no audio that can be decoded")
                for block in timeline.add_frame(frame, now_s) if frame else ():
                    input_format = block.rate_hz, block.samples.shape[1]
                    if converter is None or converter.input_format != input_format:
                        converter = self._start_session(block, now_s)
                    self._sessions[-1].blocks.extend(converter.convert_block(block))
                    self._received_until_s = max(self._received_until_s, block.end_time_s)
                    self._wakeup_pipe.wake_up()
        raise InputError(
            "the server ended the stream"
            if converter
            else "it ended at once; if it is a file, download and analyze it"
        )

    def _start_session(self, first_block: TimedBlock, now_s: float) -> _BlockConverter:
        rate_hz, channel_count = first_block.rate_hz, first_block.samples.shape[1]
        if not MIN_RATE_HZ <= rate_hz <= MAX_RATE_HZ or channel_count > MAX_CHANNELS:
            raise InputError(
                f"it has {channel_count} channels at {rate_hz} Hz; the limits are {MAX_CHANNELS} "
                f"channels and {MIN_RATE_HZ} to {MAX_RATE_HZ} Hz"
            )
        ring = RingBuffer(
            self._settings.sample_rate or rate_hz,
            min(self._settings.device_channels or channel_count, channel_count),
            self._wakeup_pipe,
            channel_count,
            buffer_s=None,
        )
        burst_s = now_s - first_block.end_time_s
        self._add_session(_Session(ring, max_backlog_s=burst_s + _MAX_BACKLOG_S))
        return _BlockConverter(rate_hz, channel_count, ring.rate_hz, self._received_until_s)

    def _add_session(self, session: _Session) -> None:
        self._sessions.append(session)
        self._wakeup_pipe.wake_up()


def _is_backlog_too_long(session: _Session) -> bool:
    blocks = session.blocks
    return bool(blocks) and blocks[-1].end_time_s - blocks[0].end_time_s > session.max_backlog_s


class _BlockConverter:
    """Discards audio before `start_time_s`, resamples the rest, and splits long blocks."""

    def __init__(
        self, rate_hz: int, channel_count: int, output_rate_hz: int, start_time_s: float
    ) -> None:
        self.input_format = rate_hz, channel_count
        self._output_rate_hz, self._start_time_s = output_rate_hz, start_time_s
        self._resampler = (
            soxr.ResampleStream(rate_hz, output_rate_hz, channel_count)
            if rate_hz != output_rate_hz
            else None
        )
        self._follows_gap = False  # no sample has been output since the last gap

    def convert_block(self, block: TimedBlock) -> Iterator[TimedBlock]:
        if block.end_time_s - block.duration_s / 2 < self._start_time_s:
            return
        self._start_time_s = -math.inf
        samples, end_time_s, rate_hz = block.samples, block.end_time_s, self._output_rate_hz
        self._follows_gap |= block.follows_gap
        if self._resampler:
            if block.follows_gap:
                self._resampler.clear()  # the samples that it held count as part of the gap
            samples = self._resampler.resample_chunk(np.ascontiguousarray(samples))
            end_time_s -= self._resampler.delay() / rate_hz
        max_length = int(_MAX_WRITE_S * rate_hz)
        for start in range(0, len(samples), max_length):
            remaining_s = max(len(samples) - start - max_length, 0) / rate_hz
            yield TimedBlock(
                samples[start : start + max_length],
                rate_hz,
                end_time_s - remaining_s,
                self._follows_gap,
            )
            self._follows_gap = False
