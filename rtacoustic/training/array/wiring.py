"""Channel order and polarity estimation from GCC-PHAT functions that assume no geometry."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import fft
from scipy.optimize import linear_sum_assignment

from rtacoustic.array.geometry import Geometry
from rtacoustic.dsp.frames import extract_tapered_frames, make_hann_window
from rtacoustic.dsp.jit import Doubles, Floats, Ints
from rtacoustic.training.array.geometry_fit import SurveySource, rotate_positions_m

_FRAME_S = 0.016
_MAX_CHANNEL_DELAY_S = 0.001  # between channels, in addition to the acoustic delay
_UPSAMPLING_FACTOR = 8  # correlation points per sample
_MAX_FRAME_COUNT = 200
_ROTATIONS_DEG = np.arange(-180, 180, 5)
_REORDER_COST_RATIO = 0.7  # another order must cost less than this fraction of the configured one


def compute_onset_gcc_phat(
    samples: Floats, rate_hz: int, geometry: Geometry, band_hz: tuple[float, float]
) -> tuple[Doubles, Doubles]:
    """Return the signed, onset-weighted GCC-PHAT (pairs, lags) and its lags in seconds.

    `samples` has shape (n, channels).
    """
    max_lag_s = 1.5 * geometry.max_delay_s + _MAX_CHANNEL_DELAY_S
    fft_size = 1 << math.ceil(math.log2(max(_FRAME_S, 3 * max_lag_s) * rate_hz))
    padded = np.pad((samples - samples.mean(axis=0)).T, ((0, 0), (fft_size, fft_size)))
    spectra = fft.rfft(extract_tapered_frames(padded, make_hann_window(fft_size), fft_size // 4))
    bins_hz = fft.rfftfreq(fft_size, 1 / rate_hz)
    spectra *= (bins_hz >= band_hz[0]) & (bins_hz <= band_hz[1])
    powers = (np.abs(spectra).astype(float) ** 2).mean(axis=0)
    # Onset bins are dominated by the direct path.
    onset_weights = np.maximum(powers[2:] - 4 * powers[:-2], 0) / (powers[2:] + 1e-30)
    weights = onset_weights * powers[2:] / (powers[2:] + 10 * np.median(powers, axis=0) + 1e-30)
    frame_indices = np.argsort(weights.sum(axis=1))[-_MAX_FRAME_COUNT:]
    weights = weights[frame_indices] * weights[frame_indices].sum(axis=1, keepdims=True) ** 2
    phases = spectra[:, frame_indices + 2] / (np.abs(spectra[:, frame_indices + 2]) + 1e-30)
    weighted_phases = (phases * np.sqrt(weights / (weights.sum() or 1.0))).transpose(2, 0, 1)
    first, second = geometry.pairs.T
    cross_spectra = (weighted_phases.conj() @ weighted_phases.mT)[:, first, second]
    max_lag = round(max_lag_s * rate_hz * _UPSAMPLING_FACTOR)
    lags = np.arange(-max_lag, max_lag + 1)
    correlations = np.array(
        [fft.irfft(pair, fft_size * _UPSAMPLING_FACTOR)[lags] for pair in cross_spectra.T]
    )
    return correlations * (fft_size * _UPSAMPLING_FACTOR / 2), lags / (rate_hz * _UPSAMPLING_FACTOR)


def estimate_polarities(
    correlations_by_recording: Sequence[Doubles], geometry: Geometry
) -> Doubles:
    """Return 1 or -1 per channel. The majority, or on a tie the first channel, is positive."""
    peak_asymmetry = sum(
        correlations.max(axis=1) + correlations.min(axis=1)
        for correlations in correlations_by_recording
    )
    agreement = np.zeros((geometry.sensor_count, geometry.sensor_count))
    agreement[tuple(geometry.pairs.T)] = peak_asymmetry
    signs = np.where(np.linalg.eigh(agreement + agreement.T)[1][:, -1] < 0, -1.0, 1.0)
    return np.asarray(signs * (np.sign(signs.sum()) or signs[0]))


def estimate_peak_arrivals_s(
    correlations: Doubles, lags_s: Doubles, polarities: Doubles, geometry: Geometry
) -> Doubles:
    """Return zero-mean arrival times (sensors,): the median over the pairs' GCC peak TDOAs."""
    first, second = geometry.pairs.T
    delays_s = np.zeros((geometry.sensor_count, geometry.sensor_count))
    corrected = correlations * (polarities[first] * polarities[second])[:, None]
    delays_s[first, second] = lags_s[corrected.argmax(axis=1)]
    arrivals_by_reference_s = delays_s - delays_s.T
    arrivals_by_reference_s -= arrivals_by_reference_s.mean(axis=1, keepdims=True)
    arrivals_s = np.median(arrivals_by_reference_s, axis=0)
    return np.asarray(arrivals_s - arrivals_s.mean())


def estimate_channel_order(
    paths_m: Doubles, sources: Sequence[SurveySource], geometry: Geometry
) -> tuple[Ints, float]:
    """Return the channel wired to each sensor position, and the array's rotation in degrees.

    `paths_m` has shape (recordings, channels). If a rotation and a permutation fit equally well, as
    for a square array, the smaller rotation is chosen.
    """
    configured_order = np.arange(geometry.sensor_count)
    candidates: list[tuple[float, int, Ints, float]] = []
    for rotation_deg in _ROTATIONS_DEG.tolist():
        rotated = replace(geometry, positions_m=rotate_positions_m(geometry, rotation_deg))
        residuals_m = (
            paths_m[:, :, None]
            - np.array([source.compute_paths_m(rotated) for source in sources])[:, None]
        )
        offsets_m = np.median(residuals_m, axis=0)
        # A direction-independent residual may be a channel delay, so it has a lower weight.
        costs_m = np.abs(residuals_m - offsets_m).mean(axis=0) + 0.2 * np.abs(offsets_m)
        _, order = linear_sum_assignment(costs_m.T)
        for channels, cost_factor in ((order, 1.0), (configured_order, _REORDER_COST_RATIO)):
            cost_m = (
                cost_factor * costs_m[channels, configured_order].mean()
                + 0.002 * geometry.aperture_m
            )
            candidates.append(
                (cost_m * (1 + abs(rotation_deg) / 30), len(candidates), channels, rotation_deg)
            )
    return min(candidates)[2:]
