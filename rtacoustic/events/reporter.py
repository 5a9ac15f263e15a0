"""When an event's `start`, `continue` and `end` messages are due, and what they hold."""

import math
from collections.abc import Sequence
from typing import Literal

from rtacoustic.events.labels import UNKNOWN_LABEL
from rtacoustic.events.open_event import OpenEvent
from rtacoustic.events.resources import EventResources
from rtacoustic.messages.scene import Event, Track
from rtacoustic.messages.what import BACKGROUND, UNKNOWN
from rtacoustic.recognize.event_scorer import EventLabel
from rtacoustic.stage import StageContext

CONTINUE_INTERVAL_S = 60.0
_MAX_DIRECTION_WAIT_S = 0.25  # for the first bearing, before `start`
# The first label needs this fraction of a model window, so it comes within one window.
_MIN_LABEL_FRACTION = 0.35
_START_UP_CLICK_S = 0.1  # converters click as they start
_CLICK_S = 0.05
_TRACK_GATE_DEG = 20.0


class EventReporter:
    """Converts open events to messages."""

    def __init__(
        self, context: StageContext, resources: EventResources, *, reports_unknown: bool
    ) -> None:
        self._context, self._resources = context, resources
        self._reports_unknown = reports_unknown
        window = resources.locator.window if resources.locator else None
        self._locate_window_s = window.length / window.rate_hz if window else 0.0
        # By then every window that holds an event's last sound has arrived.
        self._settling_s = max(resources.model_window_s * 0.75, self._locate_window_s)

    def link_tracks(self, events: Sequence[OpenEvent], tracks: Sequence[Track]) -> None:
        """Count, for each event, the windows in which a track is detected in its direction."""
        directions = self._resources.directions
        for track in tracks:
            for event in events:
                if directions and track.heard and event.observations:
                    latest = event.observations[-1].observation
                    if latest.bearing.end_s >= track.start_s and (
                        directions.compute_separation_deg(latest, track) < _TRACK_GATE_DEG
                    ):
                        event.track_votes[track.id] += 1

    def report_events(self, events: list[OpenEvent], now_s: float) -> list[Event]:
        """Return the messages that are due, and remove from `events` those that have ended."""
        messages = []
        for event in list(events):
            has_ended = event.is_closed and now_s - event.end_s >= self._settling_s
            if event.id is None and self._is_reportable(event, now_s, has_ended):
                event.id = self._context.stream.allocate_id("event")
                messages.append(self._build_message(event, "start"))
            if has_ended:
                events.remove(event)
                if event.id is not None:
                    messages.append(self._build_message(event, "end"))
            elif event.id is not None and event.end_s - event.reported_s >= CONTINUE_INTERVAL_S:
                event.reported_s = event.end_s - (event.end_s - event.start_s) % CONTINUE_INTERVAL_S
                messages.append(self._build_message(event, "continue"))
        return messages

    def _is_reportable(self, event: OpenEvent, now_s: float, has_ended: bool) -> bool:
        age_s, resources = now_s - event.start_s, self._resources
        if not event.is_confirmed or event.end_s <= event.start_s:
            return False
        needs_direction = resources.locator and not (event.observations or has_ended)
        if needs_direction and age_s < max(_MAX_DIRECTION_WAIT_S, self._locate_window_s):
            return False
        if event.detected_label:
            return True
        if event.enclosing and all(
            abs(end_s - event.start_s) < _CLICK_S for end_s in (event.end_s, event.enclosing.end_s)
        ):
            return False  # the click with which the sound beneath it stops, unless that goes on
        if event.end_s - event.start_s < resources.settings.min_duration_s:
            return False
        if not resources.labeller:
            return event.end_s > _START_UP_CLICK_S
        recent, window_s = event.evidence.recent, resources.model_window_s
        labelled_s = recent[-1][0].end_s - event.start_s if recent else 0.0
        if labelled_s < _MIN_LABEL_FRACTION * window_s and age_s < window_s and not has_ended:
            return False
        label = self._decide_label(event)
        if label == UNKNOWN_LABEL:
            return self._reports_unknown and event.end_s > _START_UP_CLICK_S
        return label is not None and label.label != BACKGROUND

    def _decide_label(self, event: OpenEvent) -> EventLabel | None:
        """Return the label, or None without a model or if it is part of the sound beneath it."""
        labeller, enclosing = self._resources.labeller, event.enclosing
        if event.detected_label or not labeller:
            return event.detected_label
        label = labeller.label_event(event.evidence)
        if (
            label.label not in (UNKNOWN, BACKGROUND)
            and event.id is None
            and enclosing
            and enclosing.id is not None
            and enclosing.end_s >= event.start_s
            and labeller.label_event(enclosing.evidence).label == label.label
        ):
            return None
        return label

    def _build_message(self, event: OpenEvent, phase: Literal["start", "continue", "end"]) -> Event:
        label = self._decide_label(event)
        if label and label.label == BACKGROUND:  # its start is published, so it must have an end
            label = UNKNOWN_LABEL
        message = Event(
            start_s=event.start_s,
            end_s=event.end_s,
            id=event.id or 0,
            phase=phase,
            label=label.label if label else None,
            confidence=label.confidence if label else None,
            peak_db=-math.inf,
            track=event.track,
        )
        if exposure := event.sum_exposure():
            self._resources.meter.fill_levels(message, exposure)
        if self._resources.directions and event.observations:
            self._resources.directions.fill_direction(message, event.observations)
        return message
