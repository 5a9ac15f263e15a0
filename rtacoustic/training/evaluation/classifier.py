"""Evaluation of a classifier on held-out recordings."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from rtacoustic.config import Config
from rtacoustic.dsp.jit import Doubles, Ints
from rtacoustic.files.labels import Clip, normalize_label, read_labelled_clips
from rtacoustic.messages.what import UNKNOWN
from rtacoustic.progress import ProgressCallback, ignore_progress
from rtacoustic.recognize.classifier import Calibration, Classifier
from rtacoustic.recognize.event_scorer import EventScorer
from rtacoustic.training.confidence import ScorerRows, predict_rows
from rtacoustic.training.datasets.examples import (
    ExampleSet,
    extract_test_examples,
    get_input_channels,
)
from rtacoustic.training.event_labels import (
    EventRates,
    ScoredEvents,
    concatenate_events,
    count_event_outcomes,
    score_events,
)

UNSEEN_CLASS = -1  # class index of a label that is not in the model
_CONFIDENCE_BIN_COUNT = 10


class PredictionSet(NamedTuple):
    """Predictions and ground truth, with one row per window or per clip."""

    true_classes: Ints
    probabilities: Doubles  # (rows, classes)
    is_unknown: NDArray[np.bool_]

    @property
    def is_correct(self) -> NDArray[np.bool_]:
        is_correct: NDArray[np.bool_] = self.probabilities.argmax(axis=1) == self.true_classes
        return is_correct

    def select_rows(self, mask: NDArray[np.bool_]) -> PredictionSet:
        return PredictionSet(
            self.true_classes[mask], self.probabilities[mask], self.is_unknown[mask]
        )

    def filter_known_classes(self) -> PredictionSet:
        """Return the rows whose true label is one of the model's classes."""
        return self.select_rows(self.true_classes != UNSEEN_CLASS)

    def compute_reliability(self) -> tuple[Doubles, Doubles, Doubles]:
        """Return mean confidence, accuracy and row fraction per non-empty 0.1-wide bin."""
        confidence = self.probabilities.max(axis=1)
        bin_indices = np.minimum(
            confidence * _CONFIDENCE_BIN_COUNT, _CONFIDENCE_BIN_COUNT - 1
        ).astype(int)
        _, bin_indices, bin_counts = np.unique(bin_indices, return_inverse=True, return_counts=True)
        mean_confidence, accuracy = (
            np.bincount(bin_indices, values) / bin_counts
            for values in (confidence, self.is_correct)
        )
        return mean_confidence, accuracy, bin_counts / len(confidence)

    def compute_calibration_error(self) -> float:
        """Return the expected calibration error (ECE): the mean |confidence - accuracy|."""
        confidence, accuracy, bin_fractions = self.compute_reliability()
        return float(np.abs(confidence - accuracy) @ bin_fractions)


@dataclass(frozen=True, eq=False)
class ClassifierEvaluation:
    """Window-level predictions of a classifier, and the metrics derived from them."""

    labels: tuple[str, ...]
    windows: PredictionSet
    scored_clips: Sequence[Clip]
    window_clip_indices: Ints  # index into `scored_clips`
    events: EventRates | None = None  # with each clip as one event
    noisy_events: EventRates | None = None  # with the clips mixed into background noise

    @classmethod
    def from_scorers(
        cls,
        labels: tuple[str, ...],
        examples: ExampleSet,
        true_classes: Ints,
        parts: Sequence[ScorerRows],
        calibration: Calibration,
        event_scorer: EventScorer | None = None,
    ) -> Self:
        """Pool each scorer's predictions on its original (not augmented) rows."""
        original_parts = [
            ScorerRows(scorer, rows[examples.is_original[rows]]) for scorer, rows in parts
        ]
        rows = np.concatenate([part.rows for part in original_parts])
        predictions = (predict_rows(examples, part, calibration) for part in original_parts)
        probabilities, is_unknown = map(np.concatenate, zip(*predictions, strict=True))
        if UNKNOWN in labels:  # for that class, "unknown" is a correct label, not a rejection
            is_unknown &= true_classes[rows] != labels.index(UNKNOWN)
        clip_indices, window_clip_indices = np.unique(
            examples.clip_indices[rows], return_inverse=True
        )
        scored_clips = [examples.clips[index] for index in clip_indices]
        return cls(
            labels,
            PredictionSet(true_classes[rows], probabilities, is_unknown),
            scored_clips,
            window_clip_indices,
            count_event_outcomes(
                event_scorer, score_clips_as_events(examples, true_classes, parts, calibration)
            )
            if event_scorer
            else None,
        )

    @cached_property
    def clips(self) -> PredictionSet:
        """Per-clip predictions: mean window probabilities, and rejection by majority vote."""
        window_counts = np.bincount(self.window_clip_indices)
        probabilities = [
            np.bincount(self.window_clip_indices, column) for column in self.windows.probabilities.T
        ]
        true_classes = np.zeros(len(window_counts), np.int64)
        true_classes[self.window_clip_indices] = self.windows.true_classes
        is_unknown = (
            np.bincount(self.window_clip_indices, self.windows.is_unknown) > window_counts / 2
        )
        return PredictionSet(true_classes, (np.array(probabilities) / window_counts).T, is_unknown)

    @property
    def accuracy(self) -> float:
        """Top-1 accuracy over clips, without rejection."""
        return float(self.clips.filter_known_classes().is_correct.mean())

    def compute_confusion_matrix(self) -> Ints:
        """Return clip counts indexed by (true class, predicted class)."""
        clips = self.clips.filter_known_classes()
        counts = np.zeros((len(self.labels),) * 2, np.int64)
        np.add.at(counts, (clips.true_classes, clips.probabilities.argmax(axis=1)), 1)
        return counts


def score_clips_as_events(
    examples: ExampleSet, true_classes: Ints, parts: Sequence[ScorerRows], calibration: Calibration
) -> ScoredEvents:
    """Score each clip's original rows as one event."""
    return concatenate_events(
        [
            score_events(
                scorer,
                calibration,
                examples.features[rows],
                examples.level_db[rows],
                examples.clip_indices[rows],
                true_classes[rows],
            )
            for scorer, part_rows in parts
            for rows in [part_rows[examples.is_original[part_rows]]]
        ]
    )


def evaluate_classifier(
    model_path: Path,
    data_path: Path,
    config: Config | None = None,
    progress: ProgressCallback = ignore_progress,
) -> ClassifierEvaluation:
    """Evaluate a model file on labelled recordings, which may include unseen classes."""
    classifier = Classifier.load(model_path)
    clips = read_labelled_clips(data_path)
    channels = get_input_channels(config, "classify")
    examples = extract_test_examples(
        clips, model_path, classifier.features, classifier.training_fingerprints, channels, progress
    )
    class_by_label = {
        normalize_label(label): index for index, label in enumerate(classifier.labels)
    }
    true_classes = np.array(
        [class_by_label.get(normalize_label(clip.label), UNSEEN_CLASS) for clip in clips]
    )[examples.clip_indices]
    parts = [ScorerRows(classifier.scorer, np.arange(len(true_classes)))]
    return ClassifierEvaluation.from_scorers(
        classifier.labels,
        examples,
        true_classes,
        parts,
        classifier.calibration,
        classifier.event_scorer,
    )
