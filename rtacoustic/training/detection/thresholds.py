"""Selection of a detector's decoding parameters by event F1 on held-out segments."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.special import expit

from rtacoustic.dsp.jit import Doubles
from rtacoustic.features.frame_context import FrameLayout
from rtacoustic.recognize.detector_decoding import CallClass, CallDecoder
from rtacoustic.training.datasets.annotations import AnnotatedRecording
from rtacoustic.training.detection.scales import ClassScale
from rtacoustic.training.detection.segments import Segment
from rtacoustic.training.evaluation.events import (
    EventEvaluation,
    FoundEvent,
    ScoredEvent,
    match_events,
)

# Each list starts with its default, which is kept unless another value is clearly better.
_FRAME_THRESHOLDS = (0.5, 0.3, 0.7)
_GAP_FRACTIONS = (0.1, 0.0, 0.3)  # between cores, of the class's median duration
_DURATION_FRACTIONS = (0.6, 0.3, 0.85)  # of the duration of the class's short calls
_DEFAULT_LOG_ODDS = 1.4
_LOG_ODDS = np.arange(0.0, 7.01, 0.2)  # of min_confidence
_DEPARTURE_COST = 0.5  # in events, for each parameter that departs from its default


class Decoding(NamedTuple):
    frame_threshold: float
    classes: tuple[CallClass, ...]
    evaluation: EventEvaluation


class ThresholdSearch:
    """Decodes held-out posteriors with each candidate setting, and keeps only the events."""

    def __init__(self, layout: FrameLayout, scales: Sequence[ClassScale]) -> None:
        self._layout, self._scales = layout, scales
        self._events: dict[tuple[float, float], dict[AnnotatedRecording, list[FoundEvent]]] = {
            setting: defaultdict(list) for setting in product(_FRAME_THRESHOLDS, _GAP_FRACTIONS)
        }
        self._noise_events: dict[tuple[float, float], list[FoundEvent]] = defaultdict(list)

    def _build_classes(
        self, gap_fraction: float, duration_fraction: float = 0.0, min_confidence: float = 0.0
    ) -> tuple[CallClass, ...]:
        return tuple(
            CallClass(
                scale.label,
                min_confidence,
                min_duration_s=duration_fraction * scale.short_s,
                max_dropout_s=gap_fraction * scale.median_s,
                margin_s=scale.margin_s,
                smoothing_s=scale.median_s / 4,
            )
            for scale in self._scales
        )

    def _decode_events(
        self, posteriors: Doubles, setting: tuple[float, float], origin_s: float
    ) -> list[FoundEvent]:
        frame_threshold, gap_fraction = setting
        decoder = CallDecoder(self._layout, self._build_classes(gap_fraction), frame_threshold)
        return [
            FoundEvent(
                origin_s + call.onset_s, origin_s + call.offset_s, call.label, call.confidence
            )
            for call in decoder.process_posteriors(posteriors, is_last=True)
            if call.label is not None
        ]

    def _drop_short_events(self, events: Sequence[FoundEvent], fraction: float) -> list[FoundEvent]:
        min_durations_s = {scale.label: fraction * scale.short_s for scale in self._scales}
        return [e for e in events if e.end_s - e.start_s >= min_durations_s[e.label]]

    def add_segment(self, segment: Segment, posteriors: Doubles) -> None:
        """Decode `posteriors` (frames, 1 + classes) from a network not trained on `segment`."""
        origin_s = segment.start_frame * self._layout.hop_s
        for setting, events in self._events.items():
            events[segment.annotated] += self._decode_events(posteriors, setting, origin_s)

    def add_noise(self, posteriors: Doubles) -> None:
        """Decode the posteriors of simulated noise, whose events count only in the selection.

        A short data set has too little background to show a rate of false events on noise.
        """
        for setting in self._events:
            self._noise_events[setting] += self._decode_events(posteriors, setting, 0.0)

    def select_decoding(self, recordings: Sequence[AnnotatedRecording]) -> Decoding:
        """Return the best setting, and the held-out evaluation with it."""
        labels = tuple(scale.label for scale in self._scales)
        defaults = _FRAME_THRESHOLDS[0], _GAP_FRACTIONS[0], _DURATION_FRACTIONS[0]
        thresholds = expit(_LOG_ODDS).round(3)
        best_score, best_decoding = -np.inf, None
        for setting in product(_FRAME_THRESHOLDS, _GAP_FRACTIONS, _DURATION_FRACTIONS):
            frame_threshold, gap_fraction, duration_fraction = setting
            candidates = [
                scored
                for annotated, events in self._events[frame_threshold, gap_fraction].items()
                for scored in match_events(
                    annotated, self._drop_short_events(events, duration_fraction)
                )
            ]
            noise_events = self._drop_short_events(
                self._noise_events[frame_threshold, gap_fraction], duration_fraction
            )
            noise = [ScoredEvent(Path(), event, None) for event in noise_events]
            curve = EventEvaluation(
                labels, recordings, (), candidates + noise
            ).compute_threshold_curve(thresholds)
            departures = (
                np.not_equal(setting, defaults).sum() + abs(_LOG_ODDS - _DEFAULT_LOG_ODDS) / 4
            )
            # Smoothing favours the middle of a plateau over its edge.
            scores = gaussian_filter1d([metrics.f1 for metrics in curve], 2.0, mode="nearest")
            scores -= _DEPARTURE_COST * departures / (2 * curve[0].call_count)
            if scores.max() > best_score:
                best_score, min_confidence = scores.max(), float(thresholds[scores.argmax()])
                events = [s for s in candidates if s.event.confidence >= min_confidence]
                best_decoding = Decoding(
                    frame_threshold,
                    self._build_classes(gap_fraction, duration_fraction, min_confidence),
                    EventEvaluation(labels, recordings, events, candidates),
                )
        assert best_decoding is not None
        return best_decoding
