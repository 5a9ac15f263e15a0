"""Array geometry: shape, observable angles, and near-field and far-field arrival times."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from rtacoustic.config import Config
from rtacoustic.config.section import to_xyz
from rtacoustic.dsp.jit import Doubles, Floats, Ints
from rtacoustic.errors import InputError

DEFAULT_WINDOW_S = 0.256
_MIN_WINDOW_TO_DELAY_RATIO = 4  # minimum window length over the maximum TDOA
_UP = np.array([0.0, 0.0, 1.0])
_VERTICAL_LINE_COSINE = np.cos(np.radians(10))  # steeper lines measure only elevation
_SHAPES: tuple[Literal["line", "flat", "3-D"], ...] = ("line", "flat", "3-D")


@dataclass(frozen=True, eq=False)
class Geometry:
    """Sensor positions and sound speed.

    Arrays have one row per channel in use. Errors are standard deviations.
    """

    positions_m: Doubles  # (sensors, 3)
    speed_mps: float
    position_error_m: float
    speed_error_mps: float
    channel_delays_s: Doubles  # recording latency of each channel
    polarities: Doubles  # 1, or -1 for an inverted channel
    facing: Doubles | None  # as configured
    region_centre_m: Doubles | None

    @classmethod
    def from_config(cls, config: Config) -> Geometry:
        """Build the geometry from the `array`, `medium` and `locate` sections."""
        array, region = config.array, config.locate.region_m
        if array.positions_m is None or len(array.positions_m) < 2:
            raise InputError("locating needs array.positions_m, with at least two positions")
        positions_m = np.array([to_xyz(point) for point in array.positions_m], dtype=np.float64)
        spacings_m = _compute_spacings_m(positions_m)
        for first, second in np.argwhere(np.triu(spacings_m < 1e-4, 1)):
            raise InputError(
                f"array.positions_m puts sensors {first + 1} and {second + 1} at the same "
                f"position, {positions_m[first].tolist()}; give each its own position, in metres"
            )
        sensor_count, error_m = len(positions_m), array.position_error_m
        return cls(
            positions_m=positions_m,
            speed_mps=config.medium.speed_mps,
            position_error_m=0.01 * float(spacings_m.max()) if error_m is None else error_m,
            speed_error_mps=_estimate_speed_error_mps(config),
            channel_delays_s=np.array(
                array.channel_delays_s or [0] * sensor_count, dtype=np.float64
            ),
            polarities=np.where(np.isin(np.arange(sensor_count) + 1, array.inverted), -1.0, 1.0),
            facing=None
            if array.facing is None
            else np.array(to_xyz(array.facing), dtype=np.float64),
            region_centre_m=None if region is None else np.mean(region.bounds_m, axis=1),
        )

    def select_sensors(self, sensor_indices: Ints) -> Geometry:
        """Return the subarray of the zero-based `sensor_indices`."""
        if np.array_equal(sensor_indices, np.arange(self.sensor_count)):
            return self
        return replace(
            self,
            positions_m=self.positions_m[sensor_indices],
            channel_delays_s=self.channel_delays_s[sensor_indices],
            polarities=self.polarities[sensor_indices],
            facing=self.facing
            if self.facing is not None or self.shape != "line"
            else self.source_side_normal,
        )

    @property
    def sensor_count(self) -> int:
        return len(self.positions_m)

    @cached_property
    def centre_m(self) -> Doubles:
        """The centroid of the sensors, which is the origin of bearings."""
        return np.asarray(self.positions_m.mean(axis=0))

    @cached_property
    def spacings_m(self) -> Doubles:
        """Pairwise sensor distances; shape (sensors, sensors)."""
        return _compute_spacings_m(self.positions_m)

    @cached_property
    def aperture_m(self) -> float:
        """The aperture: the greatest distance between two sensors."""
        return float(self.spacings_m.max())

    @property
    def max_delay_s(self) -> float:
        return self.aperture_m / self.speed_mps

    @property
    def spatial_aliasing_hz(self) -> float:
        """The frequency above which even the smallest spacing exceeds half a wavelength."""
        return self.speed_mps / (2 * float(self.spacings_m[self.spacings_m > 0].min()))

    @cached_property
    def pairs(self) -> Ints:
        """Zero-based sensor index pairs (0, 1), (0, 2), ... (1, 2), ...; shape (pairs, 2)."""
        return np.column_stack(np.triu_indices(self.sensor_count, 1)).astype(np.int64)

    @cached_property
    def _principal_axes(self) -> Doubles:
        return np.asarray(np.linalg.svd(self.positions_m - self.centre_m)[2])

    @cached_property
    def dimension_count(self) -> int:
        """The number of principal axes whose extent exceeds the sensor position uncertainty."""
        extents_m = np.ptp(self.positions_m @ self._principal_axes.T, axis=0)
        min_extent_m = np.clip(
            2 * self.position_error_m, 0.002 * self.aperture_m, 0.02 * self.aperture_m
        )
        return int(np.count_nonzero(extents_m > min_extent_m))

    @property
    def shape(self) -> Literal["line", "flat", "3-D"]:
        return _SHAPES[self.dimension_count - 1]

    @property
    def ambiguity(self) -> Literal["cone", "mirror", "none"]:
        return "cone" if self.shape == "line" else "mirror" if self.shape == "flat" else "none"

    @cached_property
    def measures_azimuth(self) -> bool:
        return self.shape != "line" or bool(abs(self._principal_axes[0, 2]) < _VERTICAL_LINE_COSINE)

    @cached_property
    def measures_elevation(self) -> bool:
        return self.shape != "line" or not self.measures_azimuth

    @cached_property
    def axes(self) -> Doubles:
        """An orthonormal basis (3, 3) with one axis per row.

        The axes along which TDOAs constrain the DOA come first, then `source_side_normal`. A
        non-vertical linear array assumes sources at zero elevation.
        """
        if self.shape == "3-D":
            return np.eye(3)
        first_axis, second_axis, third_axis = self._principal_axes
        if self.shape == "flat":
            return np.array([first_axis, second_axis, self._orient_toward_sources(third_axis)])
        if self.measures_azimuth:
            first_axis = first_axis * (1, 1, 0) / np.hypot(first_axis[0], first_axis[1])
            second_axis = np.cross(_UP, first_axis)
        return np.array(
            [
                first_axis,
                self._orient_toward_sources(second_axis),
                np.cross(first_axis, second_axis),
            ]
        )

    @property
    def source_side_normal(self) -> Doubles | None:
        """The unit normal that selects one of two mirror solutions; None for a 3-D array."""
        return None if self.shape == "3-D" else self.axes[self.dimension_count]

    def _orient_toward_sources(self, normal: Doubles) -> Doubles:
        region_direction = (
            None if self.region_centre_m is None else self.region_centre_m - self.centre_m
        )
        left_direction = np.cross(_UP, self.positions_m[-1] - self.positions_m[0])
        for hint in (self.facing, region_direction, _UP, left_direction, *np.eye(3)):
            if hint is not None and abs(hint @ normal) > 0.02 * np.linalg.norm(hint):
                return normal if hint @ normal > 0 else -normal
        return normal

    def compute_path_differences_m(self, points_m: ArrayLike) -> Doubles:
        """Return source-to-sensor distances minus their mean; (..., 3) to (..., sensors)."""
        offsets_m = np.asarray(points_m, dtype=np.float64)[..., None, :] - self.positions_m
        distances_m = np.sqrt(np.einsum("...i,...i", offsets_m, offsets_m))
        return np.asarray(distances_m - distances_m.mean(axis=-1, keepdims=True))

    def compute_path_jacobian(self, points_m: Doubles) -> Doubles:
        """Return the Jacobian of the path differences by x, y and z; shape (..., sensors, 3)."""
        offsets_m = points_m[..., None, :] - self.positions_m
        unit_vectors = offsets_m / (np.linalg.norm(offsets_m, axis=-1, keepdims=True) + 1e-12)
        return np.asarray(unit_vectors - unit_vectors.mean(axis=-2, keepdims=True))

    def compute_arrivals_s(self, points_m: ArrayLike) -> Doubles:
        """Return relative arrival times (..., sensors) for sources at `points_m` (..., 3).

        Uses the near-field (spherical-wave) model and includes `channel_delays_s`.
        """
        return self.compute_path_differences_m(points_m) / self.speed_mps + self.channel_delays_s

    def compute_far_field_arrivals_s(self, directions: ArrayLike) -> Doubles:
        """Return relative arrival times (..., sensors) for unit `directions` (..., 3).

        Uses the far-field (plane-wave) model and includes `channel_delays_s`.
        """
        path_differences_m = (
            np.asarray(directions, dtype=np.float64) @ (self.centre_m - self.positions_m).T
        )
        return np.asarray(path_differences_m / self.speed_mps + self.channel_delays_s)

    def compute_diffuse_coherence(self, frequencies_hz: Doubles | Floats) -> Doubles:
        """Return the coherence of a diffuse (isotropic) field; (frequencies, sensors, sensors)."""
        return np.sinc(2 * frequencies_hz[:, None, None] * self.spacings_m / self.speed_mps)

    def sample_surrounding_positions_m(self, position_count: int) -> Doubles:
        """Sample (position_count, 3) positions, uniform in direction and in inverse range.

        Density thus falls with range as the sensitivity of the TDOAs does.
        """
        rng = np.random.default_rng(0)
        directions = rng.standard_normal((position_count, 3))
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
        offset_m = 0.7 * self.aperture_m
        ranges_m = (offset_m + 0.2) / rng.uniform(1e-3, 1, (position_count, 1)) - offset_m
        return np.asarray(self.centre_m + ranges_m * directions)


def select_band_hz(config: Config, rate_hz: float) -> tuple[float, float]:
    """Return the localisation band: `locate.band_hz`, or a default for the medium and rate."""
    max_hz = 0.475 * rate_hz
    if config.locate.band_hz is not None:
        low_hz, high_hz = config.locate.band_hz
        if low_hz >= max_hz:
            raise InputError(
                f"locate.band_hz starts at {low_hz:g} Hz, but audio at {rate_hz:g} Hz ends at "
                f"{rate_hz / 2:g} Hz; lower the band or raise the sample rate"
            )
        return low_hz, min(high_hz, rate_hz / 2)
    if config.medium.kind == "water":
        return min(60.0, max_hz / 16), max_hz
    # Most airborne sound is below 8 kHz, but a sample rate above 100 kHz implies ultrasound.
    return min(150.0, max_hz / 16), max_hz if rate_hz > 100_000 else min(max_hz, 8000.0)


def select_window_s(config: Config, geometry: Geometry) -> float:
    """Return the window length: `locate.window_s`, or a default long enough for the aperture."""
    min_window_s = _MIN_WINDOW_TO_DELAY_RATIO * (
        geometry.max_delay_s + np.ptp(geometry.channel_delays_s)
    )
    configured_s = config.locate.window_s
    if min_window_s > 30:
        raise InputError(
            f"the array is {geometry.aperture_m:g} m across, which needs windows of over 30 s; "
            "check that array.positions_m is in metres"
        )
    if configured_s is None:
        return float(DEFAULT_WINDOW_S * np.ceil(min_window_s / DEFAULT_WINDOW_S))
    if configured_s < min_window_s:
        raise InputError(
            f"locate.window_s is {configured_s:g}, but sound takes {geometry.max_delay_s:.3g} s to "
            f"cross this array of {geometry.aperture_m:.3g} m; use at least "
            f"{1.01 * min_window_s:.3g}, or check that array.positions_m is in metres"
        )
    return configured_s


def _compute_spacings_m(positions_m: Doubles) -> Doubles:
    return np.asarray(np.linalg.norm(positions_m[:, None] - positions_m, axis=2))


def _estimate_speed_error_mps(config: Config) -> float:
    medium = config.medium
    if medium.sound_speed_error_mps is not None:
        return medium.sound_speed_error_mps
    is_default_speed = medium.sound_speed_mps is None and medium.temperature_c is None
    return medium.speed_mps * (0.006 if is_default_speed else 0.002)  # in air, 3.5 °C and 1 °C
