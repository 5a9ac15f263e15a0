"""TDOA estimation by generalised cross-correlation (GCC; Knapp and Carter, 1976)."""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from rtacoustic.dsp.fft import irfft_rows, rfft_rows
from rtacoustic.dsp.frames import (
    INVALID_SAMPLES_MESSAGE,
    convert_to_block,
    deinterleave_block,
    make_hann_window,
)
from rtacoustic.dsp.jit import Complexes, Doubles, Floats, kernel
from rtacoustic.errors import InputError, suggest_name

WEIGHTINGS = ("phat", "scot", "roth", "plain")
PHAT, SCOT, ROTH, PLAIN = range(4)
_MIN_SAMPLE_COUNT = 8
_MIN_FRAME_LENGTH = 512
_FRAME_TO_LAG_RATIO = 8  # frame length over maximum lag, so that delayed frames mostly overlap
_DIVISOR_FLOOR = 1e-3  # relative to the mean divisor; avoids amplifying leakage in weak bins
_ROLLOFF_FRACTION = 0.2
_BATCH_FRAME_COUNT = 8

_get_taper = lru_cache(maxsize=8)(make_hann_window)


def time_delays(
    samples: ArrayLike,
    sample_rate: float,
    max_delay_s: float | None = None,
    weighting: str = "phat",
) -> Doubles:
    """Return the TDOA in seconds of each channel pair in `samples` (samples, channels).

    The pairs are ordered (1, 2), (1, 3) ... (2, 3) ..., and a delay is the arrival time at the
    second channel minus that at the first. It lies within ±`max_delay_s`, by default a quarter of
    the signal's duration. A pair with a silent channel gives 0. `weighting` is one of WEIGHTINGS.
    """
    block = convert_to_block(samples)
    sample_count, channel_count = block.shape
    if weighting not in WEIGHTINGS:
        raise InputError(f"unknown weighting '{weighting}'; {suggest_name(weighting, WEIGHTINGS)}")
    if channel_count < 2 or sample_count < max(channel_count, _MIN_SAMPLE_COUNT):
        raise InputError(
            f"samples has the shape {block.shape}; expected (samples, channels), "
            f"with at least 2 channels, at least {_MIN_SAMPLE_COUNT} samples, "
            "and no more channels than samples"
        )
    if not 0 < sample_rate < math.inf or (max_delay_s is not None and not max_delay_s > 0):
        raise InputError(f"sample_rate ({sample_rate}) and max_delay_s ({max_delay_s}) must be > 0")
    max_lag = (
        sample_count / 4
        if max_delay_s is None
        else min(max_delay_s * sample_rate, sample_count - 1.0)
    )
    min_n_fft = min(
        max(_FRAME_TO_LAG_RATIO * max_lag, _MIN_FRAME_LENGTH), sample_count + max_lag + 2
    )
    n_fft = 1 << math.ceil(math.log2(min_n_fft))
    lags = np.empty(channel_count * (channel_count - 1) // 2)
    if _estimate_lags(
        block,
        _get_taper(min(n_fft, sample_count)),
        n_fft,
        max_lag,
        WEIGHTINGS.index(weighting),
        lags,
    ):
        raise InputError(INVALID_SAMPLES_MESSAGE)
    lags /= sample_rate
    return lags


@kernel
def _estimate_lags(
    block: Floats, taper: Floats, n_fft: int, max_lag: float, weighting: int, lags: Doubles
) -> int:
    """Fill `lags` (pairs,), in samples. Returns the number of invalid samples."""
    channel_count, bin_count = block.shape[1], n_fft // 2 + 1
    cross_spectra = np.zeros((lags.shape[0], bin_count), np.complex64)
    power = np.zeros((channel_count, bin_count), np.float32)
    invalid_count = _accumulate_spectra(block, taper, n_fft, cross_spectra, power)
    pair = 0
    for first in range(channel_count):
        for second in range(first + 1, channel_count):
            _apply_weighting(cross_spectra[pair], power[first], power[second], weighting)
            pair += 1
    correlations = np.empty((lags.shape[0], n_fft), np.float32)
    irfft_rows(cross_spectra, correlations)
    max_integer_lag = min(math.ceil(max_lag), n_fft // 2 - 1)
    for pair in range(lags.shape[0]):
        correlation, peak_lag = correlations[pair], 0
        for lag in range(-max_integer_lag, max_integer_lag + 1):
            peak_lag = lag if correlation[lag] > correlation[peak_lag] else peak_lag
        lags[pair] = min(
            max(peak_lag + _interpolate_peak(correlation, peak_lag), -max_lag), max_lag
        )
    return invalid_count


@kernel
def _accumulate_spectra(
    block: Floats, taper: Floats, n_fft: int, cross_spectra: Complexes, power: Floats
) -> int:
    """Accumulate `cross_spectra` (pairs, bins) and `power` (channels, bins) by Welch's method.

    Frames overlap by at least 50% and cover the whole block. Returns the number of invalid samples.
    """
    sample_count, channel_count, length, bin_count = (
        block.shape[0],
        block.shape[1],
        taper.shape[0],
        power.shape[1],
    )
    hop_count = (2 * (sample_count - length) + length - 1) // length
    frames = np.zeros((_BATCH_FRAME_COUNT * channel_count, n_fft), np.float32)
    spectra = np.empty((_BATCH_FRAME_COUNT * channel_count, bin_count), np.complex64)
    channel_indices, invalid_count = np.empty(channel_count, np.int64), 0
    for channel in range(channel_count):
        channel_indices[channel] = channel
    for first_frame in range(0, hop_count + 1, _BATCH_FRAME_COUNT):
        batch_size = min(_BATCH_FRAME_COUNT, hop_count + 1 - first_frame)
        for index in range(batch_size):
            start = (first_frame + index) * (sample_count - length) // max(hop_count, 1)
            rows = frames[index * channel_count : (index + 1) * channel_count]
            invalid_count += deinterleave_block(
                block[start : start + length], channel_indices, 1e10, rows, 0 * start
            )
        for row in range(batch_size * channel_count):
            frame, sample_sum, first_sample = frames[row], np.float32(0), frames[row, 0]
            for k in range(length):
                sample_sum += frame[k] - first_sample  # exactly 0 for DC
            mean = first_sample + sample_sum / np.float32(length)
            for k in range(length):
                frame[k] = (frame[k] - mean) * taper[k]
        rfft_rows(frames[: batch_size * channel_count], spectra[: batch_size * channel_count])
        for index in range(batch_size):
            pair = 0
            for first in range(channel_count):
                a, auto_power = spectra[index * channel_count + first], power[first]
                for k in range(bin_count):
                    auto_power[k] += a[k].real * a[k].real + a[k].imag * a[k].imag
                for second in range(first + 1, channel_count):
                    b, cross_sum = spectra[index * channel_count + second], cross_spectra[pair]
                    for k in range(bin_count):
                        cross_sum[k] += a[k].conjugate() * b[k]
                    pair += 1
    return invalid_count


@kernel
def _apply_weighting(
    cross_spectrum: Complexes, power_a: Floats, power_b: Floats, weighting: int
) -> None:
    """Apply the GCC `weighting` in place to one pair's `cross_spectrum` (bins,)."""
    bin_count = cross_spectrum.shape[0]
    divisors, divisor_sum = np.empty(bin_count), 1e-300
    for k in range(bin_count):
        if weighting == PHAT:
            divisors[k] = math.sqrt(
                np.float64(cross_spectrum[k].real) ** 2 + np.float64(cross_spectrum[k].imag) ** 2
            )
        elif weighting == SCOT:
            divisors[k] = math.sqrt(np.float64(power_a[k]) * power_b[k])
        else:
            divisors[k] = power_a[k] if weighting == ROTH else 1.0
        divisor_sum += divisors[k]
    floor = max(_DIVISOR_FLOOR * divisor_sum / bin_count, 1e-36)
    for k in range(bin_count):
        # Roll off the top of the band: sinc interpolation fails at the Nyquist frequency.
        ramp = min((bin_count - 1 - k) / (_ROLLOFF_FRACTION * bin_count), 1.0)
        cross_spectrum[k] *= np.float32(ramp * ramp * (3 - 2 * ramp) / (divisors[k] + floor))


_SINC_HALF_WIDTH, _UPSAMPLING_FACTOR = 16, 16
_OFFSETS = np.arange(-_UPSAMPLING_FACTOR, _UPSAMPLING_FACTOR + 1)[:, None] / _UPSAMPLING_FACTOR
_DISTANCES = np.arange(-_SINC_HALF_WIDTH, _SINC_HALF_WIDTH + 1) - _OFFSETS
# Windowed sinc: row j evaluates a band-limited signal at _OFFSETS[j] from the samples around 0.
_INTERPOLATION_MATRIX = (
    np.sinc(_DISTANCES) * np.cos(np.pi / 2 * _DISTANCES / (_SINC_HALF_WIDTH + 1)) ** 4
)


@kernel
def _interpolate_peak(correlation: Floats, lag: int) -> float:
    """Return the sub-sample offset, within ±1, of the peak at `lag` in a circular correlation.

    Parabolic interpolation of integer lags is biased by up to 0.1 sample, so the correlation is
    first upsampled by sinc interpolation.
    """
    neighbourhood, upsampled = (
        np.empty(2 * _SINC_HALF_WIDTH + 1),
        np.empty(2 * _UPSAMPLING_FACTOR + 1),
    )
    for k in range(neighbourhood.shape[0]):
        neighbourhood[k] = (
            correlation[(lag + k - _SINC_HALF_WIDTH) & (correlation.shape[0] - 1)]
            - correlation[lag]
        )
    for step in range(upsampled.shape[0]):
        value = 0.0
        for k in range(neighbourhood.shape[0]):
            value += _INTERPOLATION_MATRIX[step, k] * neighbourhood[k]
        upsampled[step] = value
    peak_index = _UPSAMPLING_FACTOR
    for step in range(1, upsampled.shape[0] - 1):
        peak_index = step if upsampled[step] > upsampled[peak_index] else peak_index
    curvature = upsampled[peak_index - 1] - 2 * upsampled[peak_index] + upsampled[peak_index + 1]
    shift = (
        0.5 * (upsampled[peak_index - 1] - upsampled[peak_index + 1]) / curvature
        if curvature < 0
        else 0.0
    )
    return float(
        (peak_index - _UPSAMPLING_FACTOR + min(max(shift, -1.0), 1.0)) / _UPSAMPLING_FACTOR
    )
