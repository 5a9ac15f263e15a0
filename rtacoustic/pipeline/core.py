"""The pipeline shared by `run`, `replay`, `analyze` and the Python API."""

import math
from collections.abc import Callable, Iterable
from datetime import datetime

import numpy as np
from numpy.typing import ArrayLike

from rtacoustic.config import Config
from rtacoustic.dsp.frames import convert_to_block
from rtacoustic.dsp.jit import Floats
from rtacoustic.errors import InputError
from rtacoustic.messages.base import Message
from rtacoustic.messages.scene import Event, Track
from rtacoustic.messages.status import ChannelHealth
from rtacoustic.messages.stream import Stream
from rtacoustic.messages.where import Fix
from rtacoustic.pipeline.catalog import build_stages, get_available_topics, validate_topics
from rtacoustic.pipeline.channels import select_channels
from rtacoustic.pipeline.cursor import StageCursor
from rtacoustic.pipeline.health import HealthStage
from rtacoustic.pipeline.sample_buffer import SampleBuffer
from rtacoustic.pipeline.warm_up import generate_warm_up_blocks
from rtacoustic.stage import StageContext

_MAX_BLOCK_VALUES = 1 << 18  # longer blocks are split, to fit the CPU cache
_MAX_WAKEUP_INTERVAL_S = 0.5
_RESAMPLER_POLL_S = 0.02


