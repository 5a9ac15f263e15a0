"""The base class, value types and limits shared by all sections."""

from typing import Annotated

from msgspec import Meta, Struct

MAX_CHANNELS = 256  # in a device or a file
MAX_SENSORS = 64  # in an array
MIN_RATE_HZ = 1_000
MAX_RATE_HZ = 1_000_000


Positive = Annotated[float, Meta(gt=0)]
NonNegative = Annotated[float, Meta(ge=0)]
Channel = Annotated[int, Meta(ge=1, le=MAX_CHANNELS)]
SampleRateHz = Annotated[int, Meta(ge=MIN_RATE_HZ, le=MAX_RATE_HZ)]
Coordinate = Annotated[float, Meta(ge=-1e7, le=1e7)]
# Write `Coordinate | Pair[Coordinate]`: with tuple[x, x] in such a union, msgspec 0.23 crashes the
# garbage collector.
type Pair[T] = Annotated[tuple[T, ...], Meta(min_length=2, max_length=2)]
Point = Annotated[tuple[Coordinate, ...], Meta(min_length=2, max_length=3)]


class Section(Struct, frozen=True, forbid_unknown_fields=True):
    """A group of settings. `__post_init__` may raise InputError for inconsistent keys."""


def to_xyz(point: tuple[float, ...]) -> tuple[float, float, float]:
    """Convert (x, y) or (x, y, z) to (x, y, z); z defaults to 0."""
    return point[0], point[1], point[2] if len(point) > 2 else 0.0
