"""Removal of detected pulses from audio, by spectral clipping."""

import math

import numpy as np
from scipy import fft
from scipy.ndimage import uniform_filter1d

from rtacoustic.dsp.jit import Complexes, Doubles, Floats

_SMOOTHING_BIN_COUNT = 9
_MIN_EXCESS_RATIO = 3.0  # in power
_MAX_REUSE_COUNT = 64  # of one reference spectrum
_MAX_SEGMENT_COUNT = 12  # of a pulse and its reverberation
_MIN_REVERBERANT_BIN_FRACTION = 0.1


class Declicker:
    """Lowers a pulse's spectrum to that of the segment before it, wherever it is far above.

    Unlike blanking, this leaves no hole in a tone or a whistle that sounds at the same time.
    """

    def __init__(self, guard_length: int, max_delay_length: int) -> None:
        self._length = 4 * guard_length + 2 * max_delay_length
        self._hop = self._length - 2 * guard_length  # the tapers' flat parts abut
        # In samples from a pulse's peak: what is read before it, and changed before and after it.
        self.history_length, self.lead_length = 3 * self._length // 2, self._length // 2
        self.tail_length = self.lead_length + (_MAX_SEGMENT_COUNT - 1) * self._hop
        distances = np.minimum(np.arange(self._length), np.arange(self._length)[::-1])
        phases = np.minimum((distances + 0.5) / guard_length, 1)
        self._taper = (0.5 - 0.5 * np.cos(np.pi * phases)).astype(np.float32)
        self._n_fft = fft.next_fast_len(self._length, real=True)
        self.reset_state()

    def reset_state(self) -> None:
        self._previous_sample, self._reuse_count = -math.inf, 0

    def remove_pulse(self, samples: Floats, column: int, sample: int, max_lag: float) -> None:
        """Remove, in place, the pulse that peaks at `column` of `samples` (channels, samples).

        `sample` is that column's index in the stream. Reverberation is followed while it decays,
        for at most `max_lag` samples.
        """
        start = column - self.lead_length
        # In a buzz the segment before holds a residue, which would grow from click to click.
        is_crowded = sample - self._previous_sample < 2 * self._length
        if is_crowded and self._reuse_count < _MAX_REUSE_COUNT:
            self._reuse_count += 1
        else:
            _, self._reference_powers = self._analyse_segment(samples, start - self._length)
            self._reuse_count = 0
        self._previous_sample, first_power = sample, math.inf
        for lag in range(0, int(min(_MAX_SEGMENT_COUNT * self._hop, max_lag)), self._hop):
            spectra, powers = self._analyse_segment(samples, start + lag)
            ratios = self._reference_powers / powers
            is_excess = ratios < 1 / _MIN_EXCESS_RATIO
            power = float(powers[is_excess].sum())
            if lag and (power > first_power or is_excess.mean() < _MIN_REVERBERANT_BIN_FRACTION):
                break
            first_power = first_power if lag else power
            fractions = np.where(is_excess, 1 - np.sqrt(ratios), 0).astype(np.float32)
            excess = fft.irfft(spectra * fractions, self._n_fft)
            samples[:, start + lag : start + lag + self._length] -= excess[:, : self._length]

    def _analyse_segment(self, samples: Floats, start: int) -> tuple[Complexes, Doubles]:
        """Return the spectra and the smoothed powers, both (channels, bins)."""
        segment = samples[:, start : start + self._length]
        segment = (segment - segment.mean(axis=1, keepdims=True)) * self._taper
        spectra = fft.rfft(segment, self._n_fft)
        powers = spectra.real.astype(np.float64) ** 2 + spectra.imag**2
        return spectra, uniform_filter1d(powers, _SMOOTHING_BIN_COUNT).clip(1e-36)
