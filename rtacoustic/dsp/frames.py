"""Conversion of interleaved input blocks to planar buffers, and STFT framing."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

from rtacoustic.dsp.jit import Floats, Ints, kernel
from rtacoustic.errors import InputError

INVALID_SAMPLES_MESSAGE = "samples contains NaN, infinity or magnitudes above 1e10; replace them"
_MIN_MAGNITUDE = np.float32(1e-15)  # keeps squares out of the slow denormal range


def convert_to_block(samples: ArrayLike) -> Floats:
    """Convert (samples,) or (samples, channels) to a 2-D C-contiguous float32 array.

    Integers of up to 32 bits are scaled to ±1.
    """
    block: Any = np.asarray(samples)
    if block.dtype != np.float32:
        if block.dtype.kind not in "fiu":
            raise InputError(f"samples must be real numbers, not {block.dtype}")
        if block.dtype.kind == "f" or block.itemsize == 8:  # int64 comes from Python, not a device
            with np.errstate(over="ignore"):
                block = block.astype(np.float32, order="C")
        else:
            full_scale = np.float32(2.0 ** (8 * block.itemsize - 1))
            block = block.astype(np.float32, order="C") / full_scale - (block.dtype.kind == "u")
    if block.ndim == 1:
        block = block[:, None]
    elif block.ndim != 2:
        raise InputError(f"samples must have the shape (samples, channels), not {block.shape}")
    flags = block.flags
    # A read-only array has a different Numba type, which would recompile every kernel.
    result: Floats = block if flags.c_contiguous and flags.writeable else block.copy()
    return result


def make_hann_window(length: int) -> Floats:
    """Return the periodic Hann window, (length,)."""
    return (0.5 - 0.5 * np.cos(2 * np.pi * np.arange(length) / length)).astype(np.float32)


def make_vorbis_ramp(length: int) -> Floats:
    """Return the rising half of the Vorbis window, which is power-complementary to its mirror."""
    phase = (np.arange(length) + 0.5) * (np.pi / 2 / max(length, 1))
    ramp: Floats = np.sin(np.pi / 2 * np.sin(phase) ** 2).astype(np.float32)
    return ramp


def extract_tapered_frames(samples: Floats, taper: Floats, hop: int) -> Floats:
    """Return the STFT frames (..., frames, len(taper)) of `samples` (..., samples), unpadded."""
    return sliding_window_view(samples, len(taper), axis=-1)[..., ::hop, :] * taper


@kernel
def deinterleave_block(
    block: Floats, channel_indices: Ints, max_magnitude: float, buffer: Floats, offset: int
) -> int:
    """Copy columns `channel_indices` of `block` (samples, channels) to `buffer[:, offset:]`.

    Samples that are NaN or exceed ±`max_magnitude` are set to 0; returns their count.
    """
    sample_count, limit, invalid_count = block.shape[0], np.float32(max_magnitude), 0
    for channel in range(channel_indices.shape[0]):
        row, column = (
            buffer[channel, offset : offset + sample_count],
            np.uint64(channel_indices[channel]),
        )
        for k in range(sample_count):
            row[k] = block[k, column]
        for k in range(sample_count):
            magnitude = abs(row[k])
            invalid_count += 0 if magnitude <= limit else 1
            row[k] = (
                row[k] if (magnitude >= _MIN_MAGNITUDE) & (magnitude <= limit) else np.float32(0)
            )
    return invalid_count
