"""Running sums over one interval of the `level` topic."""

import numpy as np

from rtacoustic.dsp.jit import Doubles, Floats, kernel
from rtacoustic.levels.input_faults import detect_input_faults
from rtacoustic.levels.weighting import WeightedPowers


class IntervalAccumulator:
    """Accumulates an interval's segments. Each array has one row per channel."""

    def __init__(self, start_s: float, dc_offsets: Floats) -> None:
        """Moments are taken about `dc_offsets`, which approximate the means."""
        self.start_s, self._dc_offsets = start_s, dc_offsets
        self.sample_count, channel_count = 0, len(dc_offsets)
        self.overload = np.zeros(channel_count, np.bool_)
        self.is_varying = np.zeros(channel_count, np.bool_)  # False for digital silence
        self.a_sums, self.c_sums, self.fast_maxima = np.zeros((3, channel_count))
        self._moment_sums = np.zeros((channel_count, 4))
        self._band_sums = self._band_sample_counts = np.zeros(())
        self._minimum, self._maximum = np.array(np.inf), np.array(-np.inf)

    def inspect_input(self, samples: Floats) -> None:
        """Update `overload` and `is_varying` from a segment's `samples` before equalisation."""
        faults = detect_input_faults(samples)
        self.overload |= faults.is_overloaded
        self.is_varying |= ~faults.is_constant

    def add_segment(
        self, samples: Floats, band_powers: Doubles, weighted: WeightedPowers | None
    ) -> None:
        """Add `samples`, (channels, samples), and their powers; unresolved bands are NaN."""
        sample_count = samples.shape[1]
        self.sample_count += sample_count
        _add_moments(samples, self._dc_offsets, self._moment_sums)
        self._minimum = np.minimum(self._minimum, samples.min(axis=1))
        self._maximum = np.maximum(self._maximum, samples.max(axis=1))
        is_resolved = ~np.isnan(band_powers)
        self._band_sums = self._band_sums + np.where(is_resolved, band_powers * sample_count, 0)
        self._band_sample_counts = self._band_sample_counts + is_resolved * sample_count
        if weighted:
            self.a_sums += weighted.a_sums
            self.c_sums += weighted.c_sums
            self.fast_maxima = np.maximum(self.fast_maxima, weighted.fast_maxima)

    def compute_central_moments(self) -> tuple[Doubles, Doubles]:
        """Return the second and fourth central moments."""
        mean, second, third, fourth = self._moment_sums.T / self.sample_count
        return second - mean**2, fourth - 4 * mean * third + 6 * mean**2 * second - 3 * mean**4

    def compute_peaks(self) -> Doubles:
        """Return the maximum absolute deviation from the mean."""
        mean = self._dc_offsets + self._moment_sums[:, 0] / self.sample_count
        peaks: Doubles = np.maximum(self._maximum - mean, mean - self._minimum)
        return peaks

    def compute_band_powers(self) -> Doubles:
        """Return mean squares, (channels, bands); 0 for a band that no segment resolved."""
        return self._band_sums / np.maximum(self._band_sample_counts, 1)


@kernel
def _add_moments(samples: Floats, dc_offsets: Floats, moment_sums: Doubles) -> None:
    """Add the sums of the first four powers of `samples` - `dc_offsets` to `moment_sums`."""
    for channel in range(samples.shape[0]):
        row, offset = samples[channel], np.float64(dc_offsets[channel])
        first = second = third = fourth = 0.0
        for k in range(row.shape[0]):
            value = row[k] - offset
            square = value * value
            first += value
            second += square
            third += square * value
            fourth += square * square
        for order, total in enumerate((first, second, third, fourth)):
            moment_sums[channel, order] += total
