"""The base class of the feature extractors."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import ClassVar

import numpy as np

from rtacoustic.dsp.jit import Floats
from rtacoustic.dsp.spectral import SPECTRAL_NAMES
from rtacoustic.features.framing import FeatureGroups
from rtacoustic.neural.model_file import ModelKind


class WindowFeatures(ABC):
    """A `FeatureSet` composed of named groups. A window may be shorter than `length`."""

    version: ClassVar[int]  # stored in model files; increment it whenever a feature's value changes
    model_kinds: ClassVar[tuple[ModelKind, ...]] = ("classifier", "ranger")

    def __init__(self, rate_hz: int, length: int) -> None:
        self.rate_hz, self.length = rate_hz, length

    @abstractmethod
    def compute_groups(self, samples: Floats) -> FeatureGroups:
        """Return feature arrays by group name; their shapes are independent of `samples`."""

    def __call__(self, samples: Floats) -> Floats:
        return np.concatenate(
            list(self.compute_groups(samples).values()), axis=None, dtype=np.float32
        )

    @cached_property
    def names(self) -> list[str]:
        """One name per feature: the group name and the 1-based indices within the group."""
        return [
            f"{name}_{SPECTRAL_NAMES[index[0]]}"
            if name.startswith("spectral")
            else "_".join([name, *(str(axis_index + 1) for axis_index in index)])
            for name, values in self.compute_groups(np.zeros(self.length, np.float32)).items()
            for index in np.ndindex(values.shape)
        ]
