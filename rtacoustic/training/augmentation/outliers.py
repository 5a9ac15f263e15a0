"""Synthetic out-of-distribution sounds for outlier exposure (Hendrycks et al., 2019).

A closed-set network assigns every input to one of its classes. Training on these outliers as well
bounds the classes' decision regions.
"""

from collections.abc import Callable

import numpy as np
from scipy import fft

from rtacoustic.dsp.jit import Floats, Ints
from rtacoustic.features.model_input import FeatureSet
from rtacoustic.progress import ProgressCallback
from rtacoustic.training.augmentation.augmenter import (
    add_noise_at_random_snr,
    generate_coloured_noise,
    generate_microphone_gains,
    generate_room_response,
)
from rtacoustic.training.feature_pool import map_in_processes

# Index 0 models ambient noise in a room or at sea.
OUTLIER_FAMILIES = (
    *("stationary noise", "modulated noise", "noise bursts", "tones", "tone bursts"),
    *("impulse train", "drifting noise", "pulsed noise", "mixture"),
)

_BANK_SIZE = 24
_WAVETABLE_SIZE = 2048
_REVERB_PROBABILITY = 0.3
_WHITE_NOISE_PROBABILITY = 0.4  # otherwise only augmented in-class rows would contain it


def compute_outlier_features(
    features: FeatureSet, family_indices: Ints, seed: int, progress: ProgressCallback
) -> Floats:
    """Return features (rows, features) of one outlier per index into `OUTLIER_FAMILIES`."""
    generator = OutlierGenerator(features.rate_hz, features.length, seed)
    rows = np.empty((len(family_indices), len(features.names)), np.float32)
    signals = map(generator.generate_window, family_indices.tolist())
    for row, values in enumerate(map_in_processes(features, signals, len(rows), len(rows))):
        progress("Generating outliers", row, len(rows))
        rows[row] = values
    return rows


