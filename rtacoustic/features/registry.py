"""Registry of the feature sets that `--features` selects."""

import numpy as np

from rtacoustic.dsp.jit import Floats
from rtacoustic.dsp.mel import build_dct_matrix, compute_slaney_edges_hz
from rtacoustic.errors import InputError, suggest_name
from rtacoustic.features import texture
from rtacoustic.features.base import WindowFeatures
from rtacoustic.features.fine_spectrum import FineSpectrumExtractor
from rtacoustic.features.framing import FeatureGroups, Framer, compute_mean_and_log_std
from rtacoustic.features.fringes import FrequencyBand, FringeFeatures
from rtacoustic.features.gabor import compute_gabor_features
from rtacoustic.features.temporal import compute_temporal_features
from rtacoustic.neural.model_file import ModelKind


class MfccFeatures(WindowFeatures):
    """30 MFCCs averaged over frames, from band levels in dB re the window's peak."""

    version = 1

    def __init__(self, rate_hz: int, length: int) -> None:
        super().__init__(rate_hz, length)
        self._framer = Framer(rate_hz, length, compute_slaney_edges_hz(rate_hz, 40))
        self._dct = build_dct_matrix(30, 40)

    def compute_groups(self, samples: Floats) -> FeatureGroups:
        band_power = self._framer(samples).band_power
        return {"mfcc": self._dct @ (10 * np.log10(band_power + np.float32(1e-8))).mean(axis=0)}


class TimbreFeatures(WindowFeatures):
    """Temporal features, and the mean and log standard deviation of the spectral features."""

    version = 1

    def __init__(self, rate_hz: int, length: int) -> None:
        super().__init__(rate_hz, length)
        self._framer = Framer(rate_hz, length)

    def compute_groups(self, samples: Floats) -> FeatureGroups:
        frames = self._framer(samples)
        mean, log_std = compute_mean_and_log_std(
            self._framer.compress_spectral_features(frames), frames.weights
        )
        groups = compute_temporal_features(frames.samples, self.rate_hz, self._framer.analyser.hop)
        return groups | {"spectral_mean": mean, "spectral_spread": log_std}


class RichFeatures(WindowFeatures):
    """Spectral, cepstral, trajectory, texture, Gabor, tonal and modulation features."""

    version = 1

    def __init__(self, rate_hz: int, length: int) -> None:
        super().__init__(rate_hz, length)
        self._framer = Framer(rate_hz, length)
        self._fine_spectrum = FineSpectrumExtractor(length)

    def compute_groups(self, samples: Floats) -> FeatureGroups:
        frames = self._framer(samples)
        mean, log_std = compute_mean_and_log_std(
            self._framer.compress_spectral_features(frames), frames.weights
        )
        return {
            "spectral_mean": mean,
            "spectral_spread": log_std,
            **texture.compute_cepstral_statistics(frames),
            **texture.compute_cepstral_trajectory(frames),
            **texture.compute_band_percentiles(frames),
            **texture.compute_band_dynamics(frames),
            **compute_gabor_features(frames),
            **self._fine_spectrum(frames.samples),
        }


FEATURE_SETS: dict[str, type[WindowFeatures]] = {
    "fringes": FringeFeatures,
    "rich": RichFeatures,
    "mfcc": MfccFeatures,
    "timbre": TimbreFeatures,
}


def create_feature_set(
    name: str,
    rate_hz: int,
    length: int,
    model_kind: ModelKind = "classifier",
    band_hz: FrequencyBand | None = None,
) -> WindowFeatures:
    """Create the feature set `name` for windows of `length` samples at `rate_hz`.

    It must support `model_kind`. Only `fringes` uses `band_hz`.
    """
    names = [key for key, extractor in FEATURE_SETS.items() if model_kind in extractor.model_kinds]
    if name not in names:
        raise InputError(f"unknown feature set '{name}'; {suggest_name(name, names)}")
    if band_hz and FEATURE_SETS[name] is FringeFeatures:
        return FringeFeatures(rate_hz, length, band_hz)
    return FEATURE_SETS[name](rate_hz, length)
