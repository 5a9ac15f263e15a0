"""The source region, and the position error that an array can achieve within it."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rtacoustic.array.geometry import Geometry
from rtacoustic.config import Config
from rtacoustic.dsp.jit import Doubles
from rtacoustic.errors import InputError

# A fix counts as resolved if its error is at most this fraction of its range from the array.
MAX_RELATIVE_ERROR = 0.5
_MIN_USEFUL_RANGE_M = 0.3  # closer positions are excluded from the resolved fraction
# The weighted sum of the covariance eigenvalues (ascending) approximates the squared 95% radius.
_RADIUS_WEIGHTS = np.array([1.82, 2.15, 3.84])


def estimate_timing_error_s(band_hz: tuple[float, float]) -> float:
    """Return the typical standard deviation of an arrival time for broadband sound in a room."""
    return max(0.015 / band_hz[1], 0.3e-6)


def compute_error_radius_m(covariance_m2: Doubles) -> Doubles:
    """Return the 95% error radius of a Gaussian with covariance (..., n, n), for n up to 3."""
    variances_m2 = np.abs(np.linalg.eigvalsh(covariance_m2))
    return np.asarray(np.sqrt(variances_m2 @ _RADIUS_WEIGHTS[-covariance_m2.shape[-1] :]))


@dataclass(frozen=True, eq=False)
class Region:
    """An axis-aligned box, plane or line of source positions, with the array that observes it."""

    geometry: Geometry
    bounds_m: Doubles  # (3, 2): minimum and maximum of x, y and z
    height_error_m: float = 0.0

    @classmethod
    def from_config(cls, config: Config, geometry: Geometry) -> Region:
        if config.locate.region_m is None:
            raise InputError("fixes need locate.region_m, such as {x: [0, 10], y: [0, 10], z: 0}")
        bounds_m = np.array(config.locate.region_m.bounds_m, dtype=np.float64)
        return cls(geometry, bounds_m, config.locate.height_error_m)

    @cached_property
    def free_axes(self) -> NDArray[np.bool_]:
        """Mask (3,) of the coordinates among x, y and z that a fix estimates."""
        return np.asarray(self.bounds_m[:, 1] > self.bounds_m[:, 0])

    @cached_property
    def diagonal_m(self) -> float:
        return float(np.linalg.norm(np.diff(self.bounds_m)))

    def clip_to_bounds(self, points_m: Doubles) -> Doubles:
        return np.asarray(np.clip(points_m, self.bounds_m[:, 0], self.bounds_m[:, 1]))

    def compute_distance_outside_m(self, points_m: Doubles) -> Doubles:
        """Return the distance from `points_m` (..., 3) to the region; 0 inside it."""
        return np.asarray(np.linalg.norm(points_m - self.clip_to_bounds(points_m), axis=-1))

    def sample_positions_m(self, position_count: int, seed: int = 0) -> Doubles:
        """Sample up to `position_count` positions (n, 3) on the side that the array faces.

        Three quarters are uniform over the region; the rest are concentrated near the array.
        """
        geometry, rng = self.geometry, np.random.default_rng(seed)
        uniform_m = rng.uniform(
            self.bounds_m[:, 0], self.bounds_m[:, 1], (position_count - position_count // 4, 3)
        )
        near_field_m = np.where(
            self.free_axes,
            geometry.sample_surrounding_positions_m(position_count // 4),
            self.bounds_m[:, 0],
        )
        positions_m = np.concatenate(
            [uniform_m, near_field_m[self.compute_distance_outside_m(near_field_m) == 0]]
        )
        if geometry.facing is None:
            return positions_m
        return np.asarray(positions_m[~self.is_behind(positions_m)])

    def compute_mirror_images_m(self, points_m: Doubles) -> Doubles:
        """Return the mirror images of `points_m`: same TDOAs on a linear or planar array."""
        normal = self.geometry.source_side_normal
        if normal is None:
            return points_m
        return np.asarray(
            points_m - 2 * ((points_m - self.geometry.centre_m) @ normal)[..., None] * normal
        )

    def is_behind(self, points_m: Doubles) -> NDArray[np.bool_]:
        """Return True for points behind the array whose mirror images are in the region."""
        normal = self.geometry.source_side_normal
        depths_m = (points_m - self.geometry.centre_m) @ (np.zeros(3) if normal is None else normal)
        margin_m = 1e-3 * self.geometry.aperture_m
        return (depths_m < -margin_m) & (
            self.compute_distance_outside_m(self.compute_mirror_images_m(points_m)) < margin_m
        )

    def compute_mirror_ambiguity_m(self, points_m: Doubles) -> Doubles:
        """Return each point's distance to its mirror image if that is feasible, otherwise 0."""
        if self.geometry.facing is not None:
            return np.zeros(points_m.shape[:-1])
        images_m = self.compute_mirror_images_m(points_m)
        is_feasible = self.compute_distance_outside_m(images_m) < 1e-3 * self.geometry.aperture_m
        return np.asarray(np.linalg.norm(images_m - points_m, axis=-1) * is_feasible)

    def compute_expected_error_m(self, points_m: ArrayLike, timing_std_s: float) -> Doubles:
        """Return the 95% error radius (n,) of a fix at `points_m` (n, 3).

        Propagates arrival-time noise of `timing_std_s` and the errors of the sensor positions,
        sound speed and source height through the linearised least-squares solution (geometric
        dilution of precision). The result is at least the mirror ambiguity.
        """
        geometry, points_m = self.geometry, np.asarray(points_m, dtype=np.float64)
        full_jacobian = geometry.compute_path_jacobian(points_m)
        jacobian = full_jacobian[..., self.free_axes]
        cofactor = np.linalg.inv(jacobian.mT @ jacobian + 1e-14 * np.eye(jacobian.shape[-1]))
        path_variance_m2 = (timing_std_s * geometry.speed_mps) ** 2 + geometry.position_error_m**2
        relative_speed_error = geometry.speed_error_mps / geometry.speed_mps
        height_std_m = 0.0 if self.free_axes[2] else self.height_error_m
        path_biases_m = np.stack(
            [
                geometry.compute_path_differences_m(points_m) * relative_speed_error,
                full_jacobian[..., 2] * height_std_m,
            ],
            axis=-1,
        )
        position_biases_m = cofactor @ jacobian.mT @ path_biases_m
        errors_m = compute_error_radius_m(
            cofactor * path_variance_m2 + position_biases_m @ position_biases_m.mT
        )
        return np.maximum(errors_m, self.compute_mirror_ambiguity_m(points_m))

    def is_resolved(self, points_m: Doubles, errors_m: Doubles | float) -> NDArray[np.bool_]:
        """Return True where `errors_m` is small enough that a fix adds range to a bearing."""
        distances_m = np.linalg.norm(points_m - self.geometry.centre_m, axis=-1)
        return np.asarray(
            errors_m <= MAX_RELATIVE_ERROR * np.maximum(distances_m, self.geometry.aperture_m / 2)
        )

    def compute_resolved_fraction(self, timing_std_s: float) -> float:
        """Return the resolvable fraction of the region, excluding the array's close vicinity."""
        positions_m = self.sample_positions_m(2000)
        is_too_close = (
            np.linalg.norm(positions_m - self.geometry.centre_m, axis=1) < _MIN_USEFUL_RANGE_M
        )
        if is_too_close.mean() < 0.5:
            positions_m = positions_m[~is_too_close]
        return float(
            self.is_resolved(
                positions_m, self.compute_expected_error_m(positions_m, timing_std_s)
            ).mean()
        )

    def require_resolvable(self, timing_std_s: float) -> None:
        """Raise InputError, with a remedy, if the array can resolve no position in the region."""
        geometry, resolved_fraction = self.geometry, self.compute_resolved_fraction(timing_std_s)
        one_sided_region = replace(
            self, geometry=replace(geometry, facing=geometry.source_side_normal)
        )
        if geometry.facing is None and one_sided_region.compute_resolved_fraction(
            timing_std_s
        ) > max(4 * resolved_fraction, 0.002):
            raise InputError(
                f"locate.region_m lies on both sides of this {geometry.shape} array, which cannot "
                "distinguish them; set array.facing, or keep the region to one side"
            )
        if resolved_fraction < 0.002:
            raise InputError(
                f"this array ({self.geometry.shape}, {self.geometry.aperture_m:.3g} m across) can "
                f"resolve no position in locate.region_m; {self._suggest_remedy(timing_std_s)}, "
                "or remove region_m to get bearings alone"
            )

    def _suggest_remedy(self, timing_std_s: float) -> str:
        geometry, unknown_count = self.geometry, int(self.free_axes.sum())
        if geometry.sensor_count <= unknown_count:
            return f"for {unknown_count} coordinates, use at least {unknown_count + 1} sensors"
        for scale in 1.25 ** np.arange(1, 40):
            positions_m = geometry.centre_m + scale * (geometry.positions_m - geometry.centre_m)
            scaled_geometry = replace(
                geometry, positions_m=positions_m, facing=geometry.source_side_normal
            )
            if (
                replace(self, geometry=scaled_geometry).compute_resolved_fraction(timing_std_s)
                > 0.8
            ):
                return (
                    f"spacing the sensors {scaled_geometry.aperture_m:.2g} m across, each known "
                    f"within {geometry.position_error_m:.2g} m, would suffice"
                )
        return "its shape fails at any size: add a sensor off its line or plane, give z one value"
