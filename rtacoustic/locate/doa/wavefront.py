"""Direction of arrival (DOA) and its 95% error from arrival times, by fitting a wavefront."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rtacoustic.array.angles import compute_angles_deg, spherical_to_cartesian, wrap_angle_deg
from rtacoustic.array.geometry import Geometry
from rtacoustic.dsp.jit import Doubles, kernel
from rtacoustic.dsp.linalg import compute_path_weights, invert_in_place
from rtacoustic.locate.parameters import WAVEFRONT

_Z_95 = 1.96  # half-width of a 95% interval, in standard deviations


class Direction(NamedTuple):
    """A DOA with 95% errors, in degrees. An angle that the array cannot observe is None."""

    azimuth_deg: float | None
    elevation_deg: float | None
    error_deg: float | None
    elevation_error_deg: float | None

    def with_min_error(self, min_error_deg: float) -> Direction:
        """Return this direction with errors of at least `min_error_deg`."""
        azimuth_deg, elevation_deg, *errors_deg = self
        widened_deg = (None if error is None else max(error, min_error_deg) for error in errors_deg)
        return Direction(azimuth_deg, elevation_deg, *widened_deg)

    def widen_to_include(self, other: Direction) -> Direction:
        """Return this direction with errors widened to include the error interval of `other`."""
        return self._replace(
            error_deg=_widen_error(
                self.azimuth_deg, self.error_deg, other.azimuth_deg, other.error_deg
            ),
            elevation_error_deg=_widen_error(
                self.elevation_deg,
                self.elevation_error_deg,
                other.elevation_deg,
                other.elevation_error_deg,
            ),
        )


def _widen_error(
    angle_deg: float | None,
    error_deg: float | None,
    other_deg: float | None,
    other_error_deg: float | None,
) -> float | None:
    if angle_deg is None or error_deg is None:
        return None
    if other_deg is None or other_error_deg is None:
        return 180.0
    return min(max(error_deg, abs(wrap_angle_deg(other_deg - angle_deg)) + other_error_deg), 180.0)


class WavefrontFitter:
    """Fits a spherical wavefront, so that the DOA of a near-field source is also correct."""

    def __init__(self, geometry: Geometry) -> None:
        self._geometry = geometry
        self._shrinkage_gain = (
            WAVEFRONT.shrinkage_gain
            / min(geometry.dimension_count, 2)
            / (1 + (geometry.max_delay_s / 1e-3) ** 2)
        )
        offsets_m = geometry.positions_m - geometry.centre_m
        self._coordinates_m = (
            offsets_m @ geometry.axes.T * (np.arange(3) < geometry.dimension_count)
        )
        self._squared_radii_m2 = np.sum(offsets_m**2, axis=1)
        # A prior on the curvature, in 1/m, regularises it when too few sensors observe it.
        self._curvature_prior_std = 1 / max(geometry.aperture_m, 1.0)
        self._weights = np.zeros((geometry.sensor_count, geometry.sensor_count))
        self._zero_covariance_m2 = np.zeros_like(self._weights)
        self._wavefront, self._covariance = np.zeros(4), np.zeros((4, 4))

    def fit_direction(
        self,
        arrivals_s: Doubles,
        covariance_s2: Doubles,
        initial_position_m: Doubles,
        stationarity: float = 0.0,
        extra_covariance_s2: Doubles | None = None,
    ) -> Direction:
        """Fit the DOA to `arrivals_s` (sensors,), starting from `initial_position_m` (3,).

        `stationarity` is 1 for a sound without onsets, which contains more reverberation.
        `extra_covariance_s2` is added to `covariance_s2` (sensors, sensors) for the errors only.
        """
        geometry = self._geometry
        # Diffuse reverberation shrinks a compact array's TDOAs, like a higher sound speed.
        timing_std_s = math.sqrt(covariance_s2.trace() / len(arrivals_s))
        shrinkage = min(
            (1 + WAVEFRONT.stationary_shrinkage_gain * stationarity)
            * self._shrinkage_gain
            * timing_std_s
            / geometry.max_delay_s,
            WAVEFRONT.max_shrinkage,
        )
        compute_path_weights(
            arrivals_s, covariance_s2, geometry.speed_mps,
            math.hypot(geometry.speed_error_mps, shrinkage * geometry.speed_mps),
            geometry.position_error_m, self._weights,
        )  # fmt: skip
        extra_covariance_m2 = (
            self._zero_covariance_m2
            if extra_covariance_s2 is None
            else extra_covariance_s2 * geometry.speed_mps**2
        )
        _fit_spherical_wavefront(
            self._coordinates_m, self._squared_radii_m2, geometry.dimension_count,
            self._curvature_prior_std, arrivals_s * geometry.speed_mps, self._weights,
            extra_covariance_m2,
            geometry.axes @ (initial_position_m - geometry.centre_m), self._wavefront,
            self._covariance,
        )  # fmt: skip
        azimuth, elevation, error, elevation_error = _compute_angles_and_errors(
            self._wavefront, self._covariance, geometry.axes, geometry.dimension_count
        )
        has_azimuth = geometry.measures_azimuth and (error < 150 or not geometry.measures_elevation)
        return Direction(
            azimuth % 360 % 360 if has_azimuth else None,  # -1e-20 % 360 rounds to 360
            elevation if geometry.measures_elevation else None,
            min(error, 180.0) if has_azimuth else None,
            min(elevation_error, 180.0) if geometry.measures_elevation else None,
        )


def find_mirror_azimuth_deg(direction: Direction, geometry: Geometry) -> float | None:
    """Return the azimuth of the source's mirror image, if the error bound does not include it."""
    normal, azimuth_deg = geometry.source_side_normal, direction.azimuth_deg
    if normal is None or azimuth_deg is None or abs(normal[2]) > 0.9999:  # a horizontal plane
        return None
    unit_vector = spherical_to_cartesian(azimuth_deg, 1.0, direction.elevation_deg or 0.0)
    mirror_deg = compute_angles_deg(unit_vector - 2 * (unit_vector @ normal) * normal)[0]
    is_distinct = abs(wrap_angle_deg(mirror_deg - azimuth_deg)) > (direction.error_deg or 0.0)
    return mirror_deg if is_distinct else None


