"""The power spectrogram of every channel, in blocks, with bands about a third of an octave wide."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rtacoustic.dsp.fft import rfft_rows
from rtacoustic.dsp.frames import make_hann_window
from rtacoustic.dsp.jit import Complexes, Doubles, Floats, Ints, kernel
from rtacoustic.errors import InputError
from rtacoustic.stage import WindowSpec

BLOCK_S = 0.128
_FRAME_COUNT = 8  # in a block
_MAX_BLOCK_S = 2.048
# In units of the frame's frequency resolution. Lower bins hold DC leakage, and a narrower band's
# power would fluctuate too much in stationary noise.
_MIN_BIN, _MIN_BAND_BINS = 1.5, 6
_RELATIVE_BANDWIDTH = 0.3


class Block(NamedTuple):
    """One block of audio. Powers are mean squares, so a frame's bins sum to its variance."""

    start_s: float
    end_s: float
    samples: Floats  # (channels, samples)
    healthy: NDArray[np.bool_]  # (channels,)
    times_s: Doubles  # (frames,): each frame's centre
    bin_powers: Floats  # (frames, channels, bins)
    band_powers: Floats  # (frames, channels, bands)
    peaks: Floats  # (frames, channels): the largest sample magnitude, without DC


class BlockAnalyser:
    """Computes the STFT of consecutive blocks, with Hann frames that overlap by half."""

    def __init__(
        self, rate_hz: int, band_hz: tuple[float, ...] | None, preferred_length: int | None = None
    ) -> None:
        """A block has `preferred_length` samples if that suits the band."""
        low_hz, high_hz = band_hz or (0.0, rate_hz / 2)
        high_hz = min(high_hz, rate_hz / 2)
        if low_hz >= high_hz:
            raise InputError(
                f"event.band_hz starts at {low_hz:g} Hz, but audio at {rate_hz} Hz ends at "
                f"{rate_hz / 2:g} Hz; lower the band or raise the sample rate"
            )
        min_frame_s = max(_MIN_BAND_BINS / (high_hz - low_hz), _MIN_BIN / (low_hz or math.inf))
        length = rate_hz * min(max(BLOCK_S, min_frame_s * _FRAME_COUNT / 2), _MAX_BLOCK_S)
        frame_count, self._hop = _FRAME_COUNT, round(length / _FRAME_COUNT)
        if preferred_length and abs(preferred_length / length - 1) < 0.1:
            frame_count = next((n for n in (8, 9, 7, 10, 6) if preferred_length % n == 0), 8)
            self._hop = preferred_length // frame_count
        self.window = WindowSpec(rate_hz, frame_count * self._hop, frame_count * self._hop)
        self.hop_s = self._hop / rate_hz
        self._n_fft = 1 << (2 * self._hop - 1).bit_length()
        taper = make_hann_window(2 * self._hop)
        self._taper = taper * np.float32(math.sqrt(2 / (self._n_fft * float(taper @ taper))))
        self.bin_hz, resolution_hz = rate_hz / self._n_fft, 1 / (2 * self.hop_s)
        edges_hz = [min(max(low_hz, _MIN_BIN * resolution_hz), high_hz - resolution_hz)]
        while edges_hz[-1] < high_hz:
            width_hz = max(_MIN_BAND_BINS * resolution_hz, _RELATIVE_BANDWIDTH * edges_hz[-1])
            is_last = edges_hz[-1] + 1.5 * width_hz > high_hz
            edges_hz.append(high_hz if is_last else edges_hz[-1] + width_hz)
        # Band k holds the bins from `edge_bins[k]` up to `edge_bins[k + 1]`.
        self.edge_bins: Ints = np.ceil(np.array(edges_hz) / self.bin_hz - 1e-6).astype(np.int64)
        # The power in each band of white noise with unit variance.
        self.white_powers = (np.diff(self.edge_bins) * 2 / self._n_fft).astype(np.float32)
        self.reset_state()

    def reset_state(self) -> None:
        self._previous: Floats | None = None

    def analyse_block(
        self, samples: Floats, healthy: NDArray[np.bool_], start_s: float, end_s: float
    ) -> Block:
        """`samples` (channels, samples) is one window, or less at the end of a stream."""
        hop, (channel_count, length) = self._hop, samples.shape
        if self._previous is None:
            self._previous = np.pad(samples, ((0, 0), (hop, 0)), "reflect")[:, :hop]
        padded = np.concatenate((self._previous, samples), axis=1)
        samples = padded[:, hop:]
        if length % hop:
            padded = np.pad(padded, ((0, 0), (0, -length % hop)), "reflect")
        self._previous, frame_count = padded[:, -hop:], padded.shape[1] // hop - 1
        shape = (frame_count, channel_count)
        frames = np.zeros((frame_count * channel_count, self._n_fft), np.float32)
        spectra = np.empty((len(frames), self._n_fft // 2 + 1), np.complex64)
        bin_powers = np.empty((*shape, spectra.shape[1]), np.float32)
        band_powers = np.empty((*shape, len(self.white_powers)), np.float32)
        peaks = np.empty(shape, np.float32)
        _extract_frames(padded, self._taper, frames, peaks)
        rfft_rows(frames, spectra)
        _compute_powers(spectra, self.edge_bins, bin_powers, band_powers)
        times_s = start_s + self.hop_s * np.arange(frame_count)
        return Block(start_s, end_s, samples, healthy, times_s, bin_powers, band_powers, peaks)


@kernel
def _extract_frames(samples: Floats, taper: Floats, frames: Floats, peaks: Floats) -> None:
    """Fill `frames` (frames × channels, n_fft), less each one's mean, and `peaks`."""
    length, channel_count = taper.shape[0], samples.shape[0]
    for t in range(peaks.shape[0]):
        for m in range(channel_count):
            row = samples[m, t * length // 2 : t * length // 2 + length]
            frame = frames[t * channel_count + m]
            first, total = row[0], np.float32(0)  # so that a constant gives exactly 0
            for k in range(length):
                total += row[k] - first
            mean, peak = first + total / np.float32(length), np.float32(0)
            for k in range(length):
                frame[k] = (row[k] - mean) * taper[k]
            for k in range(length):
                magnitude = abs(row[k] - mean)
                peak = magnitude if magnitude > peak else peak
            peaks[t, m] = peak


@kernel
def _compute_powers(
    spectra: Complexes, edge_bins: Ints, bin_powers: Floats, band_powers: Floats
) -> None:
    frame_count, channel_count, band_count = band_powers.shape
    for t in range(frame_count):
        for m in range(channel_count):
            spectrum, powers = spectra[t * channel_count + m], bin_powers[t, m]
            for k in range(spectrum.shape[0]):
                powers[k] = spectrum[k].real ** 2 + spectrum[k].imag ** 2
            for band in range(band_count):
                in_band, total = powers[edge_bins[band] : edge_bins[band + 1]], np.float32(0)
                for k in range(in_band.shape[0]):
                    total += in_band[k]
                band_powers[t, m, band] = total
