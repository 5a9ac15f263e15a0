"""Sample timestamping and dropout detection.

Overflow flags miss some dropouts and device timestamps are inconsistent, so the sample count is
compared with a monotonic clock. Each block gives an estimate of the origin, the capture time of
sample 0. Delivery latency is non-negative, so the minimum recent estimate is the true origin, and a
persistent increase indicates a dropout.
"""

import ctypes
import math
import sys
import time
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

# Never stepped; on Linux it includes the time spent suspended.
MONOTONIC_CLOCK_ID: int = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)

_MIN_JITTER_S = 0.02
_SETTLING_TIME_S = 0.3  # how long an added latency must stay constant to count as a dropout
_MAX_PENDING_S = 2.0
_DRIFT_PERIOD_S = 2.0
_TIME_ERROR = 5  # returned by adjtimex when the clock is unsynchronised


def get_monotonic_s() -> float:
    return time.clock_gettime(MONOTONIC_CLOCK_ID)


def monotonic_to_posix_s(monotonic_time_s: float) -> float:
    """Convert a monotonic time to POSIX seconds, using the current system clock offset."""
    return time.time() + (monotonic_time_s - get_monotonic_s())


def is_clock_synced() -> bool | None:
    """Return whether a time service disciplines the system clock, or None if unknown."""
    if sys.platform != "linux":
        return None
    state: int = _libc.adjtimex(ctypes.create_string_buffer(256))  # zeroed: read-only query
    return None if state < 0 else state != _TIME_ERROR


_libc = ctypes.CDLL(None)


class WriteRecord(NamedTuple):
    """The metadata of one write to a ring buffer."""

    written_count: int  # total samples written, this block included
    time_s: float  # on the monotonic clock
    overflow: bool  # the device reported an input overflow before this block


@dataclass(slots=True)
class ContiguousSegment:
    """Ring buffer samples `start` to `end` (exclusive), with no dropout between them."""

    start: int
    end: int
    origin_s: float  # ring buffer sample n was captured at origin_s + n / rate_hz


class ExactClock:
    """Partitions a ring buffer whose writer knows each capture time, and flags each gap."""

    def __init__(self, rate_hz: int) -> None:
        self._rate_hz = rate_hz
        self.segments: deque[ContiguousSegment] = deque()

    def add_record(self, record: WriteRecord) -> None:
        origin_s = record.time_s - record.written_count / self._rate_hz
        if self.segments and not record.overflow:
            self.segments[-1].end, self.segments[-1].origin_s = record.written_count, origin_s
        else:
            start = self.segments[-1].end if self.segments else 0
            self.segments.append(ContiguousSegment(start, record.written_count, origin_s))


class SampleClock:
    """Partitions the samples of a ring buffer into contiguous `segments`.

    Samples that may follow a dropout are withheld until it is confirmed or ruled out.
    """

    def __init__(self, rate_hz: int, buffer_s: float) -> None:
        self._rate_hz = rate_hz
        # A sound server's latency varies by up to `buffer_s` without any loss of samples.
        self._jitter_s = max(buffer_s, _MIN_JITTER_S)
        # The last segment grows; the reader removes the earlier ones.
        self.segments: deque[ContiguousSegment] = deque()
        self._pending_records: list[WriteRecord] = []
        self._overflowed = False
        self._period_end_s = 0.0
        self._period_min_origin_s = math.inf

    def add_record(self, record: WriteRecord) -> None:
        """Extend the last segment with `record`, or withhold it if it may follow a dropout."""
        origin_s = self._estimate_origin_s(record)
        if not self.segments:
            self._start_segment(0, record, origin_s)
            return
        segment = self.segments[-1]
        self._overflowed |= record.overflow
        if self._overflowed or origin_s > segment.origin_s + self._jitter_s:
            self._pending_records.append(record)
            if self._has_latency_settled():
                self._resume_after_dropout()
            return
        self._pending_records.clear()  # delayed delivery, not a dropout
        segment.end, segment.origin_s = (
            max(segment.end, record.written_count),
            min(segment.origin_s, origin_s),
        )
        self._period_min_origin_s = min(self._period_min_origin_s, origin_s)
        if record.time_s >= self._period_end_s:  # track the drift of a slow sample clock too
            segment.origin_s = self._period_min_origin_s
            self._period_end_s, self._period_min_origin_s = (
                record.time_s + _DRIFT_PERIOD_S,
                math.inf,
            )

    def _estimate_origin_s(self, record: WriteRecord) -> float:
        return record.time_s - record.written_count / self._rate_hz

    def _start_segment(self, start: int, record: WriteRecord, origin_s: float) -> None:
        self.segments.append(ContiguousSegment(start, max(start, record.written_count), origin_s))
        self._pending_records, self._overflowed = [], False
        self._period_end_s, self._period_min_origin_s = record.time_s + _DRIFT_PERIOD_S, math.inf

    def _has_latency_settled(self) -> bool:
        """Return True once the backlog has drained: delivery is no faster than capture."""
        last_record = self._pending_records[-1]
        if last_record.time_s - self._pending_records[0].time_s < _SETTLING_TIME_S:
            return False
        if last_record.time_s - self._pending_records[0].time_s > _MAX_PENDING_S:
            return True
        older_records = [
            record
            for record in self._pending_records
            if last_record.time_s - record.time_s >= _SETTLING_TIME_S
        ]
        recent_records = self._pending_records[len(older_records) :]
        if (
            last_record.written_count - older_records[-1].written_count
        ) / self._rate_hz < _SETTLING_TIME_S / 2:
            return False  # another stall, whose samples may still arrive
        min_older_origin_s = min(map(self._estimate_origin_s, older_records))
        return (
            abs(min(map(self._estimate_origin_s, recent_records)) - min_older_origin_s)
            < self._jitter_s / 2
        )

    def _resume_after_dropout(self) -> None:
        """Start a segment that is certain to lie after this dropout and before the next."""
        records = self._pending_records
        origin_s = min(map(self._estimate_origin_s, records))
        on_time_indices = [
            i
            for i, record in enumerate(records)
            if self._estimate_origin_s(record) <= origin_s + self._jitter_s / 2
        ]
        block_starts = [self.segments[-1].end, *(record.written_count for record in records)]
        # Samples buffered before the dropout are delivered just ahead of the new ones.
        start = block_starts[on_time_indices[0]] + round(self._jitter_s * self._rate_hz)
        start = max(
            [
                start,
                *(block_starts[i] for i in range(on_time_indices[-1] + 1) if records[i].overflow),
            ]
        )
        self._start_segment(start, records[on_time_indices[-1]], origin_s)
        for record in records[on_time_indices[-1] + 1 :]:
            self.add_record(record)
