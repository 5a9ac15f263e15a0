"""Sensor noise: spatially white or diffuse."""

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike
from scipy import fft

from rtacoustic.simulate.propagation import Samples
from rtacoustic.simulate.shaping import compute_rms

_COHERENCE_BAND_COUNT = 1024


def add_noise(samples: Samples, snr_db: float, seed: int | Generator = 0) -> Samples:
    """Add white noise, independent on each channel, `snr_db` below the RMS of `samples`."""
    white_noise = np.random.default_rng(seed).standard_normal(samples.shape, np.float32)
    return (samples + white_noise * (compute_rms(samples) * 10 ** (-snr_db / 20))).astype(
        np.float32
    )


def generate_diffuse_noise(
    sample_count: int,
    rate_hz: float,
    sensors_m: ArrayLike,
    sound_speed_mps: float = 343.0,
    seed: int | Generator = 0,
) -> Samples:
    """Return spherically isotropic white noise (sample_count, sensors) with an RMS of 1.

    Independent noise is mixed, per band, by the square root of the sinc spatial coherence matrix.
    """
    sensors = np.asarray(sensors_m, float)
    spacing_s = np.linalg.norm(sensors[:, None] - sensors, axis=-1) / sound_speed_mps
    white_noise = np.random.default_rng(seed).standard_normal(
        (sample_count, len(sensors)), np.float32
    )
    bands = np.array_split(spectra := fft.rfft(white_noise, axis=0), _COHERENCE_BAND_COUNT)
    first_bin = 0
    for bins in bands:
        frequency_hz = (first_bin + len(bins) / 2) * rate_hz / sample_count
        eigenvalues, eigenvectors = np.linalg.eigh(np.sinc(2 * frequency_hz * spacing_s))
        bins[:] = bins @ (eigenvectors * np.sqrt(np.maximum(eigenvalues, 0)) @ eigenvectors.T)
        first_bin += len(bins)
    return np.asarray(fft.irfft(spectra, sample_count, axis=0), np.float32)
