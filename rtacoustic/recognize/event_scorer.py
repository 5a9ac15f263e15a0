"""The label of a whole event, from the posterior averaged over its windows."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np
from msgspec import Meta, Struct
lazy from scipy.special import expit, logit

from rtacoustic.dsp.jit import Doubles
from rtacoustic.messages.what import BACKGROUND, UNKNOWN

DEFAULT_MIN_POSTERIOR = 0.5  # for a model that had no held-out recordings, or stores no thresholds


class EventLabel(NamedTuple):
    label: str  # the most probable class, which may be BACKGROUND
    confidence: float  # the probability that the sound is of this class, and not of an unheard one


class EventCalibration(Struct, frozen=True, forbid_unknown_fields=True):
    """Platt scaling of an event's mean posterior, and the thresholds for its label."""

    min_posteriors: tuple[Annotated[float, Meta(gt=0, lt=1)], ...]  # per class, before scaling
    slope: Annotated[float, Meta(gt=0, le=100)] = 1.0
    intercept: float = 0.0

    def compute_confidence(self, posterior: float) -> float:
        return float(expit(self.slope * logit(min(posterior, 1.0)) + self.intercept))


def find_best_foreground_class(labels: tuple[str, ...], posterior: Doubles) -> int:
    """Return the index of the most probable class that can label an event."""
    is_foreground = [label not in (BACKGROUND, UNKNOWN) for label in labels]
    return int(np.where(is_foreground, posterior[: len(labels)], -1).argmax())


@dataclass(frozen=True, eq=False)
class EventScorer:
    """Interprets a weighted mean of `LabelEvidence.values`.

    Those are a window's posterior over the classes, then stationary noise, then other outliers.
    """

    labels: tuple[str, ...]
    calibration: EventCalibration

    def score_event(self, mean_evidence: Doubles) -> EventLabel:
        """Return the most probable class of an event.

        BACKGROUND must also be more probable than an outlier, so that an unheard sound is
        `unknown` and is not discarded.
        """
        class_index = find_best_foreground_class(self.labels, mean_evidence)
        posterior = float(mean_evidence[class_index])
        if BACKGROUND in self.labels and posterior < self.calibration.min_posteriors[class_index]:
            background_posterior = mean_evidence[[self.labels.index(BACKGROUND), -2]].sum()
            if background_posterior > max(posterior, mean_evidence[-1]):
                return EventLabel(BACKGROUND, min(float(background_posterior), 1.0))
        return EventLabel(self.labels[class_index], self.calibration.compute_confidence(posterior))

    def get_min_confidence(self, label: str) -> float:
        """Return the confidence below which an event is `unknown` instead of `label`."""
        if label == BACKGROUND:
            return DEFAULT_MIN_POSTERIOR
        min_posterior = self.calibration.min_posteriors[self.labels.index(label)]
        return self.calibration.compute_confidence(min_posterior)
