"""An event's direction and position: the energy-weighted mode of its windows' estimates."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rtacoustic.array.angles import convert_to_compass_deg, wrap_angle_deg
from rtacoustic.array.geometry import Geometry
from rtacoustic.dsp.jit import Doubles
from rtacoustic.messages.scene import Event, Track
from rtacoustic.messages.where import Bearing, Fix
from rtacoustic.tracking.observation import Observation

_MODE_WIDTH_DEG = 10.0
_MIN_ERROR_DEG = 2.0  # limits the weight of one very precise window
_SPREAD_QUANTILE = 0.7  # of the windows' weight, which the error bound covers


class WeightedObservation(NamedTuple):
    observation: Observation
    weight: float  # grows with the event's energy in the window


class DirectionEstimator:
    """Compares and combines the observations of one array."""

    def __init__(self, geometry: Geometry, heading_deg: float | None) -> None:
        self._centre_m, self._min_range_m = geometry.centre_m.tolist(), geometry.aperture_m / 2
        self._heading_deg = heading_deg

    def compute_separation_deg(self, first: Observation, second: Observation | Track) -> float:
        """Return the angle between two estimates, or that which their positions subtend."""
        bearing, fix = (second, second) if isinstance(second, Track) else second
        if first.fix and fix and fix.x_m is not None:
            point_m = _get_point_m(first.fix)
            range_m = max(math.dist(point_m, self._centre_m), self._min_range_m)
            return math.degrees(math.dist(point_m, _get_point_m(fix)) / range_m)
        return _compute_angle_deg(first.bearing, bearing)

    def _find_mode(self, observations: Sequence[WeightedObservation]) -> Observation:
        """Return the observation with the most weight near it."""
        weights = np.array([weight for _, weight in observations])
        candidates = [observations[k].observation for k in np.argsort(-weights)[:6]]
        separations_deg = np.array(
            [[self.compute_separation_deg(a, b) for b, _ in observations] for a in candidates]
        )
        densities = np.exp(-0.5 * (separations_deg / _MODE_WIDTH_DEG) ** 2) @ weights
        mode: Observation = candidates[int(densities.argmax())]
        return mode

    def fill_direction(self, event: Event, observations: Sequence[WeightedObservation]) -> None:
        """Set the direction and position fields of `event`."""
        mode = self._find_mode(observations)
        weights = np.array([weight for _, weight in observations])
        separations_deg = np.array([self.compute_separation_deg(mode, o) for o, _ in observations])
        near_weights = weights * (separations_deg <= 2 * _MODE_WIDTH_DEG)
        bearings = [observation.bearing for observation, _ in observations]
        event.ambiguity = mode.bearing.ambiguity
        event.alternate_azimuth_deg = mode.bearing.alternate_azimuth_deg
        event.elevation_deg = mode.bearing.elevation_deg
        if (mode_deg := mode.bearing.azimuth_deg) is not None:
            rows = [k for k, bearing in enumerate(bearings) if bearing.azimuth_deg is not None]
            offset_deg, error_deg = _combine_estimates(
                np.array(
                    [[wrap_angle_deg((bearings[k].azimuth_deg or 0) - mode_deg)] for k in rows]
                ),
                np.array([bearings[k].error_deg for k in rows]),
                weights[rows],
                near_weights[rows],
            )
            event.azimuth_deg = float(mode_deg + offset_deg[0]) % 360 % 360
            event.error_deg = min(error_deg, 180.0)
            event.compass_deg = convert_to_compass_deg(event.azimuth_deg, self._heading_deg)
        fixes = {k: fix for k, ((_, fix), _) in enumerate(observations) if fix}
        rows = list(fixes)
        if near_weights[rows].any():
            point_m, event.error_m = _combine_estimates(
                np.array([_get_point_m(fix) for fix in fixes.values()]),
                np.array([fix.error_m for fix in fixes.values()]),
                weights[rows],
                near_weights[rows],
            )
            event.x_m, event.y_m, event.z_m = point_m.tolist()


def compute_observation_weight(observation: Observation, energy: float) -> float:
    """Return the weight of a window in which the event has `energy`."""
    error_deg = _MIN_ERROR_DEG if observation.fix else observation.error_deg
    return math.sqrt(energy) / math.hypot(error_deg, _MIN_ERROR_DEG) + 1e-30


def _combine_estimates(
    values: Doubles, errors: Doubles, weights: Doubles, near_weights: Doubles
) -> tuple[Doubles, float]:
    """Return the mean of `values` (windows, dimensions) near the mode, and its 95% bound.

    Echoes and geometry errors bias all windows alike, so averaging does not shrink the bound.
    Disagreement between windows, those far from the mode included, widens it.
    """
    mean = near_weights @ values / near_weights.sum()
    distances = np.linalg.norm(values - mean, axis=1)
    spread = np.quantile(distances, _SPREAD_QUANTILE, weights=weights, method="inverted_cdf")
    return mean, math.hypot(near_weights @ errors / near_weights.sum(), spread)


def _get_point_m(fix: Fix | Track) -> tuple[float, float, float]:
    return fix.x_m or 0.0, fix.y_m or 0.0, fix.z_m or 0.0


def _compute_angle_deg(first: Bearing, second: Bearing | Track) -> float:
    if first.azimuth_deg is not None and second.azimuth_deg is not None:
        return abs(wrap_angle_deg(first.azimuth_deg - second.azimuth_deg))
    return abs((first.elevation_deg or 0.0) - (second.elevation_deg or 0.0))
