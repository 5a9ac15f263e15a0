"""Batched real FFTs, callable from Python and from kernels."""

import numpy as np
import rocket_fft

from rtacoustic.dsp.jit import Complexes, Floats, kernel
from rtacoustic.dsp.lane_fft import is_lane_fft_size, rfft_lanes
from rtacoustic.dsp.lanes import LANES, gather, scatter

_COLUMN_AXIS, _ROW_AXIS = np.array([0]), np.array([1])


@kernel
def rfft_rows(frames: Floats, spectra: Complexes) -> None:
    """Fill `spectra` (rows, n // 2 + 1) with the real FFTs of `frames` (rows, n).

    Both are C-contiguous. A row count that is a multiple of LANES is most efficient.
    """
    row_count, n = frames.shape
    if spectra.shape[0] != row_count or spectra.shape[1] != n // 2 + 1:
        raise ValueError("spectra must have the shape (rows, n // 2 + 1) for frames (rows, n)")
    if not is_lane_fft_size(n):
        rocket_fft.r2c(frames, spectra, _ROW_AXIS, True, 1.0, 1)
        return
    signal, spectrum = np.empty((n, LANES), np.float32), np.empty((n + 2, LANES), np.float32)
    starts = np.empty(LANES, np.int64)
    for first_row in range(0, row_count, LANES):
        for lane in range(LANES):
            starts[lane] = (
                min(first_row + lane, row_count - 1) * n
            )  # unused lanes repeat the last row
        gather(frames, starts, signal)
        rfft_lanes(signal, spectrum)
        for lane in range(LANES):
            starts[lane] = min(first_row + lane, row_count - 1) * (n + 2)
        scatter(spectra, starts, spectrum)


@kernel
def rfft_columns(signal: Floats, spectrum: Floats) -> None:
    """Compute `rfft_lanes` for any frame size, with rocket_fft as the fallback."""
    if is_lane_fft_size(signal.shape[0]):
        rfft_lanes(signal, spectrum)
        return
    complex_bins = np.empty((spectrum.shape[0] // 2, LANES), np.complex64)
    rocket_fft.r2c(signal, complex_bins, _COLUMN_AXIS, True, 1.0, 1)
    for k in range(complex_bins.shape[0]):
        for lane in range(LANES):
            spectrum[2 * k, lane], spectrum[2 * k + 1, lane] = (
                complex_bins[k, lane].real,
                complex_bins[k, lane].imag,
            )


@kernel
def irfft_rows(spectra: Complexes, frames: Floats) -> None:
    """Fill `frames` (rows, n) from `spectra` (rows, n // 2 + 1), scaled as in NumPy's `irfft`."""
    rocket_fft.c2r(spectra, frames, _ROW_AXIS, False, 1.0 / frames.shape[1], 1)
