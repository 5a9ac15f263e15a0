"""Schema of the scene file: an array, its acoustic environment and the sound sources."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
from msgspec import Meta, structs
from numpy.random import Generator

from rtacoustic.config import Config, load_config
from rtacoustic.config.acoustics import Medium
from rtacoustic.config.geometry import Array, Extent, Region
from rtacoustic.config.load import load_yaml
from rtacoustic.config.section import (
    NonNegative,
    Pair,
    Point,
    Positive,
    SampleRateHz,
    Section,
    to_xyz,
)
from rtacoustic.errors import InputError, suggest_name
from rtacoustic.simulate.modes import WaveguideParameters
from rtacoustic.simulate.propagation import FreeField, PropagationModel
from rtacoustic.simulate.room import Room
from rtacoustic.simulate.shaping import Signal, normalize_rms
from rtacoustic.simulate.ships import VesselNoiseModel
from rtacoustic.simulate.sounds import SOUNDS, synthesize_sound
from rtacoustic.simulate.waveguide import Waveguide

DEFAULT_LEVEL_DB = -30.0

DurationS = Annotated[float, Meta(ge=0.01, le=3600)]
LevelDb = Annotated[float, Meta(ge=-150, le=0)]
RoomSideM = Annotated[float, Meta(ge=1, le=200)]
DepthM = Annotated[float, Meta(ge=1, le=11000)]
SoundSpeedMps = Annotated[float, Meta(ge=1000, le=7000)]
DensityRatio = Annotated[float, Meta(ge=1, le=4)]
BottomLossDb = Annotated[float, Meta(ge=0, le=3)]
ShaftRateHz = Annotated[float, Meta(ge=0.2, le=200)]

# Off-centre, because at the room's centre the reflections from opposite walls would coincide.
_ARRAY_POSITION_FRACTIONS = (0.45, 0.42, 0.4)


def sample_extent(value: Extent, rng: Generator) -> float:
    """Return a scalar `value` unchanged, or a uniform sample from its [low, high] interval."""
    return float(rng.uniform(min(value), max(value))) if isinstance(value, tuple) else value


class Source(Section, frozen=True):
    """One sound source. A value given as [low, high] is sampled again for each recording.

    Its position is set by one of `at_m`, `path_m`, `region_m`, or coordinates relative to the
    array's centre: `azimuth_deg`, `range_m`, and `elevation_deg` or `z_m`.
    """

    sound: str | None = None  # a key of SOUNDS; excludes `file`
    file: Path | None = None  # an audio file, whose first channel is used
    label: str | None = None  # default: `sound`, or the file's stem
    start_s: NonNegative = 0.0  # arrival time at the array
    seconds: DurationS | None = None  # default: to the end of the scene, or of the file
    level_db: LevelDb | Pair[LevelDb] = DEFAULT_LEVEL_DB  # RMS at the array, re full scale
    at_m: Point | None = None  # a fixed position
    path_m: Annotated[tuple[Point, ...], Meta(min_length=2)] | None = None  # waypoints
    region_m: Region | None = None  # a random position in this region
    azimuth_deg: Extent | None = None  # default: uniformly random
    range_m: Positive | Pair[Positive] | None = None  # default: 2
    elevation_deg: Extent | None = None  # default: 0
    z_m: Extent | None = None  # height, negative under water
    # Propeller parameters, for a ship or boat only. Default: typical of its kind.
    shaft_hz: ShaftRateHz | Pair[ShaftRateHz] | None = None
    blades: Annotated[int, Meta(ge=2, le=9)] | None = None

    def __post_init__(self) -> None:
        if (self.sound is None) == (self.file is None):
            raise InputError(f"give a source either 'sound' ({', '.join(SOUNDS)}) or 'file'")
        if self.sound is not None and self.sound.lower() not in SOUNDS:
            raise InputError(f"unknown sound '{self.sound}'; {suggest_name(self.sound, SOUNDS)}")
        propeller_keys = self._list_set_keys("shaft_hz", "blades")
        if propeller_keys and not isinstance(SOUNDS.get(str(self.sound).lower()), VesselNoiseModel):
            raise InputError(f"{propeller_keys[0]} needs the sound 'ship' or 'boat'; leave it out")
        position_keys = self._list_set_keys("at_m", "path_m", "region_m")
        position_keys += self._list_set_keys("azimuth_deg", "range_m", "elevation_deg", "z_m")[:1]
        for exclusive_keys in (position_keys, self._list_set_keys("elevation_deg", "z_m")):
            if len(exclusive_keys) > 1:
                raise InputError(
                    f"{' and '.join(exclusive_keys)} each set the source's position; keep one"
                )

    def _list_set_keys(self, *keys: str) -> list[str]:
        return [key for key in keys if getattr(self, key) is not None]

    @property
    def name(self) -> str:
        return self.label or (self.file.stem if self.file else str(self.sound).lower())

    def synthesize_signal(self, duration_s: float, rate_hz: int, rng: Generator) -> Signal:
        """Return the synthetic signal (samples,), with an RMS of 1."""
        kind = str(self.sound).lower()
        if not isinstance(vessel := SOUNDS[kind], VesselNoiseModel):
            return synthesize_sound(kind, duration_s, rate_hz, rng)
        if self.shaft_hz:
            vessel = replace(vessel, shaft_hz=(sample_extent(self.shaft_hz, rng),) * 2)
        if self.blades:
            vessel = replace(vessel, blade_count=(self.blades, self.blades))
        return normalize_rms(vessel(rng, max(1, round(duration_s * rate_hz)), rate_hz))


class WaveguideSettings(Section, frozen=True):
    """Water of constant depth over a fluid bottom. [low, high] is sampled for each recording."""

    depth_m: DepthM | Pair[DepthM]
    sound_speed_mps: SoundSpeedMps | Pair[SoundSpeedMps] | None = None  # default: the medium's
    # The bottom's defaults are for sand.
    bottom_speed_mps: SoundSpeedMps | Pair[SoundSpeedMps] = 1700.0
    bottom_density_ratio: DensityRatio | Pair[DensityRatio] = 1.8  # bottom / water
    bottom_loss_db: BottomLossDb | Pair[BottomLossDb] = 0.5  # per wavelength

    def build_waveguide(self, speed_mps: float, rng: Generator) -> Waveguide:
        settings = structs.replace(self, sound_speed_mps=self.sound_speed_mps or speed_mps)
        return Waveguide(
            WaveguideParameters(
                *(sample_extent(getattr(settings, key), rng) for key in WaveguideParameters._fields)
            )
        )


class RoomSettings(Section, frozen=True):
    """A rectangular room with a given reverberation time."""

    size_m: tuple[RoomSideM, RoomSideM, RoomSideM]
    rt60_s: Annotated[float, Meta(gt=0, le=3)]
    corner_m: Point | None = None  # default: the origin if the array fits, else around the array

    def build_room(self, sensors_m: Signal, speed_mps: float) -> Room:
        corner_m = to_xyz(self.corner_m or (0.0, 0.0))
        is_on_wall = np.any(sensors_m[:, :2].mean(axis=0) <= 0)
        is_outside = np.any(sensors_m < 0) or np.any(sensors_m > self.size_m)
        if self.corner_m is None and (is_outside or is_on_wall):
            clearance_m = self.size_m - np.ptp(sensors_m, axis=0)
            corner_m = to_xyz(
                (sensors_m.min(axis=0) - clearance_m * _ARRAY_POSITION_FRACTIONS).round(3).tolist()
            )
        return Room(self.size_m, self.rt60_s, corner_m, speed_mps)


class Scene(Section, frozen=True):
    """The root of a scene file."""

    sources: tuple[Source, ...]
    config: Path | None = None  # a configuration file that supplies array, medium, rate, channels
    array: Array | None = None  # as in a configuration; default: one sensor at the origin
    medium: Medium | None = None  # as in a configuration
    sample_rate: SampleRateHz | None = None  # default: 16000
    room: RoomSettings | None = None  # default: free field
    waveguide: WaveguideSettings | None = None  # shallow water, whose surface is at z = 0
    seconds: DurationS = 5.0  # of each recording
    snr_db: Extent | None = 30.0  # of the loudest source over white noise on each channel
    takes: Annotated[int, Meta(ge=1, le=100_000)] = 1  # recording count, each sampled anew
    separate: bool = False  # one recording per source, as training requires
    seed: Annotated[int, Meta(ge=0)] = 0

    def __post_init__(self) -> None:
        if self.room and self.waveguide:
            raise InputError("a scene has a room or a waveguide; leave one out")
        for source in self.sources:
            if source.start_s >= self.seconds:
                raise InputError(
                    f"'{source.name}' starts at {source.start_s:g} s but the scene ends at "
                    f"{self.seconds:g} s; raise 'seconds'"
                )

    def build_config(self) -> Config:
        """Return the configuration of a node that records this scene."""
        config = load_config(self.config) if self.config else Config()
        rate_hz = self.sample_rate or config.input.sample_rate or 16000
        medium = self.medium or config.medium
        return structs.replace(
            config,
            input=structs.replace(config.input, sample_rate=rate_hz),
            array=self.array or config.array,
            medium=structs.replace(medium, kind="water") if self.waveguide else medium,
        )

    def build_propagation_model(
        self, sensors_m: Signal, medium: Medium, rng: Generator
    ) -> PropagationModel:
        """Return the propagation model for one recording."""
        if self.waveguide:
            return self.waveguide.build_waveguide(medium.speed_mps, rng)
        if self.room:
            return self.room.build_room(sensors_m, medium.speed_mps)
        return FreeField(medium.speed_mps)


def load_scene(path: Path) -> Scene:
    return load_yaml(path, Scene)
