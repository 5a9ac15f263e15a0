"""Events from the detector's calls, with levels and a direction measured on recent audio."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from rtacoustic.dsp.jit import Floats
from rtacoustic.events.direction import WeightedObservation, compute_observation_weight
from rtacoustic.events.open_event import OpenEvent, make_contribution
from rtacoustic.events.resources import EventResources
from rtacoustic.events.spectrogram import Block
from rtacoustic.locate.frontend.stft import NoiseSpectrum
from rtacoustic.messages.internal import Detection
from rtacoustic.recognize.event_scorer import EventLabel


@dataclass(eq=False)
class _Call:
    event: OpenEvent
    floor: Floats | None = None  # before the onset
    noise: NoiseSpectrum | None = None
    measured_s: float = -math.inf  # frames up to here are in the event
    window_index: int = 0  # the next one to localise


class CallFinder:
    """Makes one event of each call, for one stretch of audio without gaps."""

    def __init__(self, resources: EventResources, history_s: float) -> None:
        """`history_s` is how long after a sound the detector may report it."""
        self._resources, self._history_s = resources, history_s
        self._history: deque[tuple[Block, Floats]] = deque()  # with the floor from before each
        self._calls: dict[int, _Call] = {}
        self.events: list[OpenEvent] = []  # the stage removes those that it has ended

    def add_block(self, block: Block, floor: Floats) -> None:
        self._history.append((block, floor.copy()))
        while self._history[0][0].end_s < block.start_s - self._history_s:
            self._history.popleft()

    def add_detections(self, detections: Sequence[Detection]) -> None:
        """Update the calls' times and labels, and measure them up to the latest block."""
        for detection in detections:
            if detection.id not in self._calls:
                self._calls[detection.id] = self._start_call(detection.onset_s)
            call = self._calls[detection.id]
            call.event.detected_label = EventLabel(detection.label, detection.confidence)
            self._measure_levels(call, detection.offset_s)
            call.event.end_s, call.event.is_closed = detection.offset_s, detection.is_final
        self._calls = {key: call for key, call in self._calls.items() if call.event in self.events}
        for call in self._calls.values():
            self._measure_direction(call)

    def _start_call(self, onset_s: float) -> _Call:
        call = _Call(OpenEvent(onset_s, self._history_s))
        self.events.append(call.event)
        if locator := self._resources.locator:
            call.noise = locator.estimate_noise(onset_s)
            call.window_index = locator.find_window_index(onset_s)
        return call

    def _measure_levels(self, call: _Call, offset_s: float) -> None:
        hop_s = self._resources.hop_s
        start_s, end_s = max(call.event.start_s - hop_s / 2, call.measured_s), offset_s + hop_s / 2
        for block, floor in self._history:
            if block.end_s < start_s or block.start_s > end_s:
                continue
            is_active = (block.times_s > start_s) & (block.times_s <= end_s)
            if is_active.any():
                call.floor = floor if call.floor is None else call.floor
                exposure = self._resources.meter.measure_block(block, is_active, call.floor)
                call.event.add_contribution(make_contribution(block, is_active, hop_s, exposure))
                call.measured_s = float(block.times_s[is_active][-1])

    def _measure_direction(self, call: _Call) -> None:
        locator, event = self._resources.locator, call.event
        if not locator:
            return
        for index, sources in locator.locate_windows(call.window_index, event.end_s, call.noise, 1):
            call.window_index = index + 1
            for source in sources:
                energy = event.sum_energy(source.bearing.start_s, source.bearing.end_s)
                weight = compute_observation_weight(source, energy)
                event.observations.append(WeightedObservation(source, weight))
