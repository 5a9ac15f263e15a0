"""Terminal text for the groups of fields that several topics have."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rtacoustic.messages.click import Click
    from rtacoustic.messages.scene import Event, Track
    from rtacoustic.messages.what import Classification
    from rtacoustic.messages.where import Bearing, Fix


def format_label(message: Classification | Track | Event) -> str:
    return (message.label or "") + (
        f" {message.confidence:.0%}" if message.label and message.confidence is not None else ""
    )


def format_direction(message: Bearing | Track | Event | Click) -> str:
    parts = []
    if message.azimuth_deg is not None:
        error = "" if message.error_deg is None else f" ±{message.error_deg:.1f}"
        parts.append(f"azimuth {message.azimuth_deg:5.1f}°{error}")
    if message.alternate_azimuth_deg is not None:
        parts.append(f"or {message.alternate_azimuth_deg:.1f}°")
    if message.elevation_deg is not None:
        parts.append(f"elevation {message.elevation_deg:.0f}°")
    if message.compass_deg is not None:
        parts.append(f"compass {message.compass_deg:.0f}°")
    return "  ".join(parts)


def format_position(message: Fix | Track | Event) -> str:
    coordinates = [
        f"{value:.2f}" for value in (message.x_m, message.y_m, message.z_m) if value is not None
    ]
    error = "" if message.error_m is None else f" ±{message.error_m:.2f}"
    wgs84 = (
        ""
        if message.latitude_deg is None
        else f"  WGS84 {message.latitude_deg:.6f}, {message.longitude_deg:.6f}"
    )
    return f"at ({', '.join(coordinates)}){error} m{wgs84}" if coordinates else ""


def format_numbers(values: Iterable[float | None]) -> str:
    return " ".join("-" if value is None else f"{value:.1f}" for value in values)
