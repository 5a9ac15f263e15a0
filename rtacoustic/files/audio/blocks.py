"""Blocks of samples, and their resampling."""

from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from typing import NamedTuple

import numpy as np
import soxr
from numpy.typing import NDArray

Samples = NDArray[np.float32]  # (samples, channels)


class IndexedBlock(NamedTuple):
    """A block and the index of its first frame. A jump between blocks is a gap."""

    first_frame: int
    samples: Samples

    @property
    def end_frame(self) -> int:
        return self.first_frame + len(self.samples)


def index_blocks(blocks: Iterable[Samples], first_frame: int) -> Iterator[IndexedBlock]:
    """Yield the non-empty ones of the contiguous `blocks`, indexed from `first_frame`."""
    for samples in blocks:
        if len(samples):
            yield IndexedBlock(first_frame, samples)
            first_frame += len(samples)


def resample_blocks(
    blocks: Iterable[Samples], source_rate_hz: int, target_rate_hz: int | None, channel_count: int
) -> Iterator[Samples]:
    """Resample `blocks`; yield them unchanged if `target_rate_hz` is None."""
    if target_rate_hz in (None, source_rate_hz):
        yield from blocks
        return
    resampler = soxr.ResampleStream(source_rate_hz, target_rate_hz, channel_count)
    for block in blocks:
        yield resampler.resample_chunk(block)
    yield resampler.resample_chunk(np.empty((0, channel_count), np.float32), last=True)


def resample_indexed_blocks(
    blocks: Iterable[IndexedBlock], source_rate_hz: int, target_rate_hz: int
) -> Iterator[IndexedBlock]:
    """Resample each contiguous run of `blocks` separately, and index it at `target_rate_hz`."""
    source_frame_count = end_frame = 0

    def count_missing_frames(block: IndexedBlock) -> int:
        nonlocal source_frame_count
        source_frame_count += len(block.samples)
        return block.end_frame - source_frame_count

    for _, run in groupby(blocks, count_missing_frames):
        first_frame, first_samples = next(run)
        resampled = resample_blocks(
            chain([first_samples], (block.samples for block in run)),  # noqa: B031
            source_rate_hz,
            target_rate_hz,
            first_samples.shape[1],
        )
        # Rounding must not make a run overlap the previous one.
        first_frame = max(round(first_frame * target_rate_hz / source_rate_hz), end_frame)
        for block in index_blocks(resampled, first_frame):
            end_frame = block.end_frame
            yield block
