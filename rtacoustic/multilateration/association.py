"""Greedy association of onsets into sounds, in order of arrival."""

import math
from collections.abc import Sequence

from rtacoustic.array.geometry import Geometry
from rtacoustic.multilateration.correlation import MAX_TEMPLATE_S
from rtacoustic.multilateration.echoes import MIN_ECHO_LOSS_DB, EchoRejector
from rtacoustic.multilateration.history import BlockHistory
from rtacoustic.multilateration.hypotheses import Hypothesis, HypothesisSearch
from rtacoustic.multilateration.locator import SoundLocator
from rtacoustic.multilateration.onsets import Onset
from rtacoustic.multilateration.sound import Sound

_MIN_LOG_ODDS = 2.0
_REPEAT_MARGIN = 8.0  # what a repeated sound may score above the bound for a new one
_MIN_CLUTTER_RATE_HZ = 0.02
_PRIOR_RATE_HZ = 3.0  # of clutter at a strength of 0 dB; it falls tenfold in 10 dB
_MEMORY_S = 12.0
_ECHO_COUNT = 2.0  # expected after an onset
_CLUTTER_MARGIN_DB = 6.0  # weaker onsets than this are no evidence that an onset is clutter
_REPEAT_COUNT = 3  # the recent sounds whose TDOAs are tried again
_MIN_CORRELATED_STRENGTH_DB = 8.0
_MIN_UNLOCATED_STRENGTH_DB = 20.0


