"""Bayesian fit of sensor positions and channel delays to sources at known locations."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from rtacoustic.array.angles import spherical_to_cartesian
from rtacoustic.array.geometry import Geometry
from rtacoustic.dsp.jit import Doubles

_Z_AXIS = np.array([0.0, 0.0, 1.0])
_FAR_FIELD_APERTURES = 1000  # distance assumed for a source with only a direction
# Standard deviations of surveyed values, and priors for unspecified ones.
_AZIMUTH_STD_DEG, _POSITION_STD_M, _HEIGHT_STD_M = 2.0, 0.02, 0.3
_ELEVATION_STD_DEG, _MIN_DISTANCE_M = 25.0, 1.5
_ROTATION_STD_DEG, _SCALE_STD = 15.0, 0.05
_CHANNEL_OFFSET_STD_M = 0.0005  # as path length; most devices sample synchronously


class SurveySource(NamedTuple):
    """The surveyed direction, and optionally the position, of a source."""

    azimuth_deg: float
    elevation_deg: float | None  # None: approximately horizontal
    position_m: Doubles | None = None

    def get_position_m(self, geometry: Geometry) -> Doubles:
        """Return `position_m`, or a far-field point in the source's direction; shape (3,)."""
        if self.position_m is not None:
            return self.position_m
        far_m = spherical_to_cartesian(
            self.azimuth_deg, _FAR_FIELD_APERTURES * geometry.aperture_m, self.elevation_deg or 0.0
        )
        return geometry.centre_m + far_m

    def compute_paths_m(self, geometry: Geometry) -> Doubles:
        return geometry.compute_path_differences_m(self.get_position_m(geometry))

    def compute_path_uncertainties_m(self, geometry: Geometry) -> tuple[Doubles, Doubles]:
        """Return path perturbations (n, sensors) from placement error and unspecified values."""
        paths_m, unspecified = self.compute_paths_m(geometry), [np.zeros(geometry.sensor_count)]
        if self.position_m is not None:
            placement = (
                geometry.compute_path_differences_m(self.position_m + _POSITION_STD_M * np.eye(3))
                - paths_m
            )
            if self.elevation_deg is None:
                unspecified.append(
                    geometry.compute_path_differences_m(self.position_m + _HEIGHT_STD_M * _Z_AXIS)
                    - paths_m
                )
            return placement, np.array(unspecified)
        perturbed = self._replace(azimuth_deg=self.azimuth_deg + _AZIMUTH_STD_DEG)
        near_m = spherical_to_cartesian(
            self.azimuth_deg, max(_MIN_DISTANCE_M, 2 * geometry.aperture_m), self.elevation_deg or 0
        )
        unspecified.append(
            geometry.compute_path_differences_m(geometry.centre_m + near_m) - paths_m
        )
        if self.elevation_deg is None and geometry.shape != "line":
            heights_m = geometry.positions_m[:, 2] - geometry.centre_m[2]
            unspecified += [0.3 * paths_m, np.radians(_ELEVATION_STD_DEG) * heights_m]
        return (perturbed.compute_paths_m(geometry) - paths_m)[None], np.array(unspecified)


def rotate_positions_m(geometry: Geometry, rotation_deg: float) -> Doubles:
    """Return the sensor positions rotated anticlockwise about the vertical through the centre."""
    rotation = np.array(
        [spherical_to_cartesian(rotation_deg), spherical_to_cartesian(rotation_deg + 90), _Z_AXIS]
    )
    return np.asarray(geometry.centre_m + (geometry.positions_m - geometry.centre_m) @ rotation)


def fit_array(
    paths_m: Doubles, sources: Sequence[SurveySource], initial_geometry: Geometry
) -> Geometry:
    """Return the MAP geometry for `paths_m` (recordings, sensors), near `initial_geometry`.

    The prior scales of sensor displacements and channel delays maximise the marginal likelihood
    (empirical Bayes), so a few noisy recordings cause little change. Linear and planar arrays keep
    their dimension: an out-of-plane extent fitted to noise would falsely resolve the up-down
    ambiguity.
    """
    geometry = replace(
        initial_geometry, positions_m=_scale_up_positions_m(paths_m, sources, initial_geometry)
    )
    base_m, axes = geometry.positions_m, geometry.axes[: geometry.dimension_count]
    offsets_m, sensor_count = base_m - geometry.centre_m, geometry.sensor_count
    shifts = np.einsum("ij,ak->iajk", np.eye(sensor_count), axes).reshape(-1, sensor_count, 3)
    modes = np.concatenate([[np.cross(_Z_AXIS, offsets_m), offsets_m], shifts])
    coefficients, weights = np.zeros(len(modes) + sensor_count), np.ones(paths_m.shape)
    for _ in range(3):
        jacobians = np.array([_compute_jacobian(source, geometry, modes) for source in sources])
        expected_m = np.array([source.compute_paths_m(geometry) for source in sources])
        residuals_m = (
            paths_m - expected_m + jacobians[..., : len(modes)] @ coefficients[: len(modes)]
        )
        uncertainties = [source.compute_path_uncertainties_m(geometry) for source in sources]
        coefficients, weights = _BayesianRegression(
            jacobians, residuals_m, uncertainties, weights, geometry.aperture_m
        ).fit_coefficients()
        channel_offsets_m = coefficients[len(modes) :]
        geometry = replace(
            geometry,
            positions_m=base_m + np.tensordot(coefficients[: len(modes)], modes, 1),
            channel_delays_s=(channel_offsets_m - channel_offsets_m.mean()) / geometry.speed_mps,
        )
    return geometry


