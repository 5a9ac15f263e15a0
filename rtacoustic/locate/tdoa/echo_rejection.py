"""Echo rejection: separates a wide array's direct-path correlation peaks from reflections.

Far from a sensor a reflection can be louder than the direct path, and a mix of direct and reflected
arrivals then has the highest SRP. Two cues resolve this: no arrival precedes the direct path, and
only the true position also predicts the peaks of its image source in the floor, the ceiling or the
water surface.
"""

import math

import numpy as np
from numpy.typing import NDArray

from rtacoustic.array.geometry import Geometry
from rtacoustic.array.region import Region
from rtacoustic.dsp.jit import Doubles, Floats, Ints, kernel
from rtacoustic.locate.parameters import ECHO

_DAMPING = 0.01  # limits position updates along poorly conditioned directions


class DirectPathScorer:
    """A logistic model of whether a candidate's arrival lags are all direct paths."""

    @staticmethod
    def supports_geometry(geometry: Geometry) -> bool:
        """Return True for few, widely spaced sensors.

        Closely spaced sensors receive the same echo, and with many sensors echoes average out.
        """
        return (
            geometry.max_delay_s > ECHO.min_delay_s
            and 3 <= geometry.sensor_count <= ECHO.max_sensor_count
        )

    def __init__(
        self, geometry: Geometry, step_m: float, lag_tolerance: int, region: Region | None
    ) -> None:
        """`step_m` is the path length of one correlation lag; `lag_tolerance` is in lags."""
        self._geometry, self._step_m = geometry, step_m
        self._max_residual = 0.4 * lag_tolerance + 1
        self._fixed_axes = np.zeros(3, bool) if region is None else ~region.free_axes

    def score_candidates(
        self,
        correlations: Floats,
        positions_m: Doubles,
        arrival_lags: Ints,
        in_region: NDArray[np.bool_],
    ) -> tuple[Doubles, Doubles]:
        """Return each candidate's direct-path log odds, up to a constant, and refined position.

        `correlations` is (pairs, lags) and `arrival_lags` is (candidates, sensors). `positions_m`
        (candidates, 3) are initial estimates; those marked `in_region` stay in the region's plane.
        """
        geometry, pairs = self._geometry, self._geometry.pairs
        correlations = correlations / np.float32(correlations.std() + 1e-30)
        positions_m, residuals = self._refine_positions(positions_m, arrival_lags, in_region)
        lag_indices = (
            correlations.shape[1] // 2 + arrival_lags[:, pairs[:, 1]] - arrival_lags[:, pairs[:, 0]]
        )
        direct_scores = correlations[np.arange(len(pairs)), lag_indices].sum(axis=1) / math.sqrt(
            len(pairs)
        )
        reflection_scores, precursor_scores = np.empty(len(lag_indices)), np.empty(len(lag_indices))
        _score_reflections(
            correlations,
            pairs,
            geometry.positions_m,
            self._step_m,
            positions_m,
            arrival_lags,
            reflection_scores,
        )
        _score_precursors(
            correlations, pairs, lag_indices, geometry.sensor_count, self._step_m, precursor_scores
        )
        log_odds = (
            ECHO.direct_weight * direct_scores
            + ECHO.log_direct_weight * np.log(np.maximum(direct_scores, 1))
            + ECHO.reflection_weight
            * np.maximum(reflection_scores / math.sqrt(3 * len(pairs)) - ECHO.null_reflection_z, 0)
            + ECHO.precursor_weight * precursor_scores
            + ECHO.in_region_weight * in_region
            + ECHO.residual_weight * np.minimum(residuals / self._max_residual, 1)
        )
        return log_odds, positions_m

    def _refine_positions(
        self, positions_m: Doubles, arrival_lags: Ints, in_region: NDArray[np.bool_]
    ) -> tuple[Doubles, Doubles]:
        """Take one damped Gauss-Newton step; return the positions and RMS residuals in lags."""
        geometry = self._geometry
        residuals_m = (
            arrival_lags * self._step_m - geometry.compute_path_differences_m(positions_m)
        )[..., None]
        jacobian = geometry.compute_path_jacobian(positions_m) * ~(
            in_region[:, None, None] & self._fixed_axes
        )
        updates_m = np.linalg.solve(
            jacobian.mT @ jacobian + _DAMPING * np.eye(3), jacobian.mT @ residuals_m
        )
        residuals_m -= jacobian @ updates_m
        return positions_m + updates_m[..., 0], residuals_m[..., 0].std(axis=1) / self._step_m


