"""WGS84 coordinates: validation, and conversion to and from a local Cartesian frame."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

lazy import pymap3d

from rtacoustic.config.section import to_xyz
from rtacoustic.errors import InputError

logger = logging.getLogger(__name__)

type Xyz = tuple[float, float, float]

EAST_HEADING_DEG = 90.0
MAX_SITE_EXTENT_M = 200_000.0
_MAX_HEIGHT_M = 12_000.0
_POLAR_CIRCLE_DEG = 66.56


@dataclass(frozen=True)
class LocalFrame:
    """A local tangent plane, z up. With the default heading it is east, north, up (ENU)."""

    origin_wgs84: Xyz  # latitude_deg, longitude_deg, height_m
    heading_deg: float = EAST_HEADING_DEG  # compass direction of +x

    def convert_to_local_m(self, point_wgs84: Sequence[float]) -> Xyz:
        """Return (x, y, z) of [latitude_deg, longitude_deg, height_m]."""
        east_m, north_m, up_m = pymap3d.geodetic2enu(*point_wgs84, *self.origin_wgs84)
        horizontal_m = complex(east_m, north_m) / self._x_axis
        return horizontal_m.real, horizontal_m.imag, float(up_m)

    def convert_to_wgs84(self, x_m: float, y_m: float, z_m: float) -> Xyz:
        """Return (latitude_deg, longitude_deg, height_m) of a local point."""
        horizontal_m = complex(x_m, y_m) * self._x_axis
        latitude_deg, longitude_deg, height_m = pymap3d.enu2geodetic(
            horizontal_m.real, horizontal_m.imag, z_m, *self.origin_wgs84
        )
        return float(latitude_deg), float(longitude_deg), float(height_m)

    @property
    def _x_axis(self) -> complex:
        heading_rad = math.radians(self.heading_deg)
        return complex(math.sin(heading_rad), math.cos(heading_rad))


def compute_centroid_wgs84(points_wgs84: Sequence[tuple[float, ...]]) -> Xyz:
    """Return the mean position, at the mean height. It is valid across the antimeridian."""
    points = [to_xyz(point) for point in points_wgs84]
    frame = LocalFrame(points[0])
    x_m, y_m, z_m = (
        sum(axis) / len(points) for axis in zip(*map(frame.convert_to_local_m, points), strict=True)
    )
    return (*frame.convert_to_wgs84(x_m, y_m, z_m)[:2], sum(p[2] for p in points) / len(points))


def compute_distance_m(first_wgs84: Xyz, second_wgs84: Xyz) -> float:
    """Return the straight-line distance between two points."""
    return math.hypot(*LocalFrame(first_wgs84).convert_to_local_m(second_wgs84))


def validate_wgs84(key: str, points_wgs84: Sequence[tuple[float, ...]]) -> None:
    """Raise InputError, naming `key`, unless the points are in range and belong to one site."""
    order = "give [latitude, longitude, height_m]"
    for point in points_wgs84:
        latitude_deg, longitude_deg, height_m = to_xyz(point)
        if abs(latitude_deg) > 90:
            is_swapped = abs(latitude_deg) <= 180 and abs(longitude_deg) <= 90
            problem = "look swapped" if is_swapped else "must be in decimal degrees"
            raise InputError(
                f"{key} has latitude {latitude_deg:g}, outside -90 to 90: latitude and longitude "
                f"{problem}; {order}"
            )
        if abs(longitude_deg) > 180:
            raise InputError(f"{key} has longitude {longitude_deg:g}, outside -180 to 180; {order}")
        if abs(height_m) > _MAX_HEIGHT_M:
            raise InputError(f"{key} has height {height_m:g} m, beyond ±{_MAX_HEIGHT_M:g}; {order}")
        if len(point) != len(points_wgs84[0]):
            raise InputError(
                f"{key} has {list(point)} and {list(points_wgs84[0])}; {order} for all"
            )
        distance_m = compute_distance_m(to_xyz(points_wgs84[0]), to_xyz(point))
        if distance_m > MAX_SITE_EXTENT_M:
            raise InputError(
                f"{key} has {list(point)}, {distance_m / 1000:.0f} km from "
                f"{list(points_wgs84[0])}; check for a swapped latitude and longitude, or a sign"
            )
    _warn_if_polar(key, *points_wgs84[0][:2])


@cache  # once, though a section is validated again whenever it is copied
def _warn_if_polar(key: str, latitude_deg: float, longitude_deg: float) -> None:
    if abs(latitude_deg) > _POLAR_CIRCLE_DEG > abs(longitude_deg):
        logger.warning(
            "%s has latitude %g and longitude %g, in the %s; if swapped, put latitude first",
            *(key, latitude_deg, longitude_deg, "Arctic" if latitude_deg > 0 else "Antarctic"),
        )
