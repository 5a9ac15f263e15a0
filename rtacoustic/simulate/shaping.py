"""Signal-generation primitives for the synthetic sounds."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from scipy import fft

Signal = NDArray[np.float64]

# Synthesis stays below this fraction of the sample rate, so that a Doppler shift cannot alias.
MAX_FREQUENCY_FRACTION = 0.46
_WAVETABLE_SIZE = 8192


def apply_zero_phase_filter(
    signal: Signal, rate_hz: float, gain: Callable[[Signal], Signal]
) -> Signal:
    """Filter `signal` (samples,) by FFT; `gain` maps frequency in Hz to amplitude."""
    fft_size = fft.next_fast_len(len(signal), real=True)
    spectrum = fft.rfft(signal, fft_size) * gain(fft.rfftfreq(fft_size, 1 / rate_hz))
    return np.asarray(fft.irfft(spectrum, fft_size)[: len(signal)])


def compute_resonance_gain(frequency_hz: Signal, centre_hz: float, bandwidth_hz: float) -> Signal:
    """Return a resonance's magnitude response: 1 at `centre_hz`, -3 dB at ±`bandwidth_hz` / 2."""
    return np.asarray(1 / np.sqrt(1 + (2 * (frequency_hz - centre_hz) / bandwidth_hz) ** 2))


def generate_random_modulation(
    rng: np.random.Generator, sample_count: int, rate_hz: float, knot_rate_hz: float
) -> Signal:
    """Return a random piecewise-linear curve in [-1, 1], with `knot_rate_hz` knots per second."""
    position = np.arange(sample_count) * (knot_rate_hz / rate_hz)
    knots = rng.uniform(-1, 1, int(sample_count * knot_rate_hz / rate_hz) + 2)
    return np.asarray(np.interp(position, np.arange(len(knots)), knots))


def synthesize_harmonics(
    rng: np.random.Generator, pitch_hz: Signal, rate_hz: float, gain: Callable[[Signal], Signal]
) -> Signal:
    """Synthesise a band-limited harmonic tone from a wavetable.

    `pitch_hz` (samples,) is the fundamental frequency. `gain` maps a harmonic number (1 is the
    fundamental) to its amplitude.
    """
    harmonic_count = int(
        np.clip(MAX_FREQUENCY_FRACTION * rate_hz / pitch_hz.max(), 1, _WAVETABLE_SIZE // 32)
    )
    spectrum = np.zeros(_WAVETABLE_SIZE // 2 + 1, complex)
    phases = np.exp(2j * np.pi * rng.random(harmonic_count))
    spectrum[1 : harmonic_count + 1] = gain(np.arange(1.0, harmonic_count + 1)) * phases
    wavetable = fft.irfft(spectrum)
    position = (np.cumsum(pitch_hz) / rate_hz % 1) * _WAVETABLE_SIZE
    return np.asarray(
        np.interp(position, np.arange(_WAVETABLE_SIZE + 1), np.append(wavetable, wavetable[0]))
    )


def apply_fades(signal: Signal, rate_hz: float, attack_s: float, release_s: float) -> Signal:
    """Apply a linear fade-in of `attack_s` and a linear fade-out of `release_s`."""
    time_s = (np.arange(len(signal)) + 0.5) / rate_hz
    return signal * np.minimum(1, np.minimum(time_s / attack_s, time_s[::-1] / release_s))


def compute_rms(signal: NDArray[np.floating]) -> float:
    """Return the root mean square over all samples and channels."""
    return float(np.sqrt(np.mean(np.square(signal), dtype=np.float64))) if signal.size else 0.0


def normalize_rms(signal: Signal) -> Signal:
    """Scale to an RMS of 1. An all-zero signal is unchanged."""
    return signal / (compute_rms(signal) or 1.0)
