"""Angle wrapping, and conversion between spherical and Cartesian coordinates."""

import numpy as np

from rtacoustic.dsp.jit import Doubles


def spherical_to_cartesian(
    azimuth_deg: float, distance_m: float = 1.0, elevation_deg: float = 0.0
) -> Doubles:
    """Return the Cartesian position (3,) in metres at the given azimuth, distance and elevation."""
    azimuth, elevation = np.radians([azimuth_deg, elevation_deg])
    horizontal_norm = np.cos(elevation)
    unit_vector = np.array(
        [horizontal_norm * np.cos(azimuth), horizontal_norm * np.sin(azimuth), np.sin(elevation)]
    )
    return np.asarray(distance_m * unit_vector)


def compute_angles_deg(offset_m: Doubles) -> tuple[float, float]:
    """Return the azimuth in [0, 360) and the elevation of the vector `offset_m` (3,)."""
    x, y, z = offset_m
    azimuth, elevation = np.degrees([np.arctan2(y, x), np.arctan2(z, np.hypot(x, y))]).tolist()
    return round(azimuth, 9) % 360, elevation


def wrap_angle_deg(angle_deg: float) -> float:
    """Wrap `angle_deg` to [-180, 180)."""
    return (angle_deg + 180) % 360 - 180


def convert_to_compass_deg(azimuth_deg: float | None, heading_deg: float | None) -> float | None:
    """Return the bearing in [0, 360) clockwise from north, or None if either angle is None.

    `azimuth_deg` is anticlockwise from +x; `heading_deg` is the compass bearing of +x.
    """
    if azimuth_deg is None or heading_deg is None:
        return None
    return (heading_deg - azimuth_deg) % 360 % 360  # a tiny negative angle first rounds to 360
