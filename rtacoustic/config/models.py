"""Settings for published features, and for the classification and ranging models."""

from pathlib import Path
from typing import Annotated

from msgspec import Meta

from rtacoustic.config.section import Channel, Section


class Features(Section, frozen=True):
    n_fft: Annotated[int, Meta(ge=32, le=65536)] | None = None  # default: 16 to 32 ms
    hop: Annotated[int, Meta(ge=8, le=65536)] | None = None  # default: half of n_fft
    n_mels: Annotated[int, Meta(ge=1, le=512)] = 40
    n_mfcc: Annotated[int, Meta(ge=1, le=512)] = 20


class ModelUse(Section, frozen=True):
    """A model file and its input channel."""

    model: Path | None = None
    channel: Channel | None = None  # among those in use; default: chosen by the stage