class Pipeline:
    """Converts blocks of any length to messages, which do not depend on the block lengths.

    `channels` is the number of columns in a block; `config.input.channels` selects among them.
    `topics` defaults to all that the configuration can produce but `audio`. With
    `defer_background_tasks` the caller runs `background_tasks`, such as training the locator, on
    its own thread.
    """

    def __init__(
        self,
        config: Config,
        sample_rate: int,
        channels: int,
        *,
        topics: Iterable[str] | None = None,
        stream: Stream | None = None,
        defer_background_tasks: bool = False,
    ) -> None:
        self._channel_indices = select_channels(config, sample_rate, channels)
        self.config, self.sample_rate, self.channels = config, int(sample_rate), channels
        self.topics = (
            get_available_topics(config) if topics is None else validate_topics(config, topics)
        )
        selected_count = len(self._channel_indices)
        self._context = StageContext(
            config, self.sample_rate, selected_count, self.topics, stream or Stream(config.node)
        )
        self._local_frame = config.array.local_frame
        self._health_stage = HealthStage(self._context)
        stages = [self._health_stage, *build_stages(self._context)]
        rates_hz = {stage.window.rate_hz for stage in stages}
        buffers = {
            rate_hz: SampleBuffer(self.sample_rate, rate_hz, selected_count) for rate_hz in rates_hz
        }
        self._cursors: list[StageCursor] = []
        for stage in stages:
            self._cursors.append(StageCursor(stage, buffers[stage.window.rate_hz], self._cursors))
        self._input_buffer = buffers.pop(self.sample_rate)
        self._resampled_buffers = list(buffers.values())
        self._max_block_length = _MAX_BLOCK_VALUES // selected_count
        self._origin_sample = 0  # the stream index of the buffers' sample 0
        self._next_window_end = 0  # no input-rate window is complete before this sample
        self.requested_topics = self.topics
        self.background_tasks: list[Callable[[], None]] = [
            stage.background_task for stage in stages if stage.background_task
        ]
        while self.background_tasks and not defer_background_tasks:
            self.background_tasks.pop(0)()

    @property
    def stream(self) -> Stream:
        return self._context.stream

    @property
    def health(self) -> list[ChannelHealth]:
        """The state of each channel in use."""
        return self._health_stage.states

    @property
    def requested_topics(self) -> frozenset[str]:
        """The topics that `process` returns. Changing them never changes a value."""
        return self._requested_topics

    @requested_topics.setter
    def requested_topics(self, topics: Iterable[str]) -> None:
        self._requested_topics = self.topics.intersection(topics)
        self._computed_topics = self._requested_topics.union(
            *(cursor.stage.upstream_topics for cursor in self._cursors)
        )
        self._computed_topics &= self._context.topics

    @property
    def next_output_sample(self) -> int:
        """The stream length at which the next requested message may be available."""
        current_sample = self._input_buffer.end_sample
        output_sample = current_sample + round(_MAX_WAKEUP_INTERVAL_S * self.sample_rate)
        for cursor in self._cursors:
            if not self._requested_topics.isdisjoint(cursor.stage.topics):
                end = math.ceil(cursor.next_window_end * self.sample_rate / cursor.buffer.rate_hz)
                retry_sample = current_sample + round(_RESAMPLER_POLL_S * self.sample_rate)
                output_sample = min(output_sample, end if end > current_sample else retry_sample)
        return self._origin_sample + output_sample

    def process(
        self,
        block: ArrayLike,
        first_sample: int | None = None,
        time: datetime | float | None = None,
    ) -> list[Message]:
        """Process `block` (samples, channels) and return the messages that it completes.

        `first_sample` is the block's index in the stream; a jump forward is a gap, which no window
        spans. `time` is the capture time of that sample: a datetime or POSIX seconds.
        """
        samples = convert_to_block(block)
        if samples.shape[1] != self.channels:
            raise InputError(
                f"the block has the shape {samples.shape}; expected (samples, {self.channels})"
            )
        messages = [] if first_sample is None else self._skip_to_sample(int(first_sample))
        if time is not None:
            self.stream.set_time(
                (self._origin_sample + self._input_buffer.end_sample) / self.sample_rate, time
            )
        if len(samples) <= self._max_block_length:
            self._process_block(samples, messages)
        else:
            for start in range(0, len(samples), self._max_block_length):
                self._process_block(samples[start : start + self._max_block_length], messages)
        return messages

    def flush(self) -> list[Message]:
        """End the audio here: return the buffered results, and close tracks and events."""
        if not self._input_buffer.end_sample:
            return []
        for buffer in self._resampled_buffers:
            buffer.append_resampled(self._input_buffer, 0, is_last=True)
        messages: list[Message] = []
        for cursor in self._cursors:
            messages += cursor.process_ready_windows(
                self._health_stage, self._computed_topics, wait_for_upstream=False
            )
        # The health stage finishes last, because the others query it.
        for cursor in (*self._cursors[1:], self._cursors[0]):
            messages += cursor.finish_stage(self._health_stage, self._computed_topics)
        self._reset_origin(self._origin_sample + self._input_buffer.end_sample)
        return self._stamp_requested_messages(messages)

    def restart(self, stream: Stream | None = None) -> None:
        """Discard pending results and start a new stream. Far cheaper than a new pipeline."""
        self._context.stream = Stream("")
        self.flush()
        self._reset_origin(0)
        self._health_stage.states = ["ok"] * len(self._channel_indices)
        self._context.stream = stream or Stream(self.config.node)

    def warm_up(self) -> None:
        """Compile or load every kernel by processing a synthetic signal. Call before any audio."""
        stream, requested_topics = self.stream, self.requested_topics
        self._context.stream, self.requested_topics = Stream(""), self.topics
        max_window_s = max(cursor.get_window_end_s(0) - cursor.origin_s for cursor in self._cursors)
        for signal in generate_warm_up_blocks(self._context, max_window_s):
            block = np.zeros((len(signal), self.channels), np.float32)
            block[:, self._channel_indices] = signal
            self.process(block)
        self.restart(stream)
        self.requested_topics = requested_topics

    def _skip_to_sample(self, sample: int) -> list[Message]:
        expected = self._origin_sample + self._input_buffer.end_sample
        if sample == expected:
            return []
        if sample < expected:
            raise InputError(f"first_sample {sample} precedes the stream position {expected}")
        messages = self.flush()
        self._reset_origin(sample)
        return messages

    def _reset_origin(self, sample: int) -> None:
        self._origin_sample, self._next_window_end = sample, 0
        for cursor in self._cursors:
            cursor.origin_s = sample / self.sample_rate
            cursor.buffer.reset_position()

    def _process_block(self, samples: Floats, messages: list[Message]) -> None:
        buffer = self._input_buffer
        if buffer.append_block(samples, self._channel_indices):
            self._health_stage.record_invalid_samples(
                buffer.end_sample - len(samples), samples[:, self._channel_indices]
            )
        for resampled_buffer in self._resampled_buffers:
            resampled_buffer.append_resampled(buffer, len(samples))
        if buffer.end_sample >= self._next_window_end or self._resampled_buffers:
            self._run_stages(messages)

    def _run_stages(self, messages: list[Message]) -> None:
        oldest_s, next_window_end = math.inf, 1 << 62
        retain_from: dict[SampleBuffer, int] = {}
        for cursor in self._cursors:
            buffer, window = cursor.buffer, cursor.stage.window
            if cursor.next_window_end <= buffer.end_sample:
                messages += self._stamp_requested_messages(
                    cursor.process_ready_windows(self._health_stage, self._computed_topics)
                )
            start = cursor.next_window_end - window.length
            retain_from[buffer] = buffer.retain_from = min(start, retain_from.get(buffer, start))
            oldest_s = min(oldest_s, cursor.get_window_end_s(cursor.window_index))
            next_window_end = min(next_window_end, cursor.next_window_end)
        self._next_window_end = next_window_end
        self._health_stage.discard_masks_before(oldest_s)

    def _stamp_requested_messages(self, messages: Iterable[Message]) -> list[Message]:
        stamp, requested_topics = self._context.stream.stamp_message, self._requested_topics
        stamped = [stamp(message) for message in messages if message.topic in requested_topics]
        if frame := self._local_frame:
            for m in stamped:
                if isinstance(m, Fix | Track | Event) and m.x_m is not None and m.y_m is not None:
                    m.latitude_deg, m.longitude_deg, _ = frame.convert_to_wgs84(
                        m.x_m, m.y_m, m.z_m or 0.0
                    )
        return stamped
