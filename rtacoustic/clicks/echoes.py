"""Recognition of surface and bottom echoes, which would otherwise double a train."""

import math

from rtacoustic.array.angles import wrap_angle_deg
from rtacoustic.clicks.association import ERROR_RAD, LEVEL_DB, is_similar
from rtacoustic.clicks.measurement import MeasuredClick
from rtacoustic.dsp.jit import Doubles

_MAX_LAG_S, _LAG_TOLERANCE_S = 0.025, 1.5e-4
_MAX_AZIMUTH_DIFFERENCE_DEG = 10.0


class EchoDetector:
    """An echo is a weaker copy of a direct click, at a lag that the previous one also had.

    Its lag is under half the pause before the direct click, which the clicks of a buzz are not.
    """

    def __init__(self) -> None:
        self._direct: tuple[MeasuredClick, Doubles] | None = None
        self._previous_s = self._deadline_s = -math.inf
        self._lags_s: list[float] = []
        self._previous_lags_s: list[float] = []

    def classify_click(self, click: MeasuredClick, features: Doubles) -> bool:
        """Return True if the next click is an echo."""
        pause_s, self._previous_s = click.peak_s - self._previous_s, click.peak_s
        if self._direct is None or click.peak_s > self._deadline_s:
            without_direction = features.copy()
            without_direction[ERROR_RAD] = math.inf  # an echo has another elevation
            self._direct = click, without_direction
            self._deadline_s = click.peak_s + min(pause_s / 2, _MAX_LAG_S)
            self._previous_lags_s, self._lags_s = self._lags_s, []
            return False
        direct, direct_features = self._direct
        first_deg, second_deg = direct.message.azimuth_deg, click.message.azimuth_deg
        if (
            first_deg is not None
            and second_deg is not None
            and abs(wrap_angle_deg(first_deg - second_deg)) > _MAX_AZIMUTH_DIFFERENCE_DEG
        ):
            return False
        is_weaker = features[LEVEL_DB] < direct_features[LEVEL_DB]
        if not (is_weaker and is_similar(direct_features, features, math.inf)):
            return False
        self._lags_s.append(lag_s := click.peak_s - direct.peak_s)
        return any(abs(lag_s - other_s) < _LAG_TOLERANCE_S for other_s in self._previous_lags_s)