@kernel
def _score_precursors(
    correlations: Floats,
    pairs: Ints,
    lag_indices: Ints,
    sensor_count: int,
    step_m: float,
    scores: Doubles,
) -> None:
    """Write each candidate's strongest earlier arrival, averaged over sensors, to `scores`.

    A resonant or periodic sound correlates equally before and after its arrival, so the correlation
    at the mirrored later lag is subtracted. `lag_indices` (candidates, pairs) indexes
    `correlations` (pairs, lags).
    """
    max_lag = min(int(ECHO.max_excess_path_m / step_m), correlations.shape[1])
    before, after = (
        np.empty((sensor_count, max_lag), np.float32),
        np.empty((sensor_count, max_lag), np.float32),
    )
    for k in range(lag_indices.shape[0]):
        before[:], after[:] = 0, 0
        for pair in range(pairs.shape[0]):
            first, second, lag_index = pairs[pair, 0], pairs[pair, 1], lag_indices[k, pair]
            upper_lags, lower_lags = (
                correlations[pair, lag_index : lag_index + max_lag],
                correlations[pair, lag_index::-1][:max_lag],
            )
            for step in range(upper_lags.shape[0]):
                before[first, step] += upper_lags[step]
                after[second, step] += upper_lags[step]
            for step in range(lower_lags.shape[0]):
                after[first, step] += lower_lags[step]
                before[second, step] += lower_lags[step]
        scores[k] = 0
        for m in range(sensor_count):
            max_excess = np.float32(0)
            for step in range(ECHO.min_lag, max_lag):
                max_excess = max(max_excess, before[m, step] - max(after[m, step], np.float32(0)))
            scores[k] += max_excess / (sensor_count * math.sqrt(sensor_count - 1))


@kernel
def _score_reflections(
    correlations: Floats,
    pairs: Ints,
    sensor_positions_m: Doubles,
    step_m: float,
    positions_m: Doubles,
    arrival_lags: Ints,
    scores: Doubles,
) -> None:
    """Write each candidate's image-source correlation, maximised over height, to `scores`.

    A horizontal reflecting surface adds three peaks to each pair's correlation: direct with echo,
    echo with direct, and echo with echo. `correlations` is (pairs, lags), `positions_m` is
    (candidates, 3) and `arrival_lags` is (candidates, sensors).
    """
    sensor_count, lag_count = sensor_positions_m.shape[0], correlations.shape[1]
    stride_m = max(step_m, ECHO.max_surface_distance_m / 200)
    height_count = int(ECHO.max_surface_distance_m / stride_m)
    image_heights_m, trial_scores = (
        np.empty(2 * height_count, np.float32),
        np.empty(2 * height_count, np.float32),
    )
    echo_lags, min_echo_lags = (
        np.empty((sensor_count, 2 * height_count), np.int32),
        np.empty(2 * height_count, np.int32),
    )
    for k in range(positions_m.shape[0]):
        x_m, y_m, z_m = positions_m[k, 0], positions_m[k, 1], positions_m[k, 2]
        low_m = high_m = z_m
        for m in range(sensor_count):
            low_m, high_m = (
                min(low_m, sensor_positions_m[m, 2]),
                max(high_m, sensor_positions_m[m, 2]),
            )
        for height_index in range(height_count):
            image_heights_m[height_index] = 2 * (low_m - height_index * stride_m) - z_m
            image_heights_m[height_count + height_index] = (
                2 * (high_m + height_index * stride_m) - z_m
            )
        # If source and sensors are at one height, surfaces above and below give the same lags.
        trial_count = height_count if high_m - low_m < step_m else 2 * height_count
        for trial in range(trial_count):
            trial_scores[trial], min_echo_lags[trial] = 0, lag_count
        for m in range(sensor_count):
            horizontal_m2 = (x_m - sensor_positions_m[m, 0]) ** 2 + (
                y_m - sensor_positions_m[m, 1]
            ) ** 2
            height_m, lags_per_m = sensor_positions_m[m, 2], 1 / step_m
            direct_m = math.sqrt(horizontal_m2 + (z_m - height_m) ** 2)
            for trial in range(trial_count):
                echo_m = math.sqrt(horizontal_m2 + (image_heights_m[trial] - height_m) ** 2)
                echo_lags[m, trial] = int((echo_m - direct_m) * lags_per_m + 0.5)
                min_echo_lags[trial] = min(min_echo_lags[trial], echo_lags[m, trial])
        for pair in range(pairs.shape[0]):
            i, j = pairs[pair, 0], pairs[pair, 1]
            direct_index = lag_count // 2 + arrival_lags[k, j] - arrival_lags[k, i]
            max_score = ECHO.cap_gain * max(correlations[pair, direct_index], 0.0) + ECHO.cap_offset
            for trial in range(trial_count):
                echo_sum = np.float32(0)
                first_lag, second_lag = np.int64(echo_lags[i, trial]), np.int64(echo_lags[j, trial])
                for shift in (second_lag, -first_lag, second_lag - first_lag):
                    if abs(shift) >= ECHO.min_lag and 0 <= direct_index + shift < lag_count:
                        echo_sum += correlations[pair, np.uint64(direct_index + shift)]
                trial_scores[trial] += min(echo_sum, max_score)
        scores[k] = 0
        for trial in range(trial_count):
            if min_echo_lags[trial] >= ECHO.min_lag:
                scores[k] = max(scores[k], trial_scores[trial])
