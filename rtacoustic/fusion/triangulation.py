"""Bearings-only triangulation by weighted least squares, with a 95% error radius."""

import math
from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from rtacoustic.array.region import compute_error_radius_m
from rtacoustic.fusion.rays import Ray

GATE_SIGMAS = 3.2  # standard deviations within which a ray is consistent with a position

_MIN_INTERSECTION_ANGLE_RAD = math.radians(10)  # required between two rays to publish a fix
_MIN_INTERSECTION_SIGMAS = 4.0  # a smaller angle is indistinguishable from parallel
_MIN_BASELINE_M = 0.05
_MAX_ITERATION_COUNT = 8
_MAX_HEIGHT_ERROR_RATIO = 2.0  # maximum height error over horizontal error for reporting z


class Triangulation(NamedTuple):
    """The horizontal position that best fits a set of rays."""

    rays: tuple[Ray, ...]
    x_m: float
    y_m: float
    axis_stds_m: tuple[float, float]  # along the error ellipse's major and minor axes
    chi_square: float  # sum of squared normalised angle residuals

    @property
    def label(self) -> str | None:
        return next((ray.label for ray in self.rays if ray.label), None)

    @property
    def is_well_conditioned(self) -> bool:
        """True if any two rays intersect at an angle wide enough to determine the range."""
        return any(_is_well_conditioned_pair(a, b) for a, b in combinations(self.rays, 2))

    def estimate_height_and_error_m(self) -> tuple[float | None, float]:
        """Return z (None if poorly determined) and the 95% error radius of the position."""
        degrees_of_freedom = len(self.rays) - 2
        inflation_factor = math.sqrt(max(1.0, (self.chi_square + 2) / (degrees_of_freedom + 2)))
        major_std_m, minor_std_m = (inflation_factor * std_m for std_m in self.axis_stds_m)
        # For near-parallel rays, the error on the far side exceeds the linearised ellipse.
        major_std_m *= (
            1
            + (2 * major_std_m / max(ray.compute_range_m(self.x_m, self.y_m) for ray in self.rays))
            ** 2
        )
        z_m, height_std_m = self._estimate_height_m(major_std_m)
        if height_std_m > _MAX_HEIGHT_ERROR_RATIO * major_std_m:
            return None, _compute_error_radius_m(major_std_m, minor_std_m)
        return z_m, _compute_error_radius_m(major_std_m, minor_std_m, height_std_m)

    def _estimate_height_m(self, horizontal_std_m: float) -> tuple[float, float]:
        """Return the inverse-variance weighted mean height and its standard deviation."""
        weighted_heights = []
        for ray in self.rays:
            if ray.elevation_rad is not None:
                range_m, slope = (
                    ray.compute_range_m(self.x_m, self.y_m),
                    math.tan(ray.elevation_rad),
                )
                elevation_term_m = range_m * ray.elevation_std_rad * (1 + slope**2)
                std_m = math.hypot(
                    elevation_term_m, slope * horizontal_std_m, ray.start_std_m, 1e-6
                )
                weighted_heights.append((ray.start_m[2] + range_m * slope, std_m**-2))
        if not weighted_heights:
            return 0.0, math.inf
        total_weight = sum(weight for _, weight in weighted_heights)
        mean_m = sum(z_m * weight for z_m, weight in weighted_heights) / total_weight
        chi_square = sum((z_m - mean_m) ** 2 * weight for z_m, weight in weighted_heights)
        return mean_m, math.sqrt(
            max(1.0, chi_square / max(len(weighted_heights) - 1, 1)) / total_weight
        )


def are_labels_compatible(a: str | None, b: str | None) -> bool:
    """Return True if the labels are equal ignoring case, or either is None."""
    return a is None or b is None or a.casefold() == b.casefold()


