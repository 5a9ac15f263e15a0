"""High-frequency sensor mismatch caused by a compact array's enclosure and electronics.

Whatever distorts a sensor's phase response also changes its magnitude response at nearby
frequencies. Where the channels' spectra differ in shape, their phases are therefore unreliable too;
where they agree, the high frequencies give the array's most precise TDOAs.
"""

import numpy as np

from rtacoustic.dsp.jit import Floats, kernel
from rtacoustic.dsp.lanes import LANES, splat
from rtacoustic.dsp.phasors import get, reduce_sum
from rtacoustic.locate.frontend.stft import OnsetWeightedStft, StftFraming
from rtacoustic.locate.parameters import MISMATCH


class SensorMismatchEstimator:
    """Compares the channels' power spectra above `StftFraming.knee_hz`."""

    def __init__(self, framing: StftFraming) -> None:
        self._first_block = int(np.sum(framing.frequencies_hz[:, 0] <= framing.knee_hz))

    def estimate_rolloff(self, stft: OnsetWeightedStft) -> float:
        """Return the roll-off of bin weights above the knee; 1 halves the weight at the knee."""
        # Mismatch matters most for stationary sounds, whose noise averages out.
        stationarity_factor = min(max(4 * stft.stationarity - 1, 0.25), 1.0)
        mismatch = _compute_mismatch_variance(
            stft.channel_powers, stft.channel_gains, self._first_block
        )
        return stationarity_factor * min(
            (mismatch / MISMATCH.variance_scale) ** 4, MISMATCH.max_rolloff
        )


@kernel
def _compute_mismatch_variance(
    channel_powers: Floats, channel_gains: Floats, first_block: int
) -> float:
    """Return the variance of gain-matched relative channel power from `first_block` upward.

    Relative powers are smoothed over three blocks. `channel_powers` is (blocks, sensors, LANES) and
    `channel_gains` is (sensors,).
    """
    block_count, sensor_count, _ = channel_powers.shape
    relative_powers = np.empty((block_count, sensor_count), np.float32)
    for b in range(max(first_block - 1, 0), block_count):
        mean_power = splat(0)
        for m in range(sensor_count):
            mean_power += get(channel_powers, b, m) * (
                channel_gains[m] * channel_gains[m] / sensor_count
            )
        for m in range(sensor_count):
            relative_powers[b, m] = (
                reduce_sum(get(channel_powers, b, m) / mean_power)
                * channel_gains[m]
                * channel_gains[m]
                / LANES
            )
    squared_error_sum = 0.0
    for b in range(first_block, block_count):
        for m in range(sensor_count):
            neighbourhood_sum = (
                relative_powers[max(b - 1, 0), m]
                + relative_powers[b, m]
                + relative_powers[min(b + 1, block_count - 1), m]
            )
            squared_error_sum += (neighbourhood_sum / 3 - 1) ** 2
    return float(squared_error_sum / (max(block_count - first_block, 1) * sensor_count))
