"""Random scenes of up to four sources around compact arrays, to train the multi-source network.

They use neither recordings nor pyroomacoustics rooms, so both remain independent test data.
"""

import itertools

import numpy as np
from scipy import fft, signal

from rtacoustic.array.angles import spherical_to_cartesian
from rtacoustic.array.geometry import Geometry
from rtacoustic.config import Config
from rtacoustic.config.geometry import Array
from rtacoustic.simulate.noise import generate_diffuse_noise
from rtacoustic.simulate.propagation import FreeField
from rtacoustic.simulate.room import convolve_responses
from rtacoustic.simulate.shaping import (
    apply_zero_phase_filter,
    compute_rms,
    generate_random_modulation,
    normalize_rms,
    synthesize_harmonics,
)
from rtacoustic.simulate.sounds import synthesize_sound

RATE_HZ, SPEED_MPS, HOP = 16000, 343.0, 2048
STEP_COUNT = 32
SAMPLE_COUNT = (STEP_COUNT + 1) * HOP
SOUND_KINDS = ("speech", "speech", "speech", "drone", "horn", "siren", "claps", "noise", "tone")


def draw_log_uniform(rng, low, is_elevated):
    """Draw a number from the log-uniform distribution on [`low`, `high`]."""
    return float(np.exp(rng.uniform(np.log(low), np.log(is_elevated))))


def draw_array(rng, is_cluttered):
    """Draw the geometry of a compact circular, linear, 3-D or wall-mounted array."""
    shape = rng.choice(["ring", "line", "solid", "wall"], p=[0.68, 0.14, 0.13, 0.05])
    sensor_count = rng.choice([4, 3, 6, 8, 16], p=[0.55, 0.12, 0.2, 0.1, 0.03])
    sensor_count = 3 if is_cluttered and rng.random() < 0.2 else sensor_count
    size_m = (
        draw_log_uniform(rng, 0.055, 0.1)
        if rng.random() < 0.6
        else draw_log_uniform(rng, 0.035, 0.34)
    )
    points = np.array([spherical_to_cartesian(360 * k / sensor_count) for k in range(sensor_count)])
    if shape == "line":
        points = np.outer(np.arange(rng.choice([2, 4, 4, 6])), [1.0, 0, 0])
    elif shape == "solid":
        points = np.array(
            [
                spherical_to_cartesian(360 * k / sensor_count, 1, 35 * (-1) ** k)
                for k in range(sensor_count)
            ]
        )
    elif shape == "wall":
        points = points[:, [0, 2, 1]]
    elif sensor_count > 4 and rng.random() < 0.4:
        points = np.vstack([points, [0, 0, 0]])
    elif rng.random() < 0.2:
        points = points * [1, rng.uniform(0.4, 1), 1] + rng.normal(0, 0.2, points.shape) * [1, 1, 0]
    cos, sin, _ = spherical_to_cartesian(rng.uniform(0, 360))
    points = (points - points.mean(axis=0)) @ [[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]]
    points *= size_m / np.linalg.norm(points[:, None] - points, axis=2).max()
    return Geometry.from_config(Config(array=Array(tuple(map(tuple, points.tolist())))))


