"""Multi-target tracking: Kalman prediction, gating, assignment, track initiation and deletion."""

import math
from collections.abc import Callable, Sequence
from itertools import combinations

from rtacoustic.tracking.crossing import TrackCrossing
from rtacoustic.tracking.observation import Observation
from rtacoustic.tracking.track_state import MAX_GATE_DEG, MIN_GATE_DEG, RATE_DECAY_S, TrackState

TRACK_TIMEOUT_S = 3.0  # a confirmed track ends after this long without a detection

_TENTATIVE_TIMEOUT_S = 2.0  # the same for an unconfirmed track
_MERGE_TIMEOUT_S = 3.0  # tracks that share observations for longer are merged


class Tracker:
    """Assigns each window's observations to tracks, and initiates, confirms and deletes tracks."""

    def __init__(
        self,
        step_s: float,
        allocate_id: Callable[[], int],
        compute_range_m: Callable[[Sequence[float]], float],
    ) -> None:
        """`compute_range_m` maps a position to its range, which scales the process noise."""
        self.targets: list[TrackState] = []
        self._crossings: list[TrackCrossing] = []
        self._step_s, self._allocate_id, self._compute_range_m = (
            step_s,
            allocate_id,
            compute_range_m,
        )

    def process_window(self, observations: list[Observation], now_s: float) -> list[TrackState]:
        """Process the window that ends at `now_s`; return the confirmed tracks that ended in it."""
        for target in self.targets:
            target.predict(self._step_s, now_s)
        observations = [self._select_azimuth(observation) for observation in observations]
        independent_targets = self._update_crossings(now_s)
        for crossing in self._crossings:
            observations = crossing.assign_observations(observations, now_s)
        assignments, unassigned = _solve_greedy_assignment(independent_targets, observations)
        _handle_unresolved_pairs(independent_targets, assignments, now_s)
        for target, observation in assignments.items():
            target.update(observation)
        self.targets += [
            TrackState(observation, self._compute_range_m) for observation in unassigned
        ]
        self._confirm_tracks(now_s)
        ended_targets = [target for target in self.targets if self._has_ended(target, now_s)]
        for target in ended_targets:
            self.targets.remove(target)
        return [target for target in ended_targets if target.id is not None]

    def _select_azimuth(self, observation: Observation) -> Observation:
        """Swap an ambiguous bearing's azimuths if only the alternate continues a confirmed track.

        A source that was tracked before a channel failed so stays on its side of the array.
        """
        if observation.bearing.alternate_azimuth_deg is None or observation.fix:
            return observation
        for candidate in (observation, observation.swap_azimuths()):
            if any(
                target.id and target.compute_gating_distance(candidate)[0] < MIN_GATE_DEG**2
                for target in self.targets
            ):
                return candidate
        return observation

    def _update_crossings(self, now_s: float) -> list[TrackState]:
        """Remove finished crossings and detect new ones; return the tracks in no crossing."""
        self._crossings = [
            crossing
            for crossing in self._crossings
            if not crossing.is_over(now_s)
            and all(target in self.targets for target in crossing.targets)
        ]
        crossing_targets = {target for crossing in self._crossings for target in crossing.targets}
        for pair in combinations(self.targets, 2):
            if crossing_targets.isdisjoint(pair) and (
                crossing := TrackCrossing.detect_crossing(pair, now_s)
            ):
                self._crossings.append(crossing)
                crossing_targets.update(pair)
        return [target for target in self.targets if target not in crossing_targets]

    def _confirm_tracks(self, now_s: float) -> None:
        """Confirm tracks with two detections.

        If another track is active, the new one may be its echo, so the windows must not overlap.
        """
        for target in self.targets:
            if target.id is None and target.last_detected_s == now_s:
                first_s, last_s = target.detection_times_s[0], target.detection_times_s[-1]
                has_concurrent_track = any(
                    other.id and other.last_detected_s > first_s - RATE_DECAY_S
                    for other in self.targets
                )
                if last_s - first_s > (1.5 if has_concurrent_track else 0.5) * self._step_s:
                    target.id = self._allocate_id()

    def _has_ended(self, target: TrackState, now_s: float) -> bool:
        timeout_s = _TENTATIVE_TIMEOUT_S if target.id is None else TRACK_TIMEOUT_S
        has_timed_out = now_s - target.last_detected_s > max(timeout_s, 3.5 * self._step_s)
        return has_timed_out and now_s - target.last_occluded_s > _TENTATIVE_TIMEOUT_S


def _solve_greedy_assignment(
    targets: list[TrackState], observations: list[Observation]
) -> tuple[dict[TrackState, Observation], list[Observation]]:
    """Assign observations by greedy nearest neighbour with gating, confirmed tracks first.

    The cost is the Gaussian negative log-likelihood of the innovation. Returns the assignments, and
    the unassigned observations that are outside every track's minimum gate.
    """
    candidates, gated_indices = [], set()
    for observation_index, observation in enumerate(observations):
        for target_index, target in enumerate(targets):
            squared_distance, variance = target.compute_gating_distance(observation)
            gate = min(12 * variance, MAX_GATE_DEG**2) if target.id else 0.0
            if squared_distance < max(MIN_GATE_DEG**2, gate):
                cost = squared_distance / variance + math.log(variance)
                candidates.append((target.id is None, cost, target_index, observation_index))
                if squared_distance < MIN_GATE_DEG**2:
                    gated_indices.add(observation_index)
    assignments: dict[TrackState, Observation] = {}
    assigned_indices = set()
    for _, _, target_index, observation_index in sorted(candidates):
        if observation_index not in assigned_indices and targets[target_index] not in assignments:
            assignments[targets[target_index]] = observations[observation_index]
            assigned_indices.add(observation_index)
    return assignments, [
        observation
        for observation_index, observation in enumerate(observations)
        if observation_index not in assigned_indices | gated_indices
    ]


def _handle_unresolved_pairs(
    targets: list[TrackState], assignments: dict[TrackState, Observation], now_s: float
) -> None:
    """Coast pairs of tracks within the minimum gate, as their DOAs are biased toward each other.

    Edits `assignments` in place. A pair unresolved for `_MERGE_TIMEOUT_S` becomes one track.
    """
    active_targets = [
        target
        for target in targets
        if target.id is not None and now_s - target.last_detected_s < RATE_DECAY_S
    ]
    for first, second in combinations(active_targets, 2):
        observation = assignments.get(first) or assignments.get(second)
        if observation is None or first.compute_separation_deg(second) > MIN_GATE_DEG:
            continue
        if now_s - first.last_updated_s > _MERGE_TIMEOUT_S:
            assignments[first] = observation
            second.last_detected_s = second.last_occluded_s = -math.inf
            assignments.pop(second, None)
            continue
        for target in (first, second):
            assignments.pop(target, None)
            target.record_detection(observation)
