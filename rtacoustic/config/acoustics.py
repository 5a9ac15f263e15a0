"""Settings for the propagation medium, level calibration, level metering and sonar analysis."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import asdict, replace

from rtacoustic.config.section import Channel, NonNegative, Positive, Section
from rtacoustic.errors import InputError

Decibels = Annotated[float, Meta(ge=-300, le=300)]


class Medium(Section, frozen=True):
    kind: Literal["air", "water"] = "air"
    temperature_c: Annotated[float, Meta(ge=-60, le=60)] | None = None  # default: air 20, water 10
    salinity_ppt: Annotated[float, Meta(ge=0, le=45)] = 35.0
    depth_m: Annotated[float, Meta(ge=0, le=11000)] = 10.0
    sound_speed_mps: Annotated[float, Meta(ge=100, le=7000)] | None = None  # overrides the formula
    sound_speed_error_mps: NonNegative | None = None  # propagated to the error bounds

    @property
    def speed_mps(self) -> float:
        """Sound speed: `sound_speed_mps`, else ideal gas (air) or Mackenzie's equation (water)."""
        if self.sound_speed_mps is not None:
            return self.sound_speed_mps
        if self.kind == "air":
            celsius = 20.0 if self.temperature_c is None else self.temperature_c
            return 331.3 * math.sqrt(1 + celsius / 273.15)
        celsius = 10.0 if self.temperature_c is None else self.temperature_c
        excess_salinity_ppt, depth_m = self.salinity_ppt - 35, self.depth_m
        return (
            1448.96
            + 4.591 * celsius
            - 5.304e-2 * celsius**2
            + 2.374e-4 * celsius**3
            + 1.340 * excess_salinity_ppt
            + 1.630e-2 * depth_m
            + 1.675e-7 * depth_m**2
            - 1.025e-2 * celsius * excess_salinity_ppt
            - 7.139e-13 * celsius * depth_m**3
        )


class Calibration(Section, frozen=True):
    """A list has one value for each channel in use. `levels.calibration` applies the section."""

    # Re 1 V/µPa in water, re 1 V/Pa in air.
    sensitivity_db: Decibels | tuple[Decibels, ...] | None = None
    gain_db: Decibels | tuple[Decibels, ...] | None = None  # default: 0
    full_scale_v: Positive | None = None  # peak volts at sample value 1; default: 1
    # The level of sample value 1; replaces the three above.
    full_scale_db: Decibels | tuple[Decibels, ...] | None = None
    response: Path | None = None  # a CSV of frequency_hz and sensitivity_db
    # Where sensitivity_db or full_scale_db holds, beside a response; default: air 1000, water 250.
    reference_hz: Positive | None = None

    def __post_init__(self) -> None:
        chain_settings = (self.sensitivity_db, self.gain_db, self.full_scale_v)
        if self.full_scale_db is not None and chain_settings != (None, None, None):
            raise InputError(
                "full_scale_db stands for sensitivity_db, gain_db and full_scale_v together; "
                "give it or them"
            )
        if not self.is_calibrated and chain_settings != (None, None, None):
            raise InputError("gain_db and full_scale_v need sensitivity_db or response; add one")

    @property
    def is_calibrated(self) -> bool:
        return (self.sensitivity_db, self.full_scale_db, self.response) != (None, None, None)

    def get_channel_lists(self) -> dict[str, tuple[float, ...]]:
        """Return the keys that have a value for each channel."""
        return {key: value for key, value in asdict(self).items() if isinstance(value, tuple)}

    def reorder_channels(self, channel_order: Sequence[int]) -> Calibration:
        """Return the section for the channels in use at the 0-based indices `channel_order`."""
        reordered = {
            key: tuple(values[index] for index in channel_order)
            for key, values in self.get_channel_lists().items()
            if len(values) == len(channel_order)  # another length is refused where it is applied
        }
        return replace(self, **reordered)

    def get_reference_label(self, medium: Medium) -> str:
        """Return the unit label of levels, which names the 0 dB reference."""
        if not self.is_calibrated:
            return "dB re full scale"
        return "dB re 20 µPa" if medium.kind == "air" else "dB re 1 µPa"


class Level(Section, frozen=True):
    interval_s: Annotated[float, Meta(ge=0.05, le=3600)] = 1.0  # longer resolves lower bands


class Sonar(Section, frozen=True):
    enabled: bool | None = None  # default: on in water
    channel: Channel | None = None  # for all displays, among those in use; default: first healthy
    lofar_hz: Annotated[float, Meta(ge=50, le=48000)] = 2000.0  # upper LOFAR frequency

    def is_enabled_in(self, medium: Medium) -> bool:
        """Return True if LOFAR and DEMON run in `medium` without being explicitly requested."""
        return medium.kind == "water" if self.enabled is None else self.enabled
