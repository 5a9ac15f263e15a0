"""Input handling shared by single-channel models: window length, channel and level."""

import logging
import math
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Protocol

import numpy as np

from rtacoustic.dsp.jit import Floats
from rtacoustic.errors import InputError
from rtacoustic.stage import WindowBatch

SILENCE_DB = -150.0  # re full scale; below the LSB of a 24-bit converter
MIN_WINDOW_LENGTH, MAX_WINDOW_LENGTH = 256, 1 << 21  # samples

log = logging.getLogger(__name__)


class FeatureSet(Protocol):
    """Maps a mono window of up to `length` samples at `rate_hz` to one value per name."""

    @property
    def rate_hz(self) -> int: ...

    @property
    def length(self) -> int: ...

    @property
    def names(self) -> Sequence[str]: ...

    def __call__(self, samples: Floats) -> Floats: ...


def compute_window_length(window_s: float, rate_hz: int) -> int:
    """Return the window length in samples, rounded to even so that the hop is exactly half."""
    if not MIN_WINDOW_LENGTH <= window_s * rate_hz <= MAX_WINDOW_LENGTH:
        raise InputError(
            f"a window of {window_s:g} s is out of range at {rate_hz} Hz; choose --window-s from "
            f"{MIN_WINDOW_LENGTH / rate_hz:.3g} to {MAX_WINDOW_LENGTH / rate_hz:.3g}"
        )
    return 2 * round(window_s * rate_hz / 2)


def compute_level_db(samples: Floats) -> float:
    """Return the RMS level of mono `samples` with DC removed, in dB re full scale."""
    return remove_dc(samples)[1]


def remove_dc(samples: Floats) -> tuple[Floats, float]:
    """Return mono `samples` with DC removed, and their RMS level in dB re full scale."""
    if not len(samples):
        return samples, -math.inf
    # Subtracting the first sample before the mean makes a constant signal exactly zero.
    centred = samples - samples[0]
    centred -= np.add.reduce(centred) / len(centred)
    power = float(centred @ centred) / len(centred)
    return centred, 10 * math.log10(power) if power > 0 else -math.inf


def resolve_channel_index(channel: int | None, channel_count: int, section: str) -> int | None:
    """Convert the 1-based `section.channel` to a buffer row; None means the first healthy one."""
    if channel is not None and channel > channel_count:
        raise InputError(
            f"{section}.channel is {channel}, but only {channel_count} channel(s) are in use; "
            "it is a 1-based index into input.channels"
        )
    return None if channel is None else channel - 1


def select_mono_channel(batch: WindowBatch, window_index: int, channel_index: int | None) -> int:
    """Return `channel_index`, or that of the window's first healthy channel if it is None."""
    return int(batch.healthy[window_index].argmax()) if channel_index is None else channel_index


def get_mono_window(batch: WindowBatch, window_index: int, channel_index: int | None) -> Floats:
    """Return one window of the channel that `select_mono_channel` selects."""
    samples: Floats = batch.get_samples(window_index)[
        select_mono_channel(batch, window_index, channel_index)
    ]
    return samples


@cache  # warn once per batch run, not once per file
def warn_if_rate_too_low(model_path: Path, model_rate_hz: int, input_rate_hz: int) -> None:
    """Warn if the input lacks part of the model's band, which resampling cannot restore."""
    if input_rate_hz < 0.9 * model_rate_hz:
        log.warning(
            "%s was trained on audio up to %g Hz, but the input is limited to %g Hz, which reduces "
            "accuracy; train it again with --sample-rate %d",
            *(model_path, model_rate_hz / 2, input_rate_hz / 2, input_rate_hz),
        )
