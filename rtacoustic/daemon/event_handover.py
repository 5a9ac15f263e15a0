"""Continuity of events when one pipeline replaces another."""

import math
from collections import deque
from collections.abc import Iterable
from datetime import timedelta

from msgspec.structs import replace

from rtacoustic.messages.scene import Event

_ONSET_TOLERANCE_S = 0.1  # between two pipelines' estimates
_RESUME_TIMEOUT_S = 5.0  # covers the delay of a new pipeline's first `start` message
_RETENTION_S = 10.0  # of ended events; longer than the audio that a new pipeline reprocesses


class EventHandover:
    """Reports each sound once, although both pipelines process the audio before a switch.

    The old pipeline's open events are suspended instead of ended. An event of the new pipeline that
    starts within a suspended event continues it under its id, and one that starts within an ended
    event is a duplicate. Times are in seconds of the stream.
    """

    def __init__(self) -> None:
        self._switch_s = -math.inf
        self._ended: deque[Event] = deque()
        self._suspended: dict[int, Event] = {}  # the withheld `end` messages, by id
        # Keyed by the new pipeline's ids: the suspended event's id, or None for a duplicate.
        self._resumed_ids: dict[int, int | None] = {}
        self._remainder_ids: set[int] = set()  # duplicates that are reported from the switch on

    def suspend_events(self, flushed_events: Iterable[Event], switch_s: float) -> list[Event]:
        """Withhold the `end` messages of the old pipeline's flush, and return the others."""
        messages = []
        for event in flushed_events:
            for message in self._translate_event(event):
                if message.phase == "end":
                    self._suspended[message.id] = message
                else:
                    messages.append(message)
        self._switch_s, self._resumed_ids, self._remainder_ids = switch_s, {}, set()
        return messages

    def filter_event(self, event: Event) -> list[Event]:
        """Return the messages to publish for the current pipeline's `event`."""
        return self._record_ends(self._translate_event(event))

    def end_expired_events(self, now_s: float) -> list[Event]:
        """Return the `end` messages of the suspended events that were not resumed in time."""
        expired_ids = [
            event.id
            for event in self._suspended.values()
            if now_s > event.end_s + _RESUME_TIMEOUT_S
            and event.id not in self._resumed_ids.values()
        ]
        return self._record_ends([self._suspended.pop(event_id) for event_id in expired_ids])

    def end_suspended_events(self) -> list[Event]:
        """Return the `end` messages of all suspended events, resumed or not."""
        self._resumed_ids = dict.fromkeys(self._resumed_ids)
        return self.end_expired_events(math.inf)

    def _record_ends(self, messages: list[Event]) -> list[Event]:
        for message in messages:
            if message.phase == "end":
                self._ended.append(message)
                while self._ended[0].end_s < message.end_s - _RETENTION_S:
                    self._ended.popleft()
        return messages

    def _translate_event(self, event: Event) -> list[Event]:
        if event.phase == "start" and event.start_s < self._switch_s:
            self._match_event(event)
        if event.id in self._remainder_ids:
            time = event.time and event.time + timedelta(seconds=self._switch_s - event.start_s)
            return [replace(event, start_s=self._switch_s, time=time)]
        if event.id not in self._resumed_ids:
            return [event]
        resumed_id = self._resumed_ids[event.id]
        if event.phase == "end":
            del self._resumed_ids[event.id]
        if event.phase == "start":
            return []
        if resumed_id is not None:
            suspended = self._suspended[resumed_id]
            if event.end_s <= suspended.end_s:
                return []  # a later event of the new pipeline may still resume it
            if event.phase == "end":
                del self._suspended[resumed_id]
            return [_merge_events(suspended, event)]
        if event.end_s <= self._switch_s + _ONSET_TOLERANCE_S:
            return []
        # The duplicate outlasted the switch, so it includes a sound that has not been reported.
        self._resumed_ids.pop(event.id, None)
        self._remainder_ids.add(event.id)
        (remainder,) = self._translate_event(event)
        return [replace(remainder, phase="start"), remainder]

    def _match_event(self, event: Event) -> None:
        """Record in `_resumed_ids` the old event within which `event` starts, if there is one."""
        candidates = [
            old_event
            for old_event in (*self._suspended.values(), *self._ended)
            if old_event.start_s < self._switch_s
            and event.start_s < old_event.end_s
            and old_event.start_s < max(event.end_s, event.start_s + _ONSET_TOLERANCE_S)
        ]
        if not candidates:
            return
        # Among simultaneous sources, prefer an unclaimed one with the same onset, then direction.
        best = min(
            candidates,
            key=lambda old_event: (
                old_event.id in self._resumed_ids.values(),
                abs(old_event.start_s - event.start_s) > _ONSET_TOLERANCE_S,
                old_event.id not in self._suspended,
                abs(((old_event.azimuth_deg or 0) - (event.azimuth_deg or 0) + 180) % 360 - 180),
            ),
        )
        is_resumable = best.id in self._suspended and best.id not in self._resumed_ids.values()
        self._resumed_ids[event.id] = best.id if is_resumable else None


def _merge_events(earlier: Event, later: Event) -> Event:
    """Return `earlier` extended to the end of `later`, with the estimates of the longer one."""
    later_duration_s = later.end_s - later.start_s
    longer = earlier if earlier.end_s - earlier.start_s > later_duration_s else later
    sel_db = longer.sel_db
    if longer is earlier or later.start_s > earlier.start_s + _ONSET_TOLERANCE_S:
        sel_db = _add_exposure_db(earlier, later)
    return replace(
        longer,
        id=earlier.id,
        phase=later.phase,
        node=later.node,
        time=earlier.time,
        start_s=earlier.start_s,
        end_s=later.end_s,
        track=later.track,
        peak_db=max(earlier.peak_db, later.peak_db),
        sel_db=sel_db,
    )


def _add_exposure_db(earlier: Event, later: Event) -> float | None:
    """Return the SEL of two overlapping events, taking the power of `later` as constant."""
    if earlier.sel_db is None or later.sel_db is None:
        return None
    new_fraction = (later.end_s - earlier.end_s) / (later.end_s - later.start_s)
    return 10 * math.log10(10 ** (earlier.sel_db / 10) + new_fraction * 10 ** (later.sel_db / 10))
