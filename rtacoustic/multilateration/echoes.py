"""Whether an onset or a sound only repeats an earlier sound: as its echo, or as its later part."""

import math

import numpy as np

from rtacoustic.multilateration.history import MIN_ACTIVE_RATIO, BlockHistory
from rtacoustic.multilateration.onsets import Onset
from rtacoustic.multilateration.sound import Sound

MIN_ECHO_LOSS_DB = 2.0
_MIN_REPEAT_LOSS_DB = 5.0  # for an echo from the position of the direct sound
_MIN_ECHO_S = 2.0  # or the array's crossing time if longer
_MIN_NEW_SOUND_RISE_DB = 5.0
_LATE_SCATTERING_S = 0.2


class EchoRejector:
    """An echo is later than the direct sound at every sensor, and weaker at most."""

    def __init__(self, history: BlockHistory, max_delay_s: float, speed_mps: float) -> None:
        self._history, self._max_delay_s, self._speed_mps = history, max_delay_s, speed_mps
        self.echo_s = max(_MIN_ECHO_S, max_delay_s)  # how long a sound has echoes

    def is_in_coda(self, onset: Onset, earlier: Sound) -> bool:
        """Return True if `onset` may be an echo of `earlier`, or an arrival that it lacks."""
        age_s = onset.time_s - earlier.arrivals_s[onset.sensor]
        loss_db = max(onset.compute_loss_db(direct) for direct in earlier.onsets)
        min_loss_db = -3.0 if age_s < self._max_delay_s else MIN_ECHO_LOSS_DB
        return bool(-0.1 < age_s < self.echo_s + self._max_delay_s and loss_db > min_loss_db)

    def is_part_of(self, sound: Sound, earlier: Sound) -> bool:
        """Return True if `sound` is an echo of `earlier`, or its continuation in another band."""
        direct_onsets = {onset.sensor: onset for onset in earlier.onsets}
        delays_s = (sound.arrivals_s - earlier.arrivals_s)[sound.is_measured]
        losses_db = [
            onset.compute_loss_db(direct_onsets[onset.sensor])
            for onset in sound.onsets
            if onset.sensor in direct_onsets
        ]
        error_m, delay_s = math.hypot(sound.error_m, earlier.error_m), float(delays_s.min())
        if not (losses_db and math.isfinite(error_m) and -0.01 < delay_s < self.echo_s):
            return False
        loss_db, distance_m = float(np.median(losses_db)), math.dist(sound.point_m, earlier.point_m)
        tolerance_s = 0.02 + 4 * np.median([onset.std_s for onset in sound.onsets])
        if distance_m < 2 * error_m and np.ptp(delays_s) < tolerance_s:
            # A few echoes can have the same TDOAs by chance; a repeated sound reaches every sensor.
            is_complete = len(sound.onsets) >= len(earlier.onsets)
            max_loss_db = _MIN_REPEAT_LOSS_DB if is_complete else MIN_ECHO_LOSS_DB
            return loss_db > max_loss_db or self._is_continuation(sound, earlier)
        # An image source emits with the original, and a scatterer when the sound reaches it.
        margin_s = self._max_delay_s / 2 + _LATE_SCATTERING_S
        is_scattered = (
            sound.emission_s < earlier.emission_s + distance_m / self._speed_mps + margin_s
        )
        may_be_chance = sound.is_measured.sum() < 5 and delay_s < 2 * margin_s
        return loss_db > MIN_ECHO_LOSS_DB and bool(is_scattered or may_be_chance)

    def _is_continuation(self, sound: Sound, earlier: Sound) -> bool:
        """Return True if the level neither fell to the noise floor nor rose at `sound`."""
        sensor = sound.clearest_onset.sensor
        interval_s = earlier.arrivals_s[sensor], sound.arrivals_s[sensor]
        _, ratios = self._history.compute_power_ratios(sensor, *interval_s)
        has_paused = (ratios[len(ratios) // 4 :] < MIN_ACTIVE_RATIO).any()
        rise_db = np.median([onset.total_rise_db for onset in sound.onsets])
        return bool(rise_db < _MIN_NEW_SOUND_RISE_DB and not has_paused)
