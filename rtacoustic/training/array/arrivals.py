"""Arrival-time measurement over a whole recording."""

from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from rtacoustic.array.geometry import Geometry
from rtacoustic.config import Config
from rtacoustic.dsp.jit import Doubles, Floats
from rtacoustic.locate.doa.estimator import SourceEstimate
from rtacoustic.locate.localizer import SourceLocalizer, plan_localization_frames


def measure_window_arrivals(samples: Floats, rate_hz: int, config: Config) -> Doubles:
    """Return the strongest source's arrival times (windows, sensors) in windows that have one.

    `samples` has shape (n, channels in use). Each row has zero mean and is corrected for the
    configured channel delays and polarities. Windows over 20 dB below the loudest are excluded.
    """
    rows = [source.arrivals_s for source in _localize_windows(samples, rate_hz, config)]
    return np.reshape(rows, (-1, samples.shape[1]))


def measure_arrivals(samples: Floats, rate_hz: int, config: Config) -> Doubles | None:
    """Return the median of `measure_window_arrivals`, or None if no source is detected."""
    arrivals_s = measure_window_arrivals(samples, rate_hz, config)
    return np.asarray(np.median(arrivals_s, axis=0)) if len(arrivals_s) else None


def _localize_windows(samples: Floats, rate_hz: int, config: Config) -> Iterator[SourceEstimate]:
    config = replace(config, locate=replace(config.locate, max_sources=1))
    geometry = Geometry.from_config(config)
    framing = plan_localization_frames(config, geometry, rate_hz)
    localizer = SourceLocalizer(
        config, framing, geometry, np.arange(geometry.sensor_count, dtype=np.int64)
    )
    _, length, hop = framing.window
    buffer = np.nan_to_num(np.ascontiguousarray(samples.T, np.float32), posinf=0, neginf=0)
    offsets = range(0, len(samples) - length + 1, hop)
    powers = [float(buffer[:, start : start + length].var(axis=1).sum()) for start in offsets]
    min_power = max(powers, default=0) / 100
    for offset, power in zip(offsets, powers, strict=True):
        sources = localizer.localize_sources(buffer, offset, is_contiguous=offset > 0)
        if power > min_power:
            yield from sources
