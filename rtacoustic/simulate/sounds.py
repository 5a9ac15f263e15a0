"""Synthetic sounds. The seed varies the pitch, timbre and rhythm within each kind."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from rtacoustic.errors import InputError, suggest_name
from rtacoustic.simulate.shaping import (
    MAX_FREQUENCY_FRACTION,
    Signal,
    apply_fades,
    apply_zero_phase_filter,
    compute_resonance_gain,
    generate_random_modulation,
    normalize_rms,
    synthesize_harmonics,
)
from rtacoustic.simulate.ships import BOAT, SHIP

Synthesiser = Callable[[Generator, int, float], Signal]
"""Takes a random generator, a sample count and the sample rate in Hz."""


def _concatenate_bursts(
    make_burst: Callable[[], Signal],
    sample_gap_s: Callable[[], float],
    sample_count: int,
    rate_hz: float,
) -> Signal:
    """Fill `sample_count` samples with alternating bursts and gaps, starting with a burst."""
    signal = np.zeros(sample_count)
    start = 0
    while start < sample_count:
        burst = make_burst()[: sample_count - start]
        signal[start : start + len(burst)] = burst
        start += len(burst) + round(sample_gap_s() * rate_hz)
    return signal


def _synthesize_vowel(rng: Generator, rate_hz: float, fundamental_hz: float) -> Signal:
    sample_count = round(rng.uniform(0.1, 0.26) * rate_hz)
    pitch_hz = fundamental_hz * np.linspace(
        rng.uniform(0.85, 1.2), rng.uniform(0.85, 1.2), sample_count
    )
    formants_hz = rng.uniform([300, 900, 2300, 3300], [800, 2200, 3000, 4500])
    glottal_source = normalize_rms(
        synthesize_harmonics(rng, pitch_hz, rate_hz, lambda harmonic: harmonic**-0.6)
    )
    aspiration_noise = 0.1 * rng.standard_normal(sample_count)

    def compute_vocal_tract_gain(frequency_hz: Signal) -> Signal:
        peaks = [
            compute_resonance_gain(frequency_hz, formant_hz, 60 + 0.05 * formant_hz)
            for formant_hz in formants_hz
        ]
        return np.asarray(np.array([1.0, 0.7, 0.45, 0.3]) @ np.array(peaks))

    return apply_fades(
        normalize_rms(
            apply_zero_phase_filter(
                glottal_source + aspiration_noise, rate_hz, compute_vocal_tract_gain
            )
        ),
        rate_hz,
        0.012,
        0.05,
    )


def _synthesize_consonant(rng: Generator, rate_hz: float) -> Signal:
    white_noise = rng.standard_normal(round(rng.uniform(0.015, 0.08) * rate_hz))
    centre_hz = rng.uniform(2500, 6000)
    shaped = apply_zero_phase_filter(
        white_noise,
        rate_hz,
        lambda frequency_hz: compute_resonance_gain(frequency_hz, centre_hz, 2500),
    )
    return rng.uniform(0.15, 0.5) * apply_fades(normalize_rms(shaped), rate_hz, 0.003, 0.01)


def synthesize_speech(rng: Generator, sample_count: int, rate_hz: float) -> Signal:
    """Source-filter syllables of one voice: four-formant vowels, mostly after a consonant."""
    fundamental_hz = rng.uniform(95, 230)

    def synthesize_syllable() -> Signal:
        onset = _synthesize_consonant(rng, rate_hz) if rng.random() < 0.7 else np.zeros(0)
        return rng.uniform(0.6, 1) * np.concatenate(
            [onset, _synthesize_vowel(rng, rate_hz, fundamental_hz)]
        )

    return _concatenate_bursts(
        synthesize_syllable, lambda: rng.uniform(0.01, 0.09), sample_count, rate_hz
    )


def synthesize_drone(rng: Generator, sample_count: int, rate_hz: float) -> Signal:
    """Four rotors at slightly different, fluctuating speeds, plus airflow noise."""
    blade_pass_hz = rng.uniform(140, 260)
    rolloff_exponent = rng.uniform(0.5, 0.9)
    rotors = np.zeros(sample_count)
    for _ in range(4):
        pitch_hz = blade_pass_hz * (
            rng.uniform(0.94, 1.06)
            + 0.02 * generate_random_modulation(rng, sample_count, rate_hz, 3)
        )
        rotors += synthesize_harmonics(
            rng, pitch_hz, rate_hz, lambda harmonic: harmonic**-rolloff_exponent
        )
    centre_hz = rng.uniform(2000, 4500)
    airflow_noise = apply_zero_phase_filter(
        rng.standard_normal(sample_count),
        rate_hz,
        lambda frequency_hz: compute_resonance_gain(frequency_hz, centre_hz, 4000),
    )
    return apply_fades(
        normalize_rms(rotors) + rng.uniform(0.3, 0.6) * normalize_rms(airflow_noise),
        rate_hz,
        0.02,
        0.02,
    )


def synthesize_horn(rng: Generator, sample_count: int, rate_hz: float) -> Signal:
    """A car horn: two steady harmonic tones about a third apart, through a resonance."""
    low_hz = rng.uniform(330, 460)
    resonance_hz = rng.uniform(1800, 3200)
    notes = np.zeros(sample_count)
    for note_hz in (low_hz, low_hz * rng.uniform(1.18, 1.27)):
        pitch_hz = note_hz * (1 + 0.002 * generate_random_modulation(rng, sample_count, rate_hz, 8))
        notes += synthesize_harmonics(rng, pitch_hz, rate_hz, lambda harmonic: harmonic**-0.7)
    excitation = normalize_rms(notes) + 0.05 * rng.standard_normal(sample_count)
    shaped = apply_zero_phase_filter(
        excitation,
        rate_hz,
        lambda frequency_hz: 0.3 + compute_resonance_gain(frequency_hz, resonance_hz, 1200),
    )
    return apply_fades(shaped, rate_hz, 0.01, 0.02)


def synthesize_siren(rng: Generator, sample_count: int, rate_hz: float) -> Signal:
    """A harmonic tone that sweeps up and down over about an octave."""
    cycles = rng.uniform(0.7, 3) * np.arange(sample_count) / rate_hz + rng.random()
    pitch_hz = rng.uniform(550, 750) * rng.uniform(1.6, 2.1) ** np.abs(2 * (cycles % 1) - 1)
    rolloff_exponent = rng.uniform(0.8, 1.4)
    sweep = synthesize_harmonics(
        rng, pitch_hz, rate_hz, lambda harmonic: harmonic**-rolloff_exponent
    )
    return apply_fades(sweep, rate_hz, 0.01, 0.02)


def synthesize_clap(rng: Generator, sample_count: int, rate_hz: float) -> Signal:
    """One decaying noise burst of at most 50 ms at the start, followed by zeros."""
    time_s = np.arange(min(sample_count, round(0.05 * rate_hz))) / rate_hz
    centre_hz = rng.uniform(900, 2800)
    noise_burst = apply_zero_phase_filter(
        rng.standard_normal(len(time_s)),
        rate_hz,
        lambda frequency_hz: compute_resonance_gain(frequency_hz, centre_hz, centre_hz),
    )
    envelope = np.exp(-time_s / rng.uniform(0.003, 0.008)) * np.minimum(1, time_s / 0.0003 + 0.1)
    return np.pad(noise_burst * envelope, (0, sample_count - len(time_s)))


def synthesize_claps(rng: Generator, sample_count: int, rate_hz: float) -> Signal:
    """A sequence of claps, three to six per second."""
    gap_s = rng.uniform(0.12, 0.28)
    return _concatenate_bursts(
        lambda: (
            rng.uniform(0.6, 1)
            * normalize_rms(synthesize_clap(rng, round(0.05 * rate_hz), rate_hz))
        ),
        lambda: gap_s * rng.uniform(0.85, 1.15),
        sample_count,
        rate_hz,
    )


def synthesize_tone(rng: Generator, sample_count: int, rate_hz: float) -> Signal:
    """A sinusoid between 400 and 2,000 Hz."""
    frequency_hz = min(rng.uniform(400, 2000), MAX_FREQUENCY_FRACTION * rate_hz)
    phase = 2 * np.pi * (frequency_hz * np.arange(sample_count) / rate_hz + rng.random())
    return apply_fades(np.sin(phase), rate_hz, 0.01, 0.01)


def synthesize_noise(rng: Generator, sample_count: int, rate_hz: float) -> Signal:
    """Stationary broadband noise, with a spectral slope between white and pink."""
    rolloff_exponent = rng.uniform(0, 0.5)
    shaped = apply_zero_phase_filter(
        rng.standard_normal(sample_count),
        rate_hz,
        lambda frequency_hz: (1 + frequency_hz / 200) ** -rolloff_exponent,
    )
    return apply_fades(shaped, rate_hz, 0.005, 0.005)


SOUNDS: dict[str, Synthesiser] = {
    "speech": synthesize_speech,
    "drone": synthesize_drone,
    "horn": synthesize_horn,
    "siren": synthesize_siren,
    "clap": synthesize_clap,
    "claps": synthesize_claps,
    "tone": synthesize_tone,
    "noise": synthesize_noise,
    "ship": SHIP,
    "boat": BOAT,
}


def synthesize_sound(
    kind: str, duration_s: float, rate_hz: float, seed: int | Generator = 0
) -> Signal:
    """Return the sound `kind` (a key of `SOUNDS`), of shape (samples,), with an RMS of 1."""
    if kind not in SOUNDS:
        raise InputError(f"unknown sound '{kind}'; {suggest_name(kind, SOUNDS)}")
    sample_count = max(1, round(duration_s * rate_hz))
    return normalize_rms(SOUNDS[kind](np.random.default_rng(seed), sample_count, rate_hz))
