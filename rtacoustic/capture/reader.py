"""One indexed, timestamped sample stream from successive ring buffers."""

from typing import NamedTuple

from rtacoustic.capture.clock import (
    ContiguousSegment,
    ExactClock,
    SampleClock,
    monotonic_to_posix_s,
)
from rtacoustic.capture.ring import RingBuffer
from rtacoustic.dsp.jit import Floats

_MAX_CHUNK_S = 1.0  # so that a backlog does not starve the caller's other tasks


class AudioChunk(NamedTuple):
    samples: Floats  # (samples, channels), contiguous in time; a copy owned by the caller
    first_sample: int  # index in the stream, counting lost samples
    time_s: float  # POSIX time of the first sample

    @property
    def end_sample(self) -> int:
        return self.first_sample + len(self.samples)


class CaptureReader:
    """Indexes samples so that a jump in `first_sample` equals the number of samples lost."""

    def __init__(self, ring: RingBuffer) -> None:
        self.position = 0  # stream index of the next sample
        self.lost_count = 0  # total samples lost
        self.overrun_count = 0  # times that it skipped ahead after a ring buffer overrun
        self._segment: ContiguousSegment | None = None  # the segment being read
        self._index_offset = 0  # stream index minus ring buffer index
        self.switch_ring(ring)

    def switch_ring(self, ring: RingBuffer) -> None:
        """Continue the stream from a new `ring` of the same rate, as after a reconnection."""
        self.ring = ring
        self._clock = (
            ExactClock(ring.rate_hz)
            if ring.buffer_s is None
            else SampleClock(ring.rate_hz, ring.buffer_s)
        )
        self._read_index = 0  # in the ring buffer
        self._known_gap_count = 0  # samples in the known gaps before `_read_index`

    def read(self) -> AudioChunk | None:
        """Return the next available chunk, or None."""
        ring, segments = self.ring, self._clock.segments
        for record in ring.read_new_records():
            self._clock.add_record(record)
        while len(segments) > 1 and self._read_index >= segments[0].end:
            segments.popleft()
        if not segments:
            return None
        segment = segments[0]
        if segment is not self._segment:
            self._enter_segment(segment)
        start, end = (
            self._read_index,
            min(segment.end, self._read_index + int(_MAX_CHUNK_S * ring.rate_hz)),
        )
        if start >= end:
            return None
        end = self._apply_known_gaps(start, end)
        samples = ring.read(start, end)
        if samples is None:
            self._read_index = ring.written_count
            self.overrun_count += 1
            return None
        first_sample = start + self._index_offset
        self.lost_count += first_sample - self.position
        self._read_index, self.position = end, end + self._index_offset
        time_s = segment.origin_s + (start + self._known_gap_count) / ring.rate_hz
        return AudioChunk(samples, first_sample, monotonic_to_posix_s(time_s))

    def set_wakeup_sample(self, sample: int) -> None:
        """Have the writer signal the wakeup pipe once the stream has `sample` samples."""
        self.ring.wakeup_threshold = (
            max(sample - self._index_offset, self._read_index + 1) if self.has_audio else 1
        )

    @property
    def has_audio(self) -> bool:
        """Whether any audio has been read from the current ring buffer."""
        return self._read_index > 0

    @property
    def has_backlog(self) -> bool:
        """Whether unread samples are known to be available."""
        segments = self._clock.segments
        return bool(segments) and self._read_index < segments[-1].end

    def _apply_known_gaps(self, start: int, end: int) -> int:
        """Skip the known gaps up to ring index `start`; return `end`, limited to the next gap."""
        gaps = self.ring.known_gaps
        while gaps and gaps[0][0] <= start:
            _, missing_count = gaps.popleft()
            self._index_offset += missing_count
            self._known_gap_count += missing_count
        return min(end, gaps[0][0]) if gaps else end

    def _enter_segment(self, segment: ContiguousSegment) -> None:
        self._read_index = max(self._read_index, segment.start)
        if self._segment is not None:
            self._index_offset += round(
                (segment.origin_s - self._segment.origin_s) * self.ring.rate_hz
            )
            self._index_offset = max(self._index_offset, self.position + 1 - self._read_index)
        self._segment = segment
