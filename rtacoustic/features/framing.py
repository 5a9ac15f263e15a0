"""STFT of a window into about 100 frames, at any sample rate and window length."""

from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import fft

from rtacoustic.dsp.features import FrameAnalyser
from rtacoustic.dsp.jit import Doubles, Floats
from rtacoustic.dsp.spectral import SLOPE
from rtacoustic.features.model_input import remove_dc

BAND_COUNT = 48
MAX_NYQUIST_FRACTION = 0.93  # above it, resamplers and codecs differ

_FRAME_COUNT = 96
_MIN_FRAME_COUNT = 12  # a shorter clip is zero-padded
_FRAME_FRACTION = 0.032  # frame length over window length
_MIN_BANDWIDTH_BINS = 1.2

FeatureGroups = dict[str, Floats]  # feature arrays by group name


class FramedWindow(NamedTuple):
    """A normalised window and its per-frame features."""

    samples: Floats  # (samples,) with zero mean and unit RMS
    band_power: Floats  # (frames, bands), normalised to a maximum of 1
    spectral: Floats  # (frames, 10) in the order of SPECTRAL_NAMES
    weights: Floats  # (frames,) proportional to amplitude; they sum to 1


class Framer:
    """Analyses frames of 3.2% of the window. `edges_hz` overrides the default band edges."""

    def __init__(self, rate_hz: int, length: int, edges_hz: Doubles | None = None) -> None:
        n_fft = max(fft.next_fast_len(round(_FRAME_FRACTION * length), real=True), 128)
        hop = max((length - n_fft) // (_FRAME_COUNT - 1), 1)
        if edges_hz is None:
            edges_hz = _compute_band_edges(MAX_NYQUIST_FRACTION * n_fft / 2) * rate_hz / n_fft
        self.analyser = FrameAnalyser(rate_hz, n_fft, hop, n_mfcc=1, edges_hz=edges_hz)
        self.hop_s = hop / rate_hz
        self._min_length = n_fft + (_MIN_FRAME_COUNT - 1) * hop
        # Scales at which arcsinh compression distributes each spectral feature evenly.
        bin_hz = rate_hz / n_fft
        self._spectral_scales = np.array([bin_hz, bin_hz, 1, 1, 1, 0.03, bin_hz, 0.01, 0.003, 1])
        self._spectral_scales[SLOPE] = 0.1 * n_fft**0.5 / rate_hz

    def __call__(self, samples: Floats) -> FramedWindow:
        samples, level_db = remove_dc(samples)
        samples *= np.float32(10 ** (-max(level_db, -300) / 20))
        if len(samples) < self._min_length:
            pad_length = self._min_length - len(samples)
            samples = np.pad(samples, (pad_length // 2, pad_length - pad_length // 2))
        frame_count = self.analyser.count_frames(len(samples))
        result = self.analyser.compute_features(
            samples[None], 0, frame_count, mel=True, spectral=True
        )
        band_power = result.mel[:, 0]
        band_power *= 1 / (band_power.max() + np.float32(1e-20))
        band_power += np.float32(1e-12)
        weights = np.sqrt(band_power @ get_ones(band_power.shape[1]))
        weights /= np.add.reduce(weights)
        return FramedWindow(samples, band_power, result.spectral[:, 0], weights)

    def compress_spectral_features(self, frames: FramedWindow) -> Floats:
        """Return the spectral features (frames, 10) with their heavy tails arcsinh-compressed."""
        return np.arcsinh(frames.spectral / self._spectral_scales.astype(np.float32))


def compute_mean_and_log_std(values: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """Return the weighted mean and log standard deviation of `values` (frames, columns)."""
    mean = np.asarray(weights @ values)
    return mean, np.asarray(0.5 * np.log(weights @ np.square(values - mean) + np.float32(1e-4)))


@cache
def get_ones(length: int) -> Floats:
    """Return a cached vector of ones; a product with it is several times faster than `sum`."""
    return np.ones(length, np.float32)


@cache
def build_pooling_matrix(input_count: int, pool_count: int) -> Floats:
    """Return overlapping triangular averaging weights, (input_count, pool_count)."""
    positions = np.clip(
        (np.arange(input_count) + 0.5) * pool_count / input_count - 0.5, 0, pool_count - 1
    )
    weights = np.maximum(1 - np.abs(positions[:, None] - np.arange(pool_count)), 0)
    matrix: Floats = (weights / weights.sum(axis=0)).astype(np.float32)
    return matrix


def _compute_band_edges(max_bin: float) -> Doubles:
    """Return band edges, in bins, whose spacing grows geometrically from the minimum width."""
    ratios = np.linspace(1, 1.3, 3001)[:, None]
    widths = _MIN_BANDWIDTH_BINS * ratios ** np.arange(BAND_COUNT + 1)
    edges = np.append(0, widths[np.abs(widths.sum(axis=1) - max_bin).argmin()].cumsum())
    scaled_edges: Doubles = edges * max_bin / edges[-1]
    return scaled_edges
