"""The trained classifier: maps a mono window to a label, or to `unknown`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, NamedTuple, Self

import numpy as np
from msgspec import Meta, Struct
lazy from scipy.special import expit, softmax

from rtacoustic.config.section import SampleRateHz
from rtacoustic.dsp.jit import Doubles, Floats, Ints
from rtacoustic.errors import InputError
from rtacoustic.features.base import WindowFeatures
from rtacoustic.features.model_input import MAX_WINDOW_LENGTH, MIN_WINDOW_LENGTH, compute_level_db
from rtacoustic.features.registry import create_feature_set
from rtacoustic.features.trained_model import extract_feature_network
from rtacoustic.messages.what import UNKNOWN
from rtacoustic.neural.layers import Network
from rtacoustic.neural.model_file import load_model, save_model
from rtacoustic.recognize.event_scorer import DEFAULT_MIN_POSTERIOR, EventCalibration, EventScorer
from rtacoustic.recognize.open_set import OpenSetScorer

# After the classes, the network has one output for stationary noise and one for other outliers.
OUTLIER_OUTPUT_COUNT = 2
MIN_NOISE_LOG_ODDS = -2.3  # lowest rejection threshold for stationary noise against a class

# A window's event evidence halves at this open-set score below the `class` topic's threshold.
_EVIDENCE_MARGIN, _EVIDENCE_MARGIN_WIDTH = 1.0, 0.25  # standard deviations

_FORGETTING_FACTOR = 0.8  # weight of a sound's earlier windows, applied at each new window
_MIN_COSINE_SIMILARITY = 0.2  # between standardised features of consecutive windows of a sound
_MAX_LEVEL_RISE_DB = 10.0  # a larger rise, or a fall of twice this, starts a new sound


class Prediction(NamedTuple):
    label: str  # UNKNOWN if the window is rejected
    confidence: float  # probability that the label is correct; 0 for UNKNOWN
    scores: dict[str, float]  # class probabilities, conditional on a known class


class RejectionMargins(NamedTuple):
    """Margins by which a window may violate the calibrated thresholds and still be labelled."""

    open_set_score: float  # standard deviations
    noise_log_odds: float


ZERO_MARGINS = RejectionMargins(0.0, 0.0)


class Calibration(Struct, frozen=True, forbid_unknown_fields=True):
    """Temperature scaling and open-set rejection thresholds, fitted on held-out recordings."""

    temperature: Annotated[float, Meta(ge=1e-3, le=1e3)]  # divides the logits
    sign_weights: tuple[float, float]  # weights of the statistics in the open-set score
    least_familiarity: float  # minimum open-set score
    silence_db: float  # minimum level, re full scale
    # The remaining fields have one value per class, indexed by the most probable class.
    offsets: tuple[float, ...]  # subtracted from the open-set score
    most_steadiness: tuple[float, ...]  # maximum log odds of stationary noise
    faint_db: tuple[float, ...]  # below this level, that maximum is MIN_NOISE_LOG_ODDS

    def should_reject(
        self, class_index: int, open_set_score: float, noise_log_odds: float, level_db: float
    ) -> bool:
        """Return True if a window whose most probable class is `class_index` is unknown."""
        is_low_level = level_db < self.faint_db[class_index]
        return (
            level_db < self.silence_db
            or open_set_score < self.least_familiarity
            or noise_log_odds
            > (MIN_NOISE_LOG_ODDS if is_low_level else self.most_steadiness[class_index])
        )


class _Header(Struct, frozen=True, forbid_unknown_fields=True):
    labels: Annotated[tuple[str, ...], Meta(min_length=2)]
    rate_hz: SampleRateHz
    length: Annotated[int, Meta(ge=MIN_WINDOW_LENGTH, le=MAX_WINDOW_LENGTH)]
    features: str
    features_version: int
    calibration: Calibration
    event_calibration: EventCalibration | None = None  # absent from models of 0.1.0


class ScorerOutput(NamedTuple):
    """Uncalibrated scores. The open-set statistics are the logit margin and class similarity."""

    logits: Doubles  # (windows, classes)
    open_set_statistics: Doubles  # (windows, 2): larger is closer to the most probable class
    noise_log_odds: Doubles  # (windows,): stationary noise against that class
    unit_features: Floats  # (windows, features): standardised, with unit L2 norm
    outputs: Doubles  # (windows, classes + OUTLIER_OUTPUT_COUNT) logits
    hidden: Floats  # (windows, units): the last hidden layer


@dataclass(frozen=True, eq=False)
class ClassScorer:
    """The network and the open-set scorer: all parameters fitted on the training rows."""

    columns: Ints  # indices of the features that are network inputs
    network: Network
    open_set_scorer: OpenSetScorer
    event_head: Network | None = None  # from the hidden layer to the same outputs, for events

    def __call__(self, features: Floats) -> ScorerOutput:
        outputs, hidden = self.network.forward(features[:, self.columns])
        logits = outputs[:, :-OUTLIER_OUTPUT_COUNT]
        max_logit = logits.max(axis=1)
        # Margin of the top logit over the mean, divided by the hidden layer's norm: an outlier
        # activates many units that support no single class.
        logit_margin = max_logit - np.add.reduce(outputs, axis=1) / outputs.shape[1]
        logit_margin /= np.sqrt(np.vecdot(hidden, hidden)) + 1e-6
        standardised = self.open_set_scorer.standardise_features(features)
        open_set_statistics = np.array(
            [
                logit_margin,
                self.open_set_scorer.compute_similarity(standardised, logits.argmax(axis=1)),
            ]
        ).T
        unit_features = standardised / (
            np.sqrt(np.vecdot(standardised, standardised))[:, None] + 1e-6
        )
        return ScorerOutput(
            logits,
            open_set_statistics,
            outputs[:, -OUTLIER_OUTPUT_COUNT] - max_logit,
            unit_features,
            outputs,
            hidden,
        )

    def compute_event_posteriors(
        self, output: ScorerOutput, calibration: Calibration, level_db: Doubles
    ) -> Doubles:
        """Return each window's posterior over all outputs; shape of `output.outputs`."""
        class_indices = output.logits.argmax(axis=1)
        if self.event_head:
            logits = self.event_head.forward(output.hidden)[0]
        else:
            # A class that resembles stationary noise must not lose its probability to that output.
            logits = output.outputs.copy()
            noise_limits = np.array(calibration.most_steadiness)[class_indices]
            logits[:, -OUTLIER_OUTPUT_COUNT] -= noise_limits - MIN_NOISE_LOG_ODDS
            logits /= calibration.temperature
        posteriors: Doubles = softmax(logits, axis=1)
        # A softmax extrapolates, so it cannot detect an input far from all its training rows.
        margins = (
            output.open_set_statistics @ calibration.sign_weights
            - np.array(calibration.offsets)[class_indices]
            - calibration.least_familiarity
        )
        inlier_probabilities = expit((margins + _EVIDENCE_MARGIN) / _EVIDENCE_MARGIN_WIDTH)
        posteriors[:, :-OUTLIER_OUTPUT_COUNT] *= inlier_probabilities[:, None]
        posteriors[:, -1] += 1 - posteriors.sum(axis=1)
        is_faint_noise = (level_db < np.array(calibration.faint_db)[class_indices]) & (
            output.noise_log_odds > MIN_NOISE_LOG_ODDS
        )
        posteriors[is_faint_noise] = _get_noise_posterior(output.logits.shape[1])
        return posteriors


