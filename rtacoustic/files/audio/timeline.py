"""The mapping between the frames that a file stores and the time at which they were recorded."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple


class Segment(NamedTuple):
    """A run of frames that were recorded without a gap."""

    first_frame: int  # from the start of the recording, gaps included
    first_stored_frame: int  # in the file, as an audio editor counts
    frame_count: int

    @property
    def end_frame(self) -> int:
        return self.first_frame + self.frame_count


def iter_segments_in_range(segments: Sequence[Segment], start: int, stop: int) -> Iterator[Segment]:
    """Yield the parts of the sorted `segments` from frame `start` to `stop`, gaps included."""
    first_index = bisect_right(segments, start, key=lambda segment: segment.end_frame)
    end_index = bisect_left(segments, stop, key=lambda segment: segment.first_frame)
    for segment in segments[first_index:end_index]:
        skipped_count = max(start - segment.first_frame, 0)
        yield Segment(
            segment.first_frame + skipped_count,
            segment.first_stored_frame + skipped_count,
            min(segment.end_frame, stop) - segment.first_frame - skipped_count,
        )


def convert_to_stored_frame(segments: Sequence[Segment], frame: float) -> float:
    """Return the position in the file of the recording's `frame`; in a gap, that of its start."""
    index = bisect_right(segments, frame, key=lambda segment: segment.first_frame)
    segment = segments[max(index - 1, 0)]
    offset = frame - segment.first_frame
    is_in_gap = index < len(segments) and offset > segment.frame_count
    return max(segment.first_stored_frame + (segment.frame_count if is_in_gap else offset), 0)


def convert_from_stored_frame(
    segments: Sequence[Segment], stored_frame: float, is_end: bool
) -> float:
    """Return the recording's frame at `stored_frame`; at a gap, its start if `is_end`."""
    # Label files round their times, so allow half a frame on either side of a gap.
    index = bisect_right(
        segments,
        stored_frame + (-0.5 if is_end else 0.5),
        key=lambda segment: segment.first_stored_frame,
    )
    segment = segments[max(index - 1, 0)]
    return max(segment.first_frame + stored_frame - segment.first_stored_frame, 0)
