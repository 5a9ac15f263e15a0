"""Sound fields generated independently of the package's simulator, and pipeline helpers."""

import msgspec
import numpy as np
import pytest
from scipy.signal import fftconvolve

from rtacoustic.config import Config
from rtacoustic.pipeline.core import Pipeline


class LocalizationTestbed:
    """Reference arrays (positions in metres), seeded signal generators and error metrics."""

    compact_array = np.array([[-0.032, 0, 0], [0, -0.032, 0], [0.032, 0, 0], [0, 0.032, 0]])
    paper_array = np.array([[4.9, 4.9, 1], [4.9, 5.1, 1], [5.1, 5.1, 1], [5, 5, 2]])
    square_array = np.array([[0, 0, 1.2], [5, 0, 1.2], [5, 5, 1.2], [0, 5, 1.2]])

    def __init__(self):
        self.rng = np.random.default_rng(0)

    def make_config(self, sensors, speed_mps=343.0, array=(), medium=(), **locate):
        if "region_m" in locate and "model" not in locate:
            locate.setdefault("method", "geometry")
        model = locate.pop("model", None)
        config = msgspec.convert(
            {
                "array": {"positions_m": np.asarray(sensors, float).tolist(), **dict(array)},
                "medium": {"sound_speed_mps": speed_mps, **dict(medium)},
                "locate": locate,
            },
            Config,
        )
        replace = msgspec.structs.replace
        return replace(config, locate=replace(config.locate, model=model))

    def run_pipeline(self, config, samples, topic="bearing", rate_hz=16000):
        pipeline = Pipeline(config, sample_rate=rate_hz, channels=samples.shape[1], topics=[topic])
        return pipeline.process(0.05 * samples / (samples.std() or 1))

    def to_cartesian(self, azimuth_deg, elevation_deg=0.0, distance_m=1e4):
        azimuth_rad, elevation_rad = np.radians([azimuth_deg, elevation_deg])
        return (
            distance_m
            * np.array([np.cos(azimuth_rad), np.sin(azimuth_rad), np.tan(elevation_rad)])
            * np.cos(elevation_rad)
        )

    def make_noise(self, duration_s=1.0, rate_hz=16000):
        return self.rng.standard_normal(round(duration_s * rate_hz))

    def make_bursts(self, duration_s=1.0):
        """Return decaying noise bursts, which have onsets like speech."""
        sound = self.make_noise(duration_s)
        return sound * np.exp(-((np.arange(len(sound)) + self.rng.integers(1500)) % 1500) / 250)

    def make_horn(self, duration_s=1.0):
        """Return two stationary tones with their harmonics."""
        times_s = np.arange(round(duration_s * 16000)) / 16000
        lines_hz = np.outer(np.arange(1, 14), [415, 507]).ravel()
        phase_cycles = np.outer(times_s, lines_hz) + self.rng.random(len(lines_hz))
        return np.sin(2 * np.pi * phase_cycles) @ lines_hz**-0.5

    def simulate_free_field(
        self, sound, source, sensors, snr_db=30, speed_mps=343.0, rate_hz=16000
    ):
        """Return (samples, sensors) in a free field, using exact circular delays."""
        distances = np.linalg.norm(np.asarray(sensors) - source, axis=1)
        phase_cycles = (
            np.outer(np.fft.rfftfreq(len(sound), 1 / rate_hz), distances - distances.min())
            / speed_mps
        )
        spectra = np.fft.rfft(sound)[:, None] * np.exp(-2j * np.pi * phase_cycles)
        return self.add_noise(np.fft.irfft(spectra, len(sound), axis=0), snr_db)

    def simulate_room(self, sound, source, sensors, size, rt60_s, snr_db=20):
        """Return (samples, sensors) in a pyroomacoustics shoebox room."""
        pra = pytest.importorskip("pyroomacoustics")
        absorption, order = pra.inverse_sabine(rt60_s, size)
        room = pra.ShoeBox(
            size, fs=16000, materials=pra.Material(absorption), max_order=min(order, 30)
        )
        room.add_source(source).add_microphone_array(np.transpose(sensors)).compute_rir()
        received = [fftconvolve(sound, response[0])[: len(sound)] for response in room.rir]
        return self.add_noise(np.transpose(received), snr_db)

    def make_diffuse_noise(self, sensors, duration_s):
        """Return a sum of plane waves from directions uniform on the sphere."""
        directions = self.rng.standard_normal((150, 3))
        directions *= 1e4 / np.linalg.norm(directions, axis=1, keepdims=True)
        symmetric_directions = np.r_[directions, -directions]
        return sum(
            self.simulate_free_field(self.make_noise(duration_s), u, sensors, snr_db=None)
            for u in symmetric_directions
        )

    def add_noise(self, samples, snr_db):
        if snr_db is None:
            return samples
        return samples / samples.std() + self.rng.standard_normal(samples.shape) * 10 ** (
            -snr_db / 20
        )

    def compute_angle_errors(self, bearings, azimuth_deg):
        return np.abs((np.array([b.azimuth_deg for b in bearings]) - azimuth_deg + 180) % 360 - 180)

    def compute_position_errors(self, fixes, position):
        return np.linalg.norm([np.subtract((f.x_m, f.y_m, f.z_m), position) for f in fixes], axis=1)


@pytest.fixture
def testbed():
    return LocalizationTestbed()