def refine_with_position(
    direction: Direction, geometry: Geometry, position_m: Doubles, error_m: float
) -> Direction:
    """Replace each angle by that of `position_m` if its radius `error_m` gives a smaller error.

    This is typical of a source inside the array.
    """
    x_m, y_m, z_m = offset_m = position_m - geometry.centre_m
    azimuth_deg, elevation_deg = compute_angles_deg(offset_m)
    horizontal_m = math.hypot(x_m, y_m)
    azimuth_bound_deg, elevation_bound_deg = (
        math.degrees(math.asin(error_m / distance_m)) if error_m < distance_m else 180.0
        for distance_m in (horizontal_m, math.hypot(horizontal_m, z_m))
    )
    if geometry.measures_azimuth and azimuth_bound_deg < (direction.error_deg or 180.0):
        direction = direction._replace(azimuth_deg=azimuth_deg, error_deg=azimuth_bound_deg)
    if elevation_bound_deg < (direction.elevation_error_deg or 0.0):
        direction = direction._replace(
            elevation_deg=elevation_deg, elevation_error_deg=elevation_bound_deg
        )
    return direction


def predict_doa_error_deg(
    geometry: Geometry, azimuths_deg: ArrayLike, timing_std_s: float
) -> Doubles:
    """Return the 95% DOA error for far-field sources at `azimuths_deg` and zero elevation.

    It is the azimuth error, or the elevation error for a vertical linear array, and 180 where the
    angle is unobservable. `timing_std_s` is the standard deviation of each arrival time.
    """
    fitter, errors_deg = WavefrontFitter(geometry), []
    for azimuth_deg in np.atleast_1d(azimuths_deg):
        position_m = geometry.centre_m + spherical_to_cartesian(
            azimuth_deg, 1000 * geometry.aperture_m
        )
        arrivals_s = geometry.compute_path_differences_m(position_m) / geometry.speed_mps
        direction = fitter.fit_direction(
            arrivals_s, timing_std_s**2 * np.eye(geometry.sensor_count), position_m
        )
        error_deg = (
            direction.error_deg if geometry.measures_azimuth else direction.elevation_error_deg
        )
        errors_deg.append(180.0 if error_deg is None else error_deg)
    return np.array(errors_deg)


