"""TDOA multilateration by weighted least squares (Gauss-Newton), with a 95% error radius."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rtacoustic.array.region import Region, compute_error_radius_m
from rtacoustic.dsp.jit import Doubles
from rtacoustic.dsp.linalg import compute_path_weights
from rtacoustic.locate.parameters import POSITION
from rtacoustic.locate.position.model_error import LinearizedFix, estimate_predictive_radius_m

_INITIAL_GUESS_COUNT = 4000
_ALL_AXES = np.ones(3, bool)


class PositionSolution(NamedTuple):
    point_m: Doubles
    error_m: float  # 95% radius


class _GaussNewtonFit(NamedTuple):
    point_m: Doubles
    covariance_m2: Doubles  # of the free coordinates
    chi_square: float


class WeightedLeastSquaresSolver:
    """Solves for source positions in one region, and rejects ill-conditioned solutions."""

    def __init__(self, region: Region, *, estimates_model_error: bool = False) -> None:
        """`estimates_model_error` takes the geometry's errors as only a prior."""
        self.region, self._estimates_model_error = region, estimates_model_error
        self._initial_guesses_m = region.sample_positions_m(_INITIAL_GUESS_COUNT)
        self._initial_guess_paths_m = region.geometry.compute_path_differences_m(
            self._initial_guesses_m
        )
        self._degrees_of_freedom = region.geometry.sensor_count - 1 - int(region.free_axes.sum())
        self._unobservable_height_m = (
            POSITION.unobservable_height_fraction * region.geometry.aperture_m
        )
        heights_m = region.geometry.positions_m[:, 2] - region.bounds_m[2, 0]
        self._is_coplanar = np.abs(heights_m).max() < self._unobservable_height_m

    def solve_position(
        self, arrivals_s: Doubles, covariance_s2: Doubles
    ) -> PositionSolution | None:
        """Return the position for `arrivals_s` (sensors,) with covariance (sensors, sensors).

        Returns None if the position is outside the region, ambiguous or unresolved.
        """
        if self._degrees_of_freedom < 0:
            return None
        region, geometry = self.region, self.region.geometry
        paths_m, weights = arrivals_s * geometry.speed_mps, np.empty_like(covariance_s2)
        compute_path_weights(
            arrivals_s, covariance_s2, geometry.speed_mps, geometry.speed_error_mps,
            geometry.position_error_m, weights,
        )  # fmt: skip
        residuals_m = self._initial_guess_paths_m - paths_m
        squared_distances_m2 = np.einsum("ij,ij->i", residuals_m, residuals_m)
        fit = self._run_gauss_newton(
            self._initial_guesses_m[squared_distances_m2.argmin()],
            region.free_axes,
            paths_m,
            weights,
        )
        point_m = fit.point_m
        if geometry.facing is not None and region.is_behind(point_m):
            point_m = region.compute_mirror_images_m(point_m)
        error_m = self._estimate_error_m(fit, paths_m, weights, covariance_s2)
        if region.compute_distance_outside_m(point_m) > min(
            error_m, POSITION.boundary_margin_fraction * region.diagonal_m
        ):
            return None
        error_m = max(error_m, float(region.compute_mirror_ambiguity_m(point_m)))
        if self._degrees_of_freedom == 0:
            error_m = max(
                error_m,
                self._compute_second_solution_distance_m(
                    point_m, squared_distances_m2, paths_m, weights
                ),
            )
        return (
            PositionSolution(region.clip_to_bounds(point_m), error_m)
            if region.is_resolved(point_m, error_m)
            else None
        )

    def _run_gauss_newton(
        self, point_m: Doubles, free_axes: NDArray[np.bool_], paths_m: Doubles, weights: Doubles
    ) -> _GaussNewtonFit:
        """Run Gauss-Newton on `free_axes` from `point_m`, limiting each step to half the range."""
        geometry, point_m = self.region.geometry, point_m.copy()
        prior_precision = (
            np.eye(free_axes.sum()) / (10 * (self.region.diagonal_m + geometry.aperture_m)) ** 2
        )
        max_step_m = 0.5 * max(
            float(np.linalg.norm(point_m - geometry.centre_m)), geometry.aperture_m
        )
        for _ in range(12):
            offsets_m = point_m - geometry.positions_m
            ranges_m = np.sqrt((offsets_m * offsets_m).sum(axis=1)) + 1e-12
            jacobian = offsets_m[:, free_axes] / ranges_m[:, None]
            residuals_m = paths_m - ranges_m + ranges_m[0]  # `weights` cancels a common offset
            weighted_jacobian = jacobian.T @ weights
            covariance_m2 = np.linalg.inv(weighted_jacobian @ jacobian + prior_precision)
            gradient = weighted_jacobian @ residuals_m
            step_m = covariance_m2 @ gradient
            point_m[free_axes] += step_m / max(1.0, np.sqrt(step_m @ step_m) / max_step_m)
            if step_m @ gradient < 1e-2:
                break
        return _GaussNewtonFit(
            point_m, covariance_m2, abs(float(residuals_m @ weights @ residuals_m))
        )

    def _estimate_radius_m(
        self, fit: _GaussNewtonFit, paths_m: Doubles, weights: Doubles, covariance_s2: Doubles
    ) -> tuple[float, float]:
        """Return the 95% radius of `fit`, and the path variance relative to that of `weights`."""
        geometry = self.region.geometry
        if not self._estimates_model_error or self._degrees_of_freedom == 0:
            scale = max(1.0, (fit.chi_square + 2) / (self._degrees_of_freedom + 2))
            return float(compute_error_radius_m(scale * fit.covariance_m2)), 1.0
        linearized = LinearizedFix(
            paths_m,
            paths_m - geometry.compute_path_differences_m(fit.point_m),
            geometry.compute_path_jacobian(fit.point_m)[:, self.region.free_axes],
            weights,
            fit.covariance_m2,
            covariance_s2.trace() / len(paths_m) * geometry.speed_mps**2,
        )
        return estimate_predictive_radius_m(linearized, geometry)

    def _estimate_error_m(
        self, fit: _GaussNewtonFit, paths_m: Doubles, weights: Doubles, covariance_s2: Doubles
    ) -> float:
        """Return the 95% radius of `fit`, inflated for a source possibly off the region's plane."""
        region = self.region
        radius_m, variance_scale = self._estimate_radius_m(fit, paths_m, weights, covariance_s2)
        if region.free_axes[2]:
            return radius_m
        if region.height_error_m:
            height_m = 1.96 * region.height_error_m
            height_induced_error_m = math.hypot(
                self._compute_height_sensitivity(fit, weights, height_m)[0], height_m
            )
        elif self._is_coplanar:  # height bounded by chi-square; shift and residual grow as height²
            shift_m, chi_square = self._compute_height_sensitivity(
                fit, weights, self._unobservable_height_m
            )
            height_induced_error_m = shift_m * min(
                1.0, (2 + math.sqrt(fit.chi_square)) / math.sqrt(chi_square + 1e-9)
            )
        else:
            height_induced_error_m = 0.0
        error_m = math.hypot(radius_m, height_induced_error_m)
        degrees_of_freedom, scale = self._degrees_of_freedom, min(variance_scale, 1.0)
        max_chi_square = degrees_of_freedom + 3 * math.sqrt(2 * degrees_of_freedom)
        if fit.chi_square < scale * max_chi_square or degrees_of_freedom == 0:
            return error_m
        raised_point_m = fit.point_m + np.array([0, 0, 0.05 * region.geometry.aperture_m])
        free_height_fit = self._run_gauss_newton(raised_point_m, _ALL_AXES, paths_m, weights)
        if free_height_fit.chi_square > fit.chi_square - scale * POSITION.min_height_chi_square:
            return error_m
        return error_m + float(np.linalg.norm(free_height_fit.point_m - fit.point_m))

    def _compute_height_sensitivity(
        self, fit: _GaussNewtonFit, weights: Doubles, height_m: float
    ) -> tuple[float, float]:
        """Return the position shift and chi-square caused by a source `height_m` off the plane."""
        geometry = self.region.geometry
        jacobian = geometry.compute_path_jacobian(fit.point_m)[:, self.region.free_axes]
        paths_m = geometry.compute_path_differences_m(
            fit.point_m + np.outer([0, 1, -1], [0, 0, height_m])
        )
        path_changes_m = paths_m[1:] - paths_m[0]
        shifts_m = path_changes_m @ weights @ jacobian @ fit.covariance_m2
        distances_m = np.linalg.norm(shifts_m, axis=1)
        residuals_m = (path_changes_m - shifts_m @ jacobian.T)[distances_m.argmax()]
        return float(distances_m.max()), abs(float(residuals_m @ weights @ residuals_m))

    def _compute_second_solution_distance_m(
        self, point_m: Doubles, squared_distances_m2: Doubles, paths_m: Doubles, weights: Doubles
    ) -> float:
        """Return the distance to a second feasible solution, or 0 if there is none.

        With zero degrees of freedom, the TDOA hyperbolas may intersect twice.
        """
        region = self.region
        is_other_branch = compute_jacobian_sign(
            region, self._initial_guesses_m
        ) != compute_jacobian_sign(region, point_m)
        if not is_other_branch.any():
            return 0.0
        initial_guess_m = self._initial_guesses_m[is_other_branch][
            squared_distances_m2[is_other_branch].argmin()
        ]
        second_fit = self._run_gauss_newton(initial_guess_m, region.free_axes, paths_m, weights)
        is_behind = region.geometry.facing is not None and region.is_behind(second_fit.point_m)
        if (
            second_fit.chi_square > POSITION.max_second_chi_square
            or region.compute_distance_outside_m(second_fit.point_m) > 0
            or is_behind
        ):
            return 0.0
        return float(np.linalg.norm(second_fit.point_m - point_m))


def compute_jacobian_sign(region: Region, points_m: Doubles) -> NDArray[np.bool_]:
    """Return True where the determinant of the TDOA Jacobian at `points_m` (..., 3) is positive.

    With as many TDOAs as coordinates, two positions with equal TDOAs have opposite signs.
    """
    return np.asarray(
        np.linalg.det(region.geometry.compute_path_jacobian(points_m)[..., 1:, region.free_axes])
        > 0
    )
