"""A backlog of recent daemon messages, shared by all web clients."""

import math
import threading
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import msgspec
import numpy as np

from rtacoustic.messages.base import Message
from rtacoustic.messages.codec import DEFAULT_TOPICS
from rtacoustic.messages.scene import Event
from rtacoustic.messages.sound import Spectrum
from rtacoustic.messages.status import Status
from rtacoustic.transport.subscriber import Subscription

IDLE_TOPICS = ("status", "event")

_ACTIVE_TOPICS = (*DEFAULT_TOPICS, "spectrum")
_LINGER_S = 30.0  # stay subscribed this long after the last read, so that a reload has no gap
_LIVENESS_TIMEOUT_S = 3.5  # a daemon is down after this long without a message
_MAX_BACKLOG_BYTES = 3 * 2**20
_MAX_EVENT_COUNT = 100
_MAX_BIN_COUNT = 1024
_DYNAMIC_RANGE_DB = 127.5  # range of one byte in 0.5 dB steps


@dataclass
class DaemonLink:
    """A daemon's endpoint, latest status and liveness."""

    endpoint: str
    status: Status | None = None
    last_received_s: float = -math.inf

    @property
    def is_up(self) -> bool:
        is_stopping = self.status is not None and self.status.state == "stopping"
        return not is_stopping and time.monotonic() - self.last_received_s < _LIVENESS_TIMEOUT_S


class MessageFeed:
    """A bounded backlog. Each client keeps only a cursor, so a slow client skips ahead."""

    def __init__(self, endpoints: Sequence[str]) -> None:
        self.links = [DaemonLink(endpoint) for endpoint in endpoints]
        self.is_closed = False
        self._lock = threading.Lock()
        self._backlog: deque[msgspec.Raw] = deque()
        self._backlog_bytes = self._message_count = 0
        # The latest message of each event, by (link index, stream, id); these outlive the backlog.
        self._events: dict[tuple[int, str, int], msgspec.Raw] = {}
        self._last_read_s = -math.inf

    def receive_messages(self, link_index: int, subscription: Subscription) -> None:
        """Receive one daemon's messages until closed; only `IDLE_TOPICS` if no client reads."""
        is_active = False
        while not self.is_closed:
            if is_active != (time.monotonic() - self._last_read_s < _LINGER_S):
                is_active = not is_active
                subscription.change_topics(_ACTIVE_TOPICS if is_active else IDLE_TOPICS)
            if message := subscription.poll(0.2):
                self.add_message(link_index, message)

    def add_message(self, link_index: int, message: Message) -> None:
        """Update the daemon's liveness and append `message` to the backlog as JSON."""
        link = self.links[link_index]
        link.last_received_s = time.monotonic()
        if isinstance(message, Status):
            link.status = message
        if isinstance(message, Spectrum):
            if len(message.shape) != 2 or 0 in message.shape:
                return
            message = _compress_spectrum(message)
        entry = msgspec.Raw(msgspec.json.encode((link_index, link.last_received_s, message)))
        with self._lock:
            if isinstance(message, Event):
                self._events[link_index, message.stream, message.id] = entry
                if len(self._events) > _MAX_EVENT_COUNT:
                    del self._events[next(iter(self._events))]
            self._backlog.append(entry)
            self._backlog_bytes += len(entry)
            self._message_count += 1
            while self._backlog_bytes > _MAX_BACKLOG_BYTES:
                self._backlog_bytes -= len(self._backlog.popleft())

    def read_batch(self, cursor: int | None) -> tuple[int, bytes]:
        """Return the next cursor and the messages after `cursor` (None at first) as JSON."""
        self._last_read_s = now_s = time.monotonic()
        with self._lock:
            unread_count = max(self._message_count - (cursor or 0), 0)
            entries = list(islice(reversed(self._backlog), unread_count))[::-1]
            has_skipped = cursor is None or unread_count > len(entries)
            events = list(self._events.values()) if has_skipped else []
            cursor = self._message_count
        links = [{"endpoint": link.endpoint, "up": link.is_up} for link in self.links]
        batch = {"now_s": now_s, "links": links, "events": events, "entries": entries}
        return cursor, msgspec.json.encode(batch)

    def has_unread(self, cursor: int | None) -> bool:
        return cursor != self._message_count


def _compress_spectrum(spectrum: Spectrum) -> Spectrum:
    """Max-pool `spectrum` to at most `_MAX_BIN_COUNT` bins and quantize each to one byte."""
    line_count, bin_count = spectrum.shape
    pool_size = math.ceil(bin_count / _MAX_BIN_COUNT)
    values_db = np.nan_to_num(spectrum.values, nan=-500.0).clip(-500.0, 500.0)
    values_db = np.maximum.reduceat(values_db, np.arange(0, bin_count, pool_size), axis=1)
    floor_db = math.ceil(values_db.max()) - _DYNAMIC_RANGE_DB
    codes = np.rint(2 * (values_db - floor_db)).clip(0, 255).astype(np.uint8)
    return msgspec.structs.replace(
        spectrum,
        shape=(line_count, codes.shape[1]),
        first_hz=spectrum.first_hz + spectrum.step_hz * (pool_size - 1) / 2,
        step_hz=spectrum.step_hz * pool_size,
        values={"floor_db": floor_db, "half_db": codes.tobytes()},
    )
