"""Per-track classification, with source separation when several sources are tracked."""

import math
from collections.abc import Mapping, Sequence
from weakref import WeakKeyDictionary

import numpy as np
import soxr
lazy from scipy.special import softmax

from rtacoustic.config import Config
from rtacoustic.dsp.jit import Doubles, Floats
from rtacoustic.messages.internal import SteeringTarget
from rtacoustic.messages.what import UNKNOWN, Classification
from rtacoustic.recognize.classifier import Classifier, OpenSetScoreSmoother, RejectionMargins
from rtacoustic.separation.kernels import MvdrSettings
from rtacoustic.separation.separator import SourceSeparator
from rtacoustic.stage import WindowBatch, WindowSpec
from rtacoustic.tracking.track_state import TrackState

_PRESENCE_MARGIN_S = 1.5  # a track detected this shortly before a window may be in it
# The Wiener filter changes a source's spectrum, which misleads the classifier more than leakage.
_MVDR = MvdrSettings(own_weight=0.05, diffuse_loading=1.5, diagonal_loading=0.004)
_LEAKAGE_FRACTION = 0.6  # of the other sources' log scores, assumed to have leaked in
_SCORE_FLOOR = 0.01  # differences between smaller scores are insignificant
# Open-set margins: a directional source is seldom ambient noise, and leakage lowers the open-set
# score of a known class.
_SINGLE_SOURCE_MARGINS, _MULTI_SOURCE_MARGINS = (
    RejectionMargins(0.0, 2.0),
    RejectionMargins(0.3, 3.0),
)
# A prediction of another label above this score decays the earlier votes by this factor.
_LABEL_CHANGE_SCORE, _LABEL_CHANGE_DECAY = 0.9, 0.3


