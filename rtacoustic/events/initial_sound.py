"""A sound that is already on at the start of a stream, and so has no onset."""

from collections.abc import Sequence

import numpy as np

from rtacoustic.dsp.jit import Floats
from rtacoustic.events.direction import WeightedObservation, compute_observation_weight
from rtacoustic.events.open_event import Contribution, OpenEvent
from rtacoustic.events.resources import EventResources
from rtacoustic.events.segmentation.segment import Segment
from rtacoustic.events.spectrogram import Block
from rtacoustic.messages.internal import LabelEvidence
from rtacoustic.messages.what import BACKGROUND, UNKNOWN
from rtacoustic.tracking.observation import Observation

_MIN_STEADY_WINDOW_COUNT, _MAX_STEADY_SPREAD_DEG = 7, 20.0
_SUPPORT_TIMEOUT_S = 3.0


class InitialSound:
    """The stream's first noise floor. It is an event if it has a label or a direction, or stops."""

    def __init__(self, start_s: float, floor: Floats, resources: EventResources) -> None:
        self.event = OpenEvent(start_s, resources.memory_s, is_confirmed=False)
        self.event.is_closed = not np.isfinite(floor).any()  # the stream starts in silence
        self._resources, self._powers = resources, floor.copy()
        self._ratio = 10 ** (resources.settings.threshold_db / 10)
        self._timeout_s = max(_SUPPORT_TIMEOUT_S, resources.memory_s)
        self._supported_s = start_s  # by its label or its direction
        self._was_covered = False

    def add_block(
        self,
        block: Block,
        floor: Floats,
        observations: Sequence[Observation],
        top: Segment | None,
    ) -> None:
        """`top` is the segment, if any, that owns the sound above `floor`."""
        event, is_known = self.event, np.isfinite(self._powers) & block.healthy[:, None]
        powers = np.add.reduce(block.band_powers) * (self._ratio / len(block.times_s))
        if (is_known & (powers < self._powers)).any():
            if (is_known & (self._ratio * floor < self._powers)).any():
                event.is_closed = True
                event.is_confirmed |= not self._was_covered
            return
        # A segment that stops with it is the same sound.
        self._was_covered = bool(top and top.is_active.any())
        np.minimum(self._powers, floor, out=self._powers)
        exposure = self._resources.meter.measure_block(
            block,
            np.ones(len(block.times_s), bool),
            np.zeros_like(floor),
            floor if top else None,
        )
        event.add_contribution(Contribution(block.start_s, block.end_s, exposure, 1.0))
        if top:
            self._supported_s = block.end_s if event.is_confirmed else self._supported_s
        else:
            self._add_observations(observations)
        if event.is_confirmed and block.end_s - self._supported_s > self._timeout_s:
            event.end_s, event.is_closed = self._supported_s, True

    def add_evidence(self, evidence: LabelEvidence) -> None:
        labeller, event = self._resources.labeller, self.event
        assert labeller
        event.evidence.add_window(evidence, 1.0)
        label = labeller.label_event(event.evidence).label
        if label not in (UNKNOWN, BACKGROUND) and label == labeller.find_best_label(evidence):
            self._record_support(evidence.end_s)

    def _add_observations(self, observations: Sequence[Observation]) -> None:
        directions, history = self._resources.directions, self.event.observations
        for observation in observations:
            if not directions or observation.bearing.rank:
                continue
            history.append(
                WeightedObservation(observation, compute_observation_weight(observation, 1.0))
            )
            latest = list(history)[-_MIN_STEADY_WINDOW_COUNT:]
            if len(latest) == _MIN_STEADY_WINDOW_COUNT and all(
                directions.compute_separation_deg(observation, other) < _MAX_STEADY_SPREAD_DEG
                for other, _ in latest
            ):
                self._record_support(observation.bearing.end_s)

    def _record_support(self, time_s: float) -> None:
        if time_s - self._supported_s <= self._timeout_s:
            self._supported_s, self.event.is_confirmed = time_s, True
