"""Association for two crossing tracks whose DOAs a compact array cannot resolve."""

import math
from typing import Self

from rtacoustic.array.angles import wrap_angle_deg
from rtacoustic.tracking.kalman import ConstantVelocityKalmanFilter
from rtacoustic.tracking.observation import Observation
from rtacoustic.tracking.track_state import MIN_GATE_DEG, TrackState

_MERGE_DEG = 65.0  # closer sources may merge into one DOA anywhere between them
_MIN_CLOSING_RATE_DEG_PER_S = 7.0  # DOAs of stationary sources seldom drift faster
_MAX_DETECTION_AGE_S = 1.5
_ATTRIBUTION_MARGIN_DEG = 4.0


class TrackCrossing:
    """Two tracks that coast at constant rate, updated only by unambiguous observations."""

    def __init__(
        self,
        targets: tuple[TrackState, TrackState],
        azimuth_filters: list[ConstantVelocityKalmanFilter],
        end_s: float,
    ) -> None:
        self.targets, self._azimuth_filters, self._end_s = targets, azimuth_filters, end_s

    @classmethod
    def detect_crossing(cls, targets: tuple[TrackState, TrackState], now_s: float) -> Self | None:
        """Return the crossing that `targets` are entering, or None.

        Tracks with a position are excluded, because fixes do not merge.
        """
        azimuth_filters = [
            target.azimuth
            for target in targets
            if target.azimuth
            and target.id
            and not target.position
            and now_s - target.last_detected_s < _MAX_DETECTION_AGE_S
        ]
        if (
            len(azimuth_filters) < 2
            or abs(gap_deg := wrap_angle_deg(azimuth_filters[1].value - azimuth_filters[0].value))
            > _MERGE_DEG
        ):
            return None
        first_trend, second_trend = (target.estimate_azimuth_trend(now_s) for target in targets)
        if first_trend is None or second_trend is None:
            return None
        closing_rate_deg_per_s = math.copysign(1, gap_deg) * (
            first_trend.rate_deg_per_s - second_trend.rate_deg_per_s
        )
        closed_deg = closing_rate_deg_per_s * min(first_trend.duration_s, second_trend.duration_s)
        if closing_rate_deg_per_s < _MIN_CLOSING_RATE_DEG_PER_S or closed_deg < MIN_GATE_DEG:
            return None
        azimuth_filters[0].rate, azimuth_filters[1].rate = (
            first_trend.rate_deg_per_s,
            second_trend.rate_deg_per_s,
        )
        return cls(
            targets, azimuth_filters, now_s + (abs(gap_deg) + _MERGE_DEG) / closing_rate_deg_per_s
        )

    def is_over(self, now_s: float) -> bool:
        return now_s > self._end_s

    def assign_observations(
        self, observations: list[Observation], now_s: float
    ) -> list[Observation]:
        """Assign up to two observations to the crossing tracks, and return the unassigned ones."""
        half_gap_deg = (
            wrap_angle_deg(self._azimuth_filters[1].value - self._azimuth_filters[0].value) / 2
        )
        midpoint_deg = self._azimuth_filters[0].value + half_gap_deg
        gated = [
            (wrap_angle_deg(azimuth_deg - midpoint_deg), observation)
            for observation in observations
            if (azimuth_deg := observation.bearing.azimuth_deg) is not None
            and abs(wrap_angle_deg(azimuth_deg - midpoint_deg))
            < max(abs(half_gap_deg), _MERGE_DEG / 2) + MIN_GATE_DEG
        ][:2]
        for target in self.targets:
            target.last_occluded_s = now_s if gated else target.last_occluded_s
        if len(gated) == 2:
            gated.sort(key=lambda pair: pair[0], reverse=half_gap_deg < 0)
            for target, (_, observation) in zip(self.targets, gated, strict=True):
                target.update(observation)
        elif gated:
            self._assign_single_observation(*gated[0], half_gap_deg)
        assigned = [observation for _, observation in gated]
        return [observation for observation in observations if observation not in assigned]

    def _assign_single_observation(
        self, offset_deg: float, observation: Observation, half_gap_deg: float
    ) -> None:
        nearer_target = self.targets[offset_deg * half_gap_deg > 0]
        inside_deg = abs(half_gap_deg) - abs(offset_deg)
        if inside_deg < (
            _ATTRIBUTION_MARGIN_DEG
            if abs(half_gap_deg) > MIN_GATE_DEG
            else -_ATTRIBUTION_MARGIN_DEG
        ):
            nearer_target.update(observation)
            return
        for target in self.targets:
            target.record_detection(observation)
