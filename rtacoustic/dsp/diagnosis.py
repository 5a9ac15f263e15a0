"""Per-channel statistics and coherence for detecting faulty channels."""

import numpy as np

from rtacoustic.dsp.fft import rfft_rows
from rtacoustic.dsp.jit import Doubles, Floats, Ints, kernel

MEAN, VARIANCE, PEAK, CLIPPED_FRACTION = range(4)
COHERENCE_FRAME_COUNT = 16


@kernel
def compute_channel_statistics(
    buffer: Floats, start: int, length: int, statistics: Doubles
) -> None:
    """Fill `statistics` (channels, 4) for `buffer[:, start : start + length]`.

    The columns are MEAN, VARIANCE, PEAK and CLIPPED_FRACTION. A sample counts as clipped if it is
    at the window's peak magnitude and equals the previous sample.
    """
    for channel in range(buffer.shape[0]):
        row = buffer[channel, start : start + length]
        # Float magnitudes order like their bit patterns, and an integer maximum vectorises.
        bits, peak_bits = row.view(np.uint32), np.uint32(0)
        sample_sum, square_sum, first_sample = np.float32(0), np.float32(0), row[0]
        for k in range(length):
            sample_sum += row[k] - first_sample  # exactly 0 for a constant signal
            square_sum += (row[k] - first_sample) * (row[k] - first_sample)
            peak_bits = max(peak_bits, np.uint32(bits[k] & np.uint32(0x7FFFFFFF)))
        peak, clipped_count = np.uint32(peak_bits).view(np.float32), 0
        if peak > 0.05:
            next_samples, clip_threshold = row[1:], np.float32(0.9999) * peak
            for k in range(length - 1):
                clipped_count += (abs(row[k]) >= clip_threshold) & (next_samples[k] == row[k])
        statistics[channel, MEAN] = first_sample + sample_sum / length
        statistics[channel, VARIANCE] = abs(square_sum / length - (sample_sum / length) ** 2)
        statistics[channel, PEAK] = peak
        statistics[channel, CLIPPED_FRACTION] = clipped_count / length


@kernel
def compute_max_coherence(
    buffer: Floats,
    start: int,
    window: Floats,
    statistics: Doubles,
    pairs: Ints,
    max_coherence: Doubles,
) -> None:
    """Fill `max_coherence` (channels,) with each channel's highest coherence in `pairs`.

    Magnitude-squared coherence is averaged over the bins, weighted by the weaker channel's power.
    Uncorrelated noise gives about 1 / COHERENCE_FRAME_COUNT.
    """
    channel_count, n_fft = buffer.shape[0], window.shape[0]
    bin_count = n_fft // 2 + 1
    frames = np.empty((channel_count * COHERENCE_FRAME_COUNT, n_fft), np.float32)
    spectra = np.empty((channel_count * COHERENCE_FRAME_COUNT, bin_count), np.complex64)
    for index in range(channel_count * COHERENCE_FRAME_COUNT):
        channel, frame_start = (
            index // COHERENCE_FRAME_COUNT,
            start + index % COHERENCE_FRAME_COUNT * n_fft,
        )
        row, frame, mean = (
            buffer[channel, frame_start : frame_start + n_fft],
            frames[index],
            statistics[channel, MEAN],
        )
        for k in range(n_fft):
            frame[k] = (row[k] - np.float32(mean)) * window[k]
        max_coherence[channel] = 0.0
    rfft_rows(frames, spectra)
    sums = np.empty((4, bin_count), np.float32)
    cross_re, cross_im, power_a, power_b = sums[0], sums[1], sums[2], sums[3]
    for pair in range(pairs.shape[0]):
        channel_a, channel_b = pairs[pair, 0], pairs[pair, 1]
        for k in range(bin_count):
            cross_re[k] = cross_im[k] = power_a[k] = power_b[k] = 0
        for index in range(COHERENCE_FRAME_COUNT):
            a = spectra[channel_a * COHERENCE_FRAME_COUNT + index]
            b = spectra[channel_b * COHERENCE_FRAME_COUNT + index]
            for k in range(bin_count):
                cross_re[k] += a[k].real * b[k].real + a[k].imag * b[k].imag
                cross_im[k] += a[k].real * b[k].imag - a[k].imag * b[k].real
                power_a[k] += a[k].real * a[k].real + a[k].imag * a[k].imag
                power_b[k] += b[k].real * b[k].real + b[k].imag * b[k].imag
        weighted_sum, weight_sum = 0.0, 1e-300
        for k in range(2, bin_count):  # skip the lowest bins, which hum and rumble dominate
            cross_power = np.float64(cross_re[k]) ** 2 + np.float64(cross_im[k]) ** 2
            weighted_sum += cross_power / (np.float64(max(power_a[k], power_b[k])) + 1e-300)
            weight_sum += min(power_a[k], power_b[k])
        max_coherence[channel_a] = max(max_coherence[channel_a], weighted_sum / weight_sum)
        max_coherence[channel_b] = max(max_coherence[channel_b], weighted_sum / weight_sum)
