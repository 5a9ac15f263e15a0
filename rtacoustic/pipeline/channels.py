"""Validation of the input format against the configuration, and channel selection."""

import numpy as np

from rtacoustic.config import Config
from rtacoustic.config.section import MAX_CHANNELS, MAX_RATE_HZ, MIN_RATE_HZ
from rtacoustic.dsp.jit import Ints
from rtacoustic.errors import InputError


def select_channels(config: Config, sample_rate: float, channel_count: int) -> Ints:
    """Return the 0-based column indices to use, in the order of `array.positions_m`."""
    if not MIN_RATE_HZ <= sample_rate <= MAX_RATE_HZ or sample_rate != int(sample_rate):
        raise InputError(
            f"the sample rate is {sample_rate} Hz; "
            f"use an integer from {MIN_RATE_HZ} to {MAX_RATE_HZ}"
        )
    if not 1 <= channel_count <= MAX_CHANNELS:
        raise InputError(f"the input has {channel_count} channels; use 1 to {MAX_CHANNELS}")
    description = f"the input has {channel_count} channel{'' if channel_count == 1 else 's'}"
    selected_channels, sensor_count = config.input.channels, len(config.array.positions_m or ())
    if selected_channels and max(selected_channels) > channel_count:
        raise InputError(
            f"{description}, but input.channels selects channel {max(selected_channels)}; "
            "use an input with more channels, or change input.channels"
        )
    if not selected_channels and sensor_count and sensor_count != channel_count:
        remedy = (
            "select channels with input.channels"
            if channel_count > sensor_count
            else "give one position per channel"
        )
        raise InputError(
            f"{description}, but array.positions_m has {sensor_count} positions; {remedy}"
        )
    return np.array(selected_channels) - 1 if selected_channels else np.arange(channel_count)
