"""The identity, sequence counters and time origin of one audio stream."""

import os
from collections import Counter
from datetime import UTC, datetime, timedelta

from rtacoustic.messages.base import Message


class Stream:
    """Per-stream state. Outlives a pipeline, so that ids and `seq` continue across a reload."""

    def __init__(self, node: str, id: str | None = None) -> None:
        self.node = node
        self.id = id or os.urandom(6).hex()
        self.origin: datetime | None = (
            None  # of stream time 0: UTC, or naive if the zone is unknown
        )
        self._sent_counts: Counter[str] = Counter()
        self._last_ids: Counter[str] = Counter()

    def set_time(self, stream_time_s: float, time: datetime | float) -> None:
        """Map `stream_time_s` to `time`: POSIX seconds, or a datetime (naive stays naive)."""
        if not isinstance(time, datetime):
            time = datetime.fromtimestamp(time, UTC)
        time = time.astimezone(UTC) if time.tzinfo else time
        self.origin = time - timedelta(seconds=stream_time_s)

    def allocate_id(self, topic: str) -> int:
        """Return the next track or event id for `topic`, counting from 1."""
        self._last_ids[topic] += 1
        return self._last_ids[topic]

    def stamp_message[M: Message](self, message: M) -> M:
        """Set the envelope fields of an outgoing `message` in place, and return it."""
        topic = message.topic
        message.node, message.stream, message.seq = self.node, self.id, self._sent_counts[topic]
        self._sent_counts[topic] += 1
        if self.origin is not None:
            message.time = self.origin + timedelta(seconds=message.start_s)
        return message
