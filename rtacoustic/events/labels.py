"""An event's label, from the classifier's evidence over the whole event."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rtacoustic.config.events import EventSettings
from rtacoustic.dsp.jit import Doubles
from rtacoustic.errors import InputError, suggest_name
from rtacoustic.messages.internal import LabelEvidence
from rtacoustic.messages.what import BACKGROUND, UNKNOWN
from rtacoustic.recognize.event_scorer import EventLabel, EventScorer

UNKNOWN_LABEL = EventLabel(UNKNOWN, 0.0)

_RECENT_WINDOW_COUNT = 2  # that must agree on a new label
_MIN_BACKGROUND_CONFIDENCE = 0.25


class _WeightedSum(NamedTuple):
    values: Doubles = np.zeros(())
    weight: float = 0.0
    window_count: int = 0

    def add_window(self, evidence: LabelEvidence, weight: float) -> _WeightedSum:
        return _WeightedSum(
            self.values + weight * evidence.values, self.weight + weight, self.window_count + 1
        )


class EvidenceAverage:
    """The weighted mean of an event's windows. The latest are kept apart, to detect a change."""

    def __init__(self) -> None:
        self.earlier = _WeightedSum()
        self.recent: deque[tuple[LabelEvidence, float]] = deque()

    def add_window(self, evidence: LabelEvidence, weight: float) -> None:
        self.recent.append((evidence, weight))
        if len(self.recent) > _RECENT_WINDOW_COUNT:
            self.earlier = self.earlier.add_window(*self.recent.popleft())

    def sum_windows(self) -> _WeightedSum:
        total = self.earlier
        for evidence, weight in self.recent:
            total = total.add_window(evidence, weight)
        return total


class EventLabeller:
    """Applies the user's thresholds, or else the model's, to averaged evidence."""

    def __init__(self, scorer: EventScorer, settings: EventSettings) -> None:
        self._scorer, self._settings = scorer, settings

    def label_event(self, evidence: EvidenceAverage) -> EventLabel:
        """Return a confident class, a plausible BACKGROUND, or else UNKNOWN."""
        total = evidence.sum_windows()
        if not total.weight:
            return UNKNOWN_LABEL
        result = self._scorer.score_event(total.values / total.weight)
        is_accepted = self._is_confident(result) or (
            result.label == BACKGROUND and result.confidence > _MIN_BACKGROUND_CONFIDENCE
        )
        return result if is_accepted else UNKNOWN_LABEL

    def find_best_label(self, evidence: LabelEvidence) -> str:
        """Return the most probable class of one window, however improbable."""
        return self._scorer.score_event(evidence.values).label

    def has_label_changed(self, evidence: EvidenceAverage) -> bool:
        """Return True if the latest windows are confident of one class, and the rest of another."""
        earlier = evidence.earlier
        if earlier.window_count < _RECENT_WINDOW_COUNT:
            return False
        means = [earlier.values / earlier.weight, *(window.values for window, _ in evidence.recent)]
        before, *after = results = [self._scorer.score_event(values) for values in means]
        labels = {result.label for result in after}
        return (
            len(labels) == 1
            and before.label not in labels
            and all(map(self._is_confident, results))
        )

    def _is_confident(self, result: EventLabel) -> bool:
        min_confidence = self._settings.get_min_confidence(result.label)
        if min_confidence is None:
            min_confidence = self._scorer.get_min_confidence(result.label)
        return result.confidence >= min_confidence


def check_min_confidence(settings: EventSettings, labels: Sequence[str]) -> None:
    """Raise InputError for a threshold that no label of the models would be compared with."""
    if settings.min_confidence is not None and not labels:
        raise InputError(
            "event.min_confidence (or --min-confidence) needs a model: set classify.model or "
            "detect.model, or give --model"
        )
    if isinstance(settings.min_confidence, dict):
        for label in settings.min_confidence.keys() - {*labels, UNKNOWN}:
            raise InputError(
                f"event.min_confidence names '{label}', which no model has; "
                f"{suggest_name(label, labels)}"
            )
