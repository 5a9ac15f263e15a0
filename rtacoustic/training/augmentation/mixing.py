"""Between-class mixing: two classes in one window, with soft targets from their energy ratio.

A network trained on these estimates each class's fraction, so that a track can be classified
despite leakage from an adjacent source.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rtacoustic.dsp.jit import Floats
from rtacoustic.files.labels import Clip
from rtacoustic.training.augmentation.augmenter import Augmenter
from rtacoustic.training.datasets.windows import AMBIENT_LABELS, ClipWindows

_MIX_PROBABILITY = 0.28
_SIR_RANGE_DB = (0.0, 15.0)
_MAX_INTERFERER_COUNT, _MAX_SAMPLE_COUNT = 600, 10_000_000


class Mixture(NamedTuple):
    samples: Floats
    interferer_index: int  # the clip mixed in; the window's own clip if unmixed
    interferer_fraction: float  # target probability of the interferer's class


class InterferenceMixer:
    """Holds augmented windows of random clips, to add as interferers to those of other classes."""

    def __init__(
        self,
        clips: Sequence[Clip],
        clip_windows: Sequence[ClipWindows],
        augmenter: Augmenter,
        seed: int,
    ) -> None:
        rng = np.random.default_rng([seed, len(clips)])
        self._labels = [clip.label for clip in clips]
        active_clips = rng.permutation(
            np.flatnonzero([len(windows.start_indices) for windows in clip_windows])
        )
        bank_size = min(_MAX_INTERFERER_COUNT, _MAX_SAMPLE_COUNT // augmenter.length)
        self._interferers = [
            (index, augmenter.augment_window(samples, start, rng).copy())
            for index in active_clips[:bank_size].tolist()
            for samples, start, _ in clip_windows[index]
            .draw_subset(max(bank_size // len(active_clips), 1), rng)
            .read_windows()
        ]

    def mix_window(self, window: Floats, clip_index: int, rng: np.random.Generator) -> Mixture:
        """With probability `_MIX_PROBABILITY`, add a weaker interferer of another class."""
        interferer_index, interferer = self._interferers[rng.integers(len(self._interferers))]
        label, interferer_label = self._labels[clip_index], self._labels[interferer_index]
        if rng.random() > _MIX_PROBABILITY or label in (interferer_label, *AMBIENT_LABELS):
            return Mixture(window, clip_index, 0.0)
        energy_ratio = 10 ** (-rng.uniform(*_SIR_RANGE_DB) / 10)
        gain = np.float32(
            np.sqrt(
                energy_ratio
                * _compute_weighted_energy(window)
                / _compute_weighted_energy(interferer)
            )
        )
        scaled = np.pad(interferer, (0, len(window)))[: len(window)] * gain
        fraction = _compute_weighted_energy(scaled) / (
            _compute_weighted_energy(scaled) + _compute_weighted_energy(window)
        )
        return Mixture(
            window + scaled,
            interferer_index,
            0.0 if interferer_label in AMBIENT_LABELS else fraction,
        )


def _compute_weighted_energy(samples: Floats) -> float:
    """Return energy with high-frequency emphasis, as in the features; low bands mask little."""
    differences = np.diff(samples)
    return (
        float(np.linalg.norm(samples - samples.mean())) * float(np.linalg.norm(differences)) + 1e-30
    )
