"""Classifier calibration on held-out windows: temperature scaling and open-set thresholds."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_softmax, softmax

from rtacoustic.dsp.jit import Doubles, Ints
from rtacoustic.features.model_input import SILENCE_DB
from rtacoustic.neural.arrays import iter_blocks
from rtacoustic.recognize.classifier import (
    MIN_NOISE_LOG_ODDS,
    Calibration,
    ClassScorer,
    OpenSetScoreSmoother,
)
from rtacoustic.training.datasets.examples import ExampleSet

_SCORE_WEIGHTS = np.array([0.9, 0.1])  # per standard deviation of each score component
_MIN_REJECTION_RATE, _MAX_REJECTION_RATE = 0.005, 0.10
_LEVEL_MARGIN_DB = 31.0  # accepted attenuation below the quietest training window
_NOISE_ODDS_MARGIN, _NO_LIMIT = 0.5, 1e6  # log odds
_UNVALIDATED_MARGIN = 1.5  # open-set score standard deviations, if no rows were held out


class ScorerRows(NamedTuple):
    """Row indices into an `ExampleSet`, in time order within each clip, and their scorer."""

    scorer: ClassScorer
    rows: Ints


def calibrate_classifier(
    examples: ExampleSet,
    true_classes: Ints,
    parts: Sequence[ScorerRows],
    *,
    is_held_out: bool = True,
) -> Calibration:
    """Fit the calibration on held-out rows, or on training rows if `is_held_out` is False."""
    rows = np.concatenate([part.rows for part in parts])
    outputs = [
        scorer(examples.features[part[block]])[:3]
        for scorer, part in parts
        for block in iter_blocks(len(part))
    ]
    logits, score_components, noise_log_odds = map(np.concatenate, zip(*outputs, strict=True))
    is_original, predicted_classes = examples.is_original[rows], logits.argmax(axis=1)
    classes = np.arange(logits.shape[1])
    weights = _SCORE_WEIGHTS / np.maximum(score_components.std(axis=0), 1e-3)
    offsets = _compute_class_offsets(score_components @ weights, predicted_classes, classes)
    window_scores = score_components @ weights - offsets[predicted_classes]
    smoothed_scores = [
        _score_as_stream(examples, scorer, part[examples.is_original[part]], weights, offsets)[1]
        for scorer, part in parts
    ]
    error_rate = float(np.mean(predicted_classes[is_original] != true_classes[rows[is_original]]))
    threshold = _compute_rejection_threshold(
        np.concatenate(smoothed_scores), window_scores[~is_original], error_rate
    )
    clip_count = len(np.unique(examples.clip_indices[rows]))
    low_levels_db = tuple(
        float(examples.level_db[true_classes == k].min()) - _LEVEL_MARGIN_DB for k in classes
    )
    return Calibration(
        temperature=_fit_temperature(
            logits[is_original], true_classes[rows[is_original]], clip_count
        )
        if is_held_out
        else 1.0,
        sign_weights=tuple(weights.tolist()),
        least_familiarity=threshold if is_held_out else threshold - _UNVALIDATED_MARGIN,
        silence_db=max(min(low_levels_db), SILENCE_DB),
        offsets=tuple(offsets.tolist()),
        most_steadiness=tuple(
            _compute_noise_threshold(noise_log_odds[in_class], is_original[in_class], is_held_out)
            for in_class in true_classes[rows] == classes[:, None]
        ),
        faint_db=low_levels_db,
    )


def predict_rows(
    examples: ExampleSet, part: ScorerRows, calibration: Calibration
) -> tuple[Doubles, NDArray[np.bool_]]:
    """Return class probabilities (rows, classes) and the `class` topic's rejection mask (rows,)."""
    weights, offsets = np.array(calibration.sign_weights), np.array(calibration.offsets)
    logits, open_set_scores, noise_log_odds = _score_as_stream(examples, *part, weights, offsets)
    window_statistics = (
        logits.argmax(axis=1),
        open_set_scores,
        noise_log_odds,
        examples.level_db[part.rows],
    )
    is_unknown = np.array(list(map(calibration.should_reject, *window_statistics, strict=True)))
    return softmax(logits / calibration.temperature, axis=-1), is_unknown


