"""Generalised cross-correlation with phase transform (GCC-PHAT) of every sensor pair.

The STFT coefficients are already PHAT-whitened and onset-weighted. This module subtracts the
diffuse field and adds a coherence weighting like the maximum-likelihood one of Knapp and Carter
(1976).
"""

import numpy as np

from rtacoustic.array.geometry import Geometry
from rtacoustic.dsp.fft import irfft_rows
from rtacoustic.dsp.jit import Complexes, Floats, Ints, kernel
from rtacoustic.dsp.lanes import LANES, splat, sqrt
from rtacoustic.dsp.phasors import (
    abs_squared,
    conj,
    get,
    get_phasors,
    make_phasors,
    put,
    real,
    reduce_sum,
    scale_by,
)
from rtacoustic.locate.frontend.stft import EPSILON, OnsetWeightedStft, StftFraming, to_lane_blocks
from rtacoustic.locate.parameters import GCC


class GccCorrelator:
    """Computes GCC-PHAT from STFT frames, pairing offset frames where TDOAs span STFT hops."""

    def __init__(self, framing: StftFraming, geometry: Geometry, *, aligned: bool = False) -> None:
        """`aligned` means that frames are already time-aligned, so need no frame offsets."""
        self._framing = framing
        rate_hz, pairs = framing.window.rate_hz, geometry.pairs
        lag_rate_hz = max(
            float(GCC.min_lags_per_period * framing.frequencies_hz.max()),
            GCC.min_lags_per_aperture / geometry.max_delay_s,
        )
        self._oversampling = 2 ** int(np.clip(np.ceil(np.log2(lag_rate_hz / rate_hz)), 0, 8))
        self.lag_step_s = 1 / (rate_hz * self._oversampling)
        max_delay_hops = geometry.spacings_m[*pairs.T] / geometry.speed_mps * rate_hz / framing.hop
        max_frame_offsets = (
            np.zeros(len(pairs), int) if aligned else np.ceil(max_delay_hops - 0.25).astype(int)
        )
        # Each row is (pair, first sensor, second sensor, the second's frame offset in hops).
        self.pair_rows = np.array(
            [
                (p, *pairs[p], k)
                for p, max_offset in enumerate(max_frame_offsets)
                for k in range(-max_offset, max_offset + 1)
            ]
        )
        _, first, second, frame_offsets = self.pair_rows.T
        block_count = len(framing.band_mask)
        diffuse_coherence = geometry.compute_diffuse_coherence(framing.frequencies_hz.ravel())[
            :, first, second
        ]
        self._diffuse_coherence = to_lane_blocks(diffuse_coherence * (frame_offsets == 0))
        fft_size = framing.n_fft * self._oversampling
        self._cross_spectra = np.zeros((len(self.pair_rows), fft_size // 2 + 1), np.complex64)
        self._segments = np.zeros((len(self.pair_rows), fft_size), np.float32)
        self._pair_count = len(pairs)
        # Favour low frequencies, which are less likely to lead the search to a wrong peak.
        knee_hz = framing.knee_hz * (1 / 2 if max_frame_offsets.any() else 1)
        self._frequency_weights = (knee_hz / (knee_hz + framing.frequencies_hz)).astype(np.float32)
        # The fraction of each bin's power that has the coherence of a diffuse field.
        self.diffuseness = np.zeros((block_count, LANES), np.float32)

    def update_cross_spectra(self, stft: OnsetWeightedStft, bin_mask: Floats) -> float:
        """Average the cross-spectra over frames; return their spectral centroid in Hz.

        `bin_mask` (blocks, frames, LANES) multiplies each time-frequency bin's weight.
        """
        return _compute_cross_spectra(
            stft.coefficients, stft.weights, bin_mask, stft.line_fractions, self.pair_rows,
            self._pair_count, self._diffuse_coherence, self._framing.frequencies_hz,
            self._frequency_weights, self._framing.first_bin, self._cross_spectra,
            self.diffuseness,
        )  # fmt: skip

    def compute_correlations(self, correlations: Floats) -> None:
        """Write the GCC of the current cross-spectra to `correlations` (pairs, lags).

        Lag 0 is in the middle, and lags are `lag_step_s` apart.
        """
        irfft_rows(self._cross_spectra, self._segments)
        _overlap_add_segments(
            self._segments, self.pair_rows, self._framing.hop * self._oversampling, correlations
        )


@kernel
def _compute_cross_spectra(
    coefficients: Complexes,
    weights: Floats,
    bin_mask: Floats,
    line_fractions: Floats,
    pair_rows: Ints,
    pair_count: int,
    diffuse_coherence: Floats,
    frequencies_hz: Floats,
    frequency_weights: Floats,
    first_bin: int,
    cross_spectra: Complexes,
    diffuseness: Floats,
) -> float:
    """Write each row's weighted cross-spectrum; return their spectral centroid in Hz.

    With G the normalised cross-spectrum, Γ the diffuse-field coherence, and d the least-squares fit
    of G by Γ clipped to [0, 1], the result is (G - d Γ) * gcc_weight. For one channel group,
    gcc_weight grows as 1 / (1 - MSC), with MSC the magnitude-squared coherence.

    Shapes:
        coefficients: (blocks, frames, sensors, LANES).
        weights: (groups, blocks, frames, LANES).
        diffuse_coherence: (blocks, rows, LANES), Γ.
        cross_spectra: (rows, FFT bins), output.
        diffuseness: (blocks, LANES), output, d.
    """
    group_count, block_count, frame_count, _ = weights.shape
    energy, frequency_moment = splat(EPSILON), splat(0)
    for b in range(block_count):
        column = first_bin + b * LANES
        weight_sum, weight2_sum = splat(1e-12), splat(EPSILON)
        for group in range(group_count):
            for t in range(frame_count):
                weight = get(weights, group, b, t) * get(bin_mask, b, t)
                weight_sum += weight / group_count
                weight2_sum += weight * weight / group_count
        msc, diffuse_projection, diffuse_norm = splat(0), splat(0), splat(1e-2)
        for row in range(pair_rows.shape[0]):
            first, second, frame_offset = pair_rows[row, 1], pair_rows[row, 2], pair_rows[row, 3]
            cross = make_phasors(0, 0)
            for t in range(max(0, -frame_offset), frame_count - max(0, frame_offset)):
                masked = scale_by(get_phasors(coefficients, b, t, first), get(bin_mask, b, t))
                cross += conj(masked) * get_phasors(coefficients, b, t + frame_offset, second)
            cross = scale_by(cross, 1.0 / weight_sum)
            put(cross, cross_spectra, row, column)
            msc += abs_squared(cross) / pair_count
            diffuse_projection += real(cross) * get(diffuse_coherence, b, row)
            diffuse_norm += get(diffuse_coherence, b, row) * get(diffuse_coherence, b, row)
        diffuse_fraction = max(1.0 - max(1.0 - diffuse_projection / diffuse_norm, 0.0), 0.0)
        put(diffuse_fraction, diffuseness, b)
        msc_bias = weight2_sum / (weight_sum * weight_sum)
        unbiased_msc = max(msc - msc_bias * (pair_rows.shape[0] / pair_count), 0.0) / (
            max(1.0 - msc_bias, 0.85)
        )
        gcc_weight = sqrt(weight_sum) * get(frequency_weights, b)
        # With per-channel weights, coherence is never high enough to indicate a tone.
        if group_count == 1:
            gcc_weight *= sqrt(weight_sum) / (max(1.0 - unbiased_msc, 0.0) + GCC.min_incoherence)
        # Do not subtract the diffuse field from a coherent tone.
        diffuse_fraction *= (
            unbiased_msc * (splat(0) < get(line_fractions, b * LANES))
        ) < GCC.min_tone_coherence
        for row in range(pair_rows.shape[0]):
            cross = get_phasors(cross_spectra, row, column) - make_phasors(
                diffuse_fraction * get(diffuse_coherence, b, row), 0
            )
            cross = scale_by(cross, gcc_weight)
            put(cross, cross_spectra, row, column)
            energy += abs_squared(cross)
            frequency_moment += abs_squared(cross) * get(frequencies_hz, b)
    return float(reduce_sum(frequency_moment) / reduce_sum(energy))


@kernel
def _overlap_add_segments(
    segments: Floats, pair_rows: Ints, hop: int, correlations: Floats
) -> None:
    """Overlap-add each row's circular correlation into its pair's row of `correlations`.

    `segments` is (rows, FFT size). Each is centred on its frame offset times `hop`, in lags.
    """
    pair_count, lag_count = correlations.shape
    zero_index, fft_size = lag_count // 2, segments.shape[1]
    for pair in range(pair_count):
        for lag in range(lag_count):
            correlations[pair, lag] = 0
    for row in range(pair_rows.shape[0]):
        pair, centre_index = pair_rows[row, 0], zero_index + pair_rows[row, 3] * hop
        for lag in range(max(0, centre_index - hop), min(lag_count, centre_index + hop)):
            correlations[pair, lag] += segments[row, (lag - centre_index) & (fft_size - 1)]