def _scale_up_positions_m(
    paths_m: Doubles, sources: Sequence[SurveySource], geometry: Geometry
) -> Doubles:
    """Enlarge the array if paths exceed the model; unspecified elevation only shortens them."""
    if any(source.position_m is not None for source in sources):
        return geometry.positions_m
    expected_m = np.array([source.compute_paths_m(geometry) for source in sources])
    expected_m -= expected_m.mean(axis=0)
    gains = np.vecdot(paths_m - paths_m.mean(axis=0), expected_m)
    gain = np.median(gains / (np.vecdot(expected_m, expected_m) + 1e-12))
    return np.asarray(geometry.centre_m + max(gain, 1) * (geometry.positions_m - geometry.centre_m))


def _compute_jacobian(source: SurveySource, geometry: Geometry, modes: Doubles) -> Doubles:
    """Return path derivatives per mode and channel offset; shape (sensors, modes + sensors)."""
    unit_vectors = geometry.positions_m - source.get_position_m(geometry)
    unit_vectors /= np.linalg.norm(unit_vectors, axis=1, keepdims=True) + 1e-12
    jacobian = np.hstack(
        [np.einsum("sk,msk->sm", unit_vectors, modes), np.eye(geometry.sensor_count)]
    )
    return np.asarray(jacobian - jacobian.mean(axis=0))


class _BayesianRegression:
    """Bayesian least squares with four fitted scales: noise, placement, shifts, channel offsets."""

    def __init__(
        self,
        jacobians: Doubles,
        residuals_m: Doubles,
        uncertainties: Sequence[tuple[Doubles, Doubles]],
        weights: Doubles,
        size_m: float,
    ) -> None:
        self._system = np.concatenate([jacobians, residuals_m[..., None]], axis=2)
        self._placement_covariances = np.array(
            [placement.T @ placement for placement, _ in uncertainties]
        )
        # Paths have zero mean, so a large common-mode variance excludes that mode from the fit.
        self._unspecified_covariances = (
            np.array([unspecified.T @ unspecified for _, unspecified in uncertainties]) + size_m**2
        )
        self._weights, self._size_m = weights, size_m
        self._prior_scales_m = np.array([0.01 * size_m, 0.01 * size_m, _CHANNEL_OFFSET_STD_M])

    def _evaluate_posterior(self, log_scales: Doubles) -> tuple[float, Doubles, Doubles]:
        """Return the scales' negative log posterior, the coefficients and noise covariances."""
        noise_std_m, shift_std_m, offset_std_m = self._prior_scales_m * np.exp(log_scales[:3])
        _, sensor_count, column_count = self._system.shape
        prior_stds = np.full(column_count - 1, shift_std_m)
        prior_stds[:2], prior_stds[-sensor_count:] = (
            (np.radians(_ROTATION_STD_DEG), _SCALE_STD),
            offset_std_m,
        )
        noise = (noise_std_m**2 / self._weights)[..., None] * np.eye(sensor_count)
        covariances = (
            noise
            + np.exp(2 * log_scales[3]) * self._placement_covariances
            + self._unspecified_covariances
        )
        cholesky_factors = np.linalg.cholesky(covariances)
        whitened = np.linalg.solve(cholesky_factors, self._system).reshape(-1, column_count)
        jacobian, residuals = whitened[:, :-1] * prior_stds, whitened[:, -1]
        precision = jacobian.T @ jacobian + np.eye(column_count - 1)
        scaled = np.linalg.solve(precision, jacobian.T @ residuals)
        cost = np.sum((residuals - jacobian @ scaled) ** 2) + scaled @ scaled
        cost += (
            np.linalg.slogdet(precision)[1]
            + 2 * np.log(np.diagonal(cholesky_factors, 0, 1, 2)).sum()
        )
        return float(cost + log_scales @ log_scales / 4), scaled * prior_stds, covariances

    def fit_coefficients(self) -> tuple[Doubles, Doubles]:
        """Return the coefficients, and Cauchy weights that suppress reflections in the next fit."""
        bounds = [(-6, 4), (-6, 4), (-4, 8), (-3, 1.5)]
        result = minimize(
            lambda log_scales: self._evaluate_posterior(log_scales)[0],
            np.zeros(4),
            bounds=bounds,
            tol=1e-4,
        )
        _, coefficients, covariances = self._evaluate_posterior(result.x)
        residuals_m = self._system[..., -1] - self._system[..., :-1] @ coefficients
        precisions = np.linalg.inv(covariances)
        loo_residuals_m = (precisions @ residuals_m[..., None])[..., 0] / np.diagonal(
            precisions, 0, 1, 2
        )
        robust_std_m = 1.5 * np.median(np.abs(loo_residuals_m)) + 1e-4 * self._size_m
        return coefficients, np.maximum(1 / (1 + (loo_residuals_m / (3 * robust_std_m)) ** 2), 1e-4)
