"""Sound texture features: statistics of band levels over frequency and time."""

from functools import cache

import numpy as np

from rtacoustic.dsp.envelope import compute_modulation_spectrum
from rtacoustic.dsp.jit import Floats
from rtacoustic.dsp.mel import build_dct_matrix
from rtacoustic.features.framing import (
    BAND_COUNT,
    FeatureGroups,
    FramedWindow,
    build_pooling_matrix,
    compute_mean_and_log_std,
    get_ones,
)

_DCT = np.ascontiguousarray(build_dct_matrix(20, BAND_COUNT).T)
_POWER_FLOOR = np.float32(1e-7)  # 70 dB below the window's peak
_MODULATION_EDGES = np.array([1, 2, 4, 6, 9, 14, 22, 36])  # bins of a 128-point FFT over frames
_LAGS = (1, 3, 9)  # frames
_WIDE_BAND_COUNT = 6
_BAND_PAIRS = np.triu_indices(_WIDE_BAND_COUNT, 1)


def compute_cepstral_statistics(frames: FramedWindow) -> FeatureGroups:
    """Return the mean and log std of the cepstra (plain and amplitude-weighted) and deltas."""
    cepstra = np.log(frames.band_power + _POWER_FLOOR) @ _DCT
    frame_count = len(cepstra)
    groups = {}
    groups["cepstrum_mean"], groups["cepstrum_spread"] = compute_mean_and_log_std(
        cepstra, get_ones(frame_count) / np.float32(frame_count)
    )
    groups["loud_mean"], groups["loud_spread"] = compute_mean_and_log_std(cepstra, frames.weights)
    deltas = cepstra[2:, :13] - cepstra[:-2, :13]
    groups["change_mean"], groups["change_spread"] = compute_mean_and_log_std(
        deltas, frames.weights[1:-1]
    )
    return groups


def compute_cepstral_trajectory(frames: FramedWindow) -> FeatureGroups:
    """Return the cepstra and deltas of six successive segments of equal cumulative weight.

    The segmentation makes them invariant to the sound's onset time and duration.
    """
    weights = np.sqrt(np.maximum(frames.weights - 0.02 * frames.weights.max(), 0))
    weights /= np.add.reduce(weights)
    cepstra = np.log(frames.band_power + 100 * _POWER_FLOOR) @ _DCT[:, :12]
    segment_count = 6
    positions = np.minimum(
        np.maximum((weights.cumsum() - weights / 2) * segment_count - 0.5, 0), segment_count - 1
    )
    segment_weights = np.maximum(
        1 - np.abs(positions - np.arange(segment_count, dtype=np.float32)[:, None]), 1e-6
    )
    segment_weights *= weights
    segment_weights /= (segment_weights @ get_ones(len(weights)))[:, None]
    return {
        "stage": (segment_weights - weights) @ cepstra,
        "stage_change": segment_weights[:, 1:-1] @ (cepstra[2:, :6] - cepstra[:-2, :6]),
    }


def compute_band_percentiles(frames: FramedWindow) -> FeatureGroups:
    """Return the 10th, 50th, 90th and 100th level percentiles per band, and their differences."""
    levels = np.log(build_pooling_matrix(BAND_COUNT, 12).T @ frames.band_power.T + _POWER_FLOOR)
    levels.sort(axis=1)
    frame_count = levels.shape[1]
    percentiles = levels[
        :, [frame_count // 10, frame_count // 2, frame_count * 9 // 10, frame_count - 1]
    ]
    return {"band_level": percentiles, "band_range": percentiles[:, 1:] - percentiles[:, :-1]}


def compute_band_dynamics(frames: FramedWindow) -> FeatureGroups:
    """Return modulation spectra, delta statistics and correlations of the wide-band levels."""
    power = build_pooling_matrix(BAND_COUNT, _WIDE_BAND_COUNT).T @ frames.band_power.T
    frame_count = power.shape[1]
    modulation = compute_modulation_spectrum(
        np.sqrt(power + _POWER_FLOOR), max(128, frame_count)
    ) * np.float32(frame_count / 4)
    levels = np.log(power + 10 * _POWER_FLOOR)
    difference_matrix, mean_matrix = _build_difference_matrices(frame_count)
    deltas = levels @ difference_matrix
    squares = deltas * deltas
    centred = levels - (levels @ get_ones(frame_count))[:, None] / frame_count
    gram_matrix = centred @ centred.T
    norms = np.sqrt(gram_matrix.diagonal()) + np.float32(1e-2)
    return {
        "rhythm": np.log(np.add.reduceat(modulation, _MODULATION_EDGES, axis=1) + np.float32(1e-4)),
        "step_size": np.log(np.abs(deltas) @ mean_matrix + np.float32(0.01)),
        "step_skew": np.arcsinh(
            (squares * deltas) @ mean_matrix / (squares @ mean_matrix + 1e-3) ** 1.5
        ),
        "onset": np.log(
            deltas.reshape(_WIDE_BAND_COUNT, len(_LAGS), frame_count).max(axis=2) + 0.1
        ),
        "together": (gram_matrix / (norms * norms[:, None]))[_BAND_PAIRS],
    }


@cache
def _build_difference_matrices(frame_count: int) -> tuple[Floats, Floats]:
    """Return the matrices that compute frame differences at each lag, and their mean per lag."""
    valid_masks = [np.arange(frame_count) >= lag for lag in _LAGS]
    lag_matrices = [
        (np.eye(frame_count) - np.eye(frame_count, k=lag)) * (np.arange(frame_count) >= lag)
        for lag in _LAGS
    ]
    mean_matrix = np.repeat(np.eye(len(_LAGS)), frame_count, axis=0)
    mean_matrix *= np.concatenate([mask / mask.sum() for mask in valid_masks])[:, None]
    return np.hstack(lag_matrices).astype(np.float32), mean_matrix.astype(np.float32)
