"""The state of one track: Kalman filters, detection history and label votes."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from statistics import linear_regression
from typing import NamedTuple

from rtacoustic.array.angles import wrap_angle_deg
from rtacoustic.tracking.kalman import ConstantVelocityKalmanFilter
from rtacoustic.tracking.observation import Observation
from rtacoustic.tracking.votes import LabelVotes

MIN_GATE_DEG, MAX_GATE_DEG = 15.0, 45.0  # lower and upper limit of the association gate
RATE_DECAY_S = 0.7  # time constant with which the rate of an undetected source decays
_SAME_SOURCE_DEG = 8.0
_TREND_WINDOW_S = 3.0
_ELEVATION_HISTORY_LENGTH = 8  # measurements
_VOTE_DECAY = 0.8  # per prediction


class AzimuthTrend(NamedTuple):
    """The least-squares slope of recent azimuths, and the time span that it was fitted over."""

    rate_deg_per_s: float
    duration_s: float


class TrackState:
    """One tracked source, with a Kalman filter for each measured angle and position coordinate."""

    def __init__(
        self, observation: Observation, compute_range_m: Callable[[Sequence[float]], float]
    ) -> None:
        self.id: int | None = None  # None until the track is confirmed
        self.azimuth: ConstantVelocityKalmanFilter | None = None
        self.elevation: ConstantVelocityKalmanFilter | None = None
        self.position: list[ConstantVelocityKalmanFilter] = []
        self.detection_times_s: deque[float] = deque(maxlen=128)  # window centres
        self._azimuth_history: deque[tuple[float, float]] = deque(maxlen=32)  # (time, azimuth)
        self._recent_elevations_deg: deque[float] = deque(maxlen=_ELEVATION_HISTORY_LENGTH)
        self.last_bearing = observation.bearing
        self.last_detected_s = self._last_fix_s = self.last_updated_s = observation.bearing.end_s
        self.last_occluded_s = -math.inf  # when another source may last have masked it
        self.votes = LabelVotes(_VOTE_DECAY)
        self._compute_range_m = compute_range_m
        self.update(observation)

    def predict(self, step_s: float, now_s: float) -> None:
        """Run the Kalman prediction step of every filter."""
        silence_s = now_s - max(self.last_detected_s, self.last_occluded_s)
        rate_decay = math.exp(-step_s / RATE_DECAY_S) if silence_s > RATE_DECAY_S else 1.0
        if self.position and self.last_detected_s - self._last_fix_s > RATE_DECAY_S:
            self.position = []  # still detected, but outside the area that gives fixes
        for axis_filter in (self.azimuth, self.elevation, *self.position):
            if axis_filter:
                axis_filter.predict(step_s, rate_decay)
        self._clamp_elevation()

    def _clamp_elevation(self) -> None:
        """Keep the elevation within the range of its recent measurements.

        It plays no part in gating and echoes make it jump, so nothing else stops a wrong rate.
        """
        if self.elevation:
            self.elevation.clamp_value(
                min(self._recent_elevations_deg), max(self._recent_elevations_deg)
            )

    def compute_alternate_azimuth_deg(self) -> float | None:
        """Return the last bearing's alternate azimuth, mirrored from the filtered azimuth."""
        bearing = self.last_bearing
        if not self.azimuth or bearing.azimuth_deg is None or bearing.alternate_azimuth_deg is None:
            return None
        offset_deg = (
            0.0 if bearing.ambiguity == "aliased" else bearing.azimuth_deg - self.azimuth.value
        )
        return (bearing.alternate_azimuth_deg + offset_deg) % 360 % 360

    def compute_gating_distance(self, observation: Observation) -> tuple[float, float]:
        """Return the squared innovation of `observation` and its variance, in square degrees."""
        bearing, fix = observation
        if fix and self.position:
            measured = zip(self.position, (fix.x_m, fix.y_m, fix.z_m or 0.0), strict=True)
            innovations = [
                axis_filter.compute_innovation(value, fix.error_m)
                for axis_filter, value in measured
            ]
            squared_scale = self.position[0].units_per_deg ** 2
            return (
                sum(innovation**2 for innovation, _ in innovations) / squared_scale,
                innovations[0][1] / squared_scale,
            )
        if self.position and bearing.azimuth_deg is None:  # angles are undefined inside the array
            return MIN_GATE_DEG**2 / 2, MIN_GATE_DEG**2
        elevation_innovation = None
        if self.elevation and bearing.elevation_deg is not None:
            elevation_innovation = self.elevation.compute_innovation(
                bearing.elevation_deg, bearing.elevation_error_deg or 0.0
            )
        if self.azimuth is None or bearing.azimuth_deg is None:
            return (
                (elevation_innovation[0] ** 2, elevation_innovation[1])
                if elevation_innovation
                else (math.inf, 1.0)
            )
        # Floor reflections make elevation jump, so it only scales the azimuth, by cos(elevation).
        elevation_deg = self.elevation.value if self.elevation else 0.0
        azimuth_weight = max(math.cos(math.radians(elevation_deg)), 0.2) ** 2
        innovation, variance = self.azimuth.compute_innovation(
            bearing.azimuth_deg, bearing.error_deg or 0.0
        )
        return azimuth_weight * innovation * innovation, azimuth_weight * variance

    def update(self, observation: Observation) -> None:
        """Run the Kalman update step with `observation`, and record the detection."""
        bearing, fix = observation
        # After a gap, the observation may come from another source.
        if bearing.start_s - self.last_detected_s > RATE_DECAY_S / 2:
            self.votes.apply_decay(0.1)
            if (
                self.compute_gating_distance(observation)[0]
                > max(_SAME_SOURCE_DEG, observation.error_deg) ** 2
            ):
                self.votes = LabelVotes(_VOTE_DECAY)
        self.azimuth = _update_filter(self.azimuth, bearing.azimuth_deg, bearing.error_deg, True)
        self.elevation = _update_filter(
            self.elevation, bearing.elevation_deg, bearing.elevation_error_deg
        )
        if bearing.elevation_deg is None:  # the channels still in use cannot measure it
            self.elevation = None
        else:
            self._recent_elevations_deg.append(bearing.elevation_deg)
        self._clamp_elevation()
        if bearing.azimuth_deg is None and self.azimuth:  # overhead, so nothing corrects the rate
            self.azimuth.rate = 0.0
        if fix:
            point_m, self._last_fix_s = (fix.x_m, fix.y_m, fix.z_m or 0.0), fix.end_s
            metres_per_deg = math.radians(self._compute_range_m(point_m))
            for axis_filter, value in zip(self.position, point_m, strict=False):
                axis_filter.units_per_deg = metres_per_deg
                axis_filter.update(value, fix.error_m)
            self.position = self.position or [
                ConstantVelocityKalmanFilter(coordinate_m, fix.error_m, metres_per_deg, False)
                for coordinate_m in point_m
            ]
        if bearing.azimuth_deg is not None:
            self._azimuth_history.append((bearing.end_s, bearing.azimuth_deg))
        self.last_updated_s, self.last_bearing = bearing.end_s, bearing
        self.record_detection(observation)

    def record_detection(self, observation: Observation) -> None:
        """Record a detection without updating the filters."""
        bearing = observation.bearing
        if observation.fix:
            self._last_fix_s = bearing.end_s
        self.last_detected_s = bearing.end_s
        self.detection_times_s.append((bearing.start_s + bearing.end_s) / 2)

    def count_detections(self, start_s: float, end_s: float) -> int:
        return sum(start_s <= time_s <= end_s for time_s in self.detection_times_s)

    def estimate_azimuth_trend(self, now_s: float) -> AzimuthTrend | None:
        """Return the linear trend of recent azimuths, or None if there are fewer than four."""
        recent_history = [
            point for point in self._azimuth_history if now_s - point[0] < _TREND_WINDOW_S
        ]
        if len(recent_history) < 4:
            return None
        times_s = [time_s for time_s, _ in recent_history]
        relative_azimuths_deg = [
            wrap_angle_deg(azimuth_deg - recent_history[-1][1]) for _, azimuth_deg in recent_history
        ]
        return AzimuthTrend(
            linear_regression(times_s, relative_azimuths_deg).slope, times_s[-1] - times_s[0]
        )

    def compute_separation_deg(self, other: TrackState) -> float:
        """Return the distance to `other` in degrees, or infinity without a common coordinate."""
        if self.position and other.position:
            filter_pairs = list(zip(self.position, other.position, strict=True))
        elif self.azimuth and other.azimuth:
            filter_pairs = [(self.azimuth, other.azimuth)]
        elif self.elevation and other.elevation:
            filter_pairs = [(self.elevation, other.elevation)]
        else:
            return math.inf
        return math.hypot(
            *(
                own_filter.compute_innovation(other_filter.value, 0)[0] / own_filter.units_per_deg
                for own_filter, other_filter in filter_pairs
            )
        )


def _update_filter(
    axis_filter: ConstantVelocityKalmanFilter | None,
    value: float | None,
    error: float | None,
    is_circular: bool = False,
) -> ConstantVelocityKalmanFilter | None:
    if value is None:
        return axis_filter
    if axis_filter is None or (
        is_circular and abs(axis_filter.compute_innovation(value, 0.0)[0]) > 2 * MAX_GATE_DEG
    ):  # an azimuth jump this large means that the source passed overhead
        return ConstantVelocityKalmanFilter(value, error or 0.0, 1.0, is_circular)
    axis_filter.update(value, error or 0.0)
    return axis_filter
