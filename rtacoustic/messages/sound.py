"""Feature, level, sonar and spectrum messages."""

from collections.abc import Iterator
from typing import Literal

from msgspec import field

from rtacoustic.messages.base import ArrayMessage, Message, Row
from rtacoustic.messages.field_text import (
    format_numbers,
)

_BROADBAND_FIELDS = ("laeq_db", "lceq_db", "lafmax_db", "sel_db", "kurtosis", "overload")


class Features(ArrayMessage, tag="features", kw_only=True):
    """`shape` is frames × channels × names."""

    names: tuple[str, ...]
    hop_s: float  # the interval between frame starts

    def generate_rows(self) -> Iterator[Row]:
        frame_s = self.end_s - self.start_s - (len(self.values) - 1) * self.hop_s
        for index, frame in enumerate(self.values):
            start_s = self.start_s + index * self.hop_s
            for channel, values in enumerate(frame, start=1):
                row = {"start_s": start_s, "end_s": start_s + frame_s, "channel": channel}
                yield row | dict(zip(self.names, values, strict=True))


class Level(Message, tag="level", kw_only=True):
    """Broadband and decidecade band levels over one interval."""

    rms_db: list[float | None]  # per channel; null for digital silence
    peak_db: list[float | None]  # the maximum absolute deviation from the mean
    bands_hz: list[float]  # the decidecade centres that the interval resolves
    bands_db: list[list[float | None]]  # channels × bands; null if the final interval is too short
    reference: str  # "dB re full scale", "dB re 1 µPa" or "dB re 20 µPa"
    # The rest have a value per channel, or none in a message from release 0.1.0.
    # The weighted levels are null in water, and at sample rates below 16 kHz.
    laeq_db: list[float | None] = field(default_factory=list)
    lceq_db: list[float | None] = field(default_factory=list)
    lafmax_db: list[float | None] = field(default_factory=list)
    sel_db: list[float | None] = field(default_factory=list)  # unweighted, re 1 s
    kurtosis: list[float | None] = field(default_factory=list)  # 3 for Gaussian noise
    overload: list[bool] = field(default_factory=list)  # clipped: the levels are lower bounds

    csv_columns = ("channel", "band_hz", "rms_db", "peak_db", "reference", *_BROADBAND_FIELDS)

    def format_fields(self) -> list[str]:
        is_weighted = any(level_db is not None for level_db in self.laeq_db)
        return [
            f"rms {format_numbers(self.rms_db)}",
            f"peak {format_numbers(self.peak_db)}",
            f"LAeq {format_numbers(self.laeq_db)}" if is_weighted else "",
            self.reference,
            "overload" if any(self.overload) else "",
        ]

    def generate_rows(self) -> Iterator[Row]:
        """Yield, for each channel, a broadband row without `band_hz`, then one row per band."""
        for index, bands_db in enumerate(self.bands_db):
            row = {"channel": index + 1} | {
                name: values[index] if (values := getattr(self, name)) else None
                for name in ("rms_db", "peak_db", *_BROADBAND_FIELDS)
            }
            yield row
            band_row = dict.fromkeys(row) | {"channel": index + 1, "overload": row["overload"]}
            for band_hz, band_db in zip(self.bands_hz, bands_db, strict=True):
                yield band_row | {"band_hz": band_hz, "rms_db": band_db}


class Sonar(Message, tag="sonar", kw_only=True):
    """Tonals from LOFAR, and propeller parameters from DEMON."""

    tonals_hz: list[float]  # stationary lines, ascending; at most the 32 most prominent
    tonals_db: list[float] = field(default_factory=list)  # level above the background
    shaft_hz: float | None  # revolutions per second; null unless the blade count is known
    blades: int | None
    modulation_hz: float | None = None  # any stationary envelope modulation, propeller or not

    def format_fields(self) -> list[str]:
        shaft = f"shaft {self.shaft_hz:.2f} Hz" if self.shaft_hz else "no propeller"
        tonals = f"tonals {format_numbers(self.tonals_hz)} Hz" if self.tonals_hz else "no tonals"
        return [tonals, shaft, f"{self.blades} blades" if self.blades else ""]


class Spectrum(ArrayMessage, tag="spectrum", kw_only=True):
    """`shape` is lines × bins. The lines divide start_s to end_s evenly.

    A spectrogram is a spectral density, in the dB reference of `level` per hertz; the other kinds
    are in dB above their background.
    """

    kind: Literal["spectrogram", "lofar", "demon"]
    first_hz: float  # frequency axis: bin k is at first_hz + k * step_hz
    step_hz: float

    csv_columns = ("kind", "frequency_hz", "level_db")

    def format_fields(self) -> list[str]:
        return [self.kind, *super().format_fields()]

    def generate_rows(self) -> Iterator[Row]:
        frame_s = (self.end_s - self.start_s) / len(self.values)
        for index, levels_db in enumerate(self.values):
            start_s = self.start_s + index * frame_s
            for bin_index, level_db in enumerate(levels_db):
                yield {
                    "start_s": start_s,
                    "end_s": start_s + frame_s,
                    "frequency_hz": self.first_hz + bin_index * self.step_hz,
                    "level_db": level_db,
                }
