"""Classification and range messages: model predictions for one window."""

from collections.abc import Iterator

from rtacoustic.messages.base import Message, Row
from rtacoustic.messages.field_text import (
    format_label,
)

UNKNOWN = "unknown"  # the label of silence, and of a sound rejected as outside all classes
BACKGROUND = "background"  # a trained class that raises no event


class Classification(Message, tag="class", kw_only=True):
    label: str  # UNKNOWN if no class matches
    confidence: float  # the probability that the label is correct; 0 for UNKNOWN
    scores: dict[str, float]  # posterior per label, given that the sound is of a known class

    def format_fields(self) -> list[str]:
        return [format_label(self)]

    def generate_rows(self) -> Iterator[Row]:
        yield {f"score_{label}": score for label, score in self.scores.items()}


class Range(Message, tag="range", kw_only=True):
    range_m: float
    low_m: float  # low_m to high_m is the 95% interval
    high_m: float

    def format_fields(self) -> list[str]:
        return [f"{self.range_m:.0f} m", f"({self.low_m:.0f} to {self.high_m:.0f})"]
