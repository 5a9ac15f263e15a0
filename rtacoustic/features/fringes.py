"""Range features from the multipath interference fringes of a shallow-water spectrum."""

import numpy as np
from scipy import fft
lazy from scipy import sparse

from rtacoustic.dsp.frames import extract_tapered_frames, make_hann_window, make_vorbis_ramp
from rtacoustic.dsp.jit import Doubles, Floats
from rtacoustic.features.background import compute_moving_average, estimate_background
from rtacoustic.features.base import WindowFeatures
from rtacoustic.features.framing import FeatureGroups

FrequencyBand = tuple[float, float]

_MIN_HZ, _MAX_RATE_FRACTION, _MAX_HZ = 10.0, 0.46, 20_000.0
_MIN_STEP_HZ, _RELATIVE_STEP = 1.0, 0.003  # the grid step is the maximum of these and two bins
_BACKGROUND_HALF_WIDTH = 20
_MIN_LOG_RATIO, _MAX_LOG_RATIO = -3.0, 1.5  # log(power / background); higher is a source tonal
_SEGMENT_LENGTH = 128  # grid points per FFT that measures the fringe spacing
_NOISE_WINDOW_COUNT, _MIN_POWER_RATIO, _BAND_MARGIN = 40, 1.3, 1.15
_RELATIVE_FLOOR = 1e-9  # power floor relative to the spectral peak


class FringeFeatures(WindowFeatures):
    """The background-normalised log spectrum, and its fringe spacing in each segment.

    Both are invariant to the source level and spectral envelope. The spacing varies slowly with
    range and water depth, whereas the fringe pattern varies quickly. `band_hz` restricts the
    features to that frequency band.
    """

    version = 1
    model_kinds = ("ranger",)

    def __init__(self, rate_hz: int, length: int, band_hz: FrequencyBand | None = None) -> None:
        super().__init__(rate_hz, length)
        self.band_hz = band_hz
        self._n_fft = fft.next_fast_len(length, real=True)
        step_hz = max(_MIN_STEP_HZ, 2 * rate_hz / length)
        edges_hz = [_MIN_HZ]
        while edges_hz[-1] < min(_MAX_RATE_FRACTION * rate_hz, _MAX_HZ):
            edges_hz.append(edges_hz[-1] + max(step_hz, _RELATIVE_STEP * edges_hz[-1]))
        full_grid_hz = np.array(edges_hz[1:-1])
        self._band_slice = slice(*np.searchsorted(full_grid_hz, band_hz or (0, np.inf)).tolist())
        self.grid_hz = full_grid_hz[self._band_slice]
        self._filter_bank = _build_filter_bank(
            np.array(edges_hz), fft.rfftfreq(self._n_fft, 1 / rate_hz)
        )
        self._ramp = make_vorbis_ramp(length // 10)
        self._taper = make_hann_window(_SEGMENT_LENGTH) * np.float32(
            2 / np.sqrt(0.375 * _SEGMENT_LENGTH)
        )

    def compute_groups(self, samples: Floats) -> FeatureGroups:
        frame = samples - samples.mean()
        ramp_length = min(len(self._ramp), len(frame) // 2)
        frame[:ramp_length] *= self._ramp[:ramp_length]
        frame[len(frame) - ramp_length :] *= self._ramp[:ramp_length][::-1]
        frame /= np.abs(frame).max() + np.float32(1e-30)
        power = self._filter_bank @ np.square(np.abs(fft.rfft(frame, self._n_fft)))
        power += np.float32(_RELATIVE_FLOOR * power.max() + 1e-20)
        return self._compute_pattern_groups(
            np.log(power / estimate_background(power, _BACKGROUND_HALF_WIDTH))[self._band_slice]
        )

    def get_patterns(self, features: Floats) -> Floats:
        """Return the fringe patterns, (rows, grid), contained in `features` (rows, features)."""
        return features[:, : len(self.grid_hz)]

    def compute_from_patterns(self, patterns: Floats) -> Floats:
        """Return the features, (rows, features), of possibly augmented `patterns` (rows, grid)."""
        return np.hstack(
            [
                group.reshape(len(patterns), -1)
                for group in self._compute_pattern_groups(patterns).values()
            ]
        )

    def generate_noise_patterns(self, window_count: int) -> Floats:
        """Return the fringe patterns, (window_count, grid), of white noise."""
        rng = np.random.default_rng(0)
        noise_windows = (rng.standard_normal(self.length, np.float32) for _ in range(window_count))
        return self.get_patterns(np.array([self(noise) for noise in noise_windows]))

    def restrict_band(self, features: Floats) -> tuple[FringeFeatures, Floats]:
        """Restrict the set to the band in which `features` (rows, features) differ from noise.

        Returns the restricted set and the rows converted to it.
        """
        patterns, noise_patterns = (
            self.get_patterns(features),
            self.generate_noise_patterns(_NOISE_WINDOW_COUNT),
        )
        signal_power, noise_power = (
            compute_moving_average(np.asarray(np.square(rows).mean(axis=0)), _BACKGROUND_HALF_WIDTH)
            for rows in (patterns, noise_patterns)
        )
        active_hz = self.grid_hz[signal_power > _MIN_POWER_RATIO * noise_power]
        if len(active_hz) < _BACKGROUND_HALF_WIDTH:
            return self, features
        band_hz = (float(active_hz[0]) / _BAND_MARGIN, float(active_hz[-1]) * _BAND_MARGIN)
        restricted = FringeFeatures(self.rate_hz, self.length, band_hz)
        return restricted, restricted.compute_from_patterns(patterns[:, restricted._band_slice])

    def _compute_pattern_groups(self, pattern: Floats) -> FeatureGroups:
        pattern = np.clip(pattern, _MIN_LOG_RATIO, _MAX_LOG_RATIO)
        padded = np.zeros((*pattern.shape[:-1], pattern.shape[-1] + _SEGMENT_LENGTH), np.float32)
        padded[..., _SEGMENT_LENGTH // 4 : -3 * _SEGMENT_LENGTH // 4] = pattern
        segments = extract_tapered_frames(padded, self._taper, _SEGMENT_LENGTH // 2)
        spacing = np.abs(fft.rfft(segments))[..., 1:]
        return {"fringe": pattern, "spacing": spacing - np.float32(1)}


def _build_filter_bank(edges_hz: Doubles, bins_hz: Doubles) -> sparse.csr_array:
    """Return unit-sum triangular filters centred on the inner edges, (edges - 2, bins)."""
    bins = np.flatnonzero((bins_hz > edges_hz[0]) & (bins_hz < edges_hz[-1]))
    fractions, lower_edges = np.modf(np.interp(bins_hz[bins], edges_hz, np.arange(len(edges_hz))))
    rows, weights = (
        np.append(lower_edges, lower_edges + 1).astype(np.int64),
        np.append(1 - fractions, fractions),
    )
    weights /= np.bincount(rows, weights)[rows] + 1e-12
    shape = (len(edges_hz), len(bins_hz))
    return sparse.csr_array((weights.astype(np.float32), (rows, np.tile(bins, 2))), shape)[1:-1]
