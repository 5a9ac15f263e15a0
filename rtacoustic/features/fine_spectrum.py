"""Features that STFT frames cannot resolve: tonal lines and fast amplitude modulation."""

import numpy as np
from scipy import fft

from rtacoustic.dsp.envelope import (
    compute_band_envelope,
    compute_modulation_spectrum,
    estimate_tonal_background,
)
from rtacoustic.dsp.jit import Doubles, Floats, Ints
from rtacoustic.features.framing import MAX_NYQUIST_FRACTION, FeatureGroups

_ENVELOPE_POINT_COUNT = 500
_MODULATION_EDGES = 2 ** np.arange(1, 8)  # cycles per window
_MODULATION_WIDTHS = np.diff(_MODULATION_EDGES, append=_ENVELOPE_POINT_COUNT // 2 + 1).astype(
    np.float32
)
_BACKGROUND_HALF_WIDTH = 32


class FineSpectrumExtractor:
    """Summary LOFAR and DEMON features from one FFT of the whole window."""

    def __init__(self, length: int) -> None:
        self._n_fft = fft.next_fast_len(length, real=True)
        self._bin_count = bin_count = int(MAX_NYQUIST_FRACTION * self._n_fft / 2)
        self._line_edges = _round_to_unique_bins(
            np.geomspace(min(16, bin_count / 16), bin_count, 9)
        )[:-1]
        self._line_widths = np.diff(self._line_edges, append=bin_count).astype(np.float32)
        self._low_edges = _round_to_unique_bins(np.geomspace(8, min(400, bin_count - 1), 16))
        self._octaves = [(bin_count >> shift + 1, bin_count >> shift) for shift in (3, 2, 1, 0)]

    def __call__(self, samples: Floats) -> FeatureGroups:
        spectrum = fft.rfft(samples, self._n_fft)
        power = np.square(np.abs(spectrum[: self._bin_count]))
        power *= np.float32(2 / (len(samples) * self._n_fft))  # fraction of the total power per bin
        power += np.float32(1e-6 / self._bin_count)
        prominence = power / estimate_tonal_background(power, _BACKGROUND_HALF_WIDTH)
        envelopes = np.array(
            [
                compute_band_envelope(spectrum, *octave, _ENVELOPE_POINT_COUNT)
                for octave in self._octaves
            ]
        )
        valid_count = max(-(-len(samples) * _ENVELOPE_POINT_COUNT // self._n_fft), 4)
        envelopes = envelopes[:, :valid_count] + np.float32(
            1e-7 * len(samples) * self._n_fft / valid_count
        )
        modulation = compute_modulation_spectrum(
            np.sqrt(envelopes), _ENVELOPE_POINT_COUNT
        ) * np.float32(valid_count / 4)
        modulation += np.float32(1e-4)
        mean_modulation = (
            np.add.reduceat(modulation, _MODULATION_EDGES, axis=1) / _MODULATION_WIDTHS
        )
        envelopes /= np.add.reduce(envelopes, axis=1, keepdims=True)
        return {
            "line_peak": np.log(np.maximum.reduceat(prominence, self._line_edges)),
            "line_power": np.log(
                np.add.reduceat(prominence * prominence, self._line_edges) / self._line_widths
            ),
            "low_band": np.log(np.add.reduceat(power[:401], self._low_edges)[:-1]),
            "beat": np.log(mean_modulation),
            "beat_peak": np.log(
                np.maximum.reduceat(modulation, _MODULATION_EDGES, axis=1) / mean_modulation
            )[:, 1:],
            "impulsiveness": np.log(np.add.reduce(envelopes * envelopes, axis=1) * valid_count),
        }


def _round_to_unique_bins(bins: Doubles) -> Ints:
    return np.unique(bins.round().astype(np.int64))
