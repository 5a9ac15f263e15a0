"""The tracker's measurement: one source's bearing and optional fix in one window."""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from rtacoustic.array.angles import wrap_angle_deg
from rtacoustic.messages.base import Message
from rtacoustic.messages.where import Bearing, Fix


class Observation(NamedTuple):
    bearing: Bearing
    fix: Fix | None

    @property
    def error_deg(self) -> float:
        """The 95% azimuth error, or the elevation error if the array measures only elevation."""
        return self.bearing.error_deg or self.bearing.elevation_error_deg or 180.0

    def swap_azimuths(self) -> Observation:
        """Return this observation with its azimuth and its alternate azimuth exchanged."""
        bearing = self.bearing
        swapped = replace(
            bearing,
            azimuth_deg=bearing.alternate_azimuth_deg,
            alternate_azimuth_deg=bearing.azimuth_deg,
        )
        return Observation(swapped, self.fix)

    def compute_separation_deg(self, other: Observation) -> float:
        """Return the azimuth difference to `other`, or the elevation difference if it has none."""
        bearing, other_bearing = self.bearing, other.bearing
        if bearing.azimuth_deg is not None and other_bearing.azimuth_deg is not None:
            return abs(wrap_angle_deg(bearing.azimuth_deg - other_bearing.azimuth_deg))
        return abs((bearing.elevation_deg or 0.0) - (other_bearing.elevation_deg or 0.0))


def collect_observations(messages: Iterable[Message]) -> list[Observation]:
    """Pair each bearing with the fix of the same window and rank, in message order."""
    observations: dict[tuple[float, int], Observation] = {}
    for message in messages:
        if isinstance(message, Bearing):
            observations[message.end_s, message.rank] = Observation(message, None)
        elif isinstance(message, Fix) and (key := (message.end_s, message.rank)) in observations:
            observations[key] = Observation(observations[key].bearing, message)
    return list(observations.values())