def _score_as_stream(
    examples: ExampleSet, scorer: ClassScorer, rows: Ints, weights: Doubles, offsets: Doubles
) -> tuple[Doubles, Doubles, Doubles]:
    """Return logits, open-set scores and noise log odds of original `rows`.

    The open-set scores are smoothed over each clip's consecutive windows, as in a stream.
    """
    logits, open_set_scores, noise_log_odds, smoother, clip_index = (
        [],
        [],
        [],
        OpenSetScoreSmoother(),
        -1,
    )
    for block in iter_blocks(len(rows)):
        outputs = scorer(examples.features[rows[block]])
        logits.append(outputs.logits)
        noise_log_odds.append(outputs.noise_log_odds)
        window_scores = (
            outputs.open_set_statistics @ weights - offsets[outputs.logits.argmax(axis=1)]
        )
        for row, unit_vector, score in zip(
            rows[block], outputs.unit_features, window_scores, strict=True
        ):
            if examples.clip_indices[row] != clip_index:
                clip_index = examples.clip_indices[row]
                smoother.reset_state()
            open_set_scores.append(
                smoother.update_score(unit_vector, examples.level_db[row], score)
            )
    return np.concatenate(logits), np.array(open_set_scores), np.concatenate(noise_log_odds)


def _compute_class_offsets(
    open_set_scores: Doubles, predicted_classes: Ints, classes: Ints
) -> Doubles:
    """Return each class's 15th-percentile score, which equalises the classes' rejection rates."""
    scores_by_class = (open_set_scores[predicted_classes == class_index] for class_index in classes)
    return np.array(
        [
            np.quantile(scores if len(scores) else open_set_scores, 0.15)
            for scores in scores_by_class
        ]
    )


def _compute_rejection_threshold(
    original_scores: Doubles, augmented_scores: Doubles, error_rate: float
) -> float:
    # Rarely confused classes are well separated, so a low false-rejection rate is sufficient.
    rejection_rate = min(_MIN_REJECTION_RATE + 2 * error_rate, _MAX_REJECTION_RATE)
    threshold = float(np.quantile(original_scores, rejection_rate))
    # A change of room or microphone must not cause rejection.
    return (
        min(threshold, float(np.quantile(augmented_scores, 2 * rejection_rate)))
        if len(augmented_scores)
        else threshold
    )


def _compute_noise_threshold(
    noise_log_odds: Doubles, is_original: NDArray[np.bool_], is_held_out: bool
) -> float:
    """Return a noise log-odds limit that accepts a class resembling noise, such as rain."""
    if not len(noise_log_odds):
        return _NO_LIMIT
    margin = _NOISE_ODDS_MARGIN * (1 if is_held_out else 4)
    upper_quantile = max(
        np.quantile(noise_log_odds[is_original], 0.97), np.quantile(noise_log_odds, 0.8)
    )
    return max(float(upper_quantile) + margin, MIN_NOISE_LOG_ODDS)


def _fit_temperature(logits: Doubles, true_classes: Ints, clip_count: int) -> float:
    """Return the maximum-likelihood temperature for temperature scaling (Guo et al., 2017).

    Label smoothing prevents overconfidence after a perfect score on few clips.
    """
    label_smoothing = 0.5 / (clip_count + 1)
    targets = (
        np.eye(logits.shape[1])[true_classes] * (1 - label_smoothing)
        + label_smoothing / logits.shape[1]
    )
    return float(
        max(
            np.geomspace(0.2, 100, 120),
            key=lambda candidate: np.vdot(targets, log_softmax(logits / candidate, axis=1)),
        )
    )
