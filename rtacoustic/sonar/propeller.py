"""Shaft rate and blade count from a DEMON spectrum.

Because its blades differ, a propeller modulates its noise at every harmonic of the shaft rate. The
blade-rate harmonic, whose order is the blade count, exceeds the adjacent harmonics.
"""

import math
from typing import NamedTuple

import numpy as np

from rtacoustic.dsp.jit import Doubles, Floats
from rtacoustic.sonar.demon import STEP_HZ
from rtacoustic.sonar.lines import find_lines, interpolate_peaks

_MIN_SHAFT_HZ, _MIN_REVOLUTION_COUNT = 0.7, 5
_MAX_BLADE_COUNT = 7
_DETECTION_PROMINENCE = 28.0  # never reached by noise alone
_HARMONIC_TOLERANCE = 0.002  # relative frequency error allowed for a harmonic
# Expected prominence at a harmonic with noise alone, and with a weak line.
_NOISE_PROMINENCE, _WEAK_LINE_PROMINENCE = 1.5, 12.0
# Prior probability of a line at the fundamental, at harmonics up to _MAX_BLADE_COUNT, and above.
_LINE_PRIORS = (0.8, 0.4, 0.1)
# Minimum log-odds margin of the best shaft rate over slower candidates, and over faster ones, which
# need fewer lines.
_MARGIN_OVER_SLOWER, _MARGIN_OVER_FASTER = 1.0, 3.5
_MIN_BLADE_LINE_RATIO = 1.3  # amplitude relative to the adjacent harmonics


class Modulation(NamedTuple):
    """The fundamental of an envelope modulation."""

    rate_hz: float
    blade_count: int | None  # if not None, `rate_hz` is the shaft rate


def estimate_modulation(power: Floats, prominence: Floats, duration_s: float) -> Modulation | None:
    """Estimate the fundamental of the most prominent line by harmonic comb matching.

    `power` and `prominence` are a DEMON spectrum of `duration_s` seconds. Returns None if no line
    is detected.
    """
    min_bin = max(_MIN_SHAFT_HZ, 2 / max(duration_s, 1)) / STEP_HZ  # resolution limit
    bins = find_lines(power, prominence, _DETECTION_PROMINENCE, flank_width=round(3 / STEP_HZ))
    bins = bins[bins >= min_bin + 1]
    if not len(bins):
        return None
    peak_bin = float(interpolate_peaks(power, bins[:1])[0])
    max_bin = min(max(3 * peak_bin, *bins[:8]) + 1, len(power) - 2)
    # The most prominent line may be a harmonic of a weak fundamental.
    candidates = [
        peak_bin / n for n in range(1, 2 * _MAX_BLADE_COUNT + 1) if peak_bin / n >= min_bin
    ]
    log_odds = [
        _compute_comb_log_odds(
            _sample_harmonics(prominence, fundamental_bin, int(max_bin / fundamental_bin))
        )
        for fundamental_bin in candidates
    ]
    best_index = int(np.argmax(log_odds))
    fundamental_bin, margins = candidates[best_index], log_odds[best_index] - np.array(log_odds)
    is_unambiguous = np.all(margins[:best_index] > _MARGIN_OVER_FASTER) and np.all(
        margins[best_index + 1 :] > _MARGIN_OVER_SLOWER
    )
    if not is_unambiguous or fundamental_bin * STEP_HZ * duration_s < _MIN_REVOLUTION_COUNT:
        return Modulation(peak_bin * STEP_HZ, None)
    return Modulation(
        fundamental_bin * STEP_HZ,
        _estimate_blade_count(power, prominence, fundamental_bin, peak_order=best_index + 1),
    )


def _sample_harmonics(values: Floats, fundamental_bin: float, harmonic_count: int) -> Doubles:
    """Return the maximum of `values` near each harmonic of `fundamental_bin`; 0 past the end."""
    positions = fundamental_bin * np.arange(1, harmonic_count + 1)
    search_ranges = zip(positions, 0.5 + _HARMONIC_TOLERANCE * positions, strict=True)
    return np.array(
        [
            values[math.ceil(centre - radius) : int(centre + radius) + 1].max(initial=0)
            for centre, radius in search_ranges
        ],
        float,
    )


def _compute_comb_log_odds(prominences: Doubles) -> float:
    """Return the log odds of a harmonic comb against noise.

    `prominences` are clipped so that one strong line cannot dominate.
    """
    priors = np.array(_LINE_PRIORS)[np.digitize(np.arange(len(prominences)), (1, _MAX_BLADE_COUNT))]
    likelihood_ratios = (
        np.exp(
            np.minimum(prominences, _DETECTION_PROMINENCE)
            * (1 / _NOISE_PROMINENCE - 1 / _WEAK_LINE_PROMINENCE)
        )
        * _NOISE_PROMINENCE
        / _WEAK_LINE_PROMINENCE
    )
    return float(np.log(1 - priors + priors * likelihood_ratios).sum())


def _estimate_blade_count(
    power: Floats, prominence: Floats, fundamental_bin: float, peak_order: int
) -> int | None:
    """Return the blade count: the lowest harmonic order that exceeds its neighbours, or None.

    If the strongest or the most prominent harmonic has a higher order, it must be a multiple.
    """
    # Index k of each array is harmonic k.
    prominences = np.append(1, _sample_harmonics(prominence, fundamental_bin, _MAX_BLADE_COUNT + 1))
    amplitudes = np.append(
        0, np.sqrt(_sample_harmonics(power, fundamental_bin, _MAX_BLADE_COUNT + 1))
    )
    min_amplitudes = (
        amplitudes * (1 - 1 / np.sqrt(prominences + 1e-9)) * (prominences > _DETECTION_PROMINENCE)
    )
    strongest_order = 2 + int(amplitudes[2:].argmax())
    candidates = [
        order
        for order in range(2, _MAX_BLADE_COUNT + 1)
        if min_amplitudes[order]
        > _MIN_BLADE_LINE_RATIO * max(amplitudes[order - 1], amplitudes[order + 1])
        and amplitudes[order] > amplitudes[strongest_order] / 2
        and (strongest_order < order or strongest_order % order == 0)
        and (peak_order < order or peak_order % order == 0)
    ]
    # Two blades are rare, and four or six unequal blades can give the same spectrum.
    return (
        None
        if not candidates or (candidates[0] == 2 and amplitudes[4:].max() > 0.7 * amplitudes[2])
        else candidates[0]
    )
