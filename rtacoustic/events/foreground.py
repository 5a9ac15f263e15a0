"""Localisation of only those time-frequency bins that stand above the sound before an onset."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np
from msgspec import structs

from rtacoustic.dsp.jit import Floats
from rtacoustic.events.spectrogram import Block, BlockAnalyser
from rtacoustic.locate.frontend.stft import NoiseSpectrum
from rtacoustic.locate.stage import LocateStage
from rtacoustic.stage import StageContext
from rtacoustic.tracking.observation import Observation, collect_observations

_NOISE_BLOCK_COUNT = 8
_MIN_RELATIVE_DENSITY = 0.003
_MAX_NOISE_GAIN = 30.0  # the background seldom fluctuates by more


class ForegroundLocator:
    """Runs the localiser again on recent audio, in the same windows as the `bearing` topic."""

    def __init__(self, context: StageContext, analyser: BlockAnalyser, history_s: float) -> None:
        # Least squares gives the same fixes whether or not the locator network is trained yet.
        locate = structs.replace(context.config.locate, method="geometry")
        config = structs.replace(context.config, locate=locate)
        self._stage, self._bin_hz = LocateStage(replace(context, config=config)), analyser.bin_hz
        self.window, self._block_length = self._stage.window, analyser.window.length
        length = self.window.length + history_s * self.window.rate_hz
        self._blocks: deque[Block] = deque(
            maxlen=math.ceil(length / self._block_length) + _NOISE_BLOCK_COUNT + 2
        )
        self.reset_state()

    def reset_state(self) -> None:
        self._blocks.clear()
        self._origin_s, self._sample_count = 0.0, 0
        self._latest: tuple[int, list[Observation]] = (-2, [])  # window index and its result

    def add_block(self, block: Block) -> None:
        if not self._blocks:
            self._origin_s = block.start_s
        self._blocks.append(block)
        self._sample_count += block.samples.shape[1]

    def estimate_noise(self, onset_s: float) -> NoiseSpectrum | None:
        """Return the median spectrum of the last second before `onset_s`, if there is one."""
        earlier = (block for block in reversed(self._blocks) if block.end_s < onset_s)
        spectra = [_compute_mean_powers(block) for block in islice(earlier, _NOISE_BLOCK_COUNT)]
        if not spectra:
            return None
        powers: Floats = np.sort(spectra, axis=0)[(len(spectra) - 1) // 2]
        return NoiseSpectrum(
            self._bin_hz * np.arange(len(powers), dtype=np.float64), powers / self._bin_hz
        )

    def _raise_noise(self, noise: NoiseSpectrum, blocks: Sequence[Block]) -> NoiseSpectrum:
        """Also leave out what is far weaker than the strongest bin of a single source.

        PHAT gives every bin the same weight, so a faint chirp would outvote a loud rumble.
        """
        densities = (
            sum(_compute_mean_powers(block) for block in blocks) / len(blocks) / self._bin_hz
        )
        min_density = _MIN_RELATIVE_DENSITY * np.max(densities - noise.densities)
        return noise._replace(
            densities=np.clip(min_density, noise.densities, _MAX_NOISE_GAIN * noise.densities)
        )

    def find_window_index(self, time_s: float) -> int:
        """Return the first window that ends after `time_s`."""
        rate_hz, length, hop = self.window
        return max(math.floor(((time_s - self._origin_s) * rate_hz - length) / hop) + 1, 0)

    def locate_windows(
        self, first_index: int, end_s: float, noise: NoiseSpectrum | None, max_source_count: int
    ) -> Iterator[tuple[int, list[Observation]]]:
        """Yield (index, sources) of each complete window from `first_index`, up to `end_s`."""
        rate_hz, length, hop = self.window
        held_count = sum(block.samples.shape[1] for block in self._blocks)
        first_index = max(first_index, math.ceil((self._sample_count - held_count) / hop))
        for index in range(first_index, (self._sample_count - length) // hop + 1):
            start_s = self._origin_s + index * hop / rate_hz
            if start_s >= end_s:
                return
            if index != self._latest[0]:
                first_block, offset = divmod(
                    index * hop - self._sample_count + held_count, self._block_length
                )
                block_count = math.ceil((offset + length) / self._block_length)
                blocks = list(islice(self._blocks, first_block, first_block + block_count))
                messages = self._stage.locate_foreground(
                    np.concatenate([block.samples for block in blocks], axis=1),
                    offset,
                    blocks[-1].healthy,
                    (start_s, start_s + length / rate_hz),
                    self._raise_noise(noise, blocks) if noise and max_source_count == 1 else noise,
                    max_source_count,
                    is_contiguous=index == self._latest[0] + 1,
                )
                self._latest = index, collect_observations(messages)
            yield self._latest


def _compute_mean_powers(block: Block) -> Floats:
    """Return the spectrum (bins,) averaged over the frames and the healthy channels."""
    weights = block.healthy.astype(np.float32) / (len(block.times_s) * block.healthy.sum())
    powers: Floats = weights @ np.add.reduce(block.bin_powers)
    return powers
