"""Spectro-temporal modulation features from a 2-D Gabor filter bank on the spectrogram."""

from functools import cache

import numpy as np

from rtacoustic.dsp.jit import Floats, Ints, kernel
from rtacoustic.features.framing import (
    BAND_COUNT,
    FeatureGroups,
    FramedWindow,
    build_pooling_matrix,
)

# Each filter is (length, carrier cycles in that length); the first of each set is a low-pass.
_TEMPORAL_FILTERS = ((7, 0.0), (41, 1.5), (21, 1.5), (11, 1.5), (5, 1.5))
_SPECTRAL_FILTERS = ((7, 0.0), (25, 1.5), (13, 1.5), (7, 1.6), (5, 2.0))
_FRAME_STEP, _BAND_STEP = 4, 4
_REGION_COUNT = 3  # frequency regions after pooling


def compute_gabor_features(frames: FramedWindow) -> FeatureGroups:
    """Return Gabor magnitudes (filters, regions) of the log and fourth-root spectrograms.

    The logarithm emphasises low-level detail; the root emphasises high-level components, which are
    robust to noise.
    """
    fourth_root = np.sqrt(np.sqrt(frames.band_power))
    fourth_root *= fourth_root.size / np.add.reduce(fourth_root, axis=None)
    weights = np.sqrt(frames.weights[_FRAME_STEP // 2 :: _FRAME_STEP])
    weights /= np.add.reduce(weights)
    return {
        "ripple": _compute_filter_magnitudes(np.log(frames.band_power + np.float32(1e-6)), weights),
        "loud_ripple": _compute_filter_magnitudes(fourth_root, weights),
    }


def _compute_filter_magnitudes(spectrogram: Floats, weights: Floats) -> Floats:
    temporal_filters = _build_filter_matrix(len(spectrogram), _TEMPORAL_FILTERS, _FRAME_STEP)
    responses = (temporal_filters.T @ spectrogram) @ _build_filter_matrix(
        BAND_COUNT, _SPECTRAL_FILTERS, _BAND_STEP
    )
    position_count = BAND_COUNT // _BAND_STEP
    magnitudes = np.zeros(
        (len(_TEMPORAL_FILTERS), 2, len(_SPECTRAL_FILTERS) * position_count), np.float32
    )
    _sum_magnitudes(
        responses.reshape(2, len(_TEMPORAL_FILTERS), len(weights), 2, -1), weights, magnitudes
    )
    pooled = magnitudes.reshape(-1, position_count) @ build_pooling_matrix(
        position_count, _REGION_COUNT
    )
    result: Floats = np.log(pooled[_get_unique_filter_indices()] + np.float32(0.003))
    return result


@kernel
def _sum_magnitudes(responses: Floats, weights: Floats, magnitudes: Floats) -> None:
    """Accumulate over time the response magnitudes of each upward and downward filter.

    `responses` is (temporal cos/sin, rates, times, spectral cos/sin, columns), and `magnitudes` is
    (rates, directions, columns).
    """
    for rate in range(responses.shape[1]):
        rising, falling = magnitudes[rate, 0], magnitudes[rate, 1]
        for time in range(responses.shape[2]):
            cos_cos, cos_sin = responses[0, rate, time, 0], responses[0, rate, time, 1]
            sin_cos, sin_sin = responses[1, rate, time, 0], responses[1, rate, time, 1]
            weight = weights[time]
            for k in range(len(rising)):
                real, imaginary = cos_cos[k] + sin_sin[k], cos_sin[k] - sin_cos[k]
                rising[k] += weight * np.sqrt(real * real + imaginary * imaginary)
            for k in range(len(falling)):
                real, imaginary = cos_cos[k] - sin_sin[k], cos_sin[k] + sin_cos[k]
                falling[k] += weight * np.sqrt(real * real + imaginary * imaginary)


@cache
def _get_unique_filter_indices() -> Ints:
    """Return the flat (rate, direction, scale) indices of the non-redundant filters.

    A filter that is low-pass along either axis is the same in both directions.
    """
    rate, direction, scale = np.indices(
        (len(_TEMPORAL_FILTERS), 2, len(_SPECTRAL_FILTERS))
    ).reshape(3, -1)
    return np.flatnonzero((direction == 0) | (rate * scale > 0))


@cache
def _build_filter_matrix(
    input_count: int, filter_specs: tuple[tuple[int, float], ...], step: int
) -> Floats:
    """Return each filter at every `step`, (input_count, 2 * filters * positions).

    The cosine columns precede the sine columns.
    """
    centres = np.arange(step // 2, input_count, step)
    matrix = np.zeros((input_count, len(filter_specs), len(centres)), np.complex128)
    for index, (size, cycle_count) in enumerate(filter_specs):
        offsets, taper = np.arange(size) - size // 2, np.hanning(size + 2)[1:-1]
        taper /= taper.sum()
        taps = taper * np.exp(2j * np.pi * cycle_count * offsets / size)
        if cycle_count:
            taps -= taper * taps.sum()
        rows = np.clip(centres[:, None] + offsets, 0, input_count - 1)  # edge padding
        np.add.at(matrix[:, index], (rows, np.arange(len(centres))[:, None]), taps)
    flat = matrix.reshape(input_count, -1)
    return np.hstack([flat.real, flat.imag]).astype(np.float32)
