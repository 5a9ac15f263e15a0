"""Event-level evaluation: finished events of the real pipeline against labelled calls."""

import logging
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from rtacoustic.config import Config
from rtacoustic.config.models import ModelUse
from rtacoustic.errors import InputError
from rtacoustic.files.labels import normalize_label
from rtacoustic.messages.scene import Event
from rtacoustic.messages.what import BACKGROUND, UNKNOWN
from rtacoustic.neural.model_file import read_model_kind
from rtacoustic.pipeline.core import Pipeline
from rtacoustic.progress import ProgressCallback, ignore_progress
from rtacoustic.recognize.classifier import Classifier
from rtacoustic.recognize.detector import Detector
from rtacoustic.training.datasets.annotations import (
    AnnotatedRecording,
    LabelledCall,
    read_annotations,
    rename_calls,
    warn_if_labels_stop,
)

MIN_OVERLAP = 0.3  # intersection over union, above which an event can match a call

_BLOCK_SIZE = 1 << 16

log = logging.getLogger(__name__)


class FoundEvent(NamedTuple):
    start_s: float
    end_s: float
    label: str
    confidence: float


class ScoredEvent(NamedTuple):
    path: Path
    event: FoundEvent
    call: LabelledCall | None  # the call that it matches; None for a false event


class EventMetrics(NamedTuple):
    call_count: int
    event_count: int
    match_count: int
    annotated_s: float

    @property
    def precision(self) -> float | None:
        return self.match_count / self.event_count if self.event_count else None

    @property
    def recall(self) -> float | None:
        return self.match_count / self.call_count if self.call_count else None

    @property
    def f1(self) -> float:
        return 2 * self.match_count / max(self.call_count + self.event_count, 1)

    @property
    def false_events_per_hour(self) -> float:
        return 3600 * (self.event_count - self.match_count) / self.annotated_s


@dataclass(frozen=True, eq=False)
class EventEvaluation:
    """Events within the annotated spans of `recordings`, each matched to a call or false."""

    labels: tuple[str, ...]
    recordings: Sequence[AnnotatedRecording]
    events: Sequence[ScoredEvent]
    candidates: Sequence[ScoredEvent] = ()  # the events with min_confidence 0, for the curve
    other_labels: tuple[str, ...] = ()  # in the data, but not in the model

    def compute_metrics(self, label: str | None = None) -> EventMetrics:
        """Return the metrics of `label`, or of all classes pooled."""
        call_counts = Counter(call.label for entry in self.recordings for call in entry.calls)
        events = [scored for scored in self.events if label in (None, scored.event.label)]
        return EventMetrics(
            call_counts.total() if label is None else call_counts[label],
            len(events),
            sum(scored.call is not None for scored in events),
            sum(entry.annotated_s for entry in self.recordings),
        )

    def compute_threshold_curve(self, thresholds: Iterable[float]) -> list[EventMetrics]:
        """Return the pooled metrics of the candidates at each minimum confidence."""
        totals = self.compute_metrics()
        confidences = np.array([scored.event.confidence for scored in self.candidates])
        is_match = np.array([scored.call is not None for scored in self.candidates], bool)
        return [
            totals._replace(event_count=int(mask.sum()), match_count=int(is_match[mask].sum()))
            for mask in (confidences >= threshold for threshold in thresholds)
        ]

    def find_missed_calls(self) -> list[tuple[Path, LabelledCall]]:
        matches = {(scored.path, scored.call) for scored in self.events}
        calls = ((entry.recording.path, call) for entry in self.recordings for call in entry.calls)
        return [call for call in calls if call not in matches]


