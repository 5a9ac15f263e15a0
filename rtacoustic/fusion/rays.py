"""Conversion of a node's bearings to rays in the world frame: x east, y north, z up."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rtacoustic.messages.status import Status
from rtacoustic.messages.where import Bearing

Z_SCORE_95 = 1.96  # standard deviations in a two-sided 95% interval

_MAX_BEARING_ERROR_DEG = 30.0  # a less precise bearing is consistent with almost any position
_MIN_BEARING_STD_DEG = 0.01
_MAX_LINE_WIDTH = 0.03  # relative to the length of a linear array
# Within this tilt, a planar array gives a source and its mirror image the same azimuth.
_HORIZONTAL_PLANE_COSINE = math.cos(math.radians(2))


class PoseError(NamedTuple):
    """Standard deviations of each node's position and heading."""

    origin_m: float
    heading_deg: float


@dataclass(frozen=True, eq=False)
class Ray:
    """A line of bearing from a node's array centre, with standard deviations of its errors."""

    node: object
    start_m: tuple[float, float, float]
    start_std_m: float
    angle_rad: float  # anticlockwise from east
    angle_std_rad: float
    elevation_rad: float | None
    elevation_std_rad: float
    label: str | None

    def compute_range_m(self, x_m: float, y_m: float) -> float:
        """Return the horizontal distance from the ray's start to (`x_m`, `y_m`)."""
        return math.hypot(x_m - self.start_m[0], y_m - self.start_m[1])

    def compute_residual_rad(self, x_m: float, y_m: float) -> float:
        """Return the ray's angle minus the direction to (`x_m`, `y_m`), wrapped to [-pi, pi]."""
        point_angle_rad = math.atan2(y_m - self.start_m[1], x_m - self.start_m[0])
        return math.remainder(self.angle_rad - point_angle_rad, math.tau)


class Pose:
    """An array's position and heading in the world frame; converts valid bearings to rays."""

    def __init__(self, status: Status, pose_error: PoseError) -> None:
        assert status.origin_m is not None and status.heading_deg is not None
        self._pose_error = pose_error
        self._rotation_rad = math.radians(90 - status.heading_deg)  # from east to the array's +x
        positions_m = np.array(status.positions_m or [(0.0, 0.0, 0.0)])
        x_m, y_m, z_m = centre_m = positions_m.mean(axis=0).tolist()
        cos, sin = math.cos(self._rotation_rad), math.sin(self._rotation_rad)
        east_m, north_m, up_m = status.origin_m
        self.centre_m = east_m + cos * x_m - sin * y_m, north_m + sin * x_m + cos * y_m, up_m + z_m
        self._is_horizontal = len(positions_m) < 3 or _is_horizontal_plane(positions_m - centre_m)
        self._is_line = np.linalg.matrix_rank(positions_m - centre_m, rtol=_MAX_LINE_WIDTH) < 2
        self._is_side_known = status.facing is not None or status.region_m is not None

    def may_be_mirrored(self, bearing: Bearing) -> bool:
        """Return True if the azimuth has a mirror ambiguity and the source side is unknown."""
        has_lost_dimension = (
            bearing.alternate_azimuth_deg is not None
            and bearing.ambiguity == "cone"
            and not self._is_line
        )
        if has_lost_dimension:  # a failed channel: `facing` describes the whole array
            return True
        is_ambiguous = bearing.ambiguity == "cone" or (
            bearing.ambiguity == "mirror" and not self._is_horizontal
        )
        return is_ambiguous and not self._is_side_known

    def build_ray(self, node: object, bearing: Bearing, label: str | None) -> Ray | None:
        """Return the ray of `bearing`, or None if it is aliased, imprecise or possibly mirrored."""
        if bearing.azimuth_deg is None or bearing.error_deg is None:
            return None
        if bearing.ambiguity == "aliased" or bearing.error_deg > _MAX_BEARING_ERROR_DEG:
            return None
        if self.may_be_mirrored(bearing):
            return None
        elevation_rad = None
        if bearing.elevation_deg is not None and (
            bearing.ambiguity == "none" or self._is_side_known
        ):
            elevation_rad = math.radians(bearing.elevation_deg)
        return Ray(
            node=node,
            start_m=self.centre_m,
            start_std_m=self._pose_error.origin_m,
            angle_rad=self._rotation_rad + math.radians(bearing.azimuth_deg),
            angle_std_rad=self._compute_angle_std_rad(bearing.error_deg),
            elevation_rad=elevation_rad,
            elevation_std_rad=self._compute_angle_std_rad(bearing.elevation_error_deg or 180.0),
            label=label,
        )

    def _compute_angle_std_rad(self, error_deg: float) -> float:
        """Combine a 95% angle error with the heading error, which also stands in for tilt error."""
        std_deg = math.hypot(
            error_deg / Z_SCORE_95, self._pose_error.heading_deg, _MIN_BEARING_STD_DEG
        )
        return math.radians(std_deg)


def _is_horizontal_plane(offsets_m: np.ndarray) -> bool:
    normal = np.linalg.svd(offsets_m)[2][2]
    return bool(abs(normal[2]) > _HORIZONTAL_PLANE_COSINE)