@kernel
def _fit_spherical_wavefront(
    coordinates_m: Doubles,
    squared_radii_m2: Doubles,
    dimensions: int,
    curvature_prior_std: float,
    paths_m: Doubles,
    weights: Doubles,
    extra_covariance_m2: Doubles,
    initial_position_m: Doubles,
    wavefront: Doubles,
    covariance: Doubles,
) -> None:
    """Fit `wavefront` to `paths_m` (sensors,) by Gauss-Newton weighted least squares.

    Writes `wavefront` (4,), three direction cosines along the array axes and then the curvature 1 /
    range in 1/m, and its `covariance` (4, 4). `coordinates_m` (sensors, 3) and `initial_position_m`
    are along those axes, from the array centre. `weights` (sensors, sensors) is in 1/m².
    `extra_covariance_m2` is propagated to `covariance` but does not affect the fit.
    """
    sensor_count = paths_m.shape[0]
    jacobian, residuals_m, gradient = (
        np.empty((sensor_count, 4)),
        np.empty(sensor_count),
        np.empty(4),
    )
    wavefront[3] = 1 / math.sqrt(
        initial_position_m[0] ** 2 + initial_position_m[1] ** 2 + initial_position_m[2] ** 2 + 1e-12
    )
    for i in range(3):
        wavefront[i] = initial_position_m[i] * wavefront[3] if i < dimensions else 0.0
    norm = chi_square = 0.0
    for _ in range(6):
        for m in range(sensor_count):
            projection_m = (
                wavefront[0] * coordinates_m[m, 0]
                + wavefront[1] * coordinates_m[m, 1]
                + wavefront[2] * coordinates_m[m, 2]
            )
            excess_m = wavefront[3] * squared_radii_m2[m] - 2 * projection_m
            # The distance from the source to this sensor, divided by the range.
            range_ratio = math.sqrt(max(1 + wavefront[3] * excess_m, 1e-4))
            path_m = excess_m / (range_ratio + 1)
            residuals_m[m] = paths_m[m] - path_m
            for i in range(3):
                jacobian[m, i] = -coordinates_m[m, i] / range_ratio
            jacobian[m, 3] = (squared_radii_m2[m] - path_m * path_m) / (2 * range_ratio)
        norm = math.sqrt(wavefront[0] ** 2 + wavefront[1] ** 2 + wavefront[2] ** 2) + 1e-12
        penalty = 1e10 if dimensions == 3 else 0.0  # enforces a unit norm on three cosines
        for i in range(4):
            gradient[i] = penalty * wavefront[i] * (1 - norm) / norm if i < 3 else 0.0
            for j in range(4):
                covariance[i, j] = (
                    penalty * wavefront[i] * wavefront[j] / norm**2 if max(i, j) < 3 else 0.0
                )
            covariance[i, i] += 1e-3 if i < 3 else curvature_prior_std**-2
        gradient[3] = -wavefront[3] / curvature_prior_std**2
        chi_square = 0.0
        for m in range(sensor_count):
            for n in range(sensor_count):
                chi_square += residuals_m[m] * weights[m, n] * residuals_m[n]
                for i in range(4):
                    gradient[i] += jacobian[m, i] * weights[m, n] * residuals_m[n]
                    for j in range(4):
                        covariance[i, j] += jacobian[m, i] * weights[m, n] * jacobian[n, j]
        invert_in_place(covariance)
        decrement = 0.0
        for i in range(4):
            step = 0.0
            for j in range(4):
                step += covariance[i, j] * gradient[j]
            decrement += step * gradient[i]
            max_step = 0.5 if i < 3 else 0.5 * max(abs(wavefront[3]), curvature_prior_std)
            wavefront[i] += max(-max_step, min(max_step, step))
        if decrement < 1e-2:
            break
    sensitivity = np.zeros((4, sensor_count))  # d(wavefront) / d(paths_m)
    for m in range(sensor_count):
        for n in range(sensor_count):
            for i in range(4):
                for j in range(4):
                    sensitivity[i, n] += covariance[i, j] * jacobian[m, j] * weights[m, n]
    # A norm above 1 implies a wave slower than sound: project back with minimum chi-square.
    norm = math.sqrt(wavefront[0] ** 2 + wavefront[1] ** 2 + wavefront[2] ** 2)
    if dimensions < 3 and norm > 1:
        for i in range(2):
            gradient[i] = (covariance[i, 0] * wavefront[0] + covariance[i, 1] * wavefront[1]) / norm
        variance = (gradient[0] * wavefront[0] + gradient[1] * wavefront[1]) / norm
        chi_square += (norm - 1) ** 2 / variance
        for i in range(2):
            wavefront[i] -= gradient[i] * (norm - 1) / variance
    degrees_of_freedom = max(sensor_count - 1 - min(dimensions, 2), 0)
    for i in range(4):
        for j in range(4):
            covariance[i, j] *= max(1.0, (chi_square + 2) / (degrees_of_freedom + 2))
            for m in range(sensor_count):
                for n in range(sensor_count):
                    covariance[i, j] += (
                        sensitivity[i, m] * extra_covariance_m2[m, n] * sensitivity[j, n]
                    )


