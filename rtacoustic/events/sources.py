"""The division of one segment's sound among its sources, by direction."""

from collections.abc import Sequence
from itertools import islice
from operator import attrgetter

from rtacoustic.events.direction import WeightedObservation, compute_observation_weight
from rtacoustic.events.open_event import Contribution, OpenEvent
from rtacoustic.events.resources import EventResources
from rtacoustic.events.segmentation.segment import Segment
from rtacoustic.locate.frontend.stft import NoiseSpectrum
from rtacoustic.tracking.observation import Observation

_GATE_DEG = 25.0
_GATE_WINDOW_COUNT = 6  # an event's latest observations, which the gate follows
_MIN_WINDOW_COUNT = 3  # before an event's direction is trusted to reject others
# A new direction is another source after this many windows, or after two if they are louder than
# the last second of the other sources. An echo is neither.
_CONFIRMATION_WINDOW_COUNT = 5
_MAX_CANDIDATE_GAP_S = 0.5
_MAX_MASKED_S = 2.5  # a source may go undetected this long beside another


class SegmentSources:
    """The events of one segment: one for each direction."""

    def __init__(
        self, segment: Segment, noise: NoiseSpectrum | None, resources: EventResources
    ) -> None:
        """`noise` is the sound before the onset, which localisation leaves out."""
        self.segment, self._noise, self._resources = segment, noise, resources
        self.current = OpenEvent(segment.start_s, resources.memory_s)  # the last one detected
        self.events = [self.current]
        locator = resources.locator
        self._window_index = locator.find_window_index(segment.start_s) if locator else 0

    def locate_sources(
        self, upstream: Sequence[Observation], now_s: float, max_source_count: int
    ) -> Sequence[Observation]:
        """Return the sources of the windows that are new and hold part of the segment.

        `upstream` are the `bearing` topic's. They spare a second search if they add no direction.
        """
        locator = self._resources.locator
        if not locator:
            return ()
        if len(self.current.observations) >= _MIN_WINDOW_COUNT and all(
            (event := self._find_nearest_event(observation)) and event.is_confirmed
            for observation in upstream
        ):
            self.skip_windows(now_s)
            return [o for o in upstream if o.bearing.start_s < self.segment.end_s]
        observations: list[Observation] = []
        for index, sources in locator.locate_windows(
            self._window_index, self.segment.end_s, self._noise, max_source_count
        ):
            self._window_index = index + 1
            observations += sources
        return observations

    def skip_windows(self, now_s: float) -> None:
        """Do not localise the windows that end by `now_s`."""
        if locator := self._resources.locator:
            self._window_index = locator.find_window_index(now_s + self._resources.hop_s / 2)

    def add_sound(
        self, contribution: Contribution | None, observations: Sequence[Observation]
    ) -> list[OpenEvent]:
        """Divide one block's sound among the sources observed in it. Return any new events."""
        known_count = len(self.events)
        matches = [(self._match_event(observation), observation) for observation in observations]
        total_strength = sum(observation.bearing.strength for observation in observations)
        if contribution and total_strength <= 0:
            self.current.add_contribution(contribution)
        for event, observation in matches:
            bearing = observation.bearing
            if contribution and total_strength > 0:
                if event.start_s == event.end_s and not event.is_confirmed:
                    event.start_s = contribution.start_s
                event.add_contribution(contribution.scale_by(bearing.strength / total_strength))
            energy = event.sum_energy(bearing.start_s, bearing.end_s)
            weight = compute_observation_weight(observation, energy)
            event.observations.append(WeightedObservation(observation, weight))
            event.is_confirmed |= self._is_another_source(event)
        self.current = next((event for event, _ in matches if event.is_confirmed), self.current)
        return self.events[known_count:]

    def close_events(self, now_s: float, max_gap_s: float) -> None:
        """Close the events whose source has stopped, and all of them if the segment has ended."""
        for event in list(self.events):
            if event.is_confirmed:
                has_stopped = now_s - event.end_s > max(max_gap_s, _MAX_MASKED_S)
            else:
                has_stopped = now_s - event.end_s > _MAX_CANDIDATE_GAP_S
            if (has_stopped and event is not self.current) or not self.segment.is_open:
                if not event.is_confirmed:
                    self.current.absorb_event(event)
                event.is_closed = True
                self.events.remove(event)

    def replace_event(self, event: OpenEvent, successor: OpenEvent) -> None:
        """Continue `event`, which has been split, as `successor`."""
        self.events[self.events.index(event)] = successor
        if self.current is event:
            self.current = successor

    def _find_nearest_event(self, observation: Observation) -> OpenEvent | None:
        """Return the event whose strongest recent observation is nearest, within the gate."""
        directions, nearest, min_separation_deg = self._resources.directions, None, _GATE_DEG
        for event in self.events:
            if directions and event.observations:
                latest = islice(reversed(event.observations), _GATE_WINDOW_COUNT)
                strongest = max(latest, key=attrgetter("weight")).observation
                separation_deg = directions.compute_separation_deg(observation, strongest)
                if separation_deg < min_separation_deg:
                    nearest, min_separation_deg = event, separation_deg
        return nearest

    def _match_event(self, observation: Observation) -> OpenEvent:
        """Return the event that `observation` belongs to, which may be a new, unconfirmed one."""
        if nearest := self._find_nearest_event(observation):
            return nearest
        is_vague = not observation.fix and observation.error_deg > _GATE_DEG
        is_first_source = len(self.current.observations) < _MIN_WINDOW_COUNT
        if is_vague or (is_first_source and not observation.bearing.rank):
            return self.current
        event = OpenEvent(observation.bearing.start_s, self._resources.memory_s, is_confirmed=False)
        event.enclosing = self.current.enclosing
        self.events.append(event)
        return event

    def _is_another_source(self, event: OpenEvent) -> bool:
        if event.is_confirmed or len(event.observations) >= _CONFIRMATION_WINDOW_COUNT:
            return event.end_s > event.start_s
        interval_s = (event.end_s - 1, event.end_s)
        return len(event.observations) > 1 and event.sum_energy(*interval_s) > sum(
            other.sum_energy(*interval_s) for other in self.events if other is not event
        )
