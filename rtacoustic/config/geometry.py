"""Settings for the array geometry and source localisation."""

import math
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import force_setattr

from rtacoustic.config.geodesy import (
    EAST_HEADING_DEG,
    LocalFrame,
    compute_centroid_wgs84,
    validate_wgs84,
)
from rtacoustic.config.section import (
    MAX_SENSORS,
    Channel,
    Coordinate,
    NonNegative,
    Pair,
    Point,
    Section,
    to_xyz,
)
from rtacoustic.errors import InputError

Extent = Coordinate | Pair[Coordinate]
AngleDeg = Annotated[float, Meta(ge=-360, le=360)]
DelayS = Annotated[float, Meta(ge=-1, le=1)]
LengthM = Annotated[float, Meta(ge=0, le=1e4)]
Positions = Annotated[tuple[Point, ...], Meta(min_length=1, max_length=MAX_SENSORS)]
Weighting = Literal["phat", "scot", "roth", "plain"]


class Array(Section, frozen=True):
    positions_m: Positions | None = None  # x, y[, z] of each channel in use
    position_error_m: LengthM | None = None  # standard deviation; default: 1% of the array's size
    facing: Point | None = None  # a vector into the half-space that contains the sources
    origin_m: Point | None = None  # this array's world position, for fusion
    heading_deg: float | None = None  # compass direction of +x, clockwise from north
    channel_delays_s: tuple[DelayS, ...] | None = None  # the delay of each channel in use
    inverted: tuple[Channel, ...] = ()  # channels, among those in use, of reversed polarity
    # [latitude, longitude, height_m] of each channel. It sets positions_m: x east and y north of
    # origin_wgs84, or by default of the sensors' centroid.
    positions_wgs84: Positions | None = None
    origin_wgs84: Point | None = None  # [latitude, longitude, height_m], in place of origin_m

    def __post_init__(self) -> None:
        self._resolve_wgs84()
        if self.facing is not None and not any(self.facing):
            raise InputError("facing is all zeros; give a direction, such as [0, 0, 1] for up")
        if self.positions_m is None:
            return
        sensor_count = len(self.positions_m)
        if self.channel_delays_s is not None and len(self.channel_delays_s) != sensor_count:
            raise InputError(
                f"channel_delays_s has {len(self.channel_delays_s)} values for {sensor_count} "
                "positions; give one for each"
            )
        if max(self.inverted, default=0) > sensor_count:
            raise InputError(
                f"inverted names channel {max(self.inverted)}, but there are {sensor_count} "
                "positions; count among the channels in use, from 1"
            )

    @property
    def local_frame(self) -> LocalFrame | None:
        """The frame of `positions_m` on the Earth; None without a WGS84 position."""
        heading_deg = EAST_HEADING_DEG if self.heading_deg is None else self.heading_deg
        if self.origin_wgs84:
            return LocalFrame(to_xyz(self.origin_wgs84), heading_deg)
        if self.positions_wgs84:
            return LocalFrame(compute_centroid_wgs84(self.positions_wgs84), heading_deg)
        return None

    def _resolve_wgs84(self) -> None:
        """Validate the WGS84 keys, and derive `positions_m` and `heading_deg` from them."""
        keys = [key for key in ("positions_wgs84", "origin_wgs84") if getattr(self, key)]
        if not keys:
            return
        if self.origin_m is not None:
            raise InputError(f"origin_m and {keys[0]} both position the array; remove one")
        origins = [self.origin_wgs84] if self.origin_wgs84 else []
        validate_wgs84(" or ".join(keys), [*(self.positions_wgs84 or ()), *origins])
        if not (self.positions_wgs84 and (frame := self.local_frame)):
            return
        positions_m = tuple(frame.convert_to_local_m(to_xyz(p)) for p in self.positions_wgs84)
        # A copy of this section, or a file written from it, has both keys.
        if self.positions_m and (
            len(self.positions_m) != len(positions_m)
            or max(map(math.dist, map(to_xyz, self.positions_m), positions_m, strict=True)) > 0.01
        ):
            raise InputError("positions_m and positions_wgs84 disagree; give only one of them")
        force_setattr(self, "positions_m", positions_m)
        force_setattr(self, "heading_deg", frame.heading_deg)


class Region(Section, frozen=True):
    x: Extent  # [from, to], or one value
    y: Extent  # [from, to], or one value
    z: Extent = 0.0  # the source height, or [from, to]

    def __post_init__(self) -> None:
        if all(low == high for low, high in self.bounds_m):
            raise InputError("this is a single point; give a range, such as x: [0, 10]")

    @property
    def bounds_m(self) -> list[tuple[float, float]]:
        """The (min, max) of x, y and z."""
        extents = (e if isinstance(e, tuple | list) else (e,) for e in (self.x, self.y, self.z))
        return [(min(extent), max(extent)) for extent in extents]


class Locate(Section, frozen=True):
    band_hz: tuple[NonNegative, NonNegative] | None = None  # default: suits the medium and rate
    # The hop is half a window. Default: 0.256, or longer if the array's aperture requires it.
    window_s: Annotated[float, Meta(ge=0.01, le=30)] | None = None
    max_sources: Annotated[int, Meta(ge=1, le=8)] = 1  # bearings and fixes per window
    # Azimuths to exclude: [from, to], anticlockwise, or a list of such sectors.
    ignore_deg: tuple[AngleDeg | Pair[AngleDeg], ...] = ()
    noise_recording: Path | None = None  # the machine that carries the array, heard alone
    region_m: Region | None = None  # enables position fixes
    height_error_m: LengthM = 0.0  # standard deviation of sources about a single region_m.z
    model: Path | None = None  # default: trained from the geometry at first start, then cached
    method: Literal["network", "geometry"] = "network"  # position estimator for the TDOAs
    weighting: Weighting = "phat"  # GCC weighting of the cross-spectra for TDOA estimation
    # Locate each sound from its onsets, instead of each window from its waveforms. Default: if
    # the sensors are about 30 m apart or more in air, or 120 m in water.
    onsets: bool | None = None

    def __post_init__(self) -> None:
        if self.band_hz is not None and self.band_hz[0] >= self.band_hz[1]:
            raise InputError(f"band_hz is {list(self.band_hz)}; give [low, high] with low < high")
        if any((end - start) % 360 == 0 for start, end in self.ignored_sectors_deg):
            raise InputError("a sector of ignore_deg is empty or the whole circle; change one end")

    def is_azimuth_ignored(self, azimuth_deg: float | None) -> bool:
        """Return True if `azimuth_deg` is in a sector of `ignore_deg`."""
        return azimuth_deg is not None and any(
            (azimuth_deg - start_deg) % 360 <= (end_deg - start_deg) % 360
            for start_deg, end_deg in self.ignored_sectors_deg
        )

    @property
    def ignored_sectors_deg(self) -> list[tuple[float, float]]:
        """`ignore_deg` normalised to a list of (from, to)."""
        sectors = [(s[0], s[1]) for s in self.ignore_deg if isinstance(s, tuple | list)]
        endpoints = [end for end in self.ignore_deg if isinstance(end, int | float)]
        if not endpoints:
            return sectors
        if sectors or len(endpoints) != 2:
            raise InputError("ignore_deg takes [from, to] or a list of them, such as [[170, 190]]")
        return [(endpoints[0], endpoints[1])]
