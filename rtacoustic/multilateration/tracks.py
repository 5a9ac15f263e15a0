"""Tracks of sources that emit separate sounds: successive fixes within reach share an id."""

import math
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from rtacoustic.messages.scene import Track
from rtacoustic.messages.where import Bearing, Fix

_TIMEOUT_S = 10.0
_MAX_SPEED_MPS = 3.0


class FixLinker:
    """Nearest-neighbour association, without filtering: each message has one sound's position."""

    def __init__(self, allocate_id: Callable[[], int]) -> None:
        self._allocate_id = allocate_id
        self._tracks: dict[int, Track] = {}

    def link_fix(self, fix: Fix, bearing: Bearing) -> Track:
        """Return the message of the track that `fix` continues or starts."""

        def compute_gate_fraction(track: Track) -> float:
            distance_m = math.dist((fix.x_m, fix.y_m), (track.x_m or 0.0, track.y_m or 0.0))
            travel_m = _MAX_SPEED_MPS * abs(fix.start_s - track.start_s)
            return distance_m / (math.hypot(fix.error_m, track.error_m or 0.0) + travel_m)

        nearest = min(self._tracks.values(), key=compute_gate_fraction, default=None)
        track_id = (
            nearest.id if nearest and compute_gate_fraction(nearest) < 1 else self._allocate_id()
        )
        self._tracks[track_id] = Track(
            start_s=fix.start_s,
            end_s=fix.end_s,
            id=track_id,
            azimuth_deg=bearing.azimuth_deg,
            elevation_deg=bearing.elevation_deg,
            error_deg=bearing.error_deg,
            elevation_error_deg=bearing.elevation_error_deg,
            compass_deg=bearing.compass_deg,
            x_m=fix.x_m,
            y_m=fix.y_m,
            z_m=fix.z_m,
            error_m=fix.error_m,
        )
        return replace(self._tracks[track_id])

    def end_tracks(self, now_s: float) -> Iterator[Track]:
        """Yield the last message of each track that has timed out by `now_s`."""
        for track in list(self._tracks.values()):
            if now_s > track.end_s + _TIMEOUT_S:
                yield replace(self._tracks.pop(track.id), heard=False, ended=True)
