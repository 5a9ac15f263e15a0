"""Vessel radiated noise: cavitation modulated at the blade rate, plus machinery tonals."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from rtacoustic.simulate.shaping import (
    MAX_FREQUENCY_FRACTION,
    Signal,
    apply_zero_phase_filter,
    normalize_rms,
)


@dataclass(frozen=True)
class VesselNoiseModel:
    """A vessel class. Each field is the (min, max) of a parameter that is sampled per vessel."""

    shaft_hz: tuple[float, float]
    blade_count: tuple[int, int]
    cavitation_peak_hz: tuple[float, float]  # peak of the cavitation spectrum
    firing_rate_hz: tuple[float, float]  # of the engine

    def __call__(self, rng: Generator, sample_count: int, rate_hz: float) -> Signal:
        time_s = np.arange(sample_count) / rate_hz
        shaft_hz = rng.uniform(*self.shaft_hz)
        blade_count = int(rng.integers(self.blade_count[0], self.blade_count[1] + 1))
        cavitation_peak_hz, rolloff_exponent = (
            rng.uniform(*self.cavitation_peak_hz),
            rng.uniform(0.4, 0.9),
        )

        def compute_cavitation_gain(frequency_hz: Signal | float) -> Signal:
            ratio = frequency_hz / cavitation_peak_hz
            return np.asarray(ratio / (1 + ratio**2) ** ((1 + rolloff_exponent) / 2))

        cavitation = normalize_rms(
            apply_zero_phase_filter(
                rng.standard_normal(sample_count), rate_hz, compute_cavitation_gain
            )
        )
        tonals_hz = np.concatenate(
            [
                shaft_hz * blade_count * np.arange(1, 4),
                rng.uniform(*self.firing_rate_hz) * np.arange(1, 6),
                rng.uniform(100, 900, 3),  # pumps and generators
            ]
        )
        sound = cavitation * _compute_blade_modulation(rng, shaft_hz * time_s, blade_count)
        for tonal_hz in tonals_hz[tonals_hz < MAX_FREQUENCY_FRACTION * rate_hz]:
            tonal_amplitude = (
                10 ** (rng.uniform(-24, -12) / 20)
                * compute_cavitation_gain(tonal_hz)
                / compute_cavitation_gain(cavitation_peak_hz)
            )
            sound += (
                tonal_amplitude
                * np.sqrt(2)
                * np.sin(2 * np.pi * (tonal_hz * time_s + rng.random()))
            )
        return sound


def _compute_blade_modulation(
    rng: Generator, shaft_revolutions: Signal, blade_count: int
) -> Signal:
    """Return the cavitation envelope (samples,), with a mean of 1.

    Each blade's cavitation peaks at top dead centre, and each blade has a different gain.
    """
    angles = np.linspace(0, 2 * np.pi, 361)
    blade_gains = rng.uniform(0.8, 1.0, blade_count)
    blade_gains[0] = rng.uniform(1.3, 1.7)
    angles_from_top = angles[:, None] - 2 * np.pi * np.arange(blade_count) / blade_count
    bursts = np.exp(0.4 * blade_count**2 * (np.cos(angles_from_top) - 1)) @ blade_gains
    envelope = 1 + rng.uniform(0.8, 1.5) * bursts
    phases = 2 * np.pi * ((shaft_revolutions + rng.random()) % 1)
    return np.asarray(np.interp(phases, angles, envelope / envelope.mean()))


SHIP = VesselNoiseModel(
    shaft_hz=(1.3, 4.0), blade_count=(4, 6), cavitation_peak_hz=(40, 100), firing_rate_hz=(20, 50)
)
BOAT = VesselNoiseModel(
    shaft_hz=(8.0, 20.0),
    blade_count=(3, 4),
    cavitation_peak_hz=(250, 600),
    firing_rate_hz=(60, 140),
)
