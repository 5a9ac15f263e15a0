"""Capture times and gaps of a network stream, from its timestamps and arrival times.

Arrival times alone cannot show a dropout, because a network delays audio and then delivers it in a
burst. So gaps come from the stream's timestamps, and arrival times only fix the origin, the capture
time of the stream's start: delay is non-negative, so the minimum estimate is the best (Moon, Skelly
and Towsley 1999).
"""

import math
from collections import deque
from typing import NamedTuple

from rtacoustic.dsp.jit import Floats
from rtacoustic.errors import InputError

_SETTLING_TIME_S = 1.0  # the initial burst is over once the origin is constant for this long
_ORIGIN_TOLERANCE_S = 0.1
_MAX_BURST_TIME_S = 30.0
_MAX_BURST_BYTES = 128 * 2**20
_TIMESTAMP_WINDOW_S = 2.0
_DRIFT_PERIOD_S = 10.0
_MAX_DRIFT = 1e-3  # relative; a crystal's is under 1e-4
_MAX_ORIGIN_ERROR_S = 1.0


class DecodedFrame(NamedTuple):
    samples: Floats  # (samples, channels)
    rate_hz: int
    timestamp_s: float | None  # of the first sample, on the sender's clock

    @property
    def duration_s(self) -> float:
        return len(self.samples) / self.rate_hz


class TimedBlock(NamedTuple):
    samples: Floats  # (samples, channels)
    rate_hz: int
    end_time_s: float  # the capture time of the block's end, on the monotonic clock
    follows_gap: bool

    @property
    def duration_s(self) -> float:
        return len(self.samples) / self.rate_hz


class StreamTimeline:
    """Timestamps the frames of one connection."""

    def __init__(self) -> None:
        self._position_s = 0.0  # the duration of all frames and gaps so far
        self._origin_s = math.inf
        # The initial burst, timed relative to the origin; None once the origin is known.
        self._burst: list[TimedBlock] | None = []
        self._burst_bytes = 0
        self._first_arrival_s = self._last_arrival_s = self._settling_origin_s = math.inf
        self._settled_s = 0.0
        # Of recent frames: (position, timestamp minus position, duration).
        self._recent_frames: deque[tuple[float, float, float]] = deque()
        self._period_end_s = 0.0
        self._period_origin_s = self._target_origin_s = math.inf

    def add_frame(self, frame: DecodedFrame, arrival_s: float) -> list[TimedBlock]:
        """Return the blocks whose capture time is now known: none during the initial burst."""
        gap_s = self._measure_gap_s(frame, arrival_s)
        self._position_s += gap_s + frame.duration_s
        block = TimedBlock(frame.samples, frame.rate_hz, self._position_s, gap_s > 0)
        origin_s = arrival_s - self._position_s
        if self._burst is None:
            has_stepped = self._track_origin(origin_s, arrival_s, frame.duration_s)
            blocks = [block._replace(follows_gap=block.follows_gap or has_stepped)]
        else:
            self._burst.append(block)
            self._burst_bytes += frame.samples.nbytes
            if not self._has_burst_ended(origin_s, arrival_s):
                return []
            blocks, self._burst = self._burst, None
            self._target_origin_s, self._period_end_s = self._origin_s, arrival_s + _DRIFT_PERIOD_S
        return [block._replace(end_time_s=self._origin_s + block.end_time_s) for block in blocks]

    def _measure_gap_s(self, frame: DecodedFrame, arrival_s: float) -> float:
        """Return the duration that is missing before `frame`, according to its timestamp."""
        if frame.timestamp_s is None:
            return 0.0
        recent_frames, offset_s = self._recent_frames, frame.timestamp_s - self._position_s
        gap_s = 0.0
        if recent_frames:
            # Timestamps are rounded and can jitter, whereas a loss is at least one whole packet.
            _, offsets_s, durations_s = zip(*recent_frames, strict=True)
            gap_s = offset_s - max(offsets_s)
            latency_s = max(arrival_s - self._origin_s - self._position_s, 0.0)
            # A gap that would end in the future is a step of the sender's clock.
            if not max(durations_s) / 2 < gap_s < latency_s + _MAX_ORIGIN_ERROR_S:
                gap_s = 0.0
            while recent_frames and recent_frames[0][0] < self._position_s - _TIMESTAMP_WINDOW_S:
                recent_frames.popleft()
        recent_frames.append((self._position_s + gap_s, offset_s - gap_s, frame.duration_s))
        return gap_s

    def _has_burst_ended(self, origin_s: float, arrival_s: float) -> bool:
        self._origin_s = min(self._origin_s, origin_s)
        self._first_arrival_s = min(self._first_arrival_s, arrival_s)
        if origin_s < self._settling_origin_s - _ORIGIN_TOLERANCE_S:
            self._settled_s, self._settling_origin_s = 0.0, origin_s
        else:  # one stall is not enough: the rest of the burst may follow it
            self._settled_s += min(arrival_s - self._last_arrival_s, _SETTLING_TIME_S / 3)
        self._last_arrival_s = arrival_s
        if self._settled_s >= _SETTLING_TIME_S:
            return True
        if (
            arrival_s - self._first_arrival_s > _MAX_BURST_TIME_S
            or self._burst_bytes > _MAX_BURST_BYTES
        ):
            raise InputError(
                "it sends audio faster than real time; if it is a file, download and analyze it"
            )
        return False

    def _track_origin(self, origin_s: float, arrival_s: float, duration_s: float) -> bool:
        """Slew the origin to follow clock drift. Return True if it was stepped over a gap.

        A latency that rises and stays for two periods is a loss that the timestamps do not show:
        MP3 and WAV over HTTP have none, and a paused sender can resume where it stopped.
        """
        self._period_origin_s = min(self._period_origin_s, origin_s)
        if arrival_s >= self._period_end_s:
            previous_origin_s, self._target_origin_s = self._target_origin_s, self._period_origin_s
            self._period_end_s, self._period_origin_s = arrival_s + _DRIFT_PERIOD_S, math.inf
            error_s = self._target_origin_s - self._origin_s
            is_constant = abs(self._target_origin_s - previous_origin_s) < _ORIGIN_TOLERANCE_S
            if error_s < -_MAX_ORIGIN_ERROR_S or (error_s > _MAX_ORIGIN_ERROR_S and is_constant):
                self._origin_s = self._target_origin_s
                return error_s > 0
        max_change_s = _MAX_DRIFT * duration_s
        self._origin_s += min(
            max(self._target_origin_s - self._origin_s, -max_change_s), max_change_s
        )
        return False
