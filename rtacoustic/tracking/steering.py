"""The conversion of tracks to the separator's steering targets."""

from collections.abc import Iterable

from rtacoustic.array.angles import spherical_to_cartesian
from rtacoustic.messages.internal import SteeringTarget
from rtacoustic.tracking.track_state import TrackState

_MIN_ONSET_S = 1.0  # beside another source, a sound may go undetected this long


def build_steering_targets(
    tracks: Iterable[TrackState], start_s: float, end_s: float
) -> dict[int, SteeringTarget]:
    """Return the target of each confirmed track, for the window from `start_s` to `end_s`."""
    targets = {}
    for track in tracks:
        azimuth_deg, elevation_deg = (
            axis_filter.value if axis_filter else 0.0
            for axis_filter in (track.azimuth, track.elevation)
        )
        targets[track.id or 0] = SteeringTarget(
            tuple(spherical_to_cartesian(azimuth_deg, 1.0, elevation_deg).tolist()),
            tuple(axis_filter.value for axis_filter in track.position) or None,
            max(end_s - track.detection_times_s[0] + (end_s - start_s), _MIN_ONSET_S),
        )
    return targets
