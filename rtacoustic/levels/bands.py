"""Mean-square values in decidecade bands, from FFTs of overlapping frames."""

import math

import numpy as np
from scipy import fft

from rtacoustic.dsp.frames import make_vorbis_ramp
from rtacoustic.dsp.jit import Doubles, Floats

MIN_BAND_HZ = {"water": 10.0, "air": 25.0}
_NOMINAL_MANTISSAS = (10, 12.5, 16, 20, 25, 31.5, 40, 50, 63, 80)  # ISO 266
_HALF_BAND_RATIO = 10 ** (1 / 20)
RELATIVE_BANDWIDTH = _HALF_BAND_RATIO - 1 / _HALF_BAND_RATIO  # fraction of the centre frequency


def compute_decidecade_centres_hz(min_hz: float, rate_hz: float) -> Doubles:
    """Return 1000 · 10^(n/10) Hz, from `min_hz` to the last band wholly below Nyquist."""
    first_band = math.ceil(10 * math.log10(min_hz / 1000) - 1e-9)
    last_band = math.floor(10 * math.log10(rate_hz / 2 / _HALF_BAND_RATIO / 1000))
    return 1000 * 10 ** (np.arange(first_band, last_band + 1) / 10)


def compute_edges_hz(centres_hz: Doubles) -> Doubles:
    """Return the edges of consecutive decidecade bands: one more than `centres_hz`."""
    return np.append(centres_hz / _HALF_BAND_RATIO, centres_hz[-1] * _HALF_BAND_RATIO)


def get_nominal_hz(centre_hz: float) -> float:
    """Return the frequency that names a decidecade band: 63 for the centre 63.096."""
    decade, index = divmod(round(10 * math.log10(centre_hz)), 10)
    return _NOMINAL_MANTISSAS[index] * 10.0 ** (decade - 1)


class BandMeter:
    """Measures band powers in frames of `length` samples, tapered over `ramp_length` per end.

    Frames that overlap by `ramp_length` weight every sample equally, so the measured energy of an
    impulse does not depend on its position.
    """

    def __init__(self, rate_hz: float, centres_hz: Doubles, length: int, ramp_length: int) -> None:
        self.length, self.ramp_length = length, ramp_length
        self._ramp = make_vorbis_ramp(ramp_length)
        self._n_fft = fft.next_fast_len(length, real=True)
        edges_hz = compute_edges_hz(centres_hz)
        edge_positions = edges_hz * self._n_fft / rate_hz + 0.5  # bin k covers [k, k + 1)
        self._edge_bins = np.minimum(edge_positions.astype(np.int64), self._n_fft // 2)
        self._edge_fractions = (
            edge_positions - self._edge_bins
        )  # part of each edge bin below the edge

    def measure_bands(self, overlap: Floats, samples: Floats, dc_offsets: Floats) -> Doubles:
        """Return mean squares, (channels, bands), of the frame `overlap` followed by `samples`.

        Both are (channels, samples); `dc_offsets` (channels,) is subtracted first.
        """
        frame = np.zeros((len(samples), self._n_fft), np.float32)
        overlap_length, length, ramp_length = overlap.shape[1], self.length, self.ramp_length
        np.subtract(overlap, dc_offsets[:, None], out=frame[:, :overlap_length])
        np.subtract(samples, dc_offsets[:, None], out=frame[:, overlap_length:length])
        frame[:, :ramp_length] *= self._ramp
        frame[:, length - ramp_length : length] *= self._ramp[::-1]
        components = fft.rfft(frame)[:, : self._edge_bins[-1] + 1].view(np.float32)
        np.square(components, out=components)
        bin_sums = np.add.reduceat(components, 2 * self._edge_bins, axis=1)[:, :-1]
        edge_power = components[:, 2 * self._edge_bins] + components[:, 2 * self._edge_bins + 1]
        power: Doubles = bin_sums + np.diff(edge_power * self._edge_fractions)
        mean_squares: Doubles = power * (2 / (self._n_fft * (length - ramp_length)))
        return mean_squares
