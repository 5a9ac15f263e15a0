"""Render a scene to samples, with the ground truth of each source's timing and position."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from rtacoustic.array.angles import compute_angles_deg, spherical_to_cartesian
from rtacoustic.config import Config
from rtacoustic.config.section import to_xyz
from rtacoustic.errors import InputError
from rtacoustic.files.audio import read_audio
from rtacoustic.simulate.propagation import (
    PropagationModel,
    Samples,
    apply_fractional_delays,
    interpolate_path,
)
from rtacoustic.simulate.scene_file import DEFAULT_LEVEL_DB, Scene, Source, sample_extent
from rtacoustic.simulate.shaping import Signal, compute_rms

_MAX_SAMPLES = 500_000_000


class RenderedSource(NamedTuple):
    """A source's ground truth in one recording. Times are arrival times at the array."""

    source: Source
    start_s: float
    end_s: float
    path_m: Signal  # (waypoints, 3); one row for a stationary source
    centre_m: Signal  # (3,), the array's centroid

    def get_position_m(self, time_s: float) -> Signal:
        """Return the emission position (3,) of the sound that arrives at `time_s`."""
        return interpolate_path(self.path_m, (time_s - self.start_s) / (self.end_s - self.start_s))

    def get_spherical_coordinates(self, time_s: float) -> tuple[float, float, float]:
        """Return azimuth and elevation in degrees and range in metres, from the array's centre."""
        offset_m = self.get_position_m(time_s) - self.centre_m
        return *compute_angles_deg(offset_m), float(np.linalg.norm(offset_m))


class RenderedRecording(NamedTuple):
    """One simulated recording and its ground truth."""

    name: str  # the source's name or "scene"; used in the file name
    samples: Samples  # (samples, channels), in the configured device's channel layout
    rendered_sources: list[RenderedSource]


