"""Test signals and the `level` topic's result for them."""

import numpy as np

from rtacoustic import Config, Pipeline
from rtacoustic.config.acoustics import Calibration, Level, Medium

WATER = Medium(kind="water")


def measure_levels(samples, rate_hz, interval_s=1, medium=WATER, **calibration):
    config = Config(medium=medium, level=Level(interval_s), calibration=Calibration(**calibration))
    pipeline = Pipeline(
        config, rate_hz, samples.reshape(len(samples), -1).shape[1], topics=["level"]
    )
    return pipeline.process(samples) + pipeline.flush()


def make_sine(frequency_hz, rate_hz, duration_s, rms=0.1):
    return (
        rms
        * np.sqrt(2)
        * np.sin(2 * np.pi * frequency_hz * np.arange(duration_s * rate_hz) / rate_hz + 1)
    )
