"""A running noise floor for each channel and band, by quantile-based noise estimation.

The method is that of Stahl, Fischer and Bippus (2000): most of the time a band holds only noise, so
a low quantile of its recent power follows the noise and ignores sounds.
"""

import numpy as np

from rtacoustic.dsp.jit import Floats, Ints, kernel
from rtacoustic.events.spectrogram import Block

_MIN_BLOCK_COUNT = 3  # for a first estimate
_HISTORY_BLOCK_COUNT = 64
_FLOOR_QUANTILE = 0.2
# This many blocks within this ratio of one another, in every band, are a new stationary level.
_STEP_BLOCK_COUNT, _MAX_STATIONARY_RATIO = 6, 4.0
_MIN_STEP_RATIO = 2.5
# White-noise variances. Digital silence is below the first. In a stream that is mostly silent it
# counts as the second, a typical microphone's noise, so that such noise starting is no event.
_SILENCE_POWER, _NOMINAL_NOISE_POWER = 1e-16, 1e-6
_MIN_NOISE_POWER = 1e-11  # below 16-bit quantisation noise; rounding error stays under it


class NoiseFloor:
    """Arrays are (channels, bands), and infinite for a channel that has no estimate yet."""

    def __init__(self, channel_count: int, white_powers: Floats) -> None:
        shape = (channel_count, len(white_powers))
        self._white_powers = white_powers
        # Each block's mean and peak power, in arrival order and sorted.
        self._history = np.zeros((*shape, 2, _HISTORY_BLOCK_COUNT), np.float32)
        self._sorted = np.zeros_like(self._history)
        self._counts = np.zeros(channel_count, np.int64)
        self._silent_count = self._block_count = 0
        self._is_mostly_silent = False
        self.powers = np.full(shape, np.inf, np.float32)
        self.peak_powers = np.full(shape, np.inf, np.float32)  # the median of the blocks' peaks
        self.has_stepped = False  # the last block completed a step to another stationary level

    def add_block(self, block: Block) -> None:
        """Update the estimate. Unhealthy channels and dropouts leave theirs as it is."""
        band_powers = block.band_powers
        is_silent = np.minimum.reduce(np.add.reduce(band_powers, axis=2)) < _SILENCE_POWER
        is_usable = block.healthy & ~is_silent
        self._block_count += 1
        if not is_usable.any():
            self._silent_count += 1
            min_count = max(_MIN_BLOCK_COUNT + 1, self._block_count // 2 + 1)
            self._is_mostly_silent |= self._silent_count >= min_count
            if self._is_mostly_silent:
                band_powers = np.maximum(band_powers, _NOMINAL_NOISE_POWER * self._white_powers)
                is_usable = block.healthy
        self.has_stepped = _update_quantiles(
            band_powers, np.flatnonzero(is_usable), _MIN_NOISE_POWER * self._white_powers,
            self._history, self._sorted, self._counts, self.powers, self.peak_powers,
        )  # fmt: skip

    def use_available_blocks(self) -> None:
        """Estimate from the lowest block so far, at the end of a very short stream."""
        has_blocks = self._counts > 0
        self.powers[has_blocks] = self._sorted[has_blocks, :, 0, 0]
        self.peak_powers[has_blocks] = self._sorted[has_blocks, :, 1, 0]


@kernel
def _insert_value(history: Floats, ordered: Floats, count: int, value: float) -> None:
    """Add `value` to a circular `history` after `count` others, and keep `ordered` sorted."""
    size = history.shape[0]
    index = count
    if count >= size:
        index = 0
        while ordered[index] != history[count % size]:
            index += 1
        while index < size - 1 and ordered[index + 1] < value:
            ordered[index], index = ordered[index + 1], index + 1
    while index > 0 and ordered[index - 1] > value:
        ordered[index], index = ordered[index - 1], index - 1
    ordered[index] = history[count % size] = value


@kernel
def _has_stepped(history: Floats, count: int, floors: Floats) -> bool:
    """Return True if one channel's latest blocks are stationary, at another level than `floors`."""
    is_different = False
    for band in range(history.shape[0]):
        low, high = np.inf, 0.0
        for age in range(1, _STEP_BLOCK_COUNT + 1):
            mean = history[band, 0, (count - age) % _HISTORY_BLOCK_COUNT]
            low, high = min(low, mean), max(high, mean)
        if high > _MAX_STATIONARY_RATIO * low:
            return False
        is_different |= (
            low > _MIN_STEP_RATIO * floors[band] or _MIN_STEP_RATIO * high < floors[band]
        )
    return is_different


@kernel
def _update_quantiles(
    band_powers: Floats,
    channels: Ints,
    min_powers: Floats,
    history: Floats,
    ordered: Floats,
    counts: Ints,
    floors: Floats,
    peaks: Floats,
) -> bool:
    """Add a block (frames, channels, bands) to `channels`. Return True if one of them stepped."""
    frame_count, _, band_count = band_powers.shape
    latest, has_stepped = np.empty(_STEP_BLOCK_COUNT, np.float32), False
    for m in channels:
        for band in range(band_count):
            total = peak = np.float32(0)
            for t in range(frame_count):
                power = max(band_powers[t, m, band], min_powers[band])
                total, peak = total + power, max(peak, power)
            mean = total / np.float32(frame_count)
            _insert_value(history[m, band, 0], ordered[m, band, 0], counts[m], float(mean))
            _insert_value(history[m, band, 1], ordered[m, band, 1], counts[m], float(peak))
        counts[m] += 1
        if counts[m] > _STEP_BLOCK_COUNT and _has_stepped(history[m], counts[m], floors[m]):
            # A quantile would take most of the history to follow, so discard the older blocks.
            for band in range(band_count):
                for kind in range(2):
                    for k in range(_STEP_BLOCK_COUNT):
                        index = (counts[m] - _STEP_BLOCK_COUNT + k) % _HISTORY_BLOCK_COUNT
                        latest[k] = history[m, band, kind, index]
                    for k in range(_STEP_BLOCK_COUNT):
                        _insert_value(history[m, band, kind], ordered[m, band, kind], k, latest[k])
            counts[m], has_stepped = _STEP_BLOCK_COUNT, True
        size = min(counts[m], _HISTORY_BLOCK_COUNT)
        if size >= _MIN_BLOCK_COUNT:
            floor_index = int(_FLOOR_QUANTILE * (size - 2))
            # One sound may fill a short history, so its median is not yet the background's.
            peak_index = size // 2 if size > _STEP_BLOCK_COUNT else floor_index
            for band in range(band_count):
                floors[m, band] = ordered[m, band, 0, floor_index]
                peaks[m, band] = ordered[m, band, 1, peak_index]
    return has_stepped