class OutlierGenerator:
    """Generates outlier windows of `length` samples. Times are fractions of the window length."""

    def __init__(self, rate_hz: int, length: int, seed: int) -> None:
        self._rate_hz, self._length = rate_hz, length
        self._rng = rng = np.random.default_rng([seed, 1 << 32])
        self._times = np.linspace(0, 1, length, endpoint=False, dtype=np.float32)
        self._fft_size = fft.next_fast_len(length, real=True)
        self._noise_spectra = [
            fft.rfft(generate_coloured_noise(self._fft_size, rng)) for _ in range(_BANK_SIZE)
        ]
        self._filter_gains = [
            generate_microphone_gains(self._fft_size // 2 + 1, rng) for _ in range(_BANK_SIZE)
        ]
        room_responses = (
            generate_room_response(length // 2, rate_hz, rng) for _ in range(_BANK_SIZE // 3)
        )
        self._room_spectra = [fft.rfft(response, self._fft_size) for response in room_responses]
        self._generators: tuple[Callable[[], Floats], ...] = (
            self._generate_stationary_noise,
            lambda: self._add_reverb_and_noise(
                self._generate_noise() * self._generate_am_envelope()
            ),
            lambda: self._add_reverb_and_noise(
                self._generate_noise() * self._generate_burst_envelope()
            ),
            lambda: self._add_reverb_and_noise(
                self._generate_noisy_tone() * self._generate_am_envelope()
            ),
            lambda: self._add_reverb_and_noise(
                self._generate_noisy_tone() * self._generate_burst_envelope()
            ),
            self._generate_impulse_train,
            self._generate_drifting_noise,
            self._generate_pulsed_noise,
            self._generate_mixture,
        )

    def generate_window(self, family_index: int) -> Floats:
        """Return a new window, shape (length,), of `OUTLIER_FAMILIES[family_index]`."""
        samples, rng = self._generators[family_index](), self._rng
        if rng.random() < _WHITE_NOISE_PROBABILITY:
            return add_noise_at_random_snr(
                samples, rng.standard_normal(self._length, np.float32), rng
            )
        return samples

    def _draw_gain(self, low_db: float, high_db: float) -> float:
        return float(10 ** (self._rng.uniform(low_db, high_db) / 20))

    def _add_reverb_and_noise(self, samples: Floats) -> Floats:
        """Add a noise floor and, with probability `_REVERB_PROBABILITY`, reverberation."""
        if self._rng.random() < _REVERB_PROBABILITY:
            room_spectrum = self._room_spectra[self._rng.integers(len(self._room_spectra))]
            samples = self._apply_random_filter(fft.rfft(samples, self._fft_size) * room_spectrum)
        return samples + self._generate_noise() * float(np.abs(samples).max()) * self._draw_gain(
            -70, -30
        )

    def _generate_stationary_noise(self) -> Floats:
        return (
            self._generate_noise() + self._generate_mains_hum()
            if self._rng.random() < 0.25
            else self._generate_noise()
        )

    def _generate_noisy_tone(self) -> Floats:
        return self._generate_tone() + self._generate_noise() * self._draw_gain(-40, 0)

    def _generate_impulse_train(self) -> Floats:
        rng, impulses = self._rng, np.zeros(self._fft_size, np.float32)
        impulse_count = int(2 ** rng.uniform(2, 11))
        amplitudes = rng.normal(size=impulse_count) * rng.lognormal(
            0, rng.uniform(0, 1.2), impulse_count
        )
        impulses[rng.integers(self._length, size=impulse_count)] = amplitudes
        return self._apply_random_filter(
            fft.rfft(impulses)
        ) + self._generate_noise() * self._draw_gain(-30, 6)

    def _generate_drifting_noise(self) -> Floats:
        """Return noise with a slowly varying spectral envelope."""
        first, second = (
            self._generate_noise() * np.exp(self._generate_curve(5) * self._rng.uniform(0.05, 0.8))
            for _ in range(2)
        )
        return np.asarray(first + second * self._draw_gain(-20, 0), np.float32)

    def _generate_pulsed_noise(self) -> Floats:
        background = self._generate_noise() * self._draw_gain(
            -20, 0
        ) + self._generate_tone() * self._draw_gain(-30, 6)
        return np.asarray(
            self._generate_noise() * self._generate_pulse_envelope() + background, np.float32
        )

    def _generate_mixture(self) -> Floats:
        first, second = (self._generators[self._rng.integers(1, 5)]() for _ in range(2))
        first += second * float(first.std() / second.std()) * self._draw_gain(-20, 0)
        return first

    def _apply_random_filter(self, spectrum: Floats) -> Floats:
        for index in self._rng.integers(_BANK_SIZE, size=self._rng.integers(4)):
            spectrum = spectrum * self._filter_gains[index]
        samples: Floats = fft.irfft(spectrum, self._fft_size)[: self._length]
        samples /= np.sqrt(samples @ samples / len(samples)) + 1e-20
        return samples

    def _generate_noise(self) -> Floats:
        """Sum two stored noise spectra with a random complex gain, to avoid repetition."""
        first, second = (self._noise_spectra[i] for i in self._rng.integers(_BANK_SIZE, size=2))
        return self._apply_random_filter(first + second * complex(*self._rng.normal(size=2)))

    def _generate_harmonics(self, phase_cycles: Floats, harmonic_count: int) -> Floats:
        """Sample a wavetable with random harmonic amplitudes at `phase_cycles`."""
        rng, orders = self._rng, np.arange(1, min(max(harmonic_count, 1), _WAVETABLE_SIZE // 8) + 1)
        amplitudes = rng.normal(size=len(orders)) * orders ** -rng.uniform(0, 1.5)
        wavetable = fft.irfft(np.append(0, amplitudes), _WAVETABLE_SIZE)
        wavetable = (wavetable / wavetable.std()).astype(np.float32)
        samples: Floats = wavetable[
            (phase_cycles * _WAVETABLE_SIZE).astype(np.int64) % _WAVETABLE_SIZE
        ]
        return samples

    def _generate_mains_hum(self) -> Floats:
        frequency = int(self._rng.choice((50, 60))) / self._rate_hz
        phase_cycles = np.arange(self._length, dtype=np.float32) * np.float32(frequency)
        return self._generate_harmonics(phase_cycles, 7) * self._draw_gain(-30, 6)

    def _generate_tone(self) -> Floats:
        rng = self._rng
        min_frequency = min(45 / self._length, 0.02)  # cycles per sample
        frequencies = min_frequency * (0.15 / min_frequency) ** rng.random()
        frequencies = frequencies * np.exp(self._generate_curve(16) * 10 ** rng.uniform(-3, -0.6))
        phase_cycles = (np.cumsum(frequencies, dtype=np.float64) % 1).astype(np.float32)
        samples = self._generate_harmonics(phase_cycles, int(0.47 / frequencies.max()))
        return self._apply_random_filter(fft.rfft(samples, self._fft_size))

    def _generate_curve(self, max_knot_count: int) -> Floats:
        knots = self._rng.normal(size=round(2 * (max_knot_count / 2) ** self._rng.random()))
        return np.asarray(np.interp(self._times, np.linspace(0, 1, len(knots)), knots), np.float32)

    def _generate_am_envelope(self) -> Floats:
        """Return a random amplitude-modulation envelope, either smooth or periodic."""
        if self._rng.random() < 0.45:
            return self._generate_pulse_envelope()
        return np.asarray(
            np.exp(self._generate_curve(32) * self._rng.uniform(0.15, 1.5)), np.float32
        )

    def _generate_pulse_envelope(self) -> Floats:
        phase_cycles = self._times * 2 ** self._rng.uniform(0, 6.5) + self._rng.random()
        return np.asarray(
            np.exp((np.floor(phase_cycles) - phase_cycles) * self._rng.uniform(0.5, 8)), np.float32
        )

    def _generate_burst_envelope(self) -> Floats:
        rng, envelope = self._rng, np.full(self._length, 1e-4, np.float32)
        for _ in range(max(int(2 ** rng.uniform(-2, 4)), 1)):
            attack_time, decay_time = 10 ** rng.uniform(-3, -1), 10 ** rng.uniform(-2.3, -0.3)
            start = int(rng.uniform(0, 0.9) * self._length)
            elapsed = self._times[: min(int(8 * decay_time * self._length), self._length - start)]
            burst = np.minimum(elapsed / attack_time, 1) * np.exp(-elapsed / decay_time)
            burst *= np.clip(30 * (rng.uniform(0.2, 1) - elapsed), 0, 1)
            envelope[start : start + len(elapsed)] += rng.uniform(0.2, 1) * burst
        return envelope
