"""MFCCs and spectral features of whole signals and of the pipeline's sample buffer."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rtacoustic.dsp import mel
from rtacoustic.dsp.fft import rfft_columns
from rtacoustic.dsp.frames import (
    INVALID_SAMPLES_MESSAGE,
    convert_to_block,
    deinterleave_block,
    make_hann_window,
)
from rtacoustic.dsp.jit import Doubles, Floats, Ints, kernel
from rtacoustic.dsp.lanes import LANES, gather, load, scatter, store
from rtacoustic.dsp.mel import compute_band_energies, compute_cepstra
from rtacoustic.dsp.spectral import FLUX, SPECTRAL_NAMES, compute_spectral_features
from rtacoustic.errors import InputError

_SPECTRAL_COUNT = len(SPECTRAL_NAMES)
_CHUNK_SAMPLES = 1 << 17  # summed over channels; sized to fit the CPU cache
_MAX_MAGNITUDE = 1e10
_EMPTY = np.empty((0, 0, 0), np.float32)


class FrameFeatures(NamedTuple):
    """Each field is (frames, channels, values), or empty if it was not requested."""

    power: Floats  # |FFT|² of the Hann-windowed frame
    mel: Floats  # band energies, before the logarithm
    mfcc: Floats
    spectral: Floats  # in the order of SPECTRAL_NAMES; the first frame's flux is 0


class FrameAnalyser:
    """STFT features of Hann-windowed frames of `n_fft` samples, every `hop` samples.

    `edges_hz` overrides the n_mels + 2 band edges of Slaney's mel filter bank.
    """

    def __init__(
        self,
        rate_hz: float,
        n_fft: int,
        hop: int,
        n_mels: int = 40,
        n_mfcc: int = 20,
        edges_hz: Doubles | None = None,
    ) -> None:
        sizes = {"n_fft": (n_fft, 4), "hop": (hop, 1), "n_mels": (n_mels, 1), "n_mfcc": (n_mfcc, 1)}
        for name, (size, minimum) in sizes.items():
            if not isinstance(size, int | np.integer) or size < minimum:
                raise InputError(f"{name} must be an integer >= {minimum}, not {size!r}")
        if not 0 < rate_hz < np.inf:
            raise InputError(f"the sample rate must be positive and finite, not {rate_hz}")
        if edges_hz is None:
            edges_hz = mel.compute_slaney_edges_hz(rate_hz, n_mels)
        self.n_fft, self.hop, self.n_mels = int(n_fft), int(hop), len(edges_hz) - 2
        if n_mfcc > self.n_mels:
            raise InputError(f"n_mfcc ({n_mfcc}) cannot exceed n_mels ({self.n_mels})")
        self.bins_hz = np.arange(n_fft // 2 + 1, dtype=np.float64) * (rate_hz / n_fft)
        self.dct = mel.build_dct_matrix(n_mfcc, self.n_mels)
        reciprocals = np.append(0, 1 / np.arange(1, len(self.bins_hz))).astype(np.float32)
        bin_ranges, weights = mel.build_triangular_filters(edges_hz, self.bins_hz)
        self._tables = (
            make_hann_window(n_fft),
            bin_ranges,
            weights,
            self.dct,
            reciprocals,
            rate_hz / n_fft,
        )

    def count_frames(self, sample_count: int) -> int:
        """Return the number of complete frames in `sample_count` samples."""
        return max(0, (sample_count - self.n_fft) // self.hop + 1)

    def compute_features(
        self,
        buffer: Floats,
        offset: int,
        frame_count: int,
        *,
        power: bool = False,
        mel: bool = False,
        mfcc: bool = False,
        spectral: bool = False,
    ) -> FrameFeatures:
        """Compute the requested features of `frame_count` frames, starting at sample `offset`.

        `buffer` is (channels, samples): finite, C-contiguous float32.
        """
        channel_count = len(buffer)
        if offset < 0 or frame_count > self.count_frames(buffer.shape[1] - offset):
            raise ValueError(f"{frame_count} frames at offset {offset} exceed the buffer")
        results = (
            np.empty((frame_count, channel_count, len(self.bins_hz)), np.float32)
            if power
            else _EMPTY,
            np.empty((frame_count, channel_count, self.n_mels), np.float32) if mel else _EMPTY,
            np.empty((frame_count, channel_count, len(self.dct)), np.float32) if mfcc else _EMPTY,
            np.empty((frame_count, channel_count, _SPECTRAL_COUNT), np.float32)
            if spectral
            else _EMPTY,
        )
        _analyse_frames(buffer, offset, frame_count, self.hop, *self._tables, *results)
        return FrameFeatures(*results)


def mfcc(
    samples: ArrayLike,
    sample_rate: float,
    n_fft: int = 512,
    hop: int = 256,
    n_mels: int = 40,
    n_mfcc: int = 20,
) -> Floats:
    """Return the MFCCs, (frames, channels, n_mfcc), of (samples,) or (samples, channels).

    They match librosa with `center=False` and `power_to_db(top_db=None)`. An incomplete last frame
    is dropped.
    """
    return _analyse_signal(samples, _get_analyser(sample_rate, n_fft, hop, n_mels, n_mfcc), "mfcc")


def spectral_features(
    samples: ArrayLike, sample_rate: float, n_fft: int = 512, hop: int = 256
) -> Floats:
    """Return the features in SPECTRAL_NAMES, (frames, channels, 10), framed as in `mfcc`."""
    return _analyse_signal(samples, _get_analyser(sample_rate, n_fft, hop, 1, 1), "spectral")


_get_analyser = lru_cache(maxsize=16)(FrameAnalyser)


def _analyse_signal(samples: ArrayLike, analyser: FrameAnalyser, kind: str) -> Floats:
    block = convert_to_block(samples)
    frame_count, channel_count = analyser.count_frames(len(block)), block.shape[1]
    if not frame_count and channel_count > analyser.n_fft:
        raise InputError(f"samples has the shape {block.shape}; expected (samples, channels)")
    feature_count = len(analyser.dct) if kind == "mfcc" else _SPECTRAL_COUNT
    result = np.empty((frame_count, channel_count, feature_count), np.float32)
    outputs = (result, _EMPTY) if kind == "mfcc" else (_EMPTY, result)
    if result.size and _analyse_block(block, analyser.hop, *analyser._tables, *outputs):
        raise InputError(INVALID_SAMPLES_MESSAGE)
    return result


@kernel
def _analyse_block(
    block: Floats,
    hop: int,
    window: Floats,
    bin_ranges: Ints,
    weights: Floats,
    dct: Floats,
    reciprocals: Floats,
    step_hz: float,
    mfccs: Floats,
    spectral: Floats,
) -> int:
    """Run `_analyse_frames` on interleaved `block` (samples, channels) in cache-sized chunks.

    Returns the number of invalid samples.
    """
    channel_count, frame_count = block.shape[1], max(mfccs.shape[0], spectral.shape[0])
    chunk_frame_count = min(
        frame_count, max(_CHUNK_SAMPLES // (channel_count * hop * LANES), 2) * LANES
    )
    buffer = np.empty((channel_count, (chunk_frame_count - 1) * hop + window.shape[0]), np.float32)
    channel_indices, saved_flux = (
        np.empty(channel_count, np.int64),
        np.empty(channel_count, np.float32),
    )
    for channel in range(channel_count):
        channel_indices[channel] = channel
    empty_output, first_frame, invalid_count = mfccs[:0], 0 * frame_count, 0
    zero_offset = 0 * frame_count  # a literal 0 would recompile each callee
    while True:
        batch_size = min(chunk_frame_count, frame_count - first_frame)
        end_sample = (first_frame + batch_size - 1) * hop + window.shape[0]
        invalid_count += deinterleave_block(
            block[first_frame * hop : end_sample],
            channel_indices,
            _MAX_MAGNITUDE,
            buffer,
            zero_offset,
        )
        _analyse_frames(
            buffer, zero_offset, batch_size, hop, window, bin_ranges, weights, dct, reciprocals,
            step_hz, empty_output, empty_output,
            mfccs[first_frame : first_frame + batch_size],
            spectral[first_frame : first_frame + batch_size],
        )  # fmt: skip
        for channel in range(channel_count if spectral.size and first_frame else 0):
            spectral[first_frame, channel, FLUX] = saved_flux[channel]
        if first_frame + batch_size == frame_count:
            return invalid_count
        first_frame += batch_size - 1  # chunks overlap by one frame, which the flux needs
        for channel in range(channel_count if spectral.size else 0):
            saved_flux[channel] = spectral[first_frame, channel, FLUX]


@kernel
def _scatter_lanes(values: Floats, output_rows: Ints, result: Floats, starts: Ints) -> None:
    """Write each lane of `values` to its (frame, channel) row in `result`."""
    feature_count = result.shape[2]
    for lane in range(LANES):
        starts[lane] = output_rows[lane] * feature_count
    scatter(result, starts, values[:feature_count])


@kernel
def _analyse_frames(
    buffer: Floats,
    offset: int,
    frame_count: int,
    hop: int,
    window: Floats,
    bin_ranges: Ints,
    weights: Floats,
    dct: Floats,
    reciprocals: Floats,
    step_hz: float,
    powers: Floats,
    mels: Floats,
    mfccs: Floats,
    spectral: Floats,
) -> None:
    """Fill the non-empty outputs, each (frames, channels, values).

    SIMD lanes hold consecutive frames, in channel-major order.
    """
    channel_count, n_fft, bin_count = buffer.shape[0], window.shape[0], reciprocals.shape[0]
    signal = np.empty((n_fft, LANES), np.float32)
    spectrum = np.empty((2 * bin_count, LANES), np.float32)
    power = np.empty((bin_count, LANES), np.float32)
    magnitudes = np.empty((bin_count + 1, LANES), np.float32)
    energies = np.empty((bin_ranges.shape[0], LANES), np.float32)
    values = np.empty((max(dct.shape[0], _SPECTRAL_COUNT), LANES), np.float32)
    starts, output_rows = np.empty(LANES, np.int64), np.empty(LANES, np.int64)
    for k in range(bin_count + 1 if spectral.size else 0):
        magnitudes[k, LANES - 1] = 0
    channel, frame, row_count = 0, 0, channel_count * frame_count
    for first_row in range(0, row_count, LANES):
        for lane in range(LANES):
            starts[lane] = channel * buffer.shape[1] + offset + frame * hop
            output_rows[lane] = frame * channel_count + channel
            if first_row + lane + 1 < row_count:  # unused lanes repeat the last frame
                channel, frame = (
                    (channel + 1, 0) if frame + 1 == frame_count else (channel, frame + 1)
                )
        gather(buffer, starts, signal)
        for k in range(n_fft):
            store(signal, k, load(signal, k) * window[k])
        rfft_columns(signal, spectrum)
        for k in range(bin_count):
            re, im = load(spectrum, 2 * k), load(spectrum, 2 * k + 1)
            store(power, k, re * re + im * im)
        if powers.size:
            _scatter_lanes(power, output_rows, powers, starts)
        if mels.size or mfccs.size:
            compute_band_energies(power, bin_ranges, weights, energies)
        if mels.size:
            _scatter_lanes(energies, output_rows, mels, starts)
        if mfccs.size:
            compute_cepstra(energies, dct, values)
            _scatter_lanes(values, output_rows, mfccs, starts)
        if spectral.size:
            compute_spectral_features(power, step_hz, reciprocals, magnitudes, values)
            for lane in range(LANES):
                if first_row + lane >= row_count:
                    values[FLUX, lane] = values[FLUX, lane - 1]
                elif output_rows[lane] < channel_count:
                    values[FLUX, lane] = 0
            _scatter_lanes(values, output_rows, spectral, starts)