def _get_noise_posterior(class_count: int) -> Doubles:
    return np.eye(1, class_count + OUTLIER_OUTPUT_COUNT, class_count).ravel()


class OpenSetScoreSmoother:
    """Exponentially averages the open-set score over consecutive windows of one sound."""

    def __init__(self) -> None:
        self.reset_state()

    def reset_state(self) -> None:
        self._unit_features: Floats | None = None
        self._score = self._weight = self._level_db = 0.0

    def update_score(self, unit_features: Floats, level_db: float, open_set_score: float) -> float:
        """Return the smoothed score; a change in features or level restarts the average."""
        is_same_sound = (
            self._unit_features is not None
            and -2 * _MAX_LEVEL_RISE_DB < level_db - self._level_db < _MAX_LEVEL_RISE_DB
            and self._unit_features @ unit_features > _MIN_COSINE_SIMILARITY
        )
        self._weight = 1 + _FORGETTING_FACTOR * self._weight if is_same_sound else 1.0
        self._score += (open_set_score - self._score) / self._weight
        self._unit_features, self._level_db = unit_features, level_db
        return self._score


@dataclass(frozen=True, eq=False)
class Classifier:
    """A feature set, a class scorer and its calibration."""

    labels: tuple[str, ...]
    feature_set: str
    features: WindowFeatures
    scorer: ClassScorer
    calibration: Calibration
    training_fingerprints: Ints  # lets `evaluate` detect training clips
    event_calibration: EventCalibration

    @property
    def rate_hz(self) -> int:
        return self.features.rate_hz

    @property
    def length(self) -> int:
        return self.features.length

    @property
    def hop(self) -> int:
        return self.length // 2

    @property
    def event_scorer(self) -> EventScorer:
        return EventScorer(self.labels, self.event_calibration)

    def classify(
        self,
        samples: Floats,
        memory: OpenSetScoreSmoother | None = None,
        leeway: RejectionMargins = ZERO_MARGINS,
    ) -> Prediction:
        """Classify up to one window of finite mono float32 `samples` at `rate_hz`.

        Pass the same `memory` for consecutive windows of a stream to make open-set rejection more
        reliable. `leeway` relaxes the rejection thresholds.
        """
        return self.classify_with_evidence(samples, memory, leeway)[0]

    def classify_with_evidence(
        self,
        samples: Floats,
        memory: OpenSetScoreSmoother | None = None,
        leeway: RejectionMargins = ZERO_MARGINS,
    ) -> tuple[Prediction, Doubles]:
        """Return the result of `classify`, and the window's evidence for `event_scorer`."""
        if samples.ndim != 1 or len(samples) > self.length:
            raise InputError(
                f"samples must be 1-D with at most {self.length} values, not shape {samples.shape}"
            )
        samples = np.asarray(samples, np.float32)
        calibration = self.calibration
        if (window_db := compute_level_db(samples)) < calibration.silence_db:
            if memory:
                memory.reset_state()
            scores = dict.fromkeys(self.labels, 1 / len(self.labels))
            return Prediction(UNKNOWN, 0.0, scores), _get_noise_posterior(len(self.labels))
        output = self.scorer(self.features(samples)[None])
        logits, open_set_statistics, noise_log_odds, unit_features, *_ = output
        (evidence,) = self.scorer.compute_event_posteriors(
            output, calibration, np.array([window_db])
        )
        probabilities = softmax(logits[0] / calibration.temperature)
        class_index = int(probabilities.argmax())
        open_set_score = (
            float(open_set_statistics[0] @ calibration.sign_weights)
            - calibration.offsets[class_index]
        )
        if memory:
            open_set_score = memory.update_score(unit_features[0], window_db, open_set_score)
        scores = dict(zip(self.labels, probabilities.tolist(), strict=True))
        if calibration.should_reject(
            class_index,
            open_set_score + leeway.open_set_score,
            noise_log_odds[0] - leeway.noise_log_odds,
            window_db,
        ):
            return Prediction(UNKNOWN, 0.0, scores), evidence
        confidence = float(probabilities[class_index])
        return Prediction(self.labels[class_index], confidence, scores), evidence

    def save(self, path: Path) -> None:
        header = _Header(
            self.labels,
            self.rate_hz,
            self.length,
            self.feature_set,
            self.features.version,
            self.calibration,
            self.event_calibration,
        )
        arrays = {"columns": self.scorer.columns, "heard": self.training_fingerprints}
        save_model(
            path,
            "classifier",
            header,
            [network for network in (self.scorer.network, self.scorer.event_head) if network],
            arrays | self.scorer.open_set_scorer.export_arrays(),
        )

    @classmethod
    def load(cls, path: Path) -> Self:
        model = load_model(path, "classifier", _Header)
        header, class_count = model.header, len(model.header.labels)
        features = create_feature_set(header.features, header.rate_hz, header.length)
        network, columns = extract_feature_network(
            replace(model, networks=model.networks[:1]), features, [header.features_version]
        )
        event_head = model.networks[1] if len(model.networks) > 1 else None
        model.check_integrity(
            event_head is None
            or (event_head.input_count, event_head.output_count) == network.layout.sizes[-2:],
            "its event head does not match its network",
        )
        event_calibration = header.event_calibration or EventCalibration(
            (DEFAULT_MIN_POSTERIOR,) * class_count
        )
        calibration = header.calibration
        class_thresholds = (calibration.offsets, calibration.most_steadiness, calibration.faint_db)
        sizes = {network.output_count - OUTLIER_OUTPUT_COUNT, *map(len, class_thresholds)}
        sizes.add(len(event_calibration.min_posteriors))
        model.check_integrity(sizes == {class_count}, "its output count does not match its labels")
        scorer = ClassScorer(
            columns,
            network,
            OpenSetScorer.load(model, len(features.names), class_count),
            event_head,
        )
        training_fingerprints = model.get_array("heard", (None,))
        return cls(
            header.labels,
            header.features,
            features,
            scorer,
            calibration,
            training_fingerprints,
            event_calibration,
        )
