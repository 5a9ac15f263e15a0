"""The trained range estimator: maps a mono window to a range and interval, or to None."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple, Self

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from rtacoustic.config.section import NonNegative, SampleRateHz
from rtacoustic.dsp.jit import Doubles, Floats, Ints
from rtacoustic.features.base import WindowFeatures
from rtacoustic.features.fringes import FrequencyBand, FringeFeatures
from rtacoustic.features.model_input import (
    MAX_WINDOW_LENGTH,
    MIN_WINDOW_LENGTH,
    SILENCE_DB,
    compute_level_db,
)
from rtacoustic.features.registry import create_feature_set
from rtacoustic.features.trained_model import extract_feature_network
from rtacoustic.neural.layers import Network
from rtacoustic.neural.model_file import load_model, save_model

_PEAK_HALF_WIDTH = 4  # bins on each side of the mode that the estimate averages over
_SPREAD_PROBABILITY = 0.8


class LogRangeGrid(Struct, frozen=True, forbid_unknown_fields=True):
    """The network's outputs: `bins` uniform steps in log range, then one for "no range"."""

    nearest_m: Annotated[float, Meta(gt=0, le=1e12)]
    step: Annotated[float, Meta(gt=0, le=2)]
    bins: Annotated[int, Meta(ge=2, le=1000)]

    @property
    def log_ranges(self) -> Doubles:
        """The natural logarithm of each bin's range in metres, (bins,)."""
        return math.log(self.nearest_m) + self.step * np.arange(self.bins, dtype=np.float64)


class RangePosterior(NamedTuple):
    """Summary of the network's posterior over log range. Each field is (windows,)."""

    log_range: Doubles  # natural logarithm of the range in metres
    spread: Doubles  # half-width in log range that contains _SPREAD_PROBABILITY
    peak_probability: Doubles  # probability that a source is present and near `log_range`
    absence_probability: Doubles  # probability that no known source is present

    @classmethod
    def from_probabilities(cls, probabilities: Doubles, scale: LogRangeGrid) -> Self:
        """Summarise the network's output `probabilities`, (windows, bins + 1)."""
        absence_probability, log_ranges = probabilities[:, -1].astype(np.float64), scale.log_ranges
        posterior = probabilities[:, :-1].astype(np.float64) + 1e-30
        posterior /= posterior.sum(axis=1, keepdims=True)
        cumulative = np.pad(posterior, ((0, 0), (2, 1))).cumsum(axis=1)
        peak_bins = (cumulative[:, 3:] - cumulative[:, :-3]).argmax(axis=1)
        peak_mass = posterior * (
            np.abs(np.arange(scale.bins) - peak_bins[:, None]) <= _PEAK_HALF_WIDTH
        )
        log_range = (peak_mass * log_ranges).sum(axis=1) / peak_mass.sum(axis=1)
        distances = np.abs(log_ranges - log_range[:, None])
        order = distances.argsort(axis=1)
        is_covered = np.take_along_axis(posterior, order, 1).cumsum(axis=1) >= _SPREAD_PROBABILITY
        spread = (
            np.sort(distances)[np.arange(len(log_range)), is_covered.argmax(axis=1)]
            + scale.step / 2
        )
        return cls(
            log_range,
            spread,
            peak_mass.sum(axis=1) * (1 - absence_probability),
            absence_probability,
        )


class RangeEstimates(NamedTuple):
    """Ranges and their 95% intervals. Each field is (windows,)."""

    range_m: Doubles
    low_m: Doubles
    high_m: Doubles
    is_valid: NDArray[np.bool_]  # False where the estimate is rejected


class Calibration(Struct, frozen=True, forbid_unknown_fields=True):
    """Interval scaling and rejection thresholds, fitted on held-out recordings."""

    widening: Annotated[float, Meta(ge=0, le=1e3)]  # 95% half-width divided by the spread
    least_trust: NonNegative  # minimum peak probability
    widest: Annotated[float, Meta(ge=0, le=50)]  # half-width limit: the training span

    def compute_estimates(self, posterior: RangePosterior) -> RangeEstimates:
        """Convert `posterior` to ranges with 95% intervals, and apply the thresholds."""
        half_width = self.widening * posterior.spread
        is_valid = (
            (posterior.absence_probability < 0.5)
            & (posterior.peak_probability >= self.least_trust)
            & (half_width < self.widest)
        )
        range_m, factor = np.exp(posterior.log_range), np.exp(np.minimum(half_width, self.widest))
        return RangeEstimates(range_m, range_m / factor, range_m * factor, is_valid)


class _Header(Struct, frozen=True, forbid_unknown_fields=True):
    rate_hz: SampleRateHz
    length: Annotated[int, Meta(ge=MIN_WINDOW_LENGTH, le=MAX_WINDOW_LENGTH)]
    features: str
    features_versions: tuple[int, ...]
    scale: LogRangeGrid
    calibration: Calibration
    band_hz: FrequencyBand | None


@dataclass(frozen=True, eq=False)
class Ranger:
    """A feature set, a softmax network over log range, and its calibration."""

    feature_set: str
    features: WindowFeatures
    columns: Ints  # indices of the features that are network inputs
    network: Network
    scale: LogRangeGrid
    calibration: Calibration
    training_fingerprints: Ints  # lets `evaluate` detect training clips

    def predict_ranges(self, features: Floats) -> RangeEstimates:
        """Estimate a range for each row of `features` (windows, features)."""
        probabilities = self.network.predict(features[:, self.columns])
        return self.calibration.compute_estimates(
            RangePosterior.from_probabilities(probabilities, self.scale)
        )

    def estimate_range(self, samples: Floats) -> tuple[float, float, float] | None:
        """Return (range_m, low_m, high_m), or None for silence or a rejected estimate.

        `samples` is up to one window of finite mono float32 audio.
        """
        if compute_level_db(samples) < SILENCE_DB:
            return None
        range_m, low_m, high_m, is_valid = self.predict_ranges(self.features(samples)[None])
        return (float(range_m[0]), float(low_m[0]), float(high_m[0])) if is_valid[0] else None

    def save(self, path: Path) -> None:
        rate_hz, length = self.features.rate_hz, self.features.length
        band_hz = self.features.band_hz if isinstance(self.features, FringeFeatures) else None
        header = _Header(
            rate_hz,
            length,
            self.feature_set,
            (self.features.version,) * 2,  # model format 1 has two entries
            self.scale,
            self.calibration,
            band_hz,
        )
        arrays = {"columns": self.columns, "heard": self.training_fingerprints}
        save_model(path, "ranger", header, [self.network], arrays)

    @classmethod
    def load(cls, path: Path) -> Self:
        model = load_model(path, "ranger", _Header)
        header, scale = model.header, model.header.scale
        features = create_feature_set(
            header.features, header.rate_hz, header.length, "ranger", header.band_hz
        )
        network, columns = extract_feature_network(model, features, header.features_versions)
        model.check_integrity(
            network.output_count == scale.bins + 1, "its output count does not match scale.bins"
        )
        training_fingerprints = model.get_array("heard", (None,))
        return cls(
            header.features,
            features,
            columns,
            network,
            scale,
            header.calibration,
            training_fingerprints,
        )
