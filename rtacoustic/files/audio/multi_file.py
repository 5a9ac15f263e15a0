"""A recording whose channels are split across files."""

from collections.abc import Iterator, Sequence

import numpy as np

from rtacoustic.errors import InputError
from rtacoustic.files.audio.blocks import IndexedBlock
from rtacoustic.files.audio.recording import Recording


def count_common_frames(recordings: Sequence[Recording], first_frames: Sequence[int]) -> int:
    """Return the length of the interval that all `recordings` cover from their `first_frames`."""
    return min(
        recording.frame_count - first_frame
        for recording, first_frame in zip(recordings, first_frames, strict=True)
    )


def iter_merged_blocks(
    recordings: Sequence[Recording], first_frames: Sequence[int], block_size: int
) -> Iterator[IndexedBlock]:
    """Yield the channels of all `recordings`, each from its own one of `first_frames`.

    Blocks are indexed from there. A gap in any recording is a gap in the result.
    """
    frame_count = count_common_frames(recordings, first_frames)
    readers = [
        _iter_shifted_blocks(recording, block_size, first_frame, frame_count)
        for recording, first_frame in zip(recordings, first_frames, strict=True)
    ]
    if len(readers) == 1:
        yield from readers[0]
        return
    blocks = [IndexedBlock(0, np.empty((0, 0), np.float32))] * len(readers)
    position = 0
    while position < frame_count:
        for index, reader in enumerate(readers):
            while blocks[index].end_frame <= position:
                if (block := next(reader, None)) is None:
                    return
                blocks[index] = block
        start = max(position, *(block.first_frame for block in blocks))
        stop = min(block.end_frame for block in blocks)
        if start < stop:
            channels = [samples[start - first : stop - first] for first, samples in blocks]
            yield IndexedBlock(start, np.hstack(channels))
        position = max(start, stop)
    for reader in readers:  # a decoder reports audio that it cannot read after its last block
        next(reader, None)


def _iter_shifted_blocks(
    recording: Recording, block_size: int, first_frame: int, frame_count: int
) -> Iterator[IndexedBlock]:
    end_frame = first_frame
    for block in recording.iter_indexed_blocks(block_size, first_frame, first_frame + frame_count):
        end_frame = block.end_frame
        yield IndexedBlock(block.first_frame - first_frame, block.samples)
    if end_frame < first_frame + frame_count and not recording.has_gaps:
        raise InputError(f"{recording.path} is damaged after {end_frame / recording.rate_hz:.1f} s")