def intersect_rays(a: Ray, b: Ray) -> Triangulation | None:
    """Triangulate two rays; return None unless they intersect in front of both nodes."""
    east_m, north_m = b.start_m[0] - a.start_m[0], b.start_m[1] - a.start_m[1]
    sine = math.sin(b.angle_rad - a.angle_rad)
    if abs(sine) < 1e-6 or math.hypot(east_m, north_m) < _MIN_BASELINE_M:
        return None
    ranges_m = [
        (east_m * math.sin(ray.angle_rad) - north_m * math.cos(ray.angle_rad)) / sine
        for ray in (b, a)
    ]
    if min(ranges_m) < _MIN_BASELINE_M:
        return None
    x_m = a.start_m[0] + ranges_m[0] * math.cos(a.angle_rad)
    y_m = a.start_m[1] + ranges_m[0] * math.sin(a.angle_rad)
    return triangulate_rays((a, b), x_m, y_m)


def is_degenerate_pair(a: Ray, b: Ray) -> bool:
    """Return True if two rays are parallel, or point at each other, within their errors."""
    if abs(math.remainder(a.angle_rad - b.angle_rad, math.tau)) < GATE_SIGMAS * math.hypot(
        a.angle_std_rad, b.angle_std_rad
    ):
        return True
    return all(
        abs(ray.compute_residual_rad(*other.start_m[:2])) < GATE_SIGMAS * ray.angle_std_rad
        for ray, other in ((a, b), (b, a))
    )


def triangulate_rays(rays: Sequence[Ray], x_m: float, y_m: float) -> Triangulation | None:
    """Minimise the weighted angle residuals by Gauss-Newton, starting at (`x_m`, `y_m`).

    Returns None if the normal matrix [[xx, xy], [xy, yy]] is singular, or without convergence.
    """
    for _ in range(_MAX_ITERATION_COUNT):
        xx = xy = yy = gradient_x = gradient_y = chi_square = 0.0
        for ray in rays:
            east_m, north_m = x_m - ray.start_m[0], y_m - ray.start_m[1]
            squared_range_m2 = east_m**2 + north_m**2 + 1e-12
            weight = 1 / (ray.angle_std_rad**2 + ray.start_std_m**2 / squared_range_m2)
            jacobian_x, jacobian_y, residual_rad = (
                -north_m / squared_range_m2,
                east_m / squared_range_m2,
                ray.compute_residual_rad(x_m, y_m),
            )
            xx, xy, yy = (
                xx + weight * jacobian_x**2,
                xy + weight * jacobian_x * jacobian_y,
                yy + weight * jacobian_y**2,
            )
            gradient_x, gradient_y = (
                gradient_x + weight * jacobian_x * residual_rad,
                gradient_y + weight * jacobian_y * residual_rad,
            )
            chi_square += weight * residual_rad**2
        determinant = xx * yy - xy**2
        if not determinant > 1e-14 * (xx + yy) ** 2:
            return None
        step_x_m = (yy * gradient_x - xy * gradient_y) / determinant
        step_y_m = (xx * gradient_y - xy * gradient_x) / determinant
        x_m, y_m = x_m + step_x_m, y_m + step_y_m
        if step_x_m * gradient_x + step_y_m * gradient_y < 1e-3:
            max_eigenvalue = (xx + yy) / 2 + math.hypot((xx - yy) / 2, xy)
            axis_stds_m = math.sqrt(max_eigenvalue / determinant), max_eigenvalue**-0.5
            return Triangulation(tuple(rays), x_m, y_m, axis_stds_m, chi_square)
    return None


def _is_well_conditioned_pair(a: Ray, b: Ray) -> bool:
    intersection_angle_rad = abs(math.remainder(a.angle_rad - b.angle_rad, math.pi))
    return intersection_angle_rad > max(
        _MIN_INTERSECTION_ANGLE_RAD,
        _MIN_INTERSECTION_SIGMAS * math.hypot(a.angle_std_rad, b.angle_std_rad),
    )


def _compute_error_radius_m(*axis_stds_m: float) -> float:
    """Return the 95% radius of a Gaussian with these principal standard deviations."""
    return float(compute_error_radius_m(np.diag(np.square(axis_stds_m))))