class SceneRenderer:
    """Renders a scene's recordings; iterate over it to get them."""

    def __init__(self, scene: Scene) -> None:
        self.scene = scene
        self.config: Config = scene.build_config()
        self.rate_hz = int(self.config.input.sample_rate or 0)
        positions_m = self.config.array.positions_m or [(0.0, 0.0)] * len(
            self.config.input.channels or [1]
        )
        self.sensors_m = np.array([to_xyz(position) for position in positions_m], float)
        self._source_groups = (
            [(source,) for source in scene.sources] if scene.separate else [scene.sources]
        )
        if scene.seconds * self.rate_hz * len(self.sensors_m) > _MAX_SAMPLES:
            raise InputError(
                f"{scene.seconds:g} s of {len(self.sensors_m)} channels at {self.rate_hz} Hz will "
                "not fit in memory; lower 'seconds' and raise 'takes'"
            )

    def __len__(self) -> int:
        return self.scene.takes * len(self._source_groups)

    def __iter__(self) -> Iterator[RenderedRecording]:
        for take_index in range(self.scene.takes):
            for group_index, sources in enumerate(self._source_groups):
                yield self._render_recording(
                    sources, np.random.default_rng([self.scene.seed, take_index, group_index])
                )

    def _render_recording(self, sources: Sequence[Source], rng: Generator) -> RenderedRecording:
        propagation = self.scene.build_propagation_model(self.sensors_m, self.config.medium, rng)
        sample_count = round(self.scene.seconds * self.rate_hz)
        mix = np.zeros((sample_count, len(self.sensors_m)), np.float32)
        levels_db = [sample_extent(source.level_db, rng) for source in sources]
        rendered_sources = [
            self._render_source(source, level_db, propagation, mix, rng)
            for source, level_db in zip(sources, levels_db, strict=True)
        ]
        if self.scene.snr_db is not None:
            noise_db = max(levels_db, default=DEFAULT_LEVEL_DB) - sample_extent(
                self.scene.snr_db, rng
            )
            mix += rng.standard_normal(mix.shape, np.float32) * 10 ** (noise_db / 20)
        mix /= max(1.0, np.abs(mix).max() / 0.99)
        name = sources[0].name if self.scene.separate else "scene"
        return RenderedRecording(name, self._apply_device_mapping(mix), rendered_sources)

    def _render_source(
        self,
        source: Source,
        level_db: float,
        propagation: PropagationModel,
        mix: Samples,
        rng: Generator,
    ) -> RenderedSource:
        """Add one source to `mix` in place and return its ground truth."""
        sound = self._make_source_signal(source, rng)
        centre_m = self.sensors_m.mean(axis=0)
        path_m = _sample_path_m(source, centre_m, rng)
        nearest_m = np.linalg.norm(path_m[[0, -1], None] - self.sensors_m, axis=-1).min(axis=1)
        travel_samples = nearest_m / self.config.medium.speed_mps * self.rate_hz
        received = propagation.propagate_sound(sound, self.rate_hz, path_m, self.sensors_m)[
            int(travel_samples[0]) :
        ]
        sample_count = max(1, round(len(sound) + travel_samples[1] - travel_samples[0]))
        gain = 10 ** (level_db / 20) / (compute_rms(received[:sample_count]) or 1.0)
        start_index = round(source.start_s * self.rate_hz)
        received = received[: len(mix) - start_index]
        mix[start_index : start_index + len(received)] += gain * received
        return RenderedSource(
            source, source.start_s, (start_index + sample_count) / self.rate_hz, path_m, centre_m
        )

    def _make_source_signal(self, source: Source, rng: Generator) -> Signal:
        duration_s = min(source.seconds or np.inf, self.scene.seconds - source.start_s)
        if source.file:
            sound = read_audio(source.file, self.rate_hz, end_s=duration_s)[0][:, 0].astype(float)
        else:
            sound = source.synthesize_signal(duration_s, self.rate_hz, rng)
        if not sound.any():
            raise InputError(f"'{source.name}' is silent for its first {duration_s:g} s")
        return np.trim_zeros(sound, "b")

    def _apply_device_mapping(self, mix: Samples) -> Samples:
        """Apply the configured channel delays, polarity inversions and device channel layout."""
        array, selected_channels = self.config.array, self.config.input.channels
        if array.channel_delays_s:
            delays_samples = np.multiply(array.channel_delays_s, self.rate_hz)
            mix = apply_fractional_delays(mix, delays_samples, len(mix))
        mix[:, [channel - 1 for channel in array.inverted]] *= -1
        if not selected_channels:
            return mix
        device_samples = np.zeros(
            (len(mix), max(*selected_channels, self.config.input.device_channels or 0)), np.float32
        )
        device_samples[:, np.subtract(selected_channels, 1)] = mix
        return device_samples


def _sample_path_m(source: Source, centre_m: Signal, rng: Generator) -> Signal:
    """Return waypoints (n, 3); coordinates that `source` does not fix are sampled at random."""
    if source.path_m:
        return np.array([to_xyz(point) for point in source.path_m], float)
    if source.at_m:
        return np.array([to_xyz(source.at_m)], float)
    if region := source.region_m:
        return np.array(
            [[sample_extent(extent, rng) for extent in (region.x, region.y, region.z)]], float
        )
    azimuth_deg = sample_extent(
        (0.0, 360.0) if source.azimuth_deg is None else source.azimuth_deg, rng
    )
    range_m = sample_extent(source.range_m or 2.0, rng)
    elevation_deg = sample_extent(source.elevation_deg or 0.0, rng)
    if source.z_m is not None:
        height_offset_m = sample_extent(source.z_m, rng) - centre_m[2]
        if abs(height_offset_m) > range_m:
            raise InputError(
                f"'{source.name}' is {abs(height_offset_m):g} m above or below the array, which "
                f"is more than its range_m of {range_m:g}; raise range_m"
            )
        elevation_deg = float(np.degrees(np.arcsin(height_offset_m / range_m)))
    return np.atleast_2d(centre_m + spherical_to_cartesian(azimuth_deg, range_m, elevation_deg))
