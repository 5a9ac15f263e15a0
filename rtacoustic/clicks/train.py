"""A click train's running totals, and its `event` messages."""

import math
from typing import Literal

import numpy as np

from rtacoustic.clicks.measurement import MeasuredClick
from rtacoustic.dsp.jit import Doubles
from rtacoustic.messages.click import Click
from rtacoustic.messages.scene import Event

TRAIN_LABEL = "click_train"

_ENERGY_QUANTILES = (0.05, 0.95)


class Train:
    """The clicks of one animal. The totals cover those that are published so far."""

    def __init__(self) -> None:
        self.id = 0  # until its first click is published
        self.last_click_s = -math.inf  # the latest that is assigned, published or not
        self.has_ended = False
        self._latest: Click
        self._start_s: float
        self.message_count = 0  # of its event

    @property
    def duration_s(self) -> float:
        return self._latest.end_s - self._start_s

    def add_click(self, click: MeasuredClick, train_id: int) -> None:
        """Add the next click in time, and set its `train` and `interval_s`."""
        message = click.message
        if not self.id:
            self.id, self._start_s, self._strongest = train_id, message.start_s, click
            self._exposures = np.zeros(len(click.exposures))
            self._located: Click = message
        else:
            message.interval_s = message.start_s - self._latest.start_s
        message.train, self._latest = train_id, message
        self._exposures += click.exposures
        if click.peak_db > self._strongest.peak_db:
            self._strongest = click
        if message.ambiguity:
            self._located = message

    def build_event(
        self, phase: Literal["start", "continue", "end"], frequencies_hz: Doubles
    ) -> Event:
        """Return the event under the train's id. `frequencies_hz` are the bins of `exposures`."""
        self.message_count += 1
        located = self._located
        cumulative = self._exposures.cumsum()
        low, high = cumulative.searchsorted(cumulative[-1] * np.array(_ENERGY_QUANTILES))
        return Event(
            start_s=self._start_s,
            end_s=self._latest.end_s,
            id=self.id,
            phase=phase,
            label=TRAIN_LABEL,
            confidence=None,
            peak_db=self._strongest.peak_db,
            sel_db=10 * math.log10(cumulative[-1]),
            snr_db=self._strongest.message.snr_db,
            channel=self._strongest.message.channel,
            low_hz=float(frequencies_hz[low]),
            high_hz=float(frequencies_hz[high]),
            azimuth_deg=located.azimuth_deg,
            elevation_deg=located.elevation_deg,
            error_deg=located.error_deg,
            compass_deg=located.compass_deg,
            ambiguity=located.ambiguity,
            alternate_azimuth_deg=located.alternate_azimuth_deg,
        )
