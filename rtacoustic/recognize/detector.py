"""The trained call detector: a frame-level network and the parameters that decode its output."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Self

import msgspec
import numpy as np
from msgspec import Meta, Struct

from rtacoustic.config.events import EventSettings, Probability
from rtacoustic.dsp.jit import Doubles, Ints
from rtacoustic.errors import InputError
from rtacoustic.features.frame_context import (
    VERSION,
    FrameLayout,
    SnrFrames,
    compress_features,
    pool_context,
)
from rtacoustic.neural.layers import Network
from rtacoustic.neural.model_file import load_model, save_model
from rtacoustic.recognize.detector_decoding import CallClass, CallDecoder, compute_hold_s
from rtacoustic.stage import WindowSpec

_WINDOW_HOP_S = 0.08  # of the stage, which processes several frames at a time


class _Header(Struct, frozen=True, forbid_unknown_fields=True):
    features_version: int
    layout: FrameLayout
    classes: Annotated[tuple[CallClass, ...], Meta(min_length=1)]
    frame_threshold: Probability


@dataclass(frozen=True, eq=False)
class Detector:
    """Finds calls of the trained classes in continuous audio."""

    layout: FrameLayout
    network: Network  # output 0 is the background
    classes: tuple[CallClass, ...]
    frame_threshold: float  # the probability of a call from which a frame is active
    training_fingerprints: Ints  # lets `evaluate` detect training recordings
    max_gap_s: float = 0.0  # from the user's settings; not stored

    @property
    def labels(self) -> tuple[str, ...]:
        return tuple(entry.label for entry in self.classes)

    @property
    def rate_hz(self) -> int:
        return self.layout.rate_hz

    @property
    def window(self) -> WindowSpec:
        layout = self.layout
        hop = layout.hop * max(round(_WINDOW_HOP_S / layout.hop_s), 1)
        return WindowSpec(layout.rate_hz, hop + layout.frame_length - layout.hop, hop)

    @property
    def max_latency_s(self) -> float:
        """The longest time from an onset to its first record, or an offset to its final record.

        The user's settings can change it: see `apply_settings`.
        """
        layout = self.layout
        decoding_s = max(
            compute_hold_s(self.classes, self.max_gap_s),
            *(max(entry.max_confirmation_s, entry.max_dropout_s) for entry in self.classes),
        )
        decoding_s += (layout.future_frame_count + 2) * layout.hop_s
        warm_up_s = layout.warm_up_frame_count * layout.hop_s
        return max(decoding_s, warm_up_s) + self.window.length / layout.rate_hz

    def apply_settings(self, settings: EventSettings) -> Self:
        """Return the detector with the thresholds that `settings` gives in place of its own."""
        classes = []
        for entry in self.classes:
            overrides = {
                "min_confidence": settings.get_min_confidence(entry.label),
                "min_duration_s": settings.min_duration_s or None,
            }
            if settings.max_gap_s is not None:
                max_core_gap_s = settings.max_gap_s + 2 * entry.margin_s
                overrides["max_dropout_s"] = min(entry.max_dropout_s, max_core_gap_s)
            overrides = {name: value for name, value in overrides.items() if value is not None}
            classes.append(msgspec.structs.replace(entry, **overrides))
        return replace(self, classes=tuple(classes), max_gap_s=settings.max_gap_s or 0.0)

    def create_decoder(self) -> CallDecoder:
        return CallDecoder(self.layout, self.classes, self.frame_threshold, self.max_gap_s)

    def save(self, path: Path) -> None:
        header = _Header(VERSION, self.layout, self.classes, self.frame_threshold)
        save_model(path, "detector", header, [self.network], {"heard": self.training_fingerprints})

    @classmethod
    def load(cls, path: Path) -> Self:
        model = load_model(path, "detector", _Header)
        header = model.header
        if header.features_version != VERSION:
            raise InputError(
                f"{path} was trained with an incompatible feature version; train it again"
            )
        model.check_integrity(
            [(network.input_count, network.output_count) for network in model.networks]
            == [(header.layout.feature_count, 1 + len(header.classes))],
            "its network does not match its features and classes",
        )
        return cls(
            header.layout,
            model.networks[0],
            header.classes,
            header.frame_threshold,
            model.get_array("heard", (None,)),
        )


def compute_posteriors(
    network: Network, layout: FrameLayout, snr: SnrFrames, frame_indices: Ints
) -> Doubles:
    """Return (frame_indices, channels, 1 + classes) for `snr` (frames, channels, bands)."""
    pooled_db = pool_context(snr, frame_indices, np.array(layout.context_edges))
    frame_count, pool_count, channel_count, band_count = pooled_db.shape
    pooled_db = pooled_db.swapaxes(1, 2).reshape(-1, pool_count, band_count)
    posteriors: Doubles = network.predict(compress_features(pooled_db))
    posteriors[~pooled_db.any(axis=(1, 2))] = np.eye(1, network.output_count)  # digital silence
    return posteriors.reshape(frame_count, channel_count, -1)


def merge_channels(posteriors: Doubles) -> Doubles:
    """Return, for each frame, the posteriors of the channel that most probably has a call."""
    return posteriors[np.arange(len(posteriors)), posteriors[:, :, 0].argmin(axis=1)]
