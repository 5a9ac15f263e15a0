"""Events from segments of the sound level, divided by direction and by changes of label."""

import math
from collections.abc import Sequence

from msgspec import structs

from rtacoustic.events.initial_sound import InitialSound
from rtacoustic.events.noise_floor import NoiseFloor
from rtacoustic.events.open_event import OpenEvent, make_contribution
from rtacoustic.events.resources import EventResources
from rtacoustic.events.segmentation.segmenter import DEFAULT_MAX_GAP_S, Segmenter
from rtacoustic.events.sources import SegmentSources
from rtacoustic.events.spectrogram import Block
from rtacoustic.messages.base import Message
from rtacoustic.messages.internal import LabelEvidence
from rtacoustic.tracking.observation import Observation, collect_observations

_MULTI_SOURCE_HOLD_S = 1.0


class SoundFinder:
    """Finds the events of one stretch of audio without gaps."""

    def __init__(self, start_s: float, floor: NoiseFloor, resources: EventResources) -> None:
        self._floor, self._resources = floor, resources
        max_gap_s = resources.settings.max_gap_s
        if max_gap_s is None and resources.labeller:
            max_gap_s = resources.model_window_s  # a model cannot tell closer sounds apart
        self._max_gap_s = DEFAULT_MAX_GAP_S if max_gap_s is None else max_gap_s
        self._segmenter = Segmenter(
            floor, resources.settings.threshold_db, max_gap_s, resources.hop_s
        )
        self._initial = InitialSound(start_s, floor.powers, resources)
        self._stack: list[SegmentSources] = []
        self._source_count, self._multi_source_s = 1, -math.inf
        self.events = [self._initial.event]  # the stage removes those that it has ended

    def add_block(self, block: Block, upstream: Sequence[Message]) -> None:
        """Process `block` against the noise floor from before it."""
        observations = collect_observations(upstream)
        # Searching for several sources is costly, so it follows the `bearing` topic's lead.
        if rank := max((observation.bearing.rank for observation in observations), default=0):
            self._source_count, self._multi_source_s = rank + 1, block.end_s
        elif block.end_s - self._multi_source_s > _MULTI_SOURCE_HOLD_S:
            self._source_count = 1
        if segment := self._segmenter.add_block(block):
            locator = self._resources.locator
            noise = None
            if locator and segment.last_onset_s >= segment.start_s:  # not a slow rise
                noise = locator.estimate_noise(segment.start_s)
            sources = SegmentSources(segment, noise, self._resources)
            beneath = [other.current for other in self._stack if other.segment.is_open]
            sources.current.enclosing = beneath[-1] if beneath else self._initial.event
            self._stack.append(sources)
            self.events.append(sources.current)
        for sources, above in zip(self._stack, [*self._stack[1:], None], strict=False):
            if sources.segment.is_open:
                self._add_sound(sources, block, observations, above)
            sources.close_events(block.end_s, self._max_gap_s)
        self._stack = [sources for sources in self._stack if sources.segment.is_open]
        if not self._initial.event.is_closed:
            self._initial.add_block(
                block,
                self._floor.powers,
                observations,
                self._stack[-1].segment if self._stack else None,
            )

    def add_evidence(self, windows: Sequence[LabelEvidence]) -> None:
        """Give each model window to its loudest event, and to the loudest of those on top."""
        for mixture in windows:
            if mixture.track is not None:
                continue
            energies = {
                event: energy
                for event in self.events
                if event is not self._initial.event
                and (energy := event.sum_energy(mixture.start_s, mixture.end_s)) > 0
            }
            covered = {event.enclosing for event in energies}
            uncovered = [event for event in energies if event not in covered]
            if not energies and not self._initial.event.is_closed:
                self._initial.add_evidence(mixture)
            separated = {
                w.track: structs.replace(mixture, values=w.values) for w in windows if w.track
            }
            is_concurrent = sum(event.is_confirmed for event in uncovered) > 1
            owners = [max(e, key=energies.__getitem__) for e in (energies, uncovered) if e]
            for event, energy in energies.items():
                evidence = separated.get(event.track or 0) if is_concurrent else None
                if evidence or event in owners:
                    event.evidence.add_window(evidence or mixture, math.sqrt(energy))
                    self._split_at_label_change(event)

    def close_events(self) -> None:
        """Close every event, at a gap or the end of the stream."""
        for sources in self._stack:
            sources.segment.is_open = False
            sources.close_events(math.inf, self._max_gap_s)
        self._initial.event.is_closed = True

    def _add_sound(
        self,
        sources: SegmentSources,
        block: Block,
        upstream: Sequence[Observation],
        above: SegmentSources | None,
    ) -> None:
        segment, contribution = sources.segment, None
        if segment.is_active.any():
            exposure = self._resources.meter.measure_block(
                block, segment.is_active, segment.floor, above.segment.floor if above else None
            )
            contribution = make_contribution(
                block, segment.is_active, self._resources.hop_s, exposure
            )
        observations: Sequence[Observation] = ()
        if above:
            sources.skip_windows(block.end_s)
        else:
            observations = sources.locate_sources(upstream, block.end_s, self._source_count)
        self.events += sources.add_sound(contribution, observations)

    def _split_at_label_change(self, event: OpenEvent) -> None:
        labeller, average = self._resources.labeller, event.evidence
        if not (labeller and event.is_confirmed and labeller.has_label_changed(average)):
            return
        first = average.recent[0][0]
        is_closed = event.is_closed
        if successor := event.split_off(
            first.start_s - (first.end_s - first.start_s) / 4, first.end_s
        ):
            successor.evidence.recent, average.recent = average.recent, successor.evidence.recent
            successor.is_closed = is_closed
            self.events.append(successor)
            for sources in self._stack:
                if event in sources.events:
                    sources.replace_event(event, successor)
            for other in self.events:
                if other.enclosing is event:
                    other.enclosing = successor
