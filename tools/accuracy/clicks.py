"""Measure the click detector on simulated porpoises, dolphins and snapping shrimp.

Clicks are Gabor pulses, drawn from the ranges of Villadsgaard et al. 2007 (harbour porpoise) and
Wahlberg et al. 2011 (bottlenose dolphin).
"""

import argparse
import math
import time
from typing import NamedTuple

import numpy as np
from scipy import fft

from rtacoustic import Config, Pipeline
from rtacoustic.array.angles import spherical_to_cartesian, wrap_angle_deg
from rtacoustic.config.acoustics import Medium
from rtacoustic.config.click import ClickSettings
from rtacoustic.config.geometry import Array
from tools.papers.common import print_table

NOISE_RMS, BAND_HZ, SPEED_MPS = 1e-3, (20e3, 180e3), 1500.0
TETRAHEDRON_M = ((0, 0, 0), (0.5, 0, 0), (0.25, 0.43, 0), (0.25, 0.14, 0.41))
# The ranges of the peak frequency in Hz, and of the duration at -10 dB in s.
SPECIES = {
    "porpoise": ((129e3, 145e3), (44e-6, 113e-6)),
    "dolphin": ((40e3, 109e3), (12e-6, 40e-6)),
}


class Animal(NamedTuple):
    peak_hz: float
    duration_s: float  # at -10 dB
    snr_db: float = 20.0  # of the peak, over the noise's RMS within BAND_HZ
    azimuth_deg: float = 0.0


PORPOISE, DOLPHIN = Animal(132e3, 80e-6), Animal(70e3, 22e-6)


class Scene:
    """Noise whose power falls by `slope_db` a decade from 100 Hz, to which pulses are added."""

    def __init__(self, seed, duration_s, rate_hz=384_000, positions_m=None, slope_db=17.0):
        self.rng, self.rate_hz, self.positions_m = np.random.default_rng(seed), rate_hz, positions_m
        shape = len(positions_m or [0]), round(duration_s * rate_hz)
        frequencies_hz = fft.rfftfreq(shape[1], 1 / rate_hz)
        gains = np.maximum(frequencies_hz, 100) ** (-slope_db / 20)
        in_band = (frequencies_hz >= BAND_HZ[0]) & (frequencies_hz <= BAND_HZ[1])
        gains *= NOISE_RMS / math.sqrt(np.mean(gains**2 * in_band))
        white = self.rng.standard_normal(shape, np.float32)
        self.samples = fft.irfft(fft.rfft(white) * gains.astype(np.float32), shape[1]).T.copy()

    def draw_times_s(self, start_s, end_s, interval_s, jitter=0.05):
        """Return times whose interval has a relative `jitter`, and drifts by 20%."""
        times_s = [start_s]
        while times_s[-1] < end_s:
            drift = 0.2 * math.sin(2 * (times_s[-1] - start_s))
            times_s.append(times_s[-1] + interval_s * math.exp(self.rng.normal(drift, jitter)))
        return np.array(times_s[:-1])

    def add_clicks(self, animal, times_s):
        sigma_s = animal.duration_s / (2 * math.sqrt(math.log(10)))
        for time_s in times_s:
            phase = self.rng.uniform(0, 2 * np.pi)
            self._add_pulse(
                time_s,
                animal.snr_db,
                animal.azimuth_deg,
                lambda t, phase=phase: (
                    np.exp(-0.5 * (t / sigma_s) ** 2)
                    * np.cos(2 * np.pi * animal.peak_hz * t + phase)
                ),
            )

    def add_snaps(self, snaps_per_s, start_s=0.01):
        """Add broadband snaps at Poisson times, 15 to 50 dB over the noise."""
        end_s = len(self.samples) / self.rate_hz - 0.01
        for time_s in self.rng.uniform(start_s, end_s, round(snaps_per_s * (end_s - start_s))):
            decay_s = self.rng.uniform(5e-6, 30e-6)
            self._add_pulse(
                time_s,
                min(15 + self.rng.exponential(10), 50),
                self.rng.uniform(0, 360),
                lambda t, decay_s=decay_s: np.exp(-np.abs(t) / np.where(t < 0, 2e-6, decay_s)),
            )

    def _add_pulse(self, time_s, snr_db, azimuth_deg, compute_waveform):
        positions_m = np.array(self.positions_m or [(0, 0, 0)])
        delays_s = -positions_m @ spherical_to_cartesian(azimuth_deg) / SPEED_MPS
        indices = round(time_s * self.rate_hz) + np.arange(-400, 400)
        waveform = compute_waveform(indices[:, None] / self.rate_hz - time_s - delays_s)
        self.samples[indices] += NOISE_RMS * 10 ** (snr_db / 20) * waveform

    def build_config(self, **settings):
        return Config(
            medium=Medium(kind="water", sound_speed_mps=SPEED_MPS),
            array=Array(positions_m=self.positions_m),
            click=ClickSettings(BAND_HZ, **settings),
        )

    def analyse(self, topics=("click", "event"), config=None):
        """Return the clicks and the events' `end` messages, and set `cpu_s`."""
        channel_count = self.samples.shape[1]
        config = config or self.build_config()
        pipeline = Pipeline(config, self.rate_hz, channel_count, topics=topics)
        start_s = time.process_time()
        messages = pipeline.process(self.samples) + pipeline.flush()
        self.cpu_s = time.process_time() - start_s
        events = [m for m in messages if m.topic == "event" and m.phase == "end"]
        return [m for m in messages if m.topic == "click"], events


