"""Aggregation of per-window predictions into one label."""

from collections.abc import Mapping

from rtacoustic.messages.what import UNKNOWN

# A window with only part of a sound is often unknown, so a minority of known votes suffices.
_MIN_KNOWN_FRACTION = 0.25


class LabelVotes:
    """A weighted mean of class probabilities; each new vote scales earlier ones by `decay`."""

    def __init__(self, decay: float = 1.0) -> None:
        self._decay = decay
        self._scores: dict[str, float] = {}
        self._total_weight = self._known_weight = 0.0
        self.vote_count = 0
        self.label: str | None = None
        self.confidence: float | None = None

    def apply_decay(self, decay: float) -> None:
        """Multiply the weight of all votes so far by `decay`."""
        self._total_weight *= decay
        self._known_weight *= decay
        self._scores = {class_name: decay * score for class_name, score in self._scores.items()}

    def add_vote(self, label: str, scores: Mapping[str, float], weight: float = 1.0) -> None:
        """Add one window's `label` and class `scores`, and update `label` and `confidence`."""
        self.apply_decay(self._decay)
        self.vote_count += 1
        self._total_weight += weight
        self._known_weight += weight if label != UNKNOWN else 0.0
        for class_name, score in scores.items():
            self._scores[class_name] = self._scores.get(class_name, 0.0) + weight * score
        best_label = max(self._scores, key=self._scores.__getitem__)
        self.label, self.confidence = (
            best_label,
            min(1.0, self._scores[best_label] / self._total_weight),
        )
        if self._known_weight < _MIN_KNOWN_FRACTION * self._total_weight:
            self.label, self.confidence = UNKNOWN, 0.0
