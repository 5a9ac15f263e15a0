"""Waveform augmentation: speed perturbation, reverberation, microphone response and noise."""

import math

import numpy as np
from scipy import fft

from rtacoustic.dsp.jit import Floats
from rtacoustic.features.model_input import compute_level_db

_BANK_SIZE = 64
_MAX_LOG_SPEED = 0.14
_SNR_RANGE_DB = (5.0, 42.0)
_RT60_RANGE_S = (0.15, 0.9)
_DRR_RANGE_DB = (-12.0, 9.0)
# Small perturbations are more probable than large ones, so that similar classes stay separable.
_BYPASS_PROBABILITY = 0.1
_REVERB_PROBABILITY = 0.55
_NOISE_PROBABILITY = 0.75
_TRUNCATION_PROBABILITY = 0.15
_RETAINED_FRACTION_RANGE = (0.45, 0.95)  # of the window length
_MAX_LEVEL_LOSS_DB = 10.0


class Augmenter:
    """Generates augmented copies of windows of `length` samples.

    Room responses, microphone gains and noises come from precomputed banks, so a copy costs two
    FFTs. With `alter_spectrum=False` only timing and noise vary, for targets such as range that
    depend on the exact spectral shape. The log speed ratio stays well below `pitch_step`, a log
    frequency ratio.
    """

    def __init__(
        self,
        rate_hz: int,
        length: int,
        seed: int,
        *,
        alter_spectrum: bool = True,
        pitch_step: float = math.inf,
    ) -> None:
        self.length = length
        self._alter_spectrum = alter_spectrum
        rng = np.random.default_rng(seed)
        rir_length = min(round(0.5 * rate_hz), length // 2)
        self._preroll_length = rir_length // 2
        self._fft_size = fft.next_fast_len(
            round(1.3 * length) + rir_length + self._preroll_length, real=True
        )
        # Resampling uses an inverse FFT of another size (shorter is faster); only fast sizes occur.
        steps = np.linspace(-1, 1, _BANK_SIZE)
        speeds = np.exp(min(_MAX_LOG_SPEED, pitch_step / 3) * steps * np.abs(steps) ** 0.5)
        self._inverse_fft_sizes = [
            _find_nearest_fast_size(round(self._fft_size / speed)) for speed in speeds
        ]
        bin_count = self._fft_size // 2 + 1
        self._microphone_gains = [
            generate_microphone_gains(bin_count, rng) for _ in range(_BANK_SIZE)
        ]
        self._room_spectra = [
            fft.rfft(generate_room_response(rir_length, rate_hz, rng), self._fft_size)
            for _ in range(_BANK_SIZE // 2)
        ]
        self._noises = [generate_coloured_noise(2 * length, rng) for _ in range(_BANK_SIZE // 6)]
        # Microphone self-noise is white, and masks more of a signal than low-frequency noise does.
        self._noises += [rng.standard_normal(2 * length, np.float32)] * (_BANK_SIZE // 10)

    def augment_window(self, samples: Floats, start: int, rng: np.random.Generator) -> Floats:
        """Return an augmented copy of the window of mono `samples` that begins near `start`."""
        needs_noise = rng.random() < _NOISE_PROBABILITY
        if len(samples) < self.length:
            window = self._augment_short_clip(samples, rng)
        else:
            start = self._jitter_start(samples, start, rng)
            preroll_length = min(start, self._preroll_length)
            segment = samples[start - preroll_length : start + round(1.2 * self.length)]
            if self._alter_spectrum and rng.random() < _TRUNCATION_PROBABILITY:
                segment, needs_noise = self._truncate_segment(segment, preroll_length, rng), True
            filtered, stretch_factor = self._filter_and_resample(segment, rng)
            segment_end = round(len(segment) * stretch_factor)
            window_start = max(
                min(round(preroll_length * stretch_factor), segment_end - self.length), 0
            )
            window = filtered[window_start : min(window_start + self.length, segment_end)]
        return self._add_background_noise(window, rng) if needs_noise else window

    def _jitter_start(self, samples: Floats, start: int, rng: np.random.Generator) -> int:
        """Shift `start` by up to a quarter window, unless the level would drop too far."""
        max_shift = self.length // 4
        shifted_start = start + int(rng.integers(-max_shift, max_shift + 1))
        shifted_start = min(max(shifted_start, 0), len(samples) - self.length)
        original_db, shifted_db = (
            compute_level_db(samples[offset : offset + self.length])
            for offset in (start, shifted_start)
        )
        return shifted_start if shifted_db > original_db - _MAX_LEVEL_LOSS_DB else start

    def _truncate_segment(
        self, segment: Floats, preroll_length: int, rng: np.random.Generator
    ) -> Floats:
        """Fade the signal in or out inside the window, to simulate a brief event in a stream."""
        retained_length = round(self.length * rng.uniform(*_RETAINED_FRACTION_RANGE))
        edge_index, slope_sign = (
            (preroll_length + retained_length, -1)
            if rng.random() < 0.5
            else (preroll_length + self.length - retained_length, 1)
        )
        fade_length = self.length * rng.uniform(0.005, 0.04)
        gains = np.clip(
            slope_sign * (np.arange(len(segment), dtype=np.float32) - edge_index) / fade_length
            + 0.5,
            0,
            1,
        )
        truncated: Floats = (segment - segment.mean()) * gains
        return (
            truncated
            if compute_level_db(truncated) > compute_level_db(segment) - _MAX_LEVEL_LOSS_DB / 2
            else segment
        )

    def _augment_short_clip(self, samples: Floats, rng: np.random.Generator) -> Floats:
        """Augment a clip shorter than a window; return it unpadded or at a random offset."""
        filtered, stretch_factor = self._filter_and_resample(samples, rng)
        clip_length = min(max(round(len(samples) * stretch_factor), 1), self.length)
        if rng.random() < 0.5:
            return filtered[:clip_length]
        pad_length = int(rng.integers(self.length - clip_length + 1))
        return np.pad(filtered, (pad_length, 0))[: self.length]

    def _filter_and_resample(
        self, segment: Floats, rng: np.random.Generator
    ) -> tuple[Floats, float]:
        """Return the filtered, resampled and padded `segment` and its time-stretch factor."""
        segment = segment - segment.mean()
        if not self._alter_spectrum or rng.random() < _BYPASS_PROBABILITY:
            return np.pad(segment, (0, self.length)), 1.0
        spectrum = fft.rfft(segment, self._fft_size)
        spectrum *= self._microphone_gains[rng.integers(len(self._microphone_gains))]
        if rng.random() < _REVERB_PROBABILITY:
            spectrum *= self._room_spectra[rng.integers(len(self._room_spectra))]
        inverse_fft_size = self._inverse_fft_sizes[rng.integers(len(self._inverse_fft_sizes))]
        return fft.irfft(spectrum, inverse_fft_size), inverse_fft_size / self._fft_size

    def _add_background_noise(self, window: Floats, rng: np.random.Generator) -> Floats:
        noise = self._noises[rng.integers(len(self._noises))][rng.integers(self.length) :]
        return add_noise_at_random_snr(window, noise[: len(window)], rng)


def add_noise_at_random_snr(samples: Floats, noise: Floats, rng: np.random.Generator) -> Floats:
    """Return `samples` plus unit-RMS `noise` scaled to an SNR drawn from `_SNR_RANGE_DB`."""
    return (
        samples
        + np.float32(float(samples.std()) * 10 ** (-rng.uniform(*_SNR_RANGE_DB) / 20)) * noise
    )


def _find_nearest_fast_size(size: int) -> int:
    candidates = (fft.prev_fast_len(size, real=True), fft.next_fast_len(size, real=True))
    return int(min(candidates, key=lambda fast_size: abs(fast_size - size)))


def generate_coloured_noise(length: int, rng: np.random.Generator) -> Floats:
    """Return stationary unit-RMS noise with a random spectral slope from white to brown."""
    spectrum = fft.rfft(rng.standard_normal(length, dtype=np.float32))
    corner_frequency = 10 ** rng.uniform(-3.3, -2)  # relative to Nyquist; flat below it
    spectrum *= np.linspace(corner_frequency, 1, len(spectrum), dtype=np.float32) ** -rng.uniform(
        0, 1
    )
    spectrum[0] = 0
    noise: Floats = fft.irfft(spectrum, length)
    noise /= noise.std()
    return noise


def generate_microphone_gains(bin_count: int, rng: np.random.Generator) -> Floats:
    """Return a random magnitude response (bin_count,): tilt, octave ripple, optional roll-offs."""
    octaves = np.log2(np.maximum(np.linspace(0, 1, bin_count), 2.0**-8))
    gain_db = rng.normal(0, 1.5) * octaves + np.interp(octaves, range(-8, 1), rng.normal(0, 3, 9))
    if rng.random() < 0.25:
        gain_db -= 12 * np.maximum(rng.uniform(-7, -4.5) - octaves, 0)
    if rng.random() < 0.25:
        gain_db -= rng.uniform(12, 60) * np.maximum(octaves - rng.uniform(-1.2, 0), 0)
    gain: Floats = (10 ** ((gain_db - gain_db.max()) / 20)).astype(np.float32)
    return gain


def generate_room_response(length: int, rate_hz: int, rng: np.random.Generator) -> Floats:
    """Return a synthetic RIR: a unit direct path, then exponentially decaying Gaussian noise.

    The RT60 and the direct-to-reverberant ratio (DRR) are random.
    """
    decay = 10 ** (-3 * np.arange(length) / (rate_hz * rng.uniform(*_RT60_RANGE_S)))
    response: Floats = (rng.standard_normal(length) * decay).astype(np.float32)
    response *= 10 ** (-rng.uniform(*_DRR_RANGE_DB) / 20) / np.linalg.norm(response)
    response[0] = 1
    return response