def match_events(annotated: AnnotatedRecording, events: Iterable[FoundEvent]) -> list[ScoredEvent]:
    """Match events to calls of their label one to one, and drop false ones outside the spans.

    Events choose in order of confidence, so raising a threshold changes no remaining match.
    """
    calls, spans = annotated.calls, annotated.spans
    call_starts_s, span_starts_s = ([item.start_s for item in items] for items in (calls, spans))
    matched_calls: set[LabelledCall] = set()
    scored_events = []
    for event in sorted(events, key=lambda event: -event.confidence):
        start_s, end_s = event.start_s, event.end_s
        # A call that starts earlier than this is too long to reach MIN_OVERLAP.
        first_index = bisect_right(call_starts_s, start_s - (end_s - start_s) / MIN_OVERLAP)
        best_overlap, best_call = MIN_OVERLAP, None
        for call in calls[first_index : bisect_right(call_starts_s, end_s)]:
            intersection_s = min(end_s, call.end_s) - max(start_s, call.start_s)
            overlap = intersection_s / (max(end_s, call.end_s) - min(start_s, call.start_s))
            if overlap > best_overlap and call.label == event.label and call not in matched_calls:
                best_overlap, best_call = overlap, call
        centre_s = (start_s + end_s) / 2
        span_index = bisect_right(span_starts_s, centre_s) - 1
        if best_call:
            matched_calls.add(best_call)
        if best_call or (span_index >= 0 and centre_s <= spans[span_index].end_s):
            scored_events.append(ScoredEvent(annotated.recording.path, event, best_call))
    return scored_events


def evaluate_events(
    model_path: Path,
    data_path: Path,
    config: Config | None = None,
    progress: ProgressCallback = ignore_progress,
    *,
    with_curve: bool = False,
) -> EventEvaluation:
    """Run a detector or a classifier over annotated recordings, as `analyze` does.

    `with_curve` adds a second pass with event.min_confidence 0.
    """
    is_detector = read_model_kind(model_path) == "detector"
    model = Detector.load(model_path) if is_detector else Classifier.load(model_path)
    labels = tuple(label for label in model.labels if label not in (BACKGROUND, UNKNOWN))
    recordings = read_annotations(data_path)
    if not any(entry.spans for entry in recordings):
        raise InputError(f"{data_path} has no annotated time: all of it is labelled '{UNKNOWN}'")
    warn_if_labels_stop(recordings)
    if is_detector and (
        overlap_count := sum(
            entry.fingerprint in model.training_fingerprints for entry in recordings
        )
    ):
        log.warning(
            "the model was trained on %d of these %d recordings, so the score is optimistic",
            *(overlap_count, len(recordings)),
        )
    labels_by_key = {normalize_label(label): label for label in labels}
    names = {call.label for entry in recordings for call in entry.calls}
    labels_by_name = {
        name: labels_by_key[key]
        for name in names
        if (key := normalize_label(name)) in labels_by_key
    }
    recordings = [rename_calls(entry, labels_by_name) for entry in recordings]

    config = config or Config()
    section_name = "detect" if is_detector else "classify"
    sections = {"classify": ModelUse(), "detect": ModelUse()}  # another model would add events
    sections[section_name] = ModelUse(model_path, getattr(config, section_name).channel)
    config = msgspec.structs.replace(config, **sections)
    events = list(_score_recordings(config, recordings, labels, "Finding events", progress))
    other_labels = tuple(sorted(names - labels_by_name.keys()))
    evaluation = EventEvaluation(labels, recordings, events, other_labels=other_labels)
    if not with_curve:
        return evaluation
    settings = msgspec.structs.replace(config.event, min_confidence=0.0)
    config = msgspec.structs.replace(config, event=settings)
    candidates = _score_recordings(config, recordings, labels, "Sweeping the threshold", progress)
    return replace(evaluation, candidates=list(candidates))


def _score_recordings(
    config: Config,
    recordings: Sequence[AnnotatedRecording],
    labels: Sequence[str],
    step: str,
    progress: ProgressCallback,
) -> Iterator[ScoredEvent]:
    pipelines: dict[tuple[int, int], Pipeline] = {}
    total_s, completed_s = sum(entry.recording.duration_s for entry in recordings), 0.0
    for annotated in recordings:
        recording = annotated.recording
        audio_format = recording.rate_hz, recording.channel_count
        if audio_format not in pipelines:
            pipelines[audio_format] = Pipeline(config, *audio_format, topics=["event"])
        pipeline, messages = pipelines[audio_format], []
        pipeline.restart()
        for block in recording.iter_blocks(_BLOCK_SIZE):
            messages += pipeline.process(block)
            completed_s += len(block) / recording.rate_hz
            progress(step, completed_s, total_s)
        events = (
            FoundEvent(event.start_s, event.end_s, str(event.label), event.confidence or 0.0)
            for event in (*messages, *pipeline.flush())
            if isinstance(event, Event) and event.phase == "end" and event.label in labels
        )
        yield from match_events(annotated, events)
