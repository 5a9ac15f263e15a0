"""A sound whose arrivals have been associated."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rtacoustic.dsp.jit import Doubles
from rtacoustic.multilateration.onsets import Onset


@dataclass(eq=False)
class Sound:
    """Times count from the first sample after the last gap. Arrays are (sensors,)."""

    onsets: tuple[Onset, ...]
    arrivals_s: Doubles  # predicted from the position where they are not measured
    is_measured: NDArray[np.bool_]
    correlations: Doubles  # with the clearest sensor; 0 where the waveforms are unrelated
    emission_s: float
    point_m: Doubles  # (3,)
    error_m: float  # 95% bound; infinite if too few sensors received the sound
    azimuth_error_deg: float = 180.0  # 95% bound, seen from the centroid of the sensors
    is_coherent: bool = False  # its waveform, not only an impulse, was recognised at other sensors

    @property
    def first_arrival_s(self) -> float:
        return min(onset.time_s for onset in self.onsets)

    @property
    def clearest_onset(self) -> Onset:
        return max(self.onsets, key=lambda onset: onset.strength_db)
