"""Localisation messages: TDOAs, bearings and position fixes."""

from collections.abc import Iterator
from typing import Literal

from rtacoustic.messages.base import Message, Row
from rtacoustic.messages.field_text import (
    format_direction,
    format_position,
)

Ambiguity = Literal["none", "mirror", "cone", "aliased"]


class Delays(Message, tag="delays", kw_only=True):
    """The strongest source's TDOAs, estimated jointly so that they sum to zero around any loop."""

    pairs: list[tuple[int, int]]  # healthy channels among those in use, from 1
    delays_s: list[float]  # arrival at the second minus arrival at the first
    strengths: list[float]  # each pair's normalised correlation at that delay, 0 to 1

    is_high_volume = True
    csv_columns = ("first", "second", "delay_s", "strength")

    def format_fields(self) -> list[str]:
        pairs = zip(self.pairs, self.delays_s, strict=True)
        return [f"{a}-{b} {delay_s * 1e6:.1f} µs" for (a, b), delay_s in pairs]

    def generate_rows(self) -> Iterator[Row]:
        for pair, delay_s, strength in zip(self.pairs, self.delays_s, self.strengths, strict=True):
            yield {"first": pair[0], "second": pair[1], "delay_s": delay_s, "strength": strength}


class Bearing(Message, tag="bearing", kw_only=True):
    """A source's direction of arrival (DOA) at the centre of the array."""

    azimuth_deg: float | None  # anticlockwise from +x; null if unobservable with this array
    elevation_deg: float | None  # up from the x-y plane; null if unobservable with this array
    error_deg: float | None  # 95% bound on the azimuth error
    elevation_error_deg: float | None  # 95% bound on the elevation error
    strength: float  # the fraction of the window's signal that this direction explains, 0 to 1
    rank: int  # 0 is the strongest
    # Which other directions fit equally well: the reflection in a planar array's plane (mirror),
    # any rotation about a linear array's axis (cone), or a grating lobe, as with a tone on widely
    # spaced sensors (aliased).
    ambiguity: Ambiguity
    compass_deg: float | None  # clockwise from north; null without array.heading_deg
    alternate_azimuth_deg: float | None = None  # of the mirror image or the likeliest alias

    def format_fields(self) -> list[str]:
        ambiguity = "" if self.ambiguity == "none" else f"({self.ambiguity})"
        return [
            format_direction(self),
            f"strength {self.strength:.2f}",
            f"rank {self.rank}" * (self.rank > 0),
            ambiguity,
        ]


class Fix(Message, tag="fix", kw_only=True):
    """The position of a source."""

    x_m: float  # in the frame that `frame` names
    y_m: float  # likewise
    z_m: float | None  # the region's z if that is a single value; null if unknown
    error_m: float  # 95% bound on the position error
    method: Literal["network", "geometry", "fusion"]  # the position estimator
    frame: Literal["array", "world"]  # that of array.positions_m, or x east and y north
    rank: int = 0  # of the corresponding bearing
    label: str | None = None  # from fusion: the label that the nodes report
    nodes: tuple[str, ...] = ()  # from fusion: the nodes whose bearings were triangulated
    latitude_deg: float | None = None  # WGS84; null unless the array has a WGS84 position
    longitude_deg: float | None = None

    def format_fields(self) -> list[str]:
        return [format_position(self), f"({self.method})"]
