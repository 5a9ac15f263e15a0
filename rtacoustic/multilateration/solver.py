"""Robust multilateration: Gauss-Newton with iteratively reweighted Student's t residuals.

Arrivals are paths: arrival times multiplied by the sound speed, in metres. A path is the source's
range plus an offset, which is the emission time in the same unit.
"""

import math
from typing import NamedTuple

import numpy as np

from rtacoustic.array.region import Region, compute_error_radius_m
from rtacoustic.dsp.jit import Doubles

_ITERATION_COUNT = 8
_DEGREES_OF_FREEDOM = 4.0  # of the residuals: an arrival may have gone around an obstacle
_RANGE_ERROR_FRACTION = 0.01  # of a path, from wind, temperature gradients and refraction
_MIN_STD_M = 1e-3
_PRIOR_RESIDUAL_COUNT = 2.0  # the weight of the configured errors against the residuals
_AMBIGUITY_COST = 3.0  # another solution is plausible within this log-likelihood of the best


class Solutions(NamedTuple):
    """A batch of solutions; every field's first axis counts them."""

    points_m: Doubles  # (n, 3)
    offsets_m: Doubles
    covariances_m2: Doubles  # (n, 3, 3)
    costs: Doubles  # the negative log-likelihood of the residuals, 0 for an exact fit
    # The log density of the paths (in 1/m, given the emission time) with the position integrated
    # out by Laplace's method.
    log_likelihoods: Doubles


class SourceSolution(NamedTuple):
    point_m: Doubles
    offset_m: float
    error_m: float  # 95% bound
    azimuth_error_deg: float  # 95% bound, seen from the centroid of the sensors


