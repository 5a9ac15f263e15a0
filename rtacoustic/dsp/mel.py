"""Mel filter bank and cepstra, for one SIMD vector of frames at a time."""

import numpy as np

from rtacoustic.dsp.jit import Doubles, Floats, Ints, kernel
from rtacoustic.dsp.lanes import load, log, splat, store

POWER_FLOOR = 1e-10  # as in librosa's power_to_db
_BREAK_HZ, _BREAK_MEL, _LOG_STEP = 1000.0, 15.0, np.log(6.4) / 27


def compute_slaney_edges_hz(rate_hz: float, n_mels: int) -> Doubles:
    """Return the n_mels + 2 band edges of Slaney's scale: linear below 1 kHz, then log."""
    nyquist_hz = rate_hz / 2
    linear_mel = nyquist_hz / _BREAK_HZ * _BREAK_MEL
    nyquist_mel = (
        linear_mel
        if nyquist_hz < _BREAK_HZ
        else _BREAK_MEL + np.log(nyquist_hz / _BREAK_HZ) / _LOG_STEP
    )
    mels = np.linspace(0, nyquist_mel, n_mels + 2)
    log_region_hz = _BREAK_HZ * np.exp(_LOG_STEP * (mels - _BREAK_MEL))
    return np.where(mels < _BREAK_MEL, mels / _BREAK_MEL * _BREAK_HZ, log_region_hz)


def build_triangular_filters(edges_hz: Doubles, bins_hz: Doubles) -> tuple[Ints, Floats]:
    """Build a sparse bank of unit-area triangular filters.

    Returns each band's first and end (exclusive) bin, (bands, 2), and the concatenated weights.
    """
    bin_ranges, weights = [], []
    for low_hz, centre_hz, high_hz in zip(edges_hz, edges_hz[1:], edges_hz[2:], strict=False):
        first_bin, end_bin = np.searchsorted(bins_hz, (low_hz, high_hz))
        bin_ranges.append((first_bin, end_bin))
        weights.append(
            np.interp(
                bins_hz[first_bin:end_bin],
                (low_hz, centre_hz, high_hz),
                (0, 2 / (high_hz - low_hz), 0),
            )
        )
    return np.array(bin_ranges, np.int64), np.concatenate(weights).astype(np.float32)


def build_dct_matrix(n_mfcc: int, n_mels: int) -> Floats:
    """Return the first `n_mfcc` rows of the orthonormal DCT-II matrix, (n_mfcc, n_mels)."""
    order, band = np.arange(n_mfcc)[:, None], np.arange(n_mels)
    scale = np.sqrt(np.where(order == 0, 1, 2) / n_mels)
    matrix: Floats = (scale * np.cos(np.pi * order * (band + 0.5) / n_mels)).astype(np.float32)
    return matrix


@kernel
def compute_band_energies(
    power: Floats, bin_ranges: Ints, weights: Floats, energies: Floats
) -> None:
    """Fill `energies` (bands, LANES) from `power` (bins, LANES)."""
    weight_index = np.uint64(0)
    for band in range(bin_ranges.shape[0]):
        energy = splat(0.0)
        for k in range(bin_ranges[band, 0], bin_ranges[band, 1]):
            energy += weights[weight_index] * load(power, k)
            weight_index += np.uint64(1)
        store(energies, band, energy)


@kernel
def compute_cepstra(energies: Floats, dct: Floats, coefficients: Floats) -> None:
    """Fill the first rows of `coefficients` with the DCT of the energies in decibels."""
    for order in range(dct.shape[0]):
        store(coefficients, order, splat(0.0))
    for band in range(dct.shape[1]):
        level_db = 4.342944819032518 * log(max(load(energies, band), POWER_FLOOR))
        for order in range(dct.shape[0]):
            store(coefficients, order, load(coefficients, order) + dct[order, band] * level_db)
