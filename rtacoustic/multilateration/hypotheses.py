"""Which onsets belong to the same sound as a given one, scored by a likelihood ratio.

The ratio compares "one source emitted these" with "each is clutter": a Poisson process, such as
echoes and local noises, whose rate is estimated on each sensor. This is the track score of
multiple hypothesis tracking (Reid 1979), with the position integrated out.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rtacoustic.dsp.jit import Doubles
from rtacoustic.multilateration.grid import TdoaGrid
from rtacoustic.multilateration.onsets import Onset
from rtacoustic.multilateration.solver import Multilaterator
from rtacoustic.multilateration.sound import Sound

_CANDIDATE_COUNT, _TOP_POINT_COUNT = 8, 96
_NEAR_MISS_COST = 2.0  # for a sensor without an onset that is nearer than one with an onset
_FAR_MISS_COST, _MAX_FAR_MISS_COUNT = 1.0, 3
_OUTSIDE_COST = 4.0  # for a source outside the region
_UNCHECKED_COST = 2.0  # for an exact fit that the other live sensors fail to confirm
_SOURCE_RATE_HZ = 0.05  # the prior rate of sounds from a new position
_REPEAT_RATE_HZ = 0.5  # and from the position of a given recent sound
_REPEAT_STD_FRACTION = 0.25  # of the model error: a repeated sound takes the same paths
_CENTROID_SCALE_OCTAVES = 1.0  # one sound has a similar spectrum at every sensor
_AMBIGUITY_LOG_ODDS = 2.0
_GATE_STDS = 3.0


class Hypothesis(NamedTuple):
    log_odds: float
    onsets: tuple[Onset, ...]  # at most one for each sensor
    ambiguity_m: float  # the distance to the farthest combination that is nearly as probable


class HypothesisSearch:
    """Lets the onsets vote on a `TdoaGrid`, then fits the best few combinations."""

    def __init__(self, solver: Multilaterator, grid: TdoaGrid) -> None:
        self._solver, self._grid, self._speed_mps = solver, grid, solver.geometry.speed_mps
        typical_range_m = np.array(solver.geometry.aperture_m / 2)
        self._model_variance_m2 = float(solver.compute_model_variances_m2(typical_range_m))
        self._bin_paths_m = grid.bin_m * np.arange(-grid.max_bin, grid.max_bin + 1)

    def find_best_hypothesis(
        self,
        anchor: Onset,
        clutter_rates_hz: Mapping[Onset, float],
        is_live: NDArray[np.bool_],
        recent_sounds: Sequence[Sound],
    ) -> Hypothesis | None:
        """Return the best combination of `anchor` with other keys of `clutter_rates_hz`."""
        onsets = [anchor, *(o for o in clutter_rates_hz if o.sensor != anchor.sensor)]
        if len({onset.sensor for onset in onsets}) < self._solver.min_sensor_count:
            return None
        sensors = np.array([onset.sensor for onset in onsets])
        paths_m = np.array([onset.time_s - anchor.time_s for onset in onsets]) * self._speed_mps
        variances_m2 = (np.array([onset.std_s for onset in onsets]) * self._speed_mps) ** 2
        log_rates = np.log(
            [clutter_rates_hz[onset] / self._speed_mps for onset in onsets]
        )  # in 1/m
        # `choices` is (candidates, sensors): indices into `onsets`, or -1.
        choices, starts_m = self._vote_on_grid(sensors, paths_m, variances_m2, log_rates)
        repeats = [self._match_repeat(s, sensors, paths_m, variances_m2) for s in recent_sounds]
        choices = np.array([*choices, *(choice for choice, _ in repeats)])
        starts_m = np.array([*starts_m, *(sound.point_m for sound in recent_sounds)])
        is_present = choices >= 0
        solutions = self._solver.solve_positions(
            paths_m[choices], np.where(is_present, variances_m2[choices], np.inf), starts_m
        )
        counts, min_count = is_present.sum(axis=1), self._solver.min_sensor_count
        ground_points_m = np.column_stack([solutions.points_m[:, :2], starts_m[:, 2]])
        is_outside = (
            self._solver.region.compute_distance_outside_m(ground_points_m) > self._grid.step_m
        )
        is_unchecked = (counts == min_count) & (is_live.sum() > min_count)
        log_odds = solutions.log_likelihoods + math.log(_SOURCE_RATE_HZ / self._speed_mps)
        log_odds -= _UNCHECKED_COST * is_unchecked
        for index, (_, log_likelihood) in enumerate(repeats, len(choices) - len(repeats)):
            repeat_log_odds = log_likelihood + math.log(_REPEAT_RATE_HZ / self._speed_mps)
            log_odds[index] = max(log_odds[index], repeat_log_odds)
        log_odds -= (log_rates[choices] * is_present).sum(axis=1) + _OUTSIDE_COST * is_outside
        log_odds -= self._compute_miss_costs(solutions.points_m, is_present, is_live)
        centroids = np.array([onset.centroid for onset in onsets])[choices]
        deviations = centroids - (centroids * is_present).sum(1, keepdims=True) / counts[:, None]
        log_odds -= (np.log1p((deviations / _CENTROID_SCALE_OCTAVES) ** 2) * is_present).sum(axis=1)
        log_odds[counts < min_count] = -np.inf
        best = int(log_odds.argmax())
        members = tuple(onsets[index] for index in choices[best] if index >= 0)
        rivals_m = solutions.points_m[log_odds >= log_odds[best] - _AMBIGUITY_LOG_ODDS]
        ambiguity_m = np.linalg.norm((rivals_m - solutions.points_m[best])[:, :2], axis=1).max()
        return Hypothesis(float(log_odds[best]), members, float(ambiguity_m))

    def bound_log_odds(self, anchor: Onset, clutter_rates_hz: Mapping[Onset, float]) -> float:
        """Return a cheap estimate of the most that `find_best_hypothesis` could score."""
        min_rates_hz: dict[int, float] = {}
        for onset, rate_hz in clutter_rates_hz.items():
            min_rates_hz[onset.sensor] = min(rate_hz, min_rates_hz.get(onset.sensor, math.inf))
        min_rates_hz[anchor.sensor] = clutter_rates_hz[anchor]
        geometry = self._solver.geometry
        width_s = math.sqrt(math.tau * self._model_variance_m2) / self._speed_mps
        gains = [max(-math.log(rate_hz * width_s), 0) for rate_hz in min_rates_hz.values()]
        position_cost = (self._solver.min_sensor_count - 1) * math.log(
            geometry.max_delay_s / 2 / width_s
        )
        return sum(gains) + math.log(_SOURCE_RATE_HZ * width_s) - position_cost

    def _vote_on_grid(
        self, sensors: NDArray[np.intp], paths_m: Doubles, variances_m2: Doubles, log_rates: Doubles
    ) -> tuple[NDArray[np.intp], Doubles]:
        """Return the distinct choices of the best grid points, and a point for each."""
        grid, sensor_count = self._grid, self._solver.geometry.sensor_count
        spreads_m2 = variances_m2 + variances_m2[0] + 2 * self._model_variance_m2 + grid.bin_m**2
        gains = np.maximum(-np.log(math.tau * spreads_m2) / 2 - log_rates + _NEAR_MISS_COST, 0.5)
        votes = gains[:, None] - (self._bin_paths_m - paths_m[:, None]) ** 2 / (
            2 * spreads_m2[:, None]
        )
        winners = np.full((sensor_count, len(self._bin_paths_m)), -1)
        anchor_bins = grid.path_bins[sensors[0]] - grid.max_bin
        totals = np.zeros(len(grid.points_m))
        for sensor in set(sensors[1:].tolist()):
            indices = np.flatnonzero(sensors == sensor)
            best_votes = np.maximum(votes[indices].max(axis=0), 0)
            winners[sensor] = np.where(best_votes > 0, indices[votes[indices].argmax(axis=0)], -1)
            totals += best_votes[grid.path_bins[sensor] - anchor_bins]
        winners[sensors[0]] = 0
        top = np.argpartition(-totals, min(_TOP_POINT_COUNT, len(totals) - 1))[:_TOP_POINT_COUNT]
        top = top[np.argsort(-totals[top])]
        choices = np.take_along_axis(winners, grid.path_bins[:, top] - anchor_bins[top], axis=1).T
        first_indices: dict[bytes, int] = {}
        for index, choice in enumerate(choices):
            first_indices.setdefault(choice.tobytes(), index)
        distinct = list(first_indices.values())[:_CANDIDATE_COUNT]
        return choices[distinct], grid.points_m[top[distinct]]

    def _match_repeat(
        self, sound: Sound, sensors: NDArray[np.intp], paths_m: Doubles, variances_m2: Doubles
    ) -> tuple[NDArray[np.intp], float]:
        """Return the choice of onsets with the TDOAs of `sound`, and its log-likelihood."""
        expected_m = (sound.arrivals_s - sound.arrivals_s[sensors[0]]) * self._speed_mps
        fractions = np.where(sound.is_measured[sensors], _REPEAT_STD_FRACTION, 1.0)
        spreads_m2 = 2 * (variances_m2 + variances_m2[0] + fractions**2 * self._model_variance_m2)
        squared_errors = (paths_m - expected_m[sensors]) ** 2 / spreads_m2
        choice = np.full(len(expected_m), -1)
        for index in np.argsort(-squared_errors):
            if squared_errors[index] < _GATE_STDS**2:
                choice[sensors[index]] = index
        log_densities = -(squared_errors + np.log(math.tau * spreads_m2)) / 2
        return choice, float(log_densities[choice[choice > 0]].sum())

    def _compute_miss_costs(
        self, points_m: Doubles, is_present: NDArray[np.bool_], is_live: NDArray[np.bool_]
    ) -> Doubles:
        ranges_m = self._solver.compute_ranges_m(points_m)
        is_near = ranges_m < (ranges_m * is_present).max(axis=1, keepdims=True)
        is_missed = is_live & ~is_present
        far_counts = np.minimum((is_missed & ~is_near).sum(axis=1), _MAX_FAR_MISS_COUNT)
        return np.asarray(
            _NEAR_MISS_COST * (is_missed & is_near).sum(axis=1) + _FAR_MISS_COST * far_counts
        )
