"""Detection of clipping and of digital silence, which invalidate a level."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rtacoustic.dsp.diagnosis import CLIPPED_FRACTION, PEAK, VARIANCE, compute_channel_statistics
from rtacoustic.dsp.jit import Floats

_FULL_SCALE = 0.999
_MAX_FLAT_FRACTION = 0.05  # a quantised sine stays at its peak for about 2% of its samples


class InputFaults(NamedTuple):
    """Each array has one value per channel."""

    is_overloaded: NDArray[np.bool_]  # reaches full scale, or has flat tops below it
    is_constant: NDArray[np.bool_]


def detect_input_faults(samples: Floats) -> InputFaults:
    """Inspect finite `samples`, (channels, samples)."""
    statistics = np.empty((len(samples), 4))
    compute_channel_statistics(np.ascontiguousarray(samples), 0, samples.shape[1], statistics)
    is_constant = statistics[:, VARIANCE] == 0
    is_flat = (statistics[:, CLIPPED_FRACTION] > _MAX_FLAT_FRACTION) & ~is_constant
    return InputFaults(is_flat | (statistics[:, PEAK] >= _FULL_SCALE), is_constant)
