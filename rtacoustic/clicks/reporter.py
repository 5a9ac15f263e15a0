"""When clicks and their trains' events are due, and the rate limit on isolated clicks."""

from collections import deque

from rtacoustic.clicks.measurement import MeasuredClick
from rtacoustic.clicks.tracker import Assignment, TrainTracker
from rtacoustic.clicks.train import Train
from rtacoustic.config.click import ClickSettings
from rtacoustic.dsp.jit import Doubles
from rtacoustic.events.reporter import CONTINUE_INTERVAL_S
from rtacoustic.messages.click import Click
from rtacoustic.messages.scene import Event
from rtacoustic.stage import StageContext

_BURST_S = 20.0  # the token bucket holds this many seconds of `max_isolated_per_s`


class ClickReporter:
    """Releases the clicks of one stretch of audio in time order, once their trains are known."""

    def __init__(
        self,
        context: StageContext,
        settings: ClickSettings,
        start_s: float,
        frequencies_hz: Doubles,
    ) -> None:
        self._context, self._settings, self._frequencies_hz = context, settings, frequencies_hz
        self._tracker = TrainTracker(start_s, settings.max_interval_s)
        self._pending: deque[Assignment] = deque()
        self._open_trains: list[Train] = []
        self._token_count, self._refill_s = _BURST_S * settings.max_isolated_per_s, start_s
        self._skipped_count = 0

    def add_click(self, click: MeasuredClick) -> None:
        self._pending.append(self._tracker.assign_click(click))

    def release_messages(self, now_s: float) -> tuple[list[Click], list[Event]]:
        """Return what is due when all clicks before `now_s` have been added."""
        clicks: list[Click] = []
        events: list[Event] = []
        deadline_s = now_s - self._tracker.hold_s
        while self._pending and (click := self._pending[0].click):
            train = self._pending[0].train
            if not train and click.peak_s > deadline_s:
                break
            self._pending.popleft().click = None
            if train:
                train.add_click(click, train.id or self._context.stream.allocate_id("click"))
                if train not in self._open_trains:
                    self._open_trains.append(train)
            elif not self._take_token(click.peak_s):
                self._skipped_count += 1
                continue
            click.message.skipped_count, self._skipped_count = self._skipped_count, 0
            clicks.append(click.message)
        for train in self._open_trains:
            if not train.message_count:
                events.append(train.build_event("start", self._frequencies_hz))
            train.has_ended = train.last_click_s + self._settings.max_interval_s < deadline_s
            if train.has_ended:
                events.append(train.build_event("end", self._frequencies_hz))
            elif train.duration_s >= train.message_count * CONTINUE_INTERVAL_S:
                events.append(train.build_event("continue", self._frequencies_hz))
        self._open_trains = [train for train in self._open_trains if not train.has_ended]
        return clicks, events

    def _take_token(self, time_s: float) -> bool:
        rate_hz = self._settings.max_isolated_per_s
        refilled_count = self._token_count + rate_hz * (time_s - self._refill_s)
        self._token_count, self._refill_s = min(refilled_count, _BURST_S * rate_hz), time_s
        has_token = self._token_count >= 1
        self._token_count -= has_token
        return has_token
