"""Simulated scenes for sparse arrays: spherical spreading, discrete echoes and a diffuse tail."""

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.signal import chirp, fftconvolve, lfilter
from scipy.signal.windows import tukey

from rtacoustic import Config
from rtacoustic.config.acoustics import Medium
from rtacoustic.config.geometry import Array, Locate, Region

_NOISE_RMS = 1e-3


class Scene(NamedTuple):
    config: Config
    samples: np.ndarray  # (samples, sensors)
    rate_hz: int
    sounds: list  # (emission_s, position_m)
    size_m: float
    time_scale: float  # multiplies the tolerance on emission times


def make_shot(rate_hz, rng, duration_s=0.002):
    """Return a Friedlander blast wave."""
    phases = np.arange(round(8 * duration_s * rate_hz)) / (duration_s * rate_hz)
    return (1 - phases) * np.exp(-phases)


def make_sweep(rate_hz, rng, band_hz, duration_s, taper_fraction):
    times_s = np.arange(round(duration_s * rate_hz)) / rate_hz
    start_hz, end_hz = np.array(band_hz) * rng.uniform(0.9, 1.1, 2)
    return chirp(times_s, start_hz, duration_s, end_hz) * tukey(len(times_s), taper_fraction)


def render_scene(
    rng,
    *,
    make_sound=make_shot,
    emissions=((1.5, 0), (4.5, 1)),
    sensor_count=6,
    size_m=600.0,
    rate_hz=12_000,
    kind="air",
    duration_s=8.0,
    peak_snr_db=45.0,
    echo_count=3,
    max_echo_s=0.6,
    wall_count=0,
    missed_count=0,
    dead_count=0,
    click_rate_hz=0.0,
    time_scale=1.0,
):
    """Render `emissions`, each (time_s, source index), among sensors about `size_m` across.

    `peak_snr_db` holds at a range of half of `size_m`. The configuration is wrong by 0.3% of
    `size_m` in each coordinate, and by 0.3% in the sound speed.
    """
    medium = Medium(kind=kind)
    speed_mps = medium.speed_mps * (1 + 0.003 * rng.standard_normal())
    angles = (np.arange(sensor_count) + rng.uniform(-0.25, 0.25, sensor_count)) / sensor_count
    ring_m = size_m / 2 * rng.uniform(0.8, 1.2, sensor_count) * np.exp(2j * np.pi * angles)
    sensors_m = np.column_stack([ring_m.real, ring_m.imag, np.zeros(sensor_count)])
    sample_count = round(duration_s * rate_hz)
    noise = rng.standard_normal((2, sample_count, sensor_count))
    samples = _NOISE_RMS * (noise[0] + 0.3 * lfilter([1], [1, -0.98], noise[1], axis=0))
    walls = [np.exp(2j * np.pi * rng.uniform()) for _ in range(wall_count)]
    amplitude = _NOISE_RMS * 10 ** (peak_snr_db / 20) * size_m / 2

    def add_signal(sensor, time_s, signal):
        start = round(time_s * rate_hz)
        part = signal[: max(sample_count - start, 0)]
        samples[start : start + len(part), sensor] += part

    def make_response():
        length = round(max_echo_s * rate_hz)
        response = rng.standard_normal(length) * np.exp(-5 * np.arange(length) / length)
        response *= 0.4 * bool(echo_count) / np.linalg.norm(response)
        response[rng.integers(length // 20, length, echo_count)] += rng.uniform(
            0.2, 0.7, echo_count
        )
        response[0] = 1
        return response

    sounds = []
    for source in sorted({source for _, source in emissions}):
        point = size_m * complex(*rng.uniform(-0.3, 0.3, 2))
        images = [point + 2 * (0.65 * size_m - (point / wall).real) * wall for wall in walls]
        responses = [make_response() for _ in range(sensor_count)]
        audible_sensors = rng.permutation(sensor_count)[missed_count:]
        for emission_s in (time_s for time_s, index in emissions if index == source):
            sounds.append((emission_s, (point.real, point.imag, 0.0)))
            waveform = make_sound(rate_hz, rng)
            for sensor in audible_sensors:
                received = fftconvolve(waveform, responses[sensor])
                for gain, origin in [(1.0, point), *((0.7, image) for image in images)]:
                    range_m = max(abs(origin - ring_m[sensor]), 0.05 * size_m)
                    arrival_s = emission_s + abs(origin - ring_m[sensor]) / speed_mps
                    add_signal(sensor, arrival_s, gain * amplitude / range_m * received)
    for sensor in range(sensor_count):
        for time_s in rng.uniform(0, duration_s, rng.poisson(click_rate_hz * duration_s)):
            add_signal(sensor, time_s, 10 ** rng.uniform(-2, -0.8) * make_shot(rate_hz, rng))
    samples[:, :dead_count] = 0
    surveyed_m = sensors_m + 0.003 * size_m * rng.standard_normal(sensors_m.shape) * [1, 1, 0]
    extent_m = (-size_m / 1.2, size_m / 1.2)
    config = Config(
        array=Array(positions_m=tuple(map(tuple, surveyed_m.tolist()))),
        medium=medium,
        locate=Locate(region_m=Region(x=extent_m, y=extent_m)),
    )
    return Scene(config, samples.astype(np.float32), rate_hz, sounds, size_m, time_scale)


_BIRDS = {
    "make_sound": partial(make_sweep, band_hz=(5000, 3000), duration_s=0.25, taper_fraction=0.6),
    "emissions": ((1.0, 0), (2.0, 0), (3.5, 1), (4.5, 2)),
    **{"sensor_count": 4, "size_m": 45.0, "rate_hz": 24_000, "duration_s": 6.0},
    **{"peak_snr_db": 20.0, "max_echo_s": 0.15, "time_scale": 2.0},
}
_WHALES = {
    "make_sound": partial(make_sweep, band_hz=(90, 200), duration_s=1.0, taper_fraction=0.6),
    "emissions": ((3.0, 0), (12.0, 1), (21.0, 0)),
    **{"sensor_count": 5, "size_m": 5000.0, "rate_hz": 2000, "kind": "water", "duration_s": 30.0},
    **{"peak_snr_db": 22.0, "max_echo_s": 1.0, "time_scale": 6.0},
}
_BURST = tuple((1.5 + 0.12 * k, 0) for k in range(8))

SCENES = {
    "echoes": render_scene,
    "walls": partial(render_scene, wall_count=2),
    "three sensors": partial(render_scene, sensor_count=3),
    "four sensors": partial(render_scene, sensor_count=4),
    "missed arrivals": partial(render_scene, missed_count=2),
    "dead sensor": partial(render_scene, sensor_count=5, dead_count=1),
    "rapid rounds": partial(render_scene, emissions=_BURST),
    "two at once": partial(render_scene, emissions=((1.5, 0), (1.55, 1))),
    "local clicks": partial(render_scene, click_rate_hz=1.0),
    "blasts": partial(
        render_scene,
        make_sound=partial(make_shot, duration_s=0.02),
        size_m=3000.0,
        rate_hz=4000,
        emissions=((2.0, 0), (16.0, 1)),
        duration_s=28.0,
        max_echo_s=2.0,
        time_scale=3.0,
    ),
    "birds": partial(render_scene, **_BIRDS),
    "faint birds": partial(render_scene, **_BIRDS | {"peak_snr_db": 5.0}),
    "whales": partial(render_scene, **_WHALES),
    "noise alone": partial(render_scene, emissions=(), duration_s=30.0),
    "clicks alone": partial(render_scene, emissions=(), duration_s=30.0, click_rate_hz=1.0),
}
