"""Event storage, with an audio clip around each event."""

from msgspec.structs import asdict

from rtacoustic.config.station import Store as StoreSettings
from rtacoustic.dsp.jit import Floats
from rtacoustic.messages.base import Message
from rtacoustic.messages.scene import Event
from rtacoustic.sink import Sink
from rtacoustic.store.audio_history import AudioHistory
from rtacoustic.store.clip_layout import ClipLayout
from rtacoustic.store.clips import PendingClip
from rtacoustic.store.event_table import InterruptedEvent
from rtacoustic.store.writer import StoreWriter

_MAX_EVENT_DELAY_S = 10.0  # an event reported up to this long after its start gets its pre-roll
_INTERRUPTION_MARGIN_S = 0.25  # an event that ends this close to a discontinuity was cut by it
_MAX_BUFFER_BYTES = 128 * 2**20  # limits both a clip and the history buffered before any event


class EventStore(Sink):
    """Selects the audio for each event's clip. All I/O is delegated to `writer`."""

    def __init__(self, settings: StoreSettings, travel_s: float = 0.0) -> None:
        """`travel_s` is how long after an event's time its sound may reach a sensor."""
        self.travel_s = travel_s
        self.writer = StoreWriter(settings)
        self.layout = ClipLayout()  # stored with each clip
        self._history = AudioHistory()
        self._ended_events: list[Event] = []  # since the last block
        self._rate_hz = self._max_sample_count = 0
        # By event ID: the latest message of each event whose clip is incomplete.
        self._pending_events: dict[int, Event] = {}

    def get_requested_topics(self) -> frozenset[str]:
        return frozenset({"event"})

    def append_audio(self, samples: Floats, first_sample: int, rate_hz: int) -> None:
        """Buffer `samples` (samples, channels) by reference, before their events are recorded."""
        if not len(samples):
            return
        if first_sample != self._history.end_sample or rate_hz != self._rate_hz:
            self.flush_segment()
        self._rate_hz, self._max_sample_count = rate_hz, _MAX_BUFFER_BYTES // samples[0].nbytes
        self._ended_events.clear()
        self._history.append_block(samples, first_sample)
        settings = self.writer.settings
        history_sample_count = (
            round((settings.pre_roll_s + _MAX_EVENT_DELAY_S + 3 * self.travel_s) * rate_hz)
            if settings.max_clip_s
            else 0
        )
        first_needed_sample = first_sample - min(history_sample_count, self._max_sample_count)
        for event in list(self._pending_events.values()):
            start, end = self._compute_clip_range(event)
            if end <= self._history.end_sample:
                self._enqueue_clip(event)
            else:
                first_needed_sample = min(first_needed_sample, start)
        self._history.discard_before(first_needed_sample)

    def send_message(self, message: Message) -> None:
        """Queue an event for writing, and track it until its clip is complete."""
        if not isinstance(message, Event):
            return
        self.writer.enqueue_event(message)
        if message.phase == "end" and self._history.end_sample:
            self._ended_events.append(message)
        if self.writer.settings.max_clip_s and (
            message.phase == "start" or message.id in self._pending_events
        ):
            self._pending_events[message.id] = message

    def flush_segment(self) -> None:
        """Handle a discontinuity: queue the pending clips as they are, and clear the history."""
        for event in self._ended_events:
            if self._history.end_sample / self._rate_hz - event.end_s < _INTERRUPTION_MARGIN_S:
                self.writer.enqueue_event(InterruptedEvent(**asdict(event)))
        self._ended_events.clear()
        for event in list(self._pending_events.values()):
            self._enqueue_clip(event)
        self._history = AudioHistory()

    def close(self) -> None:
        self.flush_segment()
        self.writer.close()

    def _compute_clip_range(self, event: Event) -> tuple[int, int]:
        """Return the clip's (start, end) sample indices; provisional until `event` has ended."""
        settings = self.writer.settings
        end_s = event.start_s + settings.max_clip_s
        if event.phase == "end":
            end_s = min(end_s, event.end_s + self.travel_s + settings.post_roll_s)
        start = round((event.start_s - settings.pre_roll_s) * self._rate_hz)
        # If the byte limit applies, the pre-roll takes at most half of it.
        start = max(start, round(event.start_s * self._rate_hz) - self._max_sample_count // 2)
        start = max(start, self._history.start_sample)
        return start, min(round(end_s * self._rate_hz), start + self._max_sample_count)

    def _enqueue_clip(self, event: Event) -> None:
        del self._pending_events[event.id]
        start, end = self._compute_clip_range(event)
        if blocks := self._history.get_views(start, end):
            offset_s = round(event.start_s - start / self._rate_hz, 6)
            self.writer.enqueue_clip(
                PendingClip(event, blocks, self._rate_hz, offset_s, self.layout)
            )
