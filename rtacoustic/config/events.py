"""Settings for sound event detection."""

from typing import Annotated

from msgspec import Meta

from rtacoustic.config.section import NonNegative, Pair, Section
from rtacoustic.errors import InputError

Probability = Annotated[float, Meta(ge=0, le=1)]
DurationS = Annotated[float, Meta(ge=0, le=3600)]


class EventSettings(Section, frozen=True):
    # One value, or one for each label. Default: chosen in training.
    min_confidence: Probability | dict[str, Probability] | None = None
    threshold_db: Annotated[float, Meta(ge=3, le=100)] = 10.0  # over the noise floor
    band_hz: Pair[NonNegative] | None = None
    min_duration_s: DurationS = 0.0
    max_gap_s: DurationS | None = None  # default: follows the sound and the model

    def __post_init__(self) -> None:
        if self.band_hz and self.band_hz[0] >= self.band_hz[1]:
            raise InputError(f"band_hz is {list(self.band_hz)}; give [low, high] with low < high")

    def get_min_confidence(self, label: str) -> float | None:
        """Return the user's threshold for `label`, or None to use the model's own."""
        if isinstance(self.min_confidence, dict):
            return self.min_confidence.get(label)
        return self.min_confidence
