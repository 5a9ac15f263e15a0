"""The gaps in AudioMoth triggered files and HARP XWAV files.

The layouts are those that the makers' own readers expect: `expander.js` of AudioMoth-Utils, and
`rdxwavhd.m` of Triton.
"""

import re
import struct
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import numpy as np

from rtacoustic.files.audio.blocks import Samples
from rtacoustic.files.audio.timeline import Segment

_AUDIOMOTH_HEADER_BYTES = 488
_AUDIOMOTH_BLOCK_FRAMES = 256  # 512 bytes, aligned in the file
_AUDIOMOTH_COUNT_BITS = 32
_AUDIOMOTH_BUFFER_FRAMES = 16384  # the first and last buffers are zero-filled if not triggered
_HARP_HEADER = struct.Struct("<B35xH18x")  # version, entry count
_HARP_ENTRY = struct.Struct("<6BHII4xI8x")  # date and time, ms, byte offset and length, rate
_HARP_TOLERANCE_S = 0.002  # an entry's time has 1 ms resolution

# Called with (block_size, start, stop); yields full blocks of the stored frames, except the last.
BlockReader = Callable[[int, int, int], Iterator[Samples]]


def is_triggered_audiomoth(file_stem: str, comment: str) -> bool:
    """Return True if the name or the comment says that an AudioMoth omitted quiet audio."""
    return bool(re.search(r"\d{6}T$", file_stem)) or (
        "AudioMoth" in comment and bool(re.search("threshold|trigger", comment))
    )


def find_audiomoth_segments(
    read_blocks: BlockReader, frame_count: int, data_offset: int
) -> list[Segment]:
    """Scan a mono 16-bit file for marker blocks, and return the segments between them.

    A marker replaces a run of quiet blocks. Its first 32 samples are the bits of their count, least
    significant first, as +1 or -1; the rest are 0. `data_offset` is 0 if the file is not WAV.
    """
    position = min(-(data_offset or _AUDIOMOTH_HEADER_BYTES) % 512 // 2, frame_count)
    omissions = []  # (first stored frame, stored frame count, recorded frame count)
    if position and not any(block.any() for block in read_blocks(position, 0, position)):
        omissions.append((0, position, position))
    has_markers = False
    for samples in read_blocks(1024 * _AUDIOMOTH_BLOCK_FRAMES, position, frame_count):
        whole_count = len(samples) - len(samples) % _AUDIOMOTH_BLOCK_FRAMES
        blocks = samples[:whole_count, 0].reshape(-1, _AUDIOMOTH_BLOCK_FRAMES)
        for index in np.flatnonzero(~blocks[:, _AUDIOMOTH_COUNT_BITS:].any(axis=1)).tolist():
            bits = blocks[index, :_AUDIOMOTH_COUNT_BITS] * 32768
            start = position + index * _AUDIOMOTH_BLOCK_FRAMES
            if (abs(bits) == 1).all() and (bits > 0).any():
                block_count = sum(1 << bit for bit in np.flatnonzero(bits > 0).tolist())
                has_markers = True
            elif not bits.any() and min(start, frame_count - start) <= _AUDIOMOTH_BUFFER_FRAMES:
                block_count = 1
            else:
                continue
            omissions.append(
                (start, _AUDIOMOTH_BLOCK_FRAMES, block_count * _AUDIOMOTH_BLOCK_FRAMES)
            )
        position += len(samples)
        if len(tail := samples[whole_count:]) and not tail.any():
            omissions.append((position - len(tail), len(tail), len(tail)))
    segments, frame, stored_frame = [], 0, 0
    for start, stored_count, recorded_count in [*omissions * has_markers, (frame_count, 0, 0)]:
        if start > stored_frame:
            segments.append(Segment(frame, stored_frame, start - stored_frame))
        frame, stored_frame = frame + start - stored_frame + recorded_count, start + stored_count
    return segments


class HarpLayout(NamedTuple):
    """The contents of an XWAV file's `harp` chunk."""

    start_time: datetime
    rate_hz: int  # takes precedence over the `fmt ` chunk's
    segments: list[Segment]


def parse_harp_chunk(chunk: bytes, fmt_chunk: bytes, frame_count: int) -> HarpLayout:
    """Parse the table of a file of `frame_count` frames. Raise ValueError if it is inconsistent."""
    try:
        channel_count, frame_bytes = struct.unpack_from("<2xH8xH", fmt_chunk)
        version, entry_count = _HARP_HEADER.unpack_from(chunk)
        extra_bytes = 4 * channel_count if version == 2 else 0  # one float32 for each channel
        first_offset, stride = _HARP_HEADER.size + extra_bytes, _HARP_ENTRY.size + extra_bytes
        entries = [
            _HARP_ENTRY.unpack_from(chunk, first_offset + index * stride)
            for index in range(entry_count)
        ]
    except struct.error:
        raise ValueError("the table is truncated") from None
    rates_hz = {entry[-1] for entry in entries}
    if len(rates_hz) != 1 or 0 in rates_hz or not frame_bytes:
        raise ValueError(f"expected one sample rate, got {sorted(rates_hz)}")
    rate_hz = rates_hz.pop()
    times = [
        datetime(2000 + year, month, day, hour, minute, second, tzinfo=UTC)
        + timedelta(milliseconds=milliseconds)
        for year, month, day, hour, minute, second, milliseconds, *_ in entries
    ]
    starts = [min((entry[7] - entries[0][7]) // frame_bytes, frame_count) for entry in entries]
    segments = [Segment(0, 0, 0)]
    for time, start, stop in zip(times, starts, [*starts[1:], frame_count], strict=True):
        first_frame = round((time - times[0]).total_seconds() * rate_hz)
        gap_s = (first_frame - segments[-1].end_frame) / rate_hz
        if start == frame_count:  # the file is truncated
            break
        if gap_s < -_HARP_TOLERANCE_S or stop < start:
            raise ValueError(f"the segment of {time:%Y-%m-%d %H:%M:%S} overlaps the previous one")
        if gap_s > _HARP_TOLERANCE_S:
            segments.append(Segment(first_frame, start, 0))
        segments[-1] = segments[-1]._replace(frame_count=stop - segments[-1].first_stored_frame)
    return HarpLayout(times[0], rate_hz, [segment for segment in segments if segment.frame_count])