def draw_sound(rng):
    """Draw one of the simulator's sounds, or a randomly modulated mix of noise and harmonics."""
    if rng.random() < 0.35:
        sound = synthesize_sound(rng.choice(SOUND_KINDS), SAMPLE_COUNT / RATE_HZ, RATE_HZ, rng)
        return _apply_random_eq(rng, sound, rng.uniform(-5, 1), 3) if rng.random() < 0.6 else sound
    sound = rng.standard_normal(SAMPLE_COUNT)
    if rng.random() < 0.45:
        log_pitch_offset = draw_log_uniform(rng, 0.002, 0.4) * generate_random_modulation(
            rng, SAMPLE_COUNT, RATE_HZ, draw_log_uniform(rng, 0.5, 10)
        )
        harmonic_signal = synthesize_harmonics(
            rng, draw_log_uniform(rng, 50, 1200) * np.exp(log_pitch_offset), RATE_HZ, np.ones_like
        )
        sound = normalize_rms(harmonic_signal) + draw_log_uniform(rng, 0.02, 1) * sound
    sound *= 10 ** (
        draw_log_uniform(rng, 0.05, 1.5)
        * generate_random_modulation(rng, SAMPLE_COUNT, RATE_HZ, draw_log_uniform(rng, 0.5, 10))
    )
    sound = _apply_random_eq(rng, sound, rng.triangular(-16, -2, 2), 9)
    if rng.random() < 0.35:
        pulse_rate_hz, is_periodic = draw_log_uniform(rng, 1, 40), rng.random() < 0.4
        intervals = np.ones(200) if is_periodic else rng.exponential(1, 200)
        starts = (np.cumsum(intervals) * RATE_HZ / pulse_rate_hz).astype(int)
        pulses = np.zeros(SAMPLE_COUNT)
        pulses[starts[starts < SAMPLE_COUNT]] = 1
        decay = np.exp(-1 / (RATE_HZ * draw_log_uniform(rng, 0.001, 0.3 / pulse_rate_hz + 0.002)))
        pulses *= np.exp(rng.normal(0, 0.1 if is_periodic else 0.8, SAMPLE_COUNT))
        bursts = signal.lfilter([1], [1, -decay], pulses) * sound
        if rng.random() < 0.5:
            bursts = _apply_random_eq(rng, bursts, rng.uniform(0, 8), 3)
        sound = normalize_rms(bursts) + draw_log_uniform(rng, 0.01, 2) * sound
    return normalize_rms(sound)


def _apply_random_eq(rng, sound, slope_db_per_octave, ripple_db):
    """Filter `sound` with a spectral slope plus random ripple, and normalise its level."""
    knots_hz = np.geomspace(60, 8000, 12)
    gains_db = slope_db_per_octave * np.log2(1 + knots_hz / draw_log_uniform(rng, 100, 1500))
    gains_db += rng.uniform(-ripple_db, ripple_db, 12)
    return normalize_rms(
        apply_zero_phase_filter(
            sound, RATE_HZ, lambda hz: 10 ** (np.interp(hz, knots_hz, gains_db) / 20)
        )
    )


