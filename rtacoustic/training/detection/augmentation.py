"""Augmentation and outlier exposure on pooled SNR in dB, of shape (rows, pools, bands)."""

import numpy as np

from rtacoustic.dsp.jit import Floats, Ints
from rtacoustic.features.frame_context import FrameLayout, SnrFrames, SnrSpectrogram
from rtacoustic.neural.arrays import Array, iter_blocks

_MAX_BAND_SHIFT = 1.0
_MAX_LOG_SNR_SCALE = 0.3
_MAX_ATTENUATION_FRACTION = 0.5  # of the row's peak SNR in dB
_MAX_INTERFERER_FRACTION = 0.7  # of the same peak
_MIXED_FRACTION = 0.5  # of the rows that are not attenuated; an attenuated row is always mixed
_MIN_OUTLIER_SHIFT_FRACTION = 0.15  # of the band count
_NOISE_FRAME_COUNT, _MAX_NOISE_SAMPLE_COUNT = 1 << 14, 1 << 24


def _draw_uniform(rng: np.random.Generator, low: float, high: float, row_count: int) -> Array:
    return rng.uniform(low, high, (row_count, 1, 1)).astype(np.float32)


def simulate_noise(layout: FrameLayout, rng: np.random.Generator) -> SnrFrames:
    """Return the SNR (frames, 1, bands) of stationary Gaussian noise, of whatever spectrum."""
    spectrogram = SnrSpectrogram(layout, 1)
    frame_count = min(_NOISE_FRAME_COUNT, _MAX_NOISE_SAMPLE_COUNT // layout.hop)
    parts = []
    for block in iter_blocks(frame_count, max((1 << 18) // layout.frame_length, 1)):
        sample_count = (block.stop - block.start - 1) * layout.hop + layout.frame_length
        samples = rng.standard_normal((1, sample_count), np.float32)
        parts.append(spectrogram.process_samples(samples, is_last=block.stop == frame_count))
    return np.concatenate(parts)


def vary_rows(
    pooled_db: Array, interferers_db: Array, noise_db: Array, rng: np.random.Generator
) -> Floats:
    """Shift each row in frequency, change its SNR, and mix in its row of `interferers_db`.

    `noise_db` restores the stationary noise that an attenuation removes.
    """
    count = len(pooled_db)
    shift = _draw_uniform(rng, -_MAX_BAND_SHIFT, _MAX_BAND_SHIFT, count)
    padded_db = np.pad(pooled_db, ((0, 0), (0, 0), (1, 1)), mode="edge")
    neighbours_db = np.where(shift > 0, padded_db[:, :, :-2], padded_db[:, :, 2:])
    varied_db = pooled_db + np.abs(shift) * (neighbours_db - pooled_db)
    varied_db *= np.exp(_MAX_LOG_SNR_SCALE * _draw_uniform(rng, -1, 1, count))
    peak_db = varied_db.max(axis=(1, 2), keepdims=True)
    # A fainter call loses its weak parts, and another sound masks it where that is stronger.
    attenuation_db = peak_db * _MAX_ATTENUATION_FRACTION * _draw_uniform(rng, -1, 1, count).clip(0)
    max_interferer_db = _MAX_INTERFERER_FRACTION * (peak_db - attenuation_db)
    gain = max_interferer_db / (interferers_db.max(axis=(1, 2), keepdims=True) + 1e-3)
    is_mixed = (attenuation_db > 0) | (_draw_uniform(rng, 0, 1, count) < _MIXED_FRACTION)
    varied_db = np.maximum(varied_db - attenuation_db, np.minimum(noise_db, varied_db))
    mixed_db: Floats = np.maximum(varied_db, gain.clip(0, 1) * is_mixed * interferers_db)
    return mixed_db


def generate_outliers(
    calls_db: Array, noise_db: Array, context_edges: Ints, rng: np.random.Generator
) -> Floats:
    """Return one sound that is not a call for each row of `calls_db`.

    Without them, a network that saw only quiet background takes any sound for a call. A third are
    the calls at distant frequencies; the rest are bursts of random spectrum, sweep and decay.
    """
    count, _, band_count = calls_db.shape
    bands = np.arange(band_count)
    shifts = band_count * _draw_uniform(
        rng, _MIN_OUTLIER_SHIFT_FRACTION, 1 - _MIN_OUTLIER_SHIFT_FRACTION, count
    )
    shifted_db = np.take_along_axis(calls_db, (bands + shifts.astype(int)) % band_count, axis=2)

    def draw_log_uniform(low: float, high: float) -> Array:
        values: Array = np.exp(_draw_uniform(rng, np.log(low), np.log(high), count))
        return values

    span = context_edges[-1] - context_edges[0]
    onsets, offsets = -draw_log_uniform(1, 2 * span), draw_log_uniform(1, 2 * span)
    starts, ends = context_edges[:-1, None], context_edges[1:, None]
    envelopes = (np.minimum(ends, offsets) - np.maximum(starts, onsets)).clip(0) / (ends - starts)
    progress = (((starts + ends) / 2 - onsets) / (offsets - onsets)).clip(0, 1)
    envelopes *= 1 - _draw_uniform(rng, -1, 1, count).clip(0) * progress
    centres = _draw_uniform(rng, 0, band_count, count)
    centres = centres + (progress - 0.5) * band_count * _draw_uniform(rng, -0.8, 0.8, count) ** 3
    spectra = np.maximum(1 - ((bands - centres) / draw_log_uniform(1, 3 * band_count)) ** 2, 0)
    spectra *= 1 - _draw_uniform(rng, -1, 1, count).clip(0) * rng.random((count, 1, band_count))
    peaks_db = calls_db.max(axis=(1, 2), keepdims=True) * draw_log_uniform(0.4, 2)
    bursts_db = np.maximum(peaks_db * spectra * envelopes, noise_db)
    is_shifted = _draw_uniform(rng, 0, 3, count) < 1
    return np.where(is_shifted, shifted_db, bursts_db).astype(np.float32)
