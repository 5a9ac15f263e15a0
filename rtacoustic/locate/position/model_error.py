"""The 95% radius of a fix when the errors of the sensor positions and sound speed are uncertain.

Their scales are variance components, inferred from the residuals by restricted maximum likelihood
(Patterson and Thompson 1971) and marginalised on a grid. Many sensors determine them well; with
four, the prior dominates.
"""

import math
from typing import NamedTuple

import numpy as np

from rtacoustic.array.geometry import Geometry
from rtacoustic.array.region import compute_error_radius_m
from rtacoustic.dsp.jit import Doubles
from rtacoustic.locate.parameters import MODEL_ERROR

_POSITION_SCALES = np.geomspace(*MODEL_ERROR.position_scale_range, 14)
_LOG_PRIOR = np.add.outer(
    -0.5
    * (np.log(_POSITION_SCALES / MODEL_ERROR.median_position_scale) / MODEL_ERROR.log_std) ** 2,
    np.log(MODEL_ERROR.speed_scale_probabilities),
).ravel()
# The factors on both variances at each grid point.
_POSITION_FACTORS, _SPEED_FACTORS = (
    factors.ravel()
    for factors in np.meshgrid(
        _POSITION_SCALES**2, np.square(MODEL_ERROR.speed_scales), indexing="ij"
    )
)


class LinearizedFix(NamedTuple):
    """A weighted least-squares fix, linearised at its solution."""

    paths_m: Doubles  # (sensors,), as measured
    residuals_m: Doubles  # (sensors,), up to a common offset
    jacobian: Doubles  # (sensors, free coordinates)
    weights: Doubles  # (sensors, sensors), in 1/m²
    covariance_m2: Doubles  # of the free coordinates, for the geometry's stated errors
    timing_variance_m2: float  # of one path


def estimate_predictive_radius_m(fix: LinearizedFix, geometry: Geometry) -> tuple[float, float]:
    """Return the posterior predictive 95% radius, and the inferred path variance over the stated.

    There must be more TDOAs than free coordinates.
    """
    sensor_count, coordinate_count = fix.jacobian.shape
    degrees_of_freedom = sensor_count - 1 - coordinate_count
    speed_paths_m = fix.paths_m * (geometry.speed_error_mps / geometry.speed_mps)
    # Keep what no position or emission time explains.
    basis = np.linalg.qr(np.column_stack([np.ones(sensor_count), fix.jacobian]))[0]
    vectors_m = np.column_stack([fix.residuals_m, speed_paths_m])
    vectors_m -= basis @ (basis.T @ vectors_m)
    (residual_m2, product_m2), (_, speed_m2) = vectors_m.T @ vectors_m
    # Their covariance is a multiple of I plus a rank-one term, inverted by Sherman-Morrison.
    position_m2 = geometry.position_error_m**2
    variances_m2 = fix.timing_variance_m2 + _POSITION_FACTORS * position_m2
    speed_variances_m2 = variances_m2 + _SPEED_FACTORS * speed_m2
    chi_squares = (residual_m2 - _SPEED_FACTORS * product_m2**2 / speed_variances_m2) / variances_m2
    log_posterior = _LOG_PRIOR - 0.5 * (
        (degrees_of_freedom - 1) * np.log(variances_m2) + np.log(speed_variances_m2) + chi_squares
    )
    posterior = np.exp(log_posterior - log_posterior.max())
    posterior /= posterior.sum()

    sensitivity = fix.covariance_m2 @ fix.jacobian.T @ fix.weights
    speed_shift_m = sensitivity @ speed_paths_m
    covariances_m2 = [
        fix.covariance_m2,
        position_m2 * sensitivity @ sensitivity.T,
        np.outer(speed_shift_m, speed_shift_m),
    ]
    total_m2, from_position_m2, from_speed_m2 = (
        compute_error_radius_m(np.array(covariances_m2)) ** 2
    )
    radii_m2 = (
        max(total_m2 - from_position_m2 - from_speed_m2, 0.0)
        + _POSITION_FACTORS * from_position_m2
        + _SPEED_FACTORS * from_speed_m2
    )
    candidates_m2 = np.geomspace(radii_m2.min(), radii_m2.max(), 24)
    # For a Rayleigh distribution, the tail beyond r is 0.05 ** (r / r95)².
    coverages = 1 - 0.05 ** (candidates_m2[:, None] / radii_m2) @ posterior
    beyond_grid = max(1.0, (chi_squares[-1] + 2) / (degrees_of_freedom + 2))
    return (
        math.sqrt(beyond_grid * np.interp(0.95, coverages, candidates_m2)),
        math.exp(posterior @ np.log(variances_m2)) / (fix.timing_variance_m2 + position_m2),
    )
