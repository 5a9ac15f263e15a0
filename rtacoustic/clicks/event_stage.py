"""The `event` topic when clicks are detected: one event for each train, and none for a click."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from msgspec import structs

from rtacoustic.array.angles import wrap_angle_deg
from rtacoustic.array.geometry import Geometry, select_window_s
from rtacoustic.clicks.declicker import Declicker
from rtacoustic.clicks.stage import build_detector
from rtacoustic.dsp.jit import Floats
from rtacoustic.messages.base import Message
from rtacoustic.messages.internal import ClickReport
from rtacoustic.messages.where import Bearing
from rtacoustic.stage import Stage, StageContext, WindowBatch

_BEARING_GATE_DEG = 20.0


class ClickEventStage(Stage):
    """Runs the event stage on declicked audio, and adds the trains' events.

    A window waits until the click stage has searched it. One stage allocates all event ids, so that
    they do not depend on the block lengths.
    """

    def __init__(self, context: StageContext, event_stage: Stage) -> None:
        """The windows of `event_stage` must be at the input rate, and must not overlap."""
        self._context, self._event_stage = context, event_stage
        self.window, self.topics = event_stage.window, event_stage.topics
        self.upstream_topics = (*event_stage.upstream_topics, "click_report")
        detector, locator = build_detector(context)
        max_delay_length = math.ceil(locator.max_delay_s * context.sample_rate) if locator else 0
        self._declicker = Declicker(detector.guard_length, max_delay_length)
        self._locate_window_s = (
            select_window_s(context.config, Geometry.from_config(context.config))
            if locator
            else 0.0
        )
        self._history_length = self._declicker.history_length
        self._samples: Floats
        self._waiting: deque[WindowBatch] = deque()
        self._pulse_samples: deque[int] = deque()  # of those that are not yet removed
        self._event_ids: dict[int, int] = {}  # by train id
        self._reset_state()

    def process(self, batch: WindowBatch) -> list[Message]:
        events: list[Message] = []
        for i in range(batch.window_count):
            self._append_window(batch, i)
            events += self._apply_reports(batch.upstream[i], batch.origin_s)
            events += self._process_searched_windows()
        return events

    def finish(self, tail: WindowBatch) -> list[Message]:
        if not (tail.first_window_index or tail.sample_count):
            return []
        self._append_window(tail, 0)
        last_window = self._waiting.pop()
        self._samples = np.pad(self._samples, ((0, 0), (0, self._declicker.tail_length)), "reflect")
        events = self._apply_reports(tail.upstream[0], tail.origin_s)
        events += self._process_searched_windows()
        events += self._event_stage.finish(self._prepare_window(last_window))
        self._reset_state()
        return events

    def _reset_state(self) -> None:
        # From `_history_length` before the first waiting window, which starts at `_first_sample`.
        self._samples = np.zeros((self._context.channel_count, 0), np.float32)
        self._first_sample, self._searched_sample = 0, -math.inf
        self._declicker.reset_state()
        self._recent_pulses: list[tuple[float, float | None]] = []

    def _append_window(self, batch: WindowBatch, i: int) -> None:
        samples = batch.get_samples(i)
        if self._samples.size:
            self._samples = np.concatenate((self._samples, samples), axis=1)
        else:
            self._samples = np.pad(samples, ((0, 0), (self._history_length, 0)), "reflect")
        self._waiting.append(
            replace(
                batch,
                offset=self._history_length,
                sample_count=samples.shape[1],
                window_count=min(batch.window_count, 1),
                first_window_index=batch.first_window_index + i,
                healthy=batch.healthy[i : i + 1],
                upstream=[[m for m in batch.upstream[i] if not isinstance(m, ClickReport)]],
            )
        )

    def _apply_reports(self, upstream: Sequence[Message], origin_s: float) -> list[Message]:
        """Queue the reported pulses, and return the trains' events."""
        events: list[Message] = []
        rate_hz = self.window.rate_hz
        for report in (message for message in upstream if isinstance(message, ClickReport)):
            self._searched_sample = (report.searched_s - origin_s) * rate_hz
            self._pulse_samples.extend(round((t - origin_s) * rate_hz) for t, _ in report.pulses)
            self._recent_pulses += report.pulses
            for event in report.events:
                if event.phase == "start":
                    self._event_ids[event.id] = self._context.stream.allocate_id("event")
                events.append(structs.replace(event, id=self._event_ids[event.id]))
                if event.phase == "end":
                    del self._event_ids[event.id]
        return events

    def _prepare_window(self, window: WindowBatch) -> WindowBatch:
        """Return `window` with the declicked audio, and without the bearings of clicks."""
        upstream = [
            message
            for message in window.upstream[0]
            if not (isinstance(message, Bearing) and self._is_click_bearing(message))
        ]
        oldest_s = window.get_times_s()[0] - self._locate_window_s
        self._recent_pulses = [pulse for pulse in self._recent_pulses if pulse[0] >= oldest_s]
        return replace(window, buffer=np.ascontiguousarray(self._samples), upstream=[upstream])

    def _is_click_bearing(self, bearing: Bearing) -> bool:
        return any(
            azimuth_deg is None
            or bearing.azimuth_deg is None
            or bearing.ambiguity == "aliased"
            or abs(wrap_angle_deg(azimuth_deg - bearing.azimuth_deg)) < _BEARING_GATE_DEG
            for time_s, azimuth_deg in self._recent_pulses
            if bearing.start_s <= time_s <= bearing.end_s
        )

    def _process_searched_windows(self) -> list[Message]:
        events: list[Message] = []
        declicker, pulses = self._declicker, self._pulse_samples
        ready_sample = self._searched_sample - declicker.tail_length
        while pulses and pulses[0] < ready_sample:
            sample = pulses.popleft()
            column = self._history_length + sample - self._first_sample
            declicker.remove_pulse(
                self._samples, column, sample, pulses[0] - sample if pulses else math.inf
            )
        ready_sample -= declicker.lead_length + 1
        while self._waiting and self._first_sample + self.window.hop <= ready_sample:
            events += self._event_stage.process(self._prepare_window(self._waiting.popleft()))
            self._samples = self._samples[:, self.window.hop :]
            self._first_sample += self.window.hop
        return events