class Multilaterator:
    """Solves for position and emission time. A fixed height is a prior, not a constraint."""

    def __init__(self, region: Region) -> None:
        self.region, self.geometry = region, region.geometry
        extents_m, positions_m = np.ptp(region.bounds_m, axis=1), self.geometry.positions_m
        stds_m = extents_m / math.sqrt(12)
        if not region.free_axes[2]:  # sources follow the terrain, as the sensors do
            stds_m[2] = region.height_error_m or positions_m[:, 2].std()
        stds_m = np.maximum(stds_m, _MIN_STD_M)
        stds_m[:2] = np.where(region.free_axes[:2], 100 * self.geometry.aperture_m, _MIN_STD_M)
        self._prior_precisions = np.append(stds_m**-2, 0.0)
        self._prior_mean = np.append(region.bounds_m.mean(axis=1), 0.0)
        self.min_sensor_count = int(region.free_axes[:2].sum()) + 1

    def compute_ranges_m(self, points_m: Doubles) -> Doubles:
        """Return the distances (..., sensors) from `points_m` (..., 3)."""
        offsets_m = points_m[..., None, :] - self.geometry.positions_m
        return np.asarray(np.sqrt(np.vecdot(offsets_m, offsets_m)))

    def compute_model_variances_m2(self, ranges_m: Doubles) -> Doubles:
        """Return the variance of each path that is due to the sensor's position and the medium."""
        geometry = self.geometry
        fraction = max(_RANGE_ERROR_FRACTION, geometry.speed_error_mps / geometry.speed_mps)
        # Far from the array, the paths run together and share their errors.
        distinct_m = np.minimum(ranges_m, geometry.aperture_m)
        return np.asarray(geometry.position_error_m**2 + (fraction * distinct_m) ** 2)

    def solve_positions(
        self, paths_m: Doubles, variances_m2: Doubles, starts_m: Doubles
    ) -> Solutions:
        """Fit `paths_m` (n, sensors) from `starts_m` (n, 3). Missing paths have variance inf."""
        ranges_m = self.compute_ranges_m(starts_m)
        precisions = 1 / (variances_m2 + self.compute_model_variances_m2(ranges_m))
        offsets_m = np.vecdot(paths_m - ranges_m, precisions) / precisions.sum(axis=1)
        states, jacobian = np.column_stack([starts_m, offsets_m]), np.ones((*paths_m.shape, 4))
        for iteration in range(_ITERATION_COUNT + 1):
            vectors_m = states[:, None, :3] - self.geometry.positions_m
            ranges_m = np.sqrt(np.vecdot(vectors_m, vectors_m)) + _MIN_STD_M
            jacobian[..., :3] = vectors_m / ranges_m[..., None]
            residuals_m = paths_m - ranges_m - states[:, 3:]
            inflations = 1 + precisions * residuals_m**2 / _DEGREES_OF_FREEDOM
            weighted = jacobian.mT * (precisions / inflations)[:, None]
            information = weighted @ jacobian + np.diag(self._prior_precisions)
            deviations = states - self._prior_mean
            if iteration < _ITERATION_COUNT:
                gradients = np.matvec(weighted, residuals_m) - self._prior_precisions * deviations
                steps = np.linalg.solve(information, gradients[..., None])[..., 0]
                max_steps_m = 0.3 * ranges_m.mean(axis=1, keepdims=True)
                states += steps / np.maximum(np.abs(steps).max(1, keepdims=True) / max_steps_m, 1)
        costs = (_DEGREES_OF_FREEDOM + 1) / 2 * np.log(inflations).sum(axis=1)
        costs += deviations**2 @ self._prior_precisions / 2
        densities = np.log(np.where(precisions > 0, precisions / math.tau, 1)).sum(axis=1) / 2
        # The prior is uniform in TDOA, where a distant source is no more probable than a near one.
        unknown_count = self.min_sensor_count
        log_volumes = unknown_count / 2 * np.log(math.tau / precisions.sum(axis=1))
        log_prior = -(unknown_count - 1) * math.log(self.geometry.aperture_m / 2)
        log_likelihoods = densities - costs + log_volumes + log_prior
        covariances_m2 = np.linalg.inv(information)[:, :3, :3]
        return Solutions(states[:, :3], states[:, 3], covariances_m2, costs, log_likelihoods)

    def locate_source(
        self, paths_m: Doubles, variances_m2: Doubles, starts_m: Doubles
    ) -> SourceSolution:
        """Return the solution for one source's `paths_m` (sensors,).

        The radius grows with the residuals, and includes any other plausible solution in the region
        that is reached from `starts_m` (n, 3).
        """
        region, shape = self.region, (len(starts_m), len(paths_m))
        solutions = self.solve_positions(
            np.broadcast_to(paths_m, shape), np.broadcast_to(variances_m2, shape), starts_m
        )
        axes = np.flatnonzero(region.free_axes)
        radii_m = compute_error_radius_m(solutions.covariances_m2[:, axes[:, None], axes])
        points_m = np.where(region.free_axes, solutions.points_m, region.bounds_m[:, 0])
        points_m[:, 2] = region.clip_to_bounds(points_m)[:, 2]
        is_excluded = region.compute_distance_outside_m(points_m) > np.minimum(
            radii_m, self.geometry.aperture_m / 10
        )
        if self.geometry.facing is not None and self.geometry.shape == "line":
            is_excluded |= region.is_behind(points_m)
        costs = solutions.costs + 2 * _AMBIGUITY_COST * is_excluded
        best = int(costs.argmin())
        redundancy = np.isfinite(variances_m2).sum() - self.min_sensor_count
        variance_factor = (_PRIOR_RESIDUAL_COUNT + 2 * solutions.costs[best]) / (
            _PRIOR_RESIDUAL_COUNT + redundancy
        )
        scale = math.sqrt(max(variance_factor, 1))
        radius_m, is_plausible = float(radii_m[best]) * scale, costs < costs[best] + _AMBIGUITY_COST
        distances_m = np.linalg.norm(points_m - points_m[best], axis=1)
        ambiguity_m = float(distances_m[is_plausible].max())
        error_m = radius_m + (ambiguity_m if ambiguity_m > radius_m / 2 else 0.0)
        offsets_m = (points_m - self.geometry.centre_m) @ np.array([1, 1j, 0]) + _MIN_STD_M
        tangent = np.array([-offsets_m[best].imag, offsets_m[best].real, 0]) / abs(offsets_m[best])
        lateral_m = 1.96 * scale * math.sqrt(tangent @ solutions.covariances_m2[best] @ tangent)
        azimuth_error_rad = math.asin(min(lateral_m / abs(offsets_m[best]), 1)) + float(
            np.abs(np.angle(offsets_m[is_plausible] / offsets_m[best])).max()
        )
        return SourceSolution(
            points_m[best],
            float(solutions.offsets_m[best]),
            error_m,
            math.degrees(azimuth_error_rad) if azimuth_error_rad < math.pi / 2 else 180.0,
        )
