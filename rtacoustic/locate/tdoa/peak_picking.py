"""Steered response power (SRP) and peak picking, jointly over the correlations of all pairs.

`correlations` is (pairs, lags) with lag 0 in the middle. `arrival_lags` is (candidates, sensors):
each sensor's arrival time in lags.
"""

import numpy as np

from rtacoustic.dsp.jit import Floats, Ints, kernel


def maximize_pair_sum(
    correlations: Floats, arrival_lags: Ints, lag_tolerance: int
) -> tuple[Ints, Floats]:
    """Move each arrival by up to `lag_tolerance` to maximise the correlation summed over pairs.

    Return the refined lags (candidates, sensors) and their sums (candidates,).
    """
    refined_lags, heights = np.empty_like(arrival_lags), np.empty(len(arrival_lags), np.float32)
    _run_coordinate_ascent(correlations, lag_tolerance, arrival_lags, refined_lags, heights)
    return refined_lags, heights


def interpolate_peak_heights(
    correlations: Floats, pairs: Ints, arrival_lags: Ints, radians_per_lag: float
) -> Floats:
    """Return each candidate's correlation sum at its sub-lag maximum; shape (candidates,).

    Correlations are interpolated as sinusoids whose phase advances by `radians_per_lag`.
    """
    first, second = pairs.T
    pair_indices, lag_indices = (
        np.arange(len(pairs)),
        correlations.shape[1] // 2 + np.diff(arrival_lags[:, pairs])[..., 0],
    )
    quadrature = (
        correlations[pair_indices, lag_indices + 1] - correlations[pair_indices, lag_indices - 1]
    ) / (2 * np.sin(radians_per_lag))
    analytic = correlations[pair_indices, lag_indices] + 1j * quadrature
    # Shift each sensor by the mean phase of its pairs, limited to one lag.
    incidence = np.eye(arrival_lags.shape[1])[second] - np.eye(arrival_lags.shape[1])[first]
    phase_shifts = np.clip(
        np.angle(analytic) @ incidence / arrival_lags.shape[1], -radians_per_lag, radians_per_lag
    )
    return np.asarray(
        (analytic * np.exp(-1j * phase_shifts @ incidence.T)).real.sum(axis=1), np.float32
    )


@kernel
def compute_srp(
    correlations: Floats,
    lag_tolerance: int,
    pairs: Ints,
    arrival_lags: Ints,
    prior_weights: Floats,
    dilated: Floats,
    scores: Floats,
) -> None:
    """Write the SRP-PHAT of each grid point, times `prior_weights`, to `scores` (points,).

    The SRP is the sum over pairs of the maximum correlation within `lag_tolerance` of the point's
    TDOA. `arrival_lags` is (points, sensors), and `dilated` is a work array shaped like
    `correlations`.
    """
    lag_count = correlations.shape[1]
    for pair in range(pairs.shape[0]):
        maxima = dilated[pair, lag_tolerance : lag_count - lag_tolerance]
        for shift in range(2 * lag_tolerance + 1):
            shifted = correlations[pair, shift:]
            for lag in range(maxima.shape[0]):
                maxima[lag] = (
                    shifted[lag] if shift == 0 or shifted[lag] > maxima[lag] else maxima[lag]
                )
    for point in range(arrival_lags.shape[0]):
        srp = np.float32(0)
        for pair in range(pairs.shape[0]):
            first, second = np.uint64(pairs[pair, 0]), np.uint64(pairs[pair, 1])
            lag = arrival_lags[point, second] - arrival_lags[point, first] + lag_count // 2
            srp += dilated[pair, np.uint64(lag)]
        scores[point] = srp * prior_weights[point]