@kernel
def _compute_angles_and_errors(
    wavefront: Doubles, covariance: Doubles, axes: Doubles, dimensions: int
) -> tuple[float, float, float, float]:
    """Return azimuth, elevation and their 95% errors, in degrees.

    The angles are strongly nonlinear near a planar array's plane and a linear array's endfire, so
    the errors are evaluated at sigma points on the 95% contour, along each column of the
    covariance's Cholesky factor. Overwrites `wavefront` and `covariance`.
    """
    min_radial = -math.inf
    if dimensions == 2:  # rotate the first axis to be radial, decoupling elevation from azimuth
        radial_angle = math.atan2(wavefront[1], wavefront[0])
        cos, sin = math.cos(radial_angle), math.sin(radial_angle)
        xx, xy, yy = covariance[0, 0], covariance[1, 0], covariance[1, 1]
        covariance[0, 0] = cos * cos * xx + 2 * cos * sin * xy + sin * sin * yy
        covariance[1, 0] = cos * sin * (yy - xx) + (cos * cos - sin * sin) * xy
        covariance[1, 1] = xx + yy - covariance[0, 0]
        wavefront[0], wavefront[1] = math.hypot(wavefront[0], wavefront[1]), 0.0
        if _Z_95**2 * covariance[1, 1] < (0.8 * wavefront[0]) ** 2:
            min_radial = wavefront[0] / 2  # echoes shrink TDOAs but cannot reverse them
        original_axes, axes = axes, np.empty((3, 3))
        for i in range(3):
            axes[0, i] = cos * original_axes[0, i] + sin * original_axes[1, i]
            axes[1, i] = cos * original_axes[1, i] - sin * original_axes[0, i]
            axes[2, i] = original_axes[2, i]
    for j in range(3):
        pivot_root = math.sqrt(max(covariance[j, j], 1e-18))
        for i in range(j, 3):
            covariance[i, j] /= pivot_root
        for i in range(j + 1, 3):
            for k in range(j + 1, i + 1):
                covariance[i, k] -= covariance[i, j] * covariance[k, j]
    azimuth = elevation = azimuth_error = elevation_error = azimuth_offset = elevation_offset = 0.0
    for point in range(2 * dimensions + 1):
        column, sigma_scale = max(point - 1, 0) // 2, _Z_95 * min(point, 1) * (1 - 2 * (point % 2))
        x = y = z = squared_sum = 0.0
        for i in range(min(dimensions + 1, 3)):
            cosine = wavefront[i] + (sigma_scale * covariance[i, column] if i >= column else 0.0)
            if i == 0:
                cosine = max(cosine, min_radial)
            elif i == dimensions:
                cosine = math.sqrt(max(1 - squared_sum, 0.0))
            squared_sum += cosine * cosine
            x, y, z = x + cosine * axes[i, 0], y + cosine * axes[i, 1], z + cosine * axes[i, 2]
        point_azimuth, point_elevation = (
            math.degrees(math.atan2(y, x)),
            math.degrees(math.atan2(z, math.hypot(x, y))),
        )
        if point == 0:
            azimuth, elevation = point_azimuth, point_elevation
        azimuth_offset = max(azimuth_offset, abs((point_azimuth - azimuth + 180) % 360 - 180))
        elevation_offset = max(elevation_offset, abs(point_elevation - elevation))
        if point % 2 == 0:
            azimuth_error, elevation_error = (
                math.hypot(azimuth_error, azimuth_offset),
                math.hypot(elevation_error, elevation_offset),
            )
            azimuth_offset = elevation_offset = 0.0
    return azimuth, elevation, azimuth_error, elevation_error
