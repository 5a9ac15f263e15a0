"""What is known of one event so far."""

from collections import Counter, deque
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rtacoustic.events.direction import WeightedObservation
from rtacoustic.events.labels import EvidenceAverage
from rtacoustic.events.levels import Exposure
from rtacoustic.events.spectrogram import Block
from rtacoustic.recognize.event_scorer import EventLabel

_OBSERVATION_COUNT = 40  # the latest; a lasting sound may move


class Contribution(NamedTuple):
    """An event's sound in one block."""

    start_s: float
    end_s: float
    exposure: Exposure
    energy: float  # above the noise, summed over channels and bands

    def scale_by(self, fraction: float) -> Contribution:
        exposure = self.exposure.scale_by(fraction)
        return self._replace(exposure=exposure, energy=fraction * self.energy)


def make_contribution(
    block: Block, is_active: NDArray[np.bool_], hop_s: float, exposure: Exposure
) -> Contribution:
    """Return a contribution that spans the active frames of `block`."""
    times_s = block.times_s[is_active]
    end_s = min(float(times_s[-1]) + hop_s, block.end_s)
    energy = float(np.maximum(exposure.signal, 0).sum())
    return Contribution(float(times_s[0]), end_s, exposure, energy)


class OpenEvent:
    """Accumulates one source's sound. The last `memory_s` can still move to another event."""

    def __init__(self, start_s: float, memory_s: float, *, is_confirmed: bool = True) -> None:
        self.start_s = self.end_s = start_s
        self.is_confirmed = is_confirmed  # otherwise it may be an echo, or ambient noise
        self.is_closed = False  # no more sound will be added
        self.id: int | None = None  # once its start is published
        self.reported_s = start_s  # `end_s` at the last `continue` message
        self.observations: deque[WeightedObservation] = deque(maxlen=_OBSERVATION_COUNT)
        self.track_votes: Counter[int] = Counter()
        self.evidence = EvidenceAverage()
        self.detected_label: EventLabel | None = None  # from the detector, in place of evidence
        self.enclosing: OpenEvent | None = None  # the lasting sound beneath it
        self._memory_s = memory_s
        self._recent: deque[Contribution] = deque()
        self._earlier: Exposure | None = None

    @property
    def track(self) -> int | None:
        return max(self.track_votes, key=self.track_votes.__getitem__, default=None)

    def add_contribution(self, contribution: Contribution) -> None:
        self._recent.append(contribution)
        self.end_s = max(self.end_s, contribution.end_s)
        while self._recent[0].end_s < self.end_s - self._memory_s:
            exposure = self._recent.popleft().exposure
            self._earlier = self._earlier.add_exposure(exposure) if self._earlier else exposure

    def sum_exposure(self) -> Exposure | None:
        total = self._earlier
        for contribution in self._recent:
            total = total.add_exposure(contribution.exposure) if total else contribution.exposure
        return total

    def sum_energy(self, start_s: float, end_s: float) -> float:
        """Return the energy of the recent blocks whose midpoint is in the interval."""
        return sum(
            contribution.energy
            for contribution in self._recent
            if start_s <= (contribution.start_s + contribution.end_s) / 2 < end_s
        )

    def absorb_event(self, other: OpenEvent) -> None:
        """Take the sound of an unconfirmed event that proved not to be another source."""
        self._recent = deque(sorted([*self._recent, *other._recent], key=lambda c: c.start_s))
        self.end_s = max(self.end_s, other.end_s)

    def split_off(self, earliest_s: float, latest_s: float) -> OpenEvent | None:
        """Close this event at the largest change within the interval, and return the remainder."""
        recent = list(self._recent)
        indices = [k for k in range(1, len(recent)) if earliest_s <= recent[k].start_s <= latest_s]
        if not indices:
            return None
        spectra = np.log1p(
            [c.exposure.signal.clip(0).sum(0) / (c.exposure.noise.sum(0) + 1e-30) for c in recent]
        )
        index = max(
            indices,
            key=lambda k: (
                np.abs(spectra[k : k + 3].mean(0) - spectra[max(k - 3, 0) : k].mean(0)).sum()
                + (recent[k].start_s - recent[k - 1].end_s) * len(spectra[0]) * 10
            ),
        )
        later = OpenEvent(recent[index].start_s, self._memory_s)
        later.enclosing, later.end_s, later._recent = (
            self.enclosing,
            self.end_s,
            deque(recent[index:]),
        )
        self._recent, self.end_s, self.is_closed = (
            deque(recent[:index]),
            recent[index - 1].end_s,
            True,
        )
        while self.observations and self.observations[-1].observation.bearing.end_s > later.start_s:
            later.observations.appendleft(self.observations.pop())
        return later
