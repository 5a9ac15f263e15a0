"""Detection and interpolation of spectral lines. Prominence is power over background."""

import math

import numpy as np

from rtacoustic.dsp.jit import Doubles, Floats, Ints

_LOBE_HALF_WIDTH = 3  # bins in a line's main lobe, on each side
_MAX_CANDIDATE_COUNT = 256


def compute_detection_threshold(average_count: float, false_alarm_probability: float) -> float:
    """Return the detection threshold for a mean of `average_count` noise powers.

    It is relative to the expected noise power, and is the Chernoff bound: the root x of
    average_count · (x − 1 − ln x) = −ln false_alarm_probability.
    """
    threshold = 2.0
    for _ in range(20):
        threshold = 1 + math.log(threshold) - math.log(false_alarm_probability) / average_count
    return threshold


def find_lines(power: Floats, prominence: Floats, min_prominence: float, flank_width: int) -> Ints:
    """Return the bins of peaks above `min_prominence`, by decreasing prominence.

    A peak must also exceed, by that ratio, the median of the `flank_width` bins on each side
    separately. This rejects band edges and broad ripples.
    """
    bins = (
        np.flatnonzero(prominence[_LOBE_HALF_WIDTH:-_LOBE_HALF_WIDTH] > min_prominence)
        + _LOBE_HALF_WIDTH
    )
    bins = bins[
        power[bins]
        >= power[bins[:, None] + np.arange(-_LOBE_HALF_WIDTH, _LOBE_HALF_WIDTH + 1)].max(axis=1)
    ]
    bins = bins[np.argsort(-prominence[bins], kind="stable")[:_MAX_CANDIDATE_COUNT]]
    flank_offsets = np.multiply.outer(
        (-1, 1), np.arange(_LOBE_HALF_WIDTH, _LOBE_HALF_WIDTH + flank_width)
    )
    flank_bins = np.minimum(np.abs(bins[:, None, None] + flank_offsets), len(power) - 1)
    line_bins: Ints = bins[
        power[bins] > min_prominence * np.median(power[flank_bins], axis=2).max(axis=1)
    ]
    return line_bins


def interpolate_peaks(power: Floats, bins: Ints) -> Doubles:
    """Return each peak's fractional bin, by parabolic interpolation of the log power."""
    left, centre, right = np.log(power[bins + np.arange(-1, 2)[:, None]], dtype=np.float64)
    shift = 0.5 * (right - left) / np.maximum(2 * centre - left - right, 1e-9)
    positions: Doubles = bins + np.clip(shift, -0.5, 0.5)
    return positions
