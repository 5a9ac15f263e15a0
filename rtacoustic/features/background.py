"""Smoothed backgrounds of power spectra."""

import numpy as np

from rtacoustic.dsp.envelope import estimate_tonal_background
from rtacoustic.dsp.jit import Floats

_CLIP_RATIO = 8.0  # relative to the geometric mean


def compute_moving_average(values: Floats, half_width: int) -> Floats:
    """Return the moving average of positive `values` over ±`half_width`."""
    return estimate_tonal_background(values, half_width, clip_ratio=np.inf)


def estimate_background(power: Floats, half_width: int) -> Floats:
    """Estimate the tonal background after clipping peaks, so strong lines mask no weak ones."""
    min_power = power.min()
    geometric_mean = min_power * np.exp(
        compute_moving_average(np.log(power / min_power), half_width)
    )
    return estimate_tonal_background(
        np.minimum(power, np.float32(_CLIP_RATIO) * geometric_mean), half_width
    )
