"""Band envelopes, modulation spectra (DEMON) and spectral background estimation (LOFAR)."""

import numpy as np
from scipy import fft

from rtacoustic.dsp.jit import Complexes, Floats, kernel


def compute_band_envelope(
    spectrum: Complexes, first_bin: int, end_bin: int, point_count: int
) -> Floats:
    """Return the power envelope of one band, (point_count,), over the transformed samples.

    `spectrum` is the real FFT of unwindowed samples. Bins `first_bin` to `end_bin` (exclusive) are
    shifted to baseband and inverted by an FFT of their own width, so a narrow band is cheap at any
    sample rate. The scale is arbitrary but equal for all calls with the same sizes.
    """
    band = spectrum[first_bin:end_bin]
    samples_per_point = max(-(-len(band) // point_count), 1)
    analytic = fft.ifft(band, point_count * samples_per_point, norm="forward")
    components = analytic.view(np.float32).reshape(point_count, 2 * samples_per_point)
    power: Floats = np.einsum("ij,ij->i", components, components)
    return power


def compute_modulation_spectrum(
    envelopes: Floats, n_fft: int, taper: Floats | None = None
) -> Floats:
    """Return the power spectrum (..., n_fft // 2 + 1) of each mean-normalised envelope.

    `envelopes` is (..., points) with points <= n_fft, and `taper` (points,) is an optional window.
    The envelope 1 + m·cos(2πft) gives m² at f at any level; a zero envelope gives 0.
    """
    mean = envelopes.mean(axis=-1, keepdims=True)
    fluctuation = (envelopes - mean) / (mean + np.float32(1e-30))
    if taper is not None:
        fluctuation *= taper
    taper_sum = envelopes.shape[-1] if taper is None else float(taper.sum())
    power: Floats = np.square(np.abs(fft.rfft(fluctuation, n_fft)) * np.float32(2 / taper_sum))
    return power


def estimate_tonal_background(power: Floats, half_width: int, clip_ratio: float = 3.0) -> Floats:
    """Estimate the broadband background of `power` (bins,) by the two-pass mean.

    Bins above `clip_ratio` times the moving average over ±`half_width` bins are replaced by that
    average, which is then recomputed. `power / background` is near 1 except at tonal lines.
    """
    power = np.ascontiguousarray(power, dtype=np.float32)
    background = np.empty_like(power)
    _compute_moving_average(power, half_width, background)
    _compute_moving_average(
        np.where(power > clip_ratio * background, background, power), half_width, background
    )
    return background


@kernel
def _compute_moving_average(values: Floats, half_width: int, means: Floats) -> None:
    """Fill `means` with the moving average over ±`half_width`, truncated at both ends."""
    n, width = len(values), 2 * half_width + 1
    prefix_sums = np.empty(n + width)  # exclusive; zero-padded by half_width each side
    running_sum = 0.0
    for i in range(half_width + 1):
        prefix_sums[i] = 0.0
    inclusive_sums = prefix_sums[half_width + 1 :]
    for i in range(n):
        running_sum += values[i]
        inclusive_sums[i] = running_sum
    for i in range(half_width):
        inclusive_sums[n + i] = running_sum
    end_sums = prefix_sums[width:]
    for i in range(n):
        neighbour_count = min(i, half_width) + min(n - 1 - i, half_width) + 1
        # Cancellation after a strong line can round the sum of weak bins to zero.
        means[i] = max((end_sums[i] - prefix_sums[i]) / neighbour_count, 1e-30)