class RandomRoom:
    """A shoebox room or outdoor site, with an array that has position and response errors."""

    def __init__(self, rng, geometry, is_cluttered):
        self.rng, self.size_m = rng, rng.uniform([3.5, 3.5, 2.4], [11, 9, 4.5])
        is_outdoors = rng.random() < 0.18
        self.rt60_s = 0.1 if is_outdoors else rng.uniform(0.18, 0.8)
        margin = 0.04 if rng.random() < 0.3 else 0.3
        self.centre_m = self.size_m * rng.uniform(margin, 1 - margin, 3)
        self.centre_m[2] = rng.uniform(0.3, 1.6)
        position_std_m = draw_log_uniform(rng, 0.002, 0.025) * geometry.aperture_m
        self.sensor_positions_m = geometry.positions_m + rng.normal(
            0, position_std_m, geometry.positions_m.shape
        )
        surface_m2 = 2 * self.size_m @ np.roll(self.size_m, 1)
        absorption = min(0.161 * self.size_m.prod() / surface_m2 / self.rt60_s, 0.9)
        absorption_scales = np.exp(rng.normal(0, rng.choice([0, 0.5]), (3, 2)))
        self.reflection_gains = np.sqrt(1 - np.minimum(absorption * absorption_scales, 0.97))
        if is_outdoors:
            self.reflection_gains = np.array([[0, 0], [0, 0], [rng.choice([0, 0.7]), 0]])
        self.image_jitter_m, self.lowpass_pole = (
            rng.choice([0, 0.1]),
            rng.choice([0, rng.uniform(0, 0.4)]),
        )
        self.mismatch_std, self.knot_count = rng.choice([0, rng.uniform(0, 0.2)]), 6
        self.scatterers_m = np.zeros((0, 3))
        if is_cluttered:
            self.mismatch_std, self.knot_count = (
                draw_log_uniform(rng, 0.15, 0.9),
                rng.integers(5, 25),
            )
            self.scatterers_m = rng.normal(0, 0.15 + geometry.aperture_m, (rng.integers(4), 3))

    def draw_source_position(self, is_elevated):
        """Draw a position inside the room, in metres from the array centre."""
        for _ in range(100):
            elevation_deg = self.rng.uniform(-30, 85) if is_elevated else self.rng.normal(5, 8)
            offset_m = spherical_to_cartesian(
                self.rng.uniform(0, 360), draw_log_uniform(self.rng, 0.9, 3.5), elevation_deg
            )
            if np.all(abs(self.centre_m + offset_m - self.size_m / 2) < self.size_m / 2 - 0.2):
                break
        return offset_m

    def propagate_sound(self, sound, path_m):
        """Return the sensor signals (samples, sensors) of a source moving along `path_m`.

        Only the direct path moves; the reflections are those of the path's midpoint.
        """
        received = FreeField(SPEED_MPS).propagate_sound(
            sound, RATE_HZ, path_m, self.sensor_positions_m
        )[:SAMPLE_COUNT]
        received = (
            received
            + convolve_responses(sound, self._compute_reflection_rirs(path_m[len(path_m) // 2]))[
                :SAMPLE_COUNT
            ]
        )
        return self._apply_sensor_mismatch(received) if self.mismatch_std else received

    def _apply_sensor_mismatch(self, received):
        """Apply an enclosure's random gain and phase errors, which grow with frequency."""
        spectra = fft.rfft(received, axis=0)
        relative_frequencies = np.linspace(0, 1, len(spectra), dtype=np.float32)
        for spectrum in spectra.T:
            knot_scales = np.linspace(0.05, 1, self.knot_count)
            responses = 1 + self.mismatch_std * knot_scales * (
                self.rng.normal(size=(self.knot_count, 2)) @ [1, 1j]
            )
            spectrum *= np.interp(
                relative_frequencies, np.linspace(0, 1, self.knot_count), responses
            )
        return fft.irfft(spectra, SAMPLE_COUNT, axis=0)

    def _compute_reflection_rirs(self, offset_m):
        """Return image-source room impulse responses (taps, sensors) without the direct path."""
        max_path_m, oversampling = SPEED_MPS * min(0.6 * self.rt60_s, 0.35), 8
        images_m, gains = [], []
        for axis, length_m in enumerate(self.size_m):
            k = np.arange(-int(max_path_m / length_m), int(max_path_m / length_m) + 1)
            source_m, (near, far) = (
                (self.centre_m + offset_m)[axis],
                self.reflection_gains[axis],
            )
            images_m.append(k * length_m + np.where(k % 2, length_m - source_m, source_m))
            gains.append(near ** abs(k // 2) * far ** abs((k + 1) // 2))
        gains = np.einsum("i,j,k", *gains).ravel()
        gains[len(gains) // 2] = 0
        images_m = np.stack(np.meshgrid(*images_m, indexing="ij"), -1).reshape(-1, 3)
        images_m -= self.centre_m
        near = np.einsum("ij,ij->i", images_m, images_m) < max_path_m**2
        images_m, gains = images_m[near], gains[near]
        for scatterer_m in self.scatterers_m:  # nearby objects scatter the direct sound
            distance_m = np.linalg.norm(scatterer_m)
            path_m = distance_m + np.linalg.norm(offset_m - scatterer_m)
            images_m = np.vstack([images_m, scatterer_m * path_m / distance_m])
            gains = np.append(gains, self.rng.uniform(-0.4, 0.4))
        if self.image_jitter_m:  # models furniture and source directivity
            images_m += self.rng.normal(0, self.image_jitter_m, images_m.shape)
            gains = gains * self.rng.uniform(0.5, 1.2, len(gains))
        length, responses = int((max_path_m + 2) / SPEED_MPS * RATE_HZ) * oversampling, []
        squared_distances_m2 = np.einsum("ij,ij->i", images_m, images_m)
        for sensor_m in self.sensor_positions_m:
            paths_m = np.sqrt(squared_distances_m2 - 2 * images_m @ sensor_m + sensor_m @ sensor_m)
            fractions, indices = np.modf(paths_m * (oversampling * RATE_HZ / SPEED_MPS))
            indices, amplitudes = indices.astype(int), oversampling * gains / paths_m
            floor_taps = np.bincount(indices, amplitudes * (1 - fractions), length)
            responses.append(floor_taps + np.bincount(indices + 1, amplitudes * fractions, length))
        responses = signal.resample_poly(np.array(responses), 1, oversampling, axis=1)
        # Image sources of equal sign accumulate near DC, so apply a high-pass filter.
        high_pass = signal.butter(2, 40, "high", fs=RATE_HZ, output="sos")
        responses = signal.lfilter([1 - self.lowpass_pole], [1, -self.lowpass_pole], responses)
        return signal.sosfilt(high_pass, responses).T.astype(np.float32)


def draw_sources(rng, geometry, is_cluttered):
    """Yield four sources as (sensor signals, position per step, dry power per step)."""
    room, is_elevated = RandomRoom(rng, geometry, is_cluttered), rng.random() < 0.3
    for _ in range(4):
        sound, path_m = draw_sound(rng), [room.draw_source_position(is_elevated)]
        if rng.random() < 0.3:
            on, off = np.sort(rng.integers(-SAMPLE_COUNT // 2, 3 * SAMPLE_COUNT // 2, 2)).clip(
                0, SAMPLE_COUNT
            )
            gate = (np.arange(SAMPLE_COUNT) >= on) & (np.arange(SAMPLE_COUNT) < off)
            sound = sound * (gate if off - on > SAMPLE_COUNT / 4 else ~gate)
        if rng.random() < 0.3:
            angles_rad = np.radians(rng.uniform(-40, 40)) * np.linspace(
                0, SAMPLE_COUNT / RATE_HZ, 17
            )
            (x, y, z), cos, sin = path_m[0], np.cos(angles_rad), np.sin(angles_rad)
            path_m = np.c_[x * cos - y * sin, x * sin + y * cos, np.full(17, z)]
        received, path_m = room.propagate_sound(sound, np.array(path_m)), np.array(path_m)
        powers = np.square(sound).reshape(-1, HOP).mean(axis=1)
        path_indices = (np.arange(STEP_COUNT) + 1) / (STEP_COUNT + 1) * (len(path_m) - 1)
        positions_m = np.array(
            [np.interp(path_indices, np.arange(len(path_m)), x) for x in path_m.T]
        ).T
        on = compute_rms(sound[sound != 0]) / compute_rms(sound)
        yield (
            received / (compute_rms(received) * on),
            positions_m,
            (powers[1:] + powers[:-1]) / 2 / (compute_rms(sound) * on) ** 2,
        )


def draw_scenes(rng, is_cluttered):
    """Yield (geometry, samples, positions, SNRs) for several mixes of one room's sources.

    `is_cluttered` models a home-made array: nearby objects distort its phase responses, and its
    channels may have common-mode electrical noise.
    """
    geometry = draw_array(rng, is_cluttered)
    sources = list(draw_sources(rng, geometry, is_cluttered))
    pairs = list(itertools.combinations(range(4), 2))
    large_subset = rng.permutation(4)[: rng.choice([3, 4], p=[0.8, 0.2])]
    ambient = generate_diffuse_noise(
        SAMPLE_COUNT // 2, RATE_HZ, geometry.positions_m, SPEED_MPS, rng
    )
    ambient = normalize_rms(
        signal.lfilter([1], [1, -rng.uniform(0.5, 0.99)], np.r_[ambient, ambient[::-1]], axis=0)
    )
    for subset in [[0], [1], [2], *(pairs[k] for k in rng.permutation(6)[:4]), large_subset]:
        gains = 10 ** (rng.normal(0, 3, len(subset)) / 20)
        received, positions_m, powers = zip(*(sources[k] for k in subset), strict=True)
        mix = sum(np.float32(gain) * part for gain, part in zip(gains, received, strict=True))
        noise_gain = 10 ** (-rng.uniform(8, 35) / 20)
        mix += noise_gain * rng.standard_normal(mix.shape, np.float32)
        if rng.random() < 0.35:
            mix += 10 ** (-rng.uniform(0, 25) / 20) * ambient
        if is_cluttered and rng.random() < 0.4:
            common_mode = _apply_random_eq(
                rng, rng.standard_normal(SAMPLE_COUNT), rng.uniform(-12, 0), 9
            )
            mix += 10 ** (-rng.uniform(-5, 20) / 20) * common_mode[:, None]
        mix *= np.exp(rng.normal(0, 0.1, geometry.sensor_count)).astype(np.float32)
        yield (
            geometry,
            mix,
            np.array(positions_m),
            np.array(powers) * (gains[:, None] / noise_gain) ** 2,
        )
