"""The choice of localisation method for an array."""

import math
from enum import Enum
from itertools import combinations, starmap
from statistics import median

from rtacoustic.array.geometry import Geometry
from rtacoustic.config import Config
from rtacoustic.config.section import to_xyz

# The maximum TDOA, as a fraction of an STFT frame, above which each profile applies.
_WIDE_FRAME_FRACTION, _DISTRIBUTED_FRAME_FRACTION = 1 / 32, 1 / 8
_SPARSE_DELAY_S = 0.08  # the median travel time between sensors: 27 m in air, 120 m in water


class ArrayProfile(Enum):
    """How far apart the sensors are, relative to the distance that sound travels in one frame."""

    COMPACT = "compact"  # simultaneous frames hold the same signal
    WIDE = "wide"  # they hold partly different signal, so must be aligned to each source
    DISTRIBUTED = "distributed"  # each sensor has its own onsets and echoes

    @staticmethod
    def is_sparse(config: Config) -> bool:
        """Return True if whole sounds are located from their onsets, and no member applies.

        This holds for the whole array, whichever channels fail.
        """
        positions_m = [to_xyz(point) for point in config.array.positions_m or ()]
        if len(positions_m) < 3 or config.locate.model is not None:
            return False
        if config.locate.onsets is not None:
            return config.locate.onsets
        spacing_m = median(starmap(math.dist, combinations(positions_m, 2)))
        return spacing_m > _SPARSE_DELAY_S * config.medium.speed_mps

    @classmethod
    def from_geometry(cls, geometry: Geometry, frame_s: float) -> ArrayProfile:
        """Return the waveform profile of `geometry` for STFT frames of `frame_s`."""
        if geometry.max_delay_s > _DISTRIBUTED_FRAME_FRACTION * frame_s:
            return cls.DISTRIBUTED
        return cls.WIDE if geometry.max_delay_s > _WIDE_FRAME_FRACTION * frame_s else cls.COMPACT


def estimate_travel_s(config: Config) -> float:
    """Return how long after an event's time its sound may reach a sensor.

    It is 0 unless the array is sparse, whose events are timed at emission.
    """
    if not ArrayProfile.is_sparse(config):
        return 0.0
    sensors_m = [to_xyz(point) for point in config.array.positions_m or ()]
    # Positions are not resolved much beyond one aperture from the sensors.
    return 2 * max(starmap(math.dist, combinations(sensors_m, 2))) / config.medium.speed_mps
