"""Differential Doppler compensation for a source that moves within a distributed array.

Its TDOAs drift by many periods within one window. A drift rotates a pair's cross-spectrum from
frame to frame, independently of the delay itself. The drift rates are therefore estimated first,
and each channel is then resampled as if the source had stayed at its mid-window position.
"""

import numpy as np
from scipy import fft

from rtacoustic.dsp.jit import Complexes, Floats, Ints, kernel
from rtacoustic.dsp.lanes import LANES, splat
from rtacoustic.dsp.phasors import (
    abs_squared,
    conj,
    get,
    get_phasors,
    imag,
    put,
    real,
    reduce_sum,
    unit_phasor,
)
from rtacoustic.locate.frontend.stft import OnsetWeightedStft, StftFraming
from rtacoustic.locate.parameters import DRIFT
from rtacoustic.locate.tdoa.peak_picking import maximize_pair_sum

_OVERSAMPLING = 4  # sufficient for linear interpolation


class DelayDriftCompensator:
    """Estimates and removes the drift rate of each sensor's arrival time."""

    def __init__(self, framing: StftFraming, pair_rows: Ints, channels: Ints) -> None:
        """`pair_rows` is `GccCorrelator.pair_rows`."""
        self._framing, self._pair_rows, self._channels = framing, pair_rows, channels
        rate_hz, length, _ = framing.window
        self._drift_step = rate_hz / length / float(framing.frequencies_hz.max())
        # Twice the measured range, because `maximize_pair_sum` moves both sensors of a pair.
        self._coherences = np.zeros((pair_rows[-1, 0] + 1, 4 * DRIFT.step_count + 1), np.float32)
        self._null_variance = 0.0  # of the sum of the coherences
        self._zero_drifts = np.zeros((1, len(channels)), np.int64)
        self.drift_rates = np.zeros(len(channels))  # in s/s, with zero mean

    def estimate_drift(self, stft: OnsetWeightedStft, *, is_contiguous: bool) -> None:
        """Set `drift_rates` for the current window of `stft`; all 0 without significant motion."""
        framing, coherences = self._framing, self._coherences
        coherences *= DRIFT.forgetting_factor * is_contiguous
        step_s = self._drift_step * framing.hop / framing.window.rate_hz
        self._null_variance *= (DRIFT.forgetting_factor * is_contiguous) ** 2
        self._null_variance += _accumulate_drift_coherence(
            stft.coefficients, self._pair_rows, framing.frequencies_hz, step_s, coherences
        )
        (drift_steps,), (best_coherence,) = maximize_pair_sum(
            coherences, self._zero_drifts, DRIFT.step_count
        )
        is_moving = (
            best_coherence - coherences[:, 2 * DRIFT.step_count].sum()
            > DRIFT.min_motion_z * self._null_variance**0.5
        )
        self.drift_rates = (drift_steps - drift_steps.mean()) * self._drift_step * is_moving

    def compensate_drift(self, buffer: Floats, offset: int) -> tuple[Floats, int]:
        """Return a buffer and the offset in it of this window, resampled to remove the drift."""
        if not self.drift_rates.any():
            return buffer, offset
        length = self._framing.window.length
        compensated, sample_indices = np.zeros((len(buffer), length), np.float32), np.arange(length)
        spectra = fft.rfft(buffer[self._channels, offset : offset + length])
        upsampled = fft.irfft(spectra, _OVERSAMPLING * length) * _OVERSAMPLING
        upsampled_indices = np.arange(upsampled.shape[1]) / _OVERSAMPLING
        for channel, samples, drift_rate in zip(
            self._channels, upsampled, self.drift_rates, strict=True
        ):
            compensated[channel] = np.interp(
                sample_indices + drift_rate * (sample_indices - length / 2),
                upsampled_indices,
                samples,
            )
        return compensated, 0


@kernel
def _accumulate_drift_coherence(
    coefficients: Complexes,
    pair_rows: Ints,
    frequencies_hz: Floats,
    step_s: float,
    coherences: Floats,
) -> float:
    """Add each pair's inter-frame coherence for each candidate drift to `coherences`.

    Candidate k de-rotates the cross-spectrum by a delay of k * `step_s` per frame. The sum is
    evaluated from the cross-spectrum's autocorrelation over frame lags, which all candidates have
    in common. `coefficients` is (blocks, frames, sensors, LANES), and `coherences` is (pairs,
    candidates) with zero drift in the middle. Returns the variance of its sum over pairs for noise.
    """
    block_count, frame_count, _, _ = coefficients.shape
    zero_index = coherences.shape[1] // 2
    cross_spectrum, rotations = (
        np.empty((frame_count, LANES), np.complex64),
        np.empty((frame_count, LANES), np.complex64),
    )
    autocorrelations = np.zeros((coherences.shape[0], frame_count, LANES), np.complex64)
    null_variance = splat(0)
    for b in range(block_count):
        for row in range(pair_rows.shape[0]):
            pair, first, second, frame_offset = (
                pair_rows[row, 0],
                pair_rows[row, 1],
                pair_rows[row, 2],
                pair_rows[row, 3],
            )
            low, high = max(0, -frame_offset), frame_count - max(0, frame_offset)
            for t in range(low, high):
                second_coefficient = get_phasors(coefficients, b, t + frame_offset, second)
                put(
                    conj(get_phasors(coefficients, b, t, first)) * second_coefficient,
                    cross_spectrum,
                    t,
                )
            # Skip lag 1: adjacent frames overlap, so even noise is coherent between them.
            for frame_lag in range(2, high - low):
                autocorrelation = get_phasors(autocorrelations, pair, frame_lag)
                for t in range(low, high - frame_lag):
                    autocorrelation += conj(get_phasors(cross_spectrum, t)) * get_phasors(
                        cross_spectrum, t + frame_lag
                    )
                put(autocorrelation, autocorrelations, pair, frame_lag)
        for step in range(DRIFT.step_count + 1):
            frame_rotation = rotation = unit_phasor(get(frequencies_hz, b) * (step * step_s))
            for frame_lag in range(2, frame_count):
                rotation = rotation * frame_rotation
                put(rotation, rotations, frame_lag)
            for pair in range(coherences.shape[0]):
                cosine_sum, sine_sum = splat(0), splat(0)
                for frame_lag in range(2, frame_count):
                    autocorrelation, rotation = (
                        get_phasors(autocorrelations, pair, frame_lag),
                        get_phasors(rotations, frame_lag),
                    )
                    cosine_sum, sine_sum = (
                        cosine_sum + real(autocorrelation) * real(rotation),
                        sine_sum + imag(autocorrelation) * imag(rotation),
                    )
                coherences[pair, zero_index + step] += reduce_sum(cosine_sum - sine_sum)
                if step:
                    coherences[pair, zero_index - step] += reduce_sum(cosine_sum + sine_sum)
        for pair in range(autocorrelations.shape[0]):
            for frame_lag in range(2, frame_count):
                null_variance += abs_squared(get_phasors(autocorrelations, pair, frame_lag)) / 2
        autocorrelations[:] = 0
    return float(reduce_sum(null_variance))