class OnsetAssociator:
    """Decides on an onset once every onset that could compete for its partners is known."""

    def __init__(
        self,
        geometry: Geometry,
        search: HypothesisSearch,
        locator: SoundLocator,
        history: BlockHistory,
    ) -> None:
        self._search, self._locator, self._history = search, locator, history
        self._max_delay_s = 1.05 * geometry.max_delay_s + 0.1
        self._echoes = EchoRejector(history, self._max_delay_s, geometry.speed_mps)
        self._echo_s = self._echoes.echo_s
        self._onsets: list[Onset] = []  # the last `_MEMORY_S`, and the pending ones
        self._pending: list[Onset] = []  # in time order
        self._clutter_rates_hz: dict[Onset, float] = {}  # a cache
        self._recent: list[Sound] = []  # returned, without the echoes
        self.complete_s = -math.inf  # every sound that arrived before this has been returned

    def process_onsets(self, onsets: Sequence[Onset], known_until_s: float) -> list[Sound]:
        """Add `onsets` and return the sounds that are now decided, in order of arrival."""
        self._onsets += onsets
        self._pending = sorted([*self._pending, *onsets], key=lambda onset: onset.time_s)
        self._clutter_rates_hz.clear()
        self.complete_s = known_until_s - self._max_delay_s - max(self._max_delay_s, MAX_TEMPLATE_S)
        sounds = []
        while self._pending and self._pending[0].time_s < self.complete_s:
            sound = self._explain_onset(self._pending[0])
            if sound and math.isfinite(sound.error_m):
                self._claim_onsets(sound)
            else:
                del self._pending[0]
            if sound and not any(
                self._echoes.is_part_of(sound, earlier) for earlier in self._recent
            ):
                self._recent.append(sound)
                sounds.append(sound)
        self._onsets = [o for o in self._onsets if o.time_s > self.complete_s - _MEMORY_S]
        self._recent = [s for s in self._recent if s.first_arrival_s > self.complete_s - _MEMORY_S]
        return sounds

    def _explain_onset(self, oldest: Onset) -> Sound | None:
        """Return the sound of which `oldest` is the first arrival, or None if it is clutter."""
        reserved: set[Onset] = set()
        is_live = self._history.get_live_mask(oldest.time_s, oldest.time_s + self._max_delay_s)
        # Three sensors always fit exactly, so no sound could reach the usual odds.
        min_log_odds = _MIN_LOG_ODDS if is_live.sum() > 3 else 0.0
        while hypothesis := self._find_hypothesis(oldest, min_log_odds, reserved):
            rival = self._find_better_rival(hypothesis, reserved)
            if rival is None:
                located = self._locator.locate_hypothesis(hypothesis)
                if hypothesis.ambiguity_m > located.error_m and not located.is_coherent:
                    located.error_m += hypothesis.ambiguity_m
                return located
            reserved.update(rival.onsets)
        if oldest.strength_db < _MIN_CORRELATED_STRENGTH_DB or any(
            self._echoes.is_in_coda(oldest, sound) for sound in self._recent
        ):
            return None
        sound = self._locator.locate_by_correlation(oldest, is_live)
        if sound is None and oldest.strength_db > _MIN_UNLOCATED_STRENGTH_DB:
            return self._locator.build_unlocated_sound(oldest)
        return sound

    def _find_better_rival(self, hypothesis: Hypothesis, reserved: set[Onset]) -> Hypothesis | None:
        """Return a more probable hypothesis that starts later and needs one of the same onsets."""
        last_s = max(onset.time_s for onset in hypothesis.onsets)
        for anchor in self._pending[1:]:
            if anchor.time_s > last_s:
                break
            if anchor not in reserved:
                rival = self._find_hypothesis(anchor, hypothesis.log_odds, reserved)
                if rival and not set(rival.onsets).isdisjoint(hypothesis.onsets):
                    return rival
        return None

    def _find_hypothesis(
        self, anchor: Onset, min_log_odds: float, reserved: set[Onset]
    ) -> Hypothesis | None:
        """Return the best hypothesis above `min_log_odds` whose first arrival is `anchor`."""
        end_s = anchor.time_s + self._max_delay_s
        rates_hz = {
            onset: self._estimate_clutter_rate_hz(onset)
            for onset in self._pending[self._pending.index(anchor) :]
            if onset.time_s <= end_s and onset not in reserved
        }
        located = [sound for sound in self._recent if math.isfinite(sound.error_m)]
        if self._search.bound_log_odds(anchor, rates_hz) < min_log_odds - _REPEAT_MARGIN * bool(
            located
        ):
            return None
        is_live = self._history.get_live_mask(anchor.time_s, end_s)
        best = self._search.find_best_hypothesis(
            anchor, rates_hz, is_live, located[-_REPEAT_COUNT:]
        )
        return best if best and best.log_odds > min_log_odds else None

    def _estimate_clutter_rate_hz(self, onset: Onset) -> float:
        """Return the rate at which its sensor has onsets like `onset` that are not direct sound.

        It sums a prior, the unexplained onsets that are as strong, and the echoes of earlier ones.
        """
        if onset in self._clutter_rates_hz:
            return self._clutter_rates_hz[onset]
        rate_hz = _MIN_CLUTTER_RATE_HZ + _PRIOR_RATE_HZ * 10 ** (-onset.strength_db / 10)
        for other in self._onsets:
            if other.sensor != onset.sensor or other is onset:
                continue
            age_s = onset.time_s - other.time_s
            decay = math.exp(-2 * age_s / self._echo_s) if age_s > 0 else 0.0
            loss_db = onset.compute_loss_db(other)
            if loss_db > MIN_ECHO_LOSS_DB:
                rate_hz += _ECHO_COUNT * 2 / self._echo_s * decay
            if not other.is_located and other.strength_db > onset.strength_db - _CLUTTER_MARGIN_DB:
                is_own_echo = -self._echo_s < age_s < 0 and loss_db < 0
                rate_hz += (not is_own_echo) / _MEMORY_S + decay / self._echo_s
        self._clutter_rates_hz[onset] = rate_hz
        return rate_hz

    def _claim_onsets(self, sound: Sound) -> None:
        """Remove the onsets of `sound`, and any others at the arrivals that GCC found."""
        picked_sensors = {onset.sensor for onset in sound.onsets}
        sound.onsets += tuple(
            onset
            for onset in self._pending
            if onset.sensor not in picked_sensors
            and sound.is_measured[onset.sensor]
            and abs(onset.time_s - sound.arrivals_s[onset.sensor]) < 0.03 + 4 * onset.std_s
        )
        for onset in sound.onsets:
            onset.is_located = True
        self._pending = [onset for onset in self._pending if not onset.is_located]
        self._clutter_rates_hz.clear()
