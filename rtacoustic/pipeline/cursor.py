"""A stage's position in its sample buffer, and its queue of upstream messages."""

from bisect import bisect_right
from collections.abc import Sequence
from collections.abc import Set as AbstractSet
from itertools import pairwise

from rtacoustic.messages.base import Message
from rtacoustic.pipeline.health import HealthStage
from rtacoustic.pipeline.sample_buffer import SampleBuffer
from rtacoustic.stage import Stage, WindowBatch


class StageCursor:
    """Times count from the start of the stream; sample indices, from its start or last gap."""

    def __init__(
        self, stage: Stage, buffer: SampleBuffer, earlier_cursors: Sequence[StageCursor]
    ) -> None:
        self.stage, self.buffer = stage, buffer
        self.window_index = 0  # of the next window
        self.next_window_end = stage.window.length  # in samples
        self.origin_s = 0.0
        self.producers = [
            cursor
            for cursor in earlier_cursors
            if not set(cursor.stage.topics).isdisjoint(stage.upstream_topics)
        ]
        self._consumers: list[StageCursor] = []
        for producer in self.producers:
            producer._consumers.append(self)
        self._upstream_queue: list[Message] = []

    def get_window_end_s(self, window_index: int) -> float:
        """Return the end time of a window, bit-identical to `WindowBatch.get_times_s`."""
        rate_hz, length, hop = self.stage.window
        return self.origin_s + (window_index * hop + length) / rate_hz

    def process_ready_windows(
        self,
        health: HealthStage,
        requested_topics: AbstractSet[str],
        wait_for_upstream: bool = True,
    ) -> Sequence[Message]:
        """Process complete windows; with `wait_for_upstream`, only those behind all producers."""
        _, length, hop = window = self.stage.window
        ready_indices = range(
            self.window_index,
            self.window_index + (self.buffer.end_sample - self.next_window_end) // hop + 1,
        )
        ends_s = [self.get_window_end_s(window_index) for window_index in ready_indices]
        if self.producers and wait_for_upstream:
            pending_s = min(
                producer.get_window_end_s(producer.window_index) for producer in self.producers
            )
            ends_s = [end_s for end_s in ends_s if end_s < pending_s]
        if not ends_s:
            return ()
        window_count, offset = len(ends_s), self.next_window_end - length - self.buffer.first_sample
        sample_count = (window_count - 1) * hop + length
        upstream = self._dequeue_upstream(ends_s) if self._upstream_queue else [()] * window_count
        batch = WindowBatch(
            *(
                window,
                self.buffer.samples,
                offset,
                sample_count,
                window_count,
                self.window_index,
                self.origin_s,
            ),
            *(health.get_healthy_mask(ends_s), upstream, requested_topics),
        )
        self.window_index += window_count
        self.next_window_end += window_count * hop
        return self._forward_messages(self.stage.process(batch))

    def finish_stage(
        self, health: HealthStage, requested_topics: AbstractSet[str]
    ) -> Sequence[Message]:
        """Pass the remaining samples to `Stage.finish`, and reset the position to sample 0."""
        window, infinite_ends_s = self.stage.window, [float("inf")]
        start = self.next_window_end - window.length
        tail = WindowBatch(
            *(
                window,
                self.buffer.samples,
                start - self.buffer.first_sample,
                self.buffer.end_sample - start,
                0,
            ),
            *(
                self.window_index,
                self.origin_s,
                health.get_healthy_mask(infinite_ends_s),
                self._dequeue_upstream(infinite_ends_s),
                requested_topics,
            ),
        )
        self.window_index, self.next_window_end = 0, window.length
        return self._forward_messages(self.stage.finish(tail))

    def _dequeue_upstream(self, ends_s: Sequence[float]) -> list[Sequence[Message]]:
        # The order must not depend on which stage delivered first.
        upstream_topics = self.stage.upstream_topics
        self._upstream_queue.sort(
            key=lambda message: (message.end_s, upstream_topics.index(message.topic))
        )
        times_s = [message.end_s for message in self._upstream_queue]
        boundaries = [0, *(bisect_right(times_s, end_s) for end_s in ends_s)]
        upstream: list[Sequence[Message]] = [
            self._upstream_queue[start:stop] for start, stop in pairwise(boundaries)
        ]
        del self._upstream_queue[: boundaries[-1]]
        return upstream

    def _forward_messages(self, messages: Sequence[Message]) -> Sequence[Message]:
        for consumer in self._consumers:
            consumer._upstream_queue += [
                m for m in messages if m.topic in consumer.stage.upstream_topics
            ]
        return messages