@kernel
def select_peaks(
    scores: Floats, arrival_lags: Ints, min_separation: int, min_fraction: float, peak_indices: Ints
) -> int:
    """Select peaks by non-maximum suppression; fill `peak_indices` and return their count.

    Peaks are in descending order of score. Each exceeds `min_fraction` of the maximum, and differs
    from the others by more than `min_separation` lags in at least one TDOA.
    """
    max_score, remaining_count, remaining = np.float32(0), 0, np.empty(scores.shape[0], np.int64)
    for point in range(scores.shape[0]):
        max_score = max(max_score, scores[point])
    for point in range(scores.shape[0]):
        remaining[remaining_count] = point
        remaining_count += 1 if scores[point] > min_fraction * max_score else 0
    for peak_count in range(peak_indices.shape[0]):
        if remaining_count == 0:
            return peak_count
        best, kept_count = remaining[0], 0
        for k in range(remaining_count):
            best = remaining[k] if scores[remaining[k]] > scores[best] else best
        peak_indices[peak_count] = best
        for k in range(remaining_count):
            point = remaining[kept_count] = remaining[k]
            min_difference = max_difference = arrival_lags[point, 0] - arrival_lags[best, 0]
            for m in range(1, arrival_lags.shape[1]):
                min_difference = min(min_difference, arrival_lags[point, m] - arrival_lags[best, m])
                max_difference = max(max_difference, arrival_lags[point, m] - arrival_lags[best, m])
            kept_count += 1 if max_difference - min_difference > min_separation else 0
        remaining_count = kept_count
    return int(peak_indices.shape[0])


@kernel
def _sum_sensor_correlations(
    correlations: Floats,
    arrival_lags: Ints,
    m: int,
    arrival_lag: int,
    assigned_count: int,
    anchor: int,
) -> float:
    """Return the sum of sensor `m`'s correlations with other sensors if it has `arrival_lag`.

    The others are the `assigned_count` sensors from `anchor` onward, cyclically. Here
    `arrival_lags` is (sensors,).
    """
    sensor_count, zero_index = arrival_lags.shape[0], correlations.shape[1] // 2
    correlation_sum = 0.0
    for other in range(anchor, anchor + assigned_count):
        n = other - sensor_count if other >= sensor_count else other
        if n != m:
            i, j = min(m, n), max(m, n)
            lag = arrival_lag - arrival_lags[n] if n < m else arrival_lags[n] - arrival_lag
            correlation_sum += correlations[
                i * (2 * sensor_count - i - 3) // 2 + j - 1, zero_index + lag
            ]
    return correlation_sum


@kernel
def _run_coordinate_ascent(
    correlations: Floats,
    lag_tolerance: int,
    arrival_lags: Ints,
    refined_lags: Ints,
    heights: Floats,
) -> None:
    """Maximise each candidate's correlation sum by coordinate ascent over the sensors.

    Starting at an anchor sensor, the first pass assigns each sensor its best lag given the
    preceding ones, and the second revisits each given all others. Arrays with few sensors try every
    anchor, because one echo can corrupt a pair.
    """
    sensor_count = arrival_lags.shape[1]
    trial_lags = np.empty(sensor_count, np.int64)
    for k in range(arrival_lags.shape[0]):
        heights[k] = -np.inf
        for anchor in range(max(1, min(sensor_count, 24 // sensor_count, 4 * lag_tolerance))):
            trial_lags[anchor] = arrival_lags[k, anchor]
            for iteration in range(1, 2 * sensor_count):
                m, best_sum = (anchor + iteration) % sensor_count, -np.inf
                for arrival_lag in range(
                    arrival_lags[k, m] - lag_tolerance, arrival_lags[k, m] + lag_tolerance + 1
                ):
                    correlation_sum = _sum_sensor_correlations(
                        correlations,
                        trial_lags,
                        m,
                        arrival_lag,
                        min(iteration, sensor_count),
                        anchor,
                    )
                    if correlation_sum > best_sum:
                        best_sum, trial_lags[m] = correlation_sum, arrival_lag
            height = 0.0
            for m in range(sensor_count):
                height += (
                    _sum_sensor_correlations(
                        correlations, trial_lags, m, trial_lags[m], sensor_count, anchor
                    )
                    / 2
                )
            if height > heights[k]:
                heights[k] = height
                for m in range(sensor_count):
                    refined_lags[k, m] = trial_lags[m]
