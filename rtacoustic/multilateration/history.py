"""The recent audio and spectrogram of every sensor."""

from collections import deque

import numpy as np
from numpy.typing import NDArray

from rtacoustic.dsp.jit import Doubles, Floats
from rtacoustic.events.noise_floor import NoiseFloor
from rtacoustic.events.spectrogram import Block, BlockAnalyser

MIN_ACTIVE_RATIO = 4.0  # of a frame's power over the noise floor, in some band, during a sound


class BlockHistory:
    """Consecutive blocks, timed from the first sample after the last gap."""

    def __init__(self, analyser: BlockAnalyser, sensor_count: int) -> None:
        self.rate_hz, self._block_length, _ = analyser.window
        self._sensor_count = sensor_count
        self._floor = NoiseFloor(sensor_count, analyser.white_powers)
        self._blocks: deque[tuple[Block, Floats]] = deque()  # each with the floor before it
        self.end_s = 0.0

    def add_block(self, block: Block) -> None:
        self._blocks.append((block, self._floor.powers.copy()))
        self._floor.add_block(block)
        self.end_s = block.end_s

    def discard_before(self, time_s: float) -> None:
        while self._blocks and self._blocks[0][0].end_s < time_s:
            self._blocks.popleft()

    def get_blocks(self, start_s: float, end_s: float) -> list[Block]:
        """Return the blocks that overlap the interval."""
        return [b for b, _ in self._blocks if b.end_s > start_s and b.start_s < end_s]

    def get_floor(self, time_s: float, sensor: int) -> Floats:
        """Return the first floor (sensors, bands) from `time_s` that is known for `sensor`."""
        for block, floor in self._blocks:
            if block.end_s > time_s and np.isfinite(floor[sensor, 0]):
                return floor
        return np.where(np.isfinite(self._floor.powers), self._floor.powers, np.float32(1e-14))

    def compute_power_ratios(
        self, sensor: int, start_s: float, end_s: float
    ) -> tuple[Doubles, Floats]:
        """Return the frame times in the interval, and each frame's highest power over the floor."""
        blocks, floor = self.get_blocks(start_s, end_s), self.get_floor(start_s, sensor)[sensor]
        times_s = np.concatenate([np.zeros(0), *(block.times_s for block in blocks)])
        ratios = np.concatenate(
            [floor[:0], *((b.band_powers[:, sensor] / floor).max(axis=1) for b in blocks)]
        )
        is_inside = (times_s > start_s) & (times_s < end_s)
        return times_s[is_inside], ratios[is_inside]

    def get_live_mask(self, start_s: float, end_s: float) -> NDArray[np.bool_]:
        """Return True for each sensor that is healthy at some time in the interval."""
        masks = [block.healthy for block in self.get_blocks(start_s, end_s)]
        return np.asarray(np.any([np.zeros(self._sensor_count, bool), *masks], axis=0))

    def get_samples(self, sensor: int, start: int, length: int) -> Floats:
        """Return `length` samples from index `start`, with zeros for missing or unhealthy audio."""
        samples = np.zeros(length, np.float32)
        for block in self.get_blocks(start / self.rate_hz, (start + length) / self.rate_hz):
            if block.healthy[sensor]:
                offset = round(block.start_s * self.rate_hz) - start
                part = block.samples[sensor, max(-offset, 0) : length - offset]
                samples[max(offset, 0) :][: len(part)] = part
        return samples
