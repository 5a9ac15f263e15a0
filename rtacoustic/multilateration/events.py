"""One event for each sound: its duration, levels and label, measured at its clearest sensor."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Literal

import numpy as np
import soxr
from msgspec.structs import replace

from rtacoustic.events.labels import EventLabeller, EvidenceAverage, check_min_confidence
from rtacoustic.events.levels import Exposure, LevelMeter
from rtacoustic.events.spectrogram import BlockAnalyser
from rtacoustic.levels.calibration import LevelCalibration
from rtacoustic.messages.internal import Detection, LabelEvidence
from rtacoustic.messages.scene import Event
from rtacoustic.messages.what import BACKGROUND, UNKNOWN
from rtacoustic.multilateration.history import MIN_ACTIVE_RATIO, BlockHistory
from rtacoustic.multilateration.sound import Sound
from rtacoustic.recognize.event_scorer import EventLabel
from rtacoustic.stage import StageContext
lazy from rtacoustic.recognize.classifier import Classifier
lazy from rtacoustic.recognize.detector import Detector

_MAX_DURATION_S = 10.0
_DEFAULT_MAX_GAP_S = 0.1
_MIN_PEAK_FRACTION = 1e-3  # the sound has ended 30 dB below its peak


@dataclass(eq=False)
class _OpenEvent:
    message: Event  # with the time and position; its id is 0 until the start is published
    sensor: int
    arrival_s: float  # in the audio of `sensor`
    limit_s: float  # the next sound's arrival there, or the longest duration


class SoundEventReporter:
    """Publishes `start` once a sound has its label, and `end` once it has decayed."""

    def __init__(self, context: StageContext, analyser: BlockAnalyser) -> None:
        self._context, config = context, context.config
        self._settings, self._hop_s = config.event, analyser.hop_s
        self._meter = LevelMeter(analyser, LevelCalibration(config, context.channel_count))
        self._delays_s = config.array.channel_delays_s or (0.0,) * context.channel_count
        self._classifier = Classifier.load(config.classify.model) if config.classify.model else None
        self._detector = Detector.load(config.detect.model) if config.detect.model else None
        models = [model for model in (self._classifier, self._detector) if model]
        check_min_confidence(config.event, [label for model in models for label in model.labels])
        self._label_delay_s = max(
            self._classifier.length / self._classifier.rate_hz if self._classifier else 0.0,
            self._detector.apply_settings(config.event).max_latency_s if self._detector else 0.0,
        )
        self.reset_state()

    def reset_state(self) -> None:
        self._open_events: list[_OpenEvent] = []
        self._detections: dict[int, Detection] = {}

    @property
    def oldest_arrival_s(self) -> float:
        """The time from which open events need the audio."""
        return min((event.arrival_s for event in self._open_events), default=math.inf)

    def add_detections(self, detections: Sequence[Detection], expiry_s: float) -> None:
        """Keep the detector's calls that end after `expiry_s`. Times are those of the stream."""
        calls = self._detections | {detection.id: detection for detection in detections}
        self._detections = {key: call for key, call in calls.items() if call.offset_s > expiry_s}

    def open_event(self, history: BlockHistory, sound: Sound, message: Event) -> None:
        """Begin to measure `sound`, unless `event.max_gap_s` joins it to an open event."""
        onset = sound.clearest_onset
        for event in self._open_events:
            next_arrival_s = sound.arrivals_s[event.sensor] + self._delays_s[event.sensor]
            if self._settings.max_gap_s and message.track and message.track == event.message.track:
                if next_arrival_s < self._find_end_s(history, event)[0] + self._hop_s:
                    return
            elif (
                not self._settings.max_gap_s
                and sound.is_measured[event.sensor]
                and next_arrival_s > event.arrival_s + self._hop_s
            ):
                event.limit_s = min(event.limit_s, float(next_arrival_s))
        arrival_s = onset.time_s + self._delays_s[onset.sensor]
        self._open_events.append(
            _OpenEvent(message, onset.sensor, arrival_s, arrival_s + _MAX_DURATION_S)
        )

    def report_events(
        self, history: BlockHistory, complete_s: float, origin_s: float
    ) -> Iterator[Event]:
        """Yield the messages that are due. Every sound that arrived before `complete_s` is open."""
        is_final = math.isinf(complete_s)
        for event in list(self._open_events):
            if history.end_s < event.arrival_s + self._label_delay_s and not is_final:
                continue
            end_s, has_decayed = self._find_end_s(history, event)
            has_ended = is_final or (has_decayed and end_s <= complete_s)
            if not event.message.id and end_s - event.arrival_s >= self._settings.min_duration_s:
                if not self._assign_label(history, event, end_s, origin_s):
                    self._open_events.remove(event)
                    continue
                event.message.id = self._context.stream.allocate_id("event")
                yield self._build_message(
                    history,
                    event,
                    min(end_s, max(complete_s, event.arrival_s + 4 * self._hop_s)),
                    "start",
                )
            if has_ended:
                self._open_events.remove(event)
                if event.message.id:
                    yield self._build_message(history, event, end_s, "end")

    def _find_end_s(self, history: BlockHistory, event: _OpenEvent) -> tuple[float, bool]:
        """Return the end of the sound so far at its sensor, and whether it is final."""
        start_s = event.arrival_s - self._hop_s
        times_s, ratios = history.compute_power_ratios(event.sensor, start_s, event.limit_s)
        thresholds = np.maximum(
            _MIN_PEAK_FRACTION * np.maximum.accumulate(ratios), MIN_ACTIVE_RATIO
        )
        max_gap_s = self._settings.max_gap_s or _DEFAULT_MAX_GAP_S
        end_s = event.arrival_s + self._hop_s
        for time_s in times_s[ratios > thresholds].tolist():
            if time_s > end_s + max_gap_s:
                break
            end_s = max(end_s, time_s + self._hop_s)
        return min(end_s, event.limit_s), history.end_s > min(end_s + max_gap_s, event.limit_s)

    def _assign_label(
        self, history: BlockHistory, event: _OpenEvent, end_s: float, origin_s: float
    ) -> bool:
        """Set the label of `event`, and return False if the models say not to report it."""
        calls = [
            EventLabel(call.label, call.confidence)
            for call in self._detections.values()
            if call.onset_s < origin_s + end_s and call.offset_s > origin_s + event.arrival_s
        ]
        label = max(calls, key=lambda call: call.confidence, default=None)
        if label is None and self._classifier:
            label = self._classify_sound(self._classifier, history, event, end_s)
        if label is None:
            return self._detector is None
        event.message.label, event.message.confidence = label
        if label.label == UNKNOWN:
            return not (self._detector or self._settings.get_min_confidence(UNKNOWN))
        return label.label != BACKGROUND

    def _classify_sound(
        self, classifier: Classifier, history: BlockHistory, event: _OpenEvent, end_s: float
    ) -> EventLabel:
        window_s, evidence = classifier.length / classifier.rate_hz, EvidenceAverage()
        last_start_s = max(end_s - window_s / 2, event.arrival_s)
        for start_s in np.arange(event.arrival_s - window_s / 4, last_start_s, window_s / 4):
            start, length = (round(time_s * history.rate_hz) for time_s in (start_s, window_s))
            samples = history.get_samples(event.sensor, start, length)
            samples = soxr.resample(samples, history.rate_hz, classifier.rate_hz)[
                : classifier.length
            ]
            values = classifier.classify_with_evidence(samples)[1]
            window = LabelEvidence(start_s=start_s, end_s=start_s + window_s, values=values)
            evidence.add_window(window, float(samples.var()))
        return EventLabeller(classifier.event_scorer, self._settings).label_event(evidence)

    def _build_message(
        self, history: BlockHistory, event: _OpenEvent, end_s: float, phase: Literal["start", "end"]
    ) -> Event:
        message = replace(event.message, phase=phase)
        message.end_s = message.start_s + end_s - event.arrival_s
        start_s, floor = (
            event.arrival_s - self._hop_s,
            history.get_floor(event.arrival_s, event.sensor),
        )
        is_clearest = np.arange(len(floor)) == event.sensor
        exposures = (
            self._meter.measure_block(
                block._replace(healthy=is_clearest),
                (block.times_s > start_s)
                & (block.times_s < max(end_s - self._hop_s / 2, start_s + 2 * self._hop_s)),
                floor,
            )
            for block in history.get_blocks(start_s, end_s)
        )
        self._meter.fill_levels(message, reduce(Exposure.add_exposure, exposures))
        return message
