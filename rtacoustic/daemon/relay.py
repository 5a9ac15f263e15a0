"""The audio data path: from a ring buffer, through the pipeline, to the sinks."""

from collections import Counter
from collections.abc import Iterable, Sequence

from rtacoustic.capture.clock import get_monotonic_s
from rtacoustic.capture.reader import AudioChunk, CaptureReader
from rtacoustic.capture.ring import RingBuffer
from rtacoustic.daemon.event_handover import EventHandover
from rtacoustic.messages.base import Message
from rtacoustic.messages.scene import Event
from rtacoustic.messages.stream import Stream
from rtacoustic.pipeline.core import Pipeline
from rtacoustic.sink import Sink
from rtacoustic.store.audio_history import AudioHistory

_OVERLAP_S = 2.0  # reprocessed by a new pipeline, so that no window is lost in the switch


class StreamProcessor:
    """Never blocks: `process_next_chunk` handles available audio and sets the next wakeup."""

    def __init__(self, sinks: Sequence[Sink], node: str) -> None:
        self.stream = Stream(node)
        self.pipeline: Pipeline | None = None
        self.sinks = sinks
        self.reader: CaptureReader | None = None
        self.ring: RingBuffer | None = None  # the ring buffer being read
        self.busy_s = 0.0  # total processing time
        self._topics_by_sink: list[frozenset[str]] | None = None
        self._history = AudioHistory()
        self._sent_until_s: dict[str, float] = {}
        self._sent_counts: Counter[str] = Counter()  # by topic
        self._handover = EventHandover()

    def matches_format(self, ring: RingBuffer) -> bool:
        """Return whether the pipeline was built for the rate and channel count of `ring`."""
        pipeline = self.pipeline
        return pipeline is not None and _get_input_format(pipeline) == (
            ring.rate_hz,
            ring.channel_count,
        )

    def switch_ring(self, ring: RingBuffer | None) -> None:
        """Drain the current ring buffer, then switch to `ring` (of matching format) or None."""
        while self.process_next_chunk():
            pass
        self._flush_segment()
        self.ring = ring
        if ring is not None and self.reader is not None:
            self.reader.switch_ring(ring)
        elif ring is not None:
            self.reader = CaptureReader(ring)

    def process_next_chunk(self) -> bool:
        """Process one chunk, if available. Return whether another is available."""
        pipeline, reader = self.pipeline, self.reader
        if self.ring is None or pipeline is None or reader is None:
            return False
        start_s = get_monotonic_s()
        self._update_requested_topics(pipeline)
        if (chunk := reader.read()) is not None:
            self._process_chunk(pipeline, chunk)
        reader.set_wakeup_sample(pipeline.next_output_sample)
        self.busy_s += get_monotonic_s() - start_s
        return reader.has_backlog

    def replace_pipeline(self, pipeline: Pipeline) -> None:
        """Switch to `pipeline`. With the same rate and channel count, the stream has no gap."""
        old_pipeline = self.pipeline
        if (
            old_pipeline is not None
            and self.reader is not None
            and _get_input_format(old_pipeline) != _get_input_format(pipeline)
        ):
            self.switch_ring(None)
            self.stream, self.reader = Stream(self.stream.node), None
            self._sent_counts.clear()
        elif old_pipeline is not None:
            # Results that start before the overlap, such as a long level interval, cannot be
            # recomputed.
            overlap_start_s = self._history.start_sample / old_pipeline.sample_rate
            messages = old_pipeline.flush()
            self._emit_messages(
                m
                for m in messages
                if not isinstance(m, Event) and (m.is_stateful or m.start_s < overlap_start_s)
            )
            self._send_messages(
                self._handover.suspend_events(
                    (m for m in messages if isinstance(m, Event)),
                    self._history.end_sample / old_pipeline.sample_rate,
                )
            )
        self.stream.node = pipeline.config.node
        pipeline.restart(self.stream)
        self.pipeline, self._topics_by_sink = pipeline, None
        self._update_requested_topics(pipeline)
        self._reprocess_history(pipeline)

    def end_suspended_events(self) -> None:
        """End the events that were open when the pipeline was last replaced."""
        self._send_messages(self._handover.end_suspended_events())

    def _update_requested_topics(self, pipeline: Pipeline) -> None:
        topics_by_sink = [sink.get_requested_topics() for sink in self.sinks]
        if topics_by_sink != self._topics_by_sink:
            self._topics_by_sink = topics_by_sink
            pipeline.requested_topics = frozenset().union(*topics_by_sink)

    def _process_chunk(self, pipeline: Pipeline, chunk: AudioChunk) -> None:
        if chunk.first_sample != self._history.end_sample:
            self._flush_segment()
        for sink in self.sinks:
            sink.append_audio(chunk.samples, chunk.first_sample, pipeline.sample_rate)
        self._emit_messages(pipeline.process(chunk.samples, chunk.first_sample, chunk.time_s))
        end_s = chunk.end_sample / pipeline.sample_rate
        self._send_messages(self._handover.end_expired_events(end_s))
        self._history.append_block(chunk.samples, chunk.first_sample)
        self._history.discard_before(chunk.end_sample - round(_OVERLAP_S * pipeline.sample_rate))

    def _flush_segment(self) -> None:
        if self.pipeline:
            self._emit_messages(self.pipeline.flush())
        self.end_suspended_events()
        self._handover = EventHandover()
        for sink in self.sinks:
            sink.flush_segment()
        self._history, self._sent_until_s = AudioHistory(), {}

    def _reprocess_history(self, pipeline: Pipeline) -> None:
        """Feed the recent audio to a new `pipeline` and emit only the messages not yet sent."""
        messages, first_sample = [], self._history.start_sample
        for block in self._history.get_views(first_sample, self._history.end_sample):
            messages += pipeline.process(block, first_sample)
            first_sample += len(block)
        self._emit_messages(
            [
                m
                for m in messages
                if isinstance(m, Event) or m.end_s > self._sent_until_s.get(m.topic, 0.0) + 1e-6
            ]
        )

    def _emit_messages(self, messages: Iterable[Message]) -> None:
        for message in messages:
            self._send_messages(
                self._handover.filter_event(message) if isinstance(message, Event) else [message]
            )

    def _send_messages(self, messages: Iterable[Message]) -> None:
        for message in messages:
            # The pipelines' own numbers include the duplicates that a reload discards.
            message.seq = self._sent_counts[message.topic]
            self._sent_counts[message.topic] += 1
            for sink in self.sinks:
                sink.send_message(message)
            self._sent_until_s[message.topic] = message.end_s


def _get_input_format(pipeline: Pipeline) -> tuple[int, int]:
    return pipeline.sample_rate, pipeline.channels