class TrackClassifier:
    """Labels tracks.

    If `locate.max_sources` exceeds 1, each track is separated and classified. Otherwise the `class`
    prediction of the mixture is assigned to the dominant track.
    """

    def __init__(self, config: Config, window: WindowSpec) -> None:
        self._window = window
        self._classifier: Classifier | None = None
        self._open_set_states: WeakKeyDictionary[TrackState, OpenSetScoreSmoother] = (
            WeakKeyDictionary()
        )
        self._signals: dict[int, Floats] = {}  # each track's latest separated samples
        if config.classify.model is not None and config.locate.max_sources > 1:
            self._classifier = classifier = Classifier.load(config.classify.model)
            self._separator = SourceSeparator(config, window.rate_hz, _MVDR)
            self._signal_length = math.ceil(classifier.length / classifier.rate_hz * window.rate_hz)
            self._pending_samples: Floats | None = None  # less than one hop of the separator

    @property
    def separates_tracks(self) -> bool:
        return self._classifier is not None

    def separate_window(
        self, batch: WindowBatch, window_index: int, targets: Mapping[int, SteeringTarget]
    ) -> None:
        """Separate the new samples of window `window_index`, if separation is in use."""
        if not self._classifier:
            return
        samples, hop = batch.get_samples(window_index), self._separator.hop
        if self._pending_samples is not None:
            samples = np.hstack([self._pending_samples, samples[:, -self._window.hop :]])
        pieces = {i: [self._signals.get(i, np.zeros(0, np.float32))] for i in targets}
        while samples.shape[1] >= hop:
            self._separator.append_hop(samples[:, :hop], targets, batch.healthy[window_index])
            samples = samples[:, hop:]
            for block in self._separator.separate_hop():
                if not block.is_last:
                    pieces[block.track_id].append(block.samples)
        self._pending_samples = samples.copy()
        self._signals = {i: np.concatenate(pieces[i])[-self._signal_length :] for i in targets}

    def clear_audio(self) -> None:
        if self._classifier:
            self._separator.reset_state()
            self._signals, self._pending_samples = {}, None

    def label_tracks(
        self, targets: Sequence[TrackState], prediction: Classification
    ) -> dict[TrackState, Doubles]:
        """Add a vote, weighted by its detection count, to each track in the prediction's window.

        Return the label evidence of each track that was separated.
        """
        detection_counts = {
            target: target.count_detections(prediction.start_s, prediction.end_s)
            for target in targets
        }
        if not any(detection_counts.values()):
            return {}
        if self._classifier is None:
            if dominant_target := _find_dominant_target(detection_counts, prediction.label):
                _add_vote(
                    dominant_target,
                    prediction.label,
                    prediction.scores,
                    detection_counts[dominant_target],
                )
            return {}
        present_targets = [
            target
            for target in targets
            if target.last_detected_s > prediction.start_s - _PRESENCE_MARGIN_S
            and len(self._signals.get(target.id or 0, ()))
        ]
        if not present_targets:
            return {}
        predictions, evidence = self._classify_separated(self._classifier, present_targets)
        for target, (label, scores) in zip(present_targets, predictions, strict=True):
            if detection_counts[target]:
                _add_vote(target, label, scores, detection_counts[target])
        return dict(zip(present_targets, evidence, strict=True))

    def _classify_separated(
        self, classifier: Classifier, targets: list[TrackState]
    ) -> tuple[list[tuple[str, dict[str, float]]], list[Doubles]]:
        """Classify each separated track; return its label and class scores, and its evidence."""
        signals = [self._signals[target.id or 0] for target in targets]
        if classifier.rate_hz != self._window.rate_hz:
            signals = [
                soxr.resample(signal, self._window.rate_hz, classifier.rate_hz, "MQ")
                for signal in signals
            ]
        margins = _MULTI_SOURCE_MARGINS if len(targets) > 1 else _SINGLE_SOURCE_MARGINS
        results = [
            classifier.classify_with_evidence(
                signal[-classifier.length :],
                self._open_set_states.setdefault(target, OpenSetScoreSmoother()),
                margins,
            )
            for target, signal in zip(targets, signals, strict=True)
        ]
        predictions = [prediction for prediction, _ in results]
        scores = _compensate_leakage(
            np.array([list(prediction.scores.values()) for prediction in predictions])
        )
        return [
            (
                UNKNOWN
                if prediction.label == UNKNOWN
                else classifier.labels[source_scores.argmax()],
                dict(zip(classifier.labels, source_scores.tolist(), strict=True)),
            )
            for prediction, source_scores in zip(predictions, scores, strict=True)
        ], [evidence for _, evidence in results]


def _compensate_leakage(scores: Doubles) -> Doubles:
    """Subtract cross-talk from `scores` (sources, classes) in the log domain.

    A class that scores in all sources is attributed to the source where it is strongest.
    """
    if len(scores) == 1:
        return scores
    log_scores = np.log(scores + _SCORE_FLOOR)
    probabilities: Doubles = softmax(
        log_scores
        - _LEAKAGE_FRACTION * (log_scores.sum(axis=0) - log_scores) / (len(log_scores) - 1),
        axis=-1,
    )
    return probabilities


def _find_dominant_target(detection_counts: dict[TrackState, int], label: str) -> TrackState | None:
    """Return the track that a prediction on the mixture belongs to, or None if ambiguous."""
    dominant_target = max(detection_counts, key=detection_counts.__getitem__)
    # A fragment of a loud sound dominates a window, so a new track needs a window without it.
    is_label_taken = any(
        detection_counts[other] and other.votes.label == label
        for other in detection_counts
        if other is not dominant_target
    )
    return (
        dominant_target
        if 3 * detection_counts[dominant_target] > 2 * sum(detection_counts.values())
        and not is_label_taken
        else None
    )


def _add_vote(target: TrackState, label: str, scores: dict[str, float], weight: int) -> None:
    if label != target.votes.label and scores.get(label, 0.0) > _LABEL_CHANGE_SCORE:
        target.votes.apply_decay(_LABEL_CHANGE_DECAY)
    target.votes.add_vote(label, scores, weight)