def match_clicks(clicks, times_s):
    """Return the clicks that start within 0.5 ms of one of `times_s`."""
    return [click for click in clicks if np.abs(times_s - click.start_s).min() < 5e-4]


def draw_animal(rng, species, snr_db):
    peaks_hz, durations_s = SPECIES[species]
    return Animal(rng.uniform(*peaks_hz), rng.uniform(*durations_s), snr_db, rng.uniform(0, 360))


def measure_detection(seed, species, snr_db, scene_count):
    true_count = false_count = single_event_count = 0
    errors = []
    for index in range(scene_count):
        rate_hz, slope_db = (384_000, 500_000)[index % 2], (10, 17, 20)[index % 3]
        scene = Scene([seed, index], 3, rate_hz, slope_db=slope_db)
        animal = draw_animal(scene.rng, species, snr_db)
        interval_s, jitter = scene.rng.uniform(0.02, 0.15), scene.rng.uniform(0.01, 0.15)
        times_s = scene.draw_times_s(0.3, 2.8, interval_s, jitter)
        scene.add_clicks(animal, times_s)
        clicks, events = scene.analyse()
        found = match_clicks(clicks, times_s)
        true_count, false_count = true_count + len(times_s), false_count + len(clicks) - len(found)
        errors += [abs(click.peak_hz / animal.peak_hz - 1) for click in found]
        single_event_count += [event.label for event in events] == ["click_train"]
    return [
        *(species, snr_db, true_count, f"{len(errors) / true_count:.1%}", false_count),
        "{:.1%}, {:.1%}".format(*np.quantile(errors, (0.5, 0.95))),
        f"{single_event_count} of {scene_count}",
    ]


def measure_bearings(seed, species, scene_count):
    true_count, errors_deg, bounds_deg = 0, [], []
    for index in range(scene_count):
        scene = Scene([seed, index], 1, positions_m=TETRAHEDRON_M)
        animal, times_s = draw_animal(scene.rng, species, 20), scene.draw_times_s(0.1, 0.9, 0.03)
        scene.add_clicks(animal, times_s)
        clicks = [c for c in scene.analyse(["click"])[0] if c.azimuth_deg is not None]
        true_count += len(times_s)
        errors_deg += [abs(wrap_angle_deg(c.azimuth_deg - animal.azimuth_deg)) for c in clicks]
        bounds_deg += [click.error_deg for click in clicks]
    return [
        *(species, f"{len(errors_deg) / true_count:.1%}", f"{np.median(errors_deg):.2f}°"),
        f"{np.mean(np.less(errors_deg, bounds_deg)):.1%}",
    ]


def measure_shrimp(seed, snaps_per_s, duration_s):
    scene = Scene(seed, duration_s)
    scene.add_snaps(snaps_per_s)
    clicks, events = scene.analyse()
    scene.analyse(["click"])
    row = [snaps_per_s, len(clicks), len(events), f"{duration_s / scene.cpu_s:.0f}"]
    for animal in (PORPOISE, DOLPHIN):
        scene = Scene(seed, 8)
        scene.add_snaps(snaps_per_s)
        times_s = scene.draw_times_s(3, 7, 0.05)
        scene.add_clicks(animal._replace(snr_db=30), times_s)
        clicks, events = scene.analyse()
        found = match_clicks([click for click in clicks if click.train], times_s)
        row.append(f"{len(found) / len(times_s):.0%} in {len(events)} event(s)")
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=100, help="Development used seeds below 100.")
    parser.add_argument("--scenes", type=int, default=18)
    options = parser.parse_args()
    print_table(
        ["Species", "SNR, dB", "Clicks", "Found", "False", "peak_hz: median, 95%", "One event"],
        [
            measure_detection(options.seed, s, db, options.scenes)
            for s in SPECIES
            for db in (20, 16)
        ],
    )
    print_table(
        ["Species", "With a bearing", "Median error", "Within error_deg"],
        [measure_bearings(options.seed, species, options.scenes // 2) for species in SPECIES],
    )
    print_table(
        ["Snaps a second", "Messages", "Events", "Times real time", "Porpoise", "Dolphin"],
        [measure_shrimp(options.seed, rate, 30) for rate in (0, 20, 100, 500)],
    )
    scene = Scene(options.seed, 20)
    scene.add_clicks(PORPOISE, scene.draw_times_s(0.1, 19.9, 0.05))
    for topics in (["click"], ["click", "event"]):
        scene.analyse(topics)
        print(f"{topics} with 20 clicks a second: {20 / scene.cpu_s:.0f} times real time")


if __name__ == "__main__":
    main()
