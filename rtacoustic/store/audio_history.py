"""A buffer of a stream's recent audio."""

from collections import deque

from rtacoustic.dsp.jit import Floats


class AudioHistory:
    """Contiguous audio in [`start_sample`, `end_sample`). Blocks are referenced, not copied."""

    def __init__(self) -> None:
        self._blocks: deque[Floats] = deque()
        self.start_sample = self.end_sample = 0

    def append_block(self, block: Floats, first_sample: int) -> None:
        """Append `block` (samples, channels). A discontinuity discards the earlier blocks."""
        if first_sample != self.end_sample:
            self._blocks.clear()
            self.start_sample = first_sample
        self._blocks.append(block)
        self.end_sample = first_sample + len(block)

    def discard_before(self, sample_index: int) -> None:
        """Discard the blocks that end at or before `sample_index`."""
        while self._blocks and self.start_sample + len(self._blocks[0]) <= sample_index:
            self.start_sample += len(self._blocks.popleft())

    def get_views(self, start_sample: int, end_sample: int) -> list[Floats]:
        """Return views of the buffered samples in [`start_sample`, `end_sample`)."""
        views, block_start = [], self.start_sample
        for block in self._blocks:
            if max(block_start, start_sample) < min(block_start + len(block), end_sample):
                views.append(block[max(start_sample - block_start, 0) : end_sample - block_start])
            block_start += len(block)
        return views
