"""The pipeline stage that produces the `audio` topic: each track's separated sound."""

from collections.abc import Mapping, Sequence

import numpy as np

from rtacoustic.messages.base import Message
from rtacoustic.messages.internal import Steering, SteeringTarget
from rtacoustic.messages.scene import Audio
from rtacoustic.separation.separator import SeparatedBlock, SourceSeparator
from rtacoustic.stage import Stage, StageContext, WindowBatch, WindowSpec


class AudioStage(Stage):
    """Separates every confirmed track. While `audio` is not requested, it only queues the input."""

    topics = ("audio",)
    upstream_topics = ("steering",)

    def __init__(self, context: StageContext) -> None:
        self._separator = SourceSeparator(context.config, context.sample_rate)
        self.window = WindowSpec(context.sample_rate, self._separator.hop, self._separator.hop)
        self._targets: Mapping[int, SteeringTarget] = {}

    def process(self, batch: WindowBatch) -> list[Audio]:
        blocks: list[SeparatedBlock] = []
        for i, upstream in enumerate(batch.upstream):
            self._update_targets(upstream)
            self._separator.append_hop(batch.get_samples(i), self._targets, batch.healthy[i])
            if "audio" in batch.requested_topics:
                blocks += self._separator.separate_hop()
        return [self._build_message(block, batch) for block in blocks if len(block.samples)]

    def finish(self, tail: WindowBatch) -> list[Audio]:
        blocks: list[SeparatedBlock] = []
        hop = self.window.hop
        if "audio" in tail.requested_topics:
            self._update_targets(tail.upstream[0])
            padded = np.pad(tail.get_samples(), ((0, 0), (0, 2 * hop - tail.sample_count)))
            for samples in np.hsplit(padded, 2)[: 2 if tail.sample_count else 1]:
                self._separator.append_hop(samples, self._targets, tail.healthy[0])
                blocks += self._separator.separate_hop()
        self._separator.reset_state()
        self._targets = {}
        end_sample = tail.first_window_index * hop + tail.sample_count
        return [
            self._build_message(
                block._replace(
                    samples=block.samples[: end_sample - block.first_sample],
                    is_last=block.is_last or block.first_sample + len(block.samples) >= end_sample,
                ),
                tail,
            )
            for block in blocks
        ]

    def _update_targets(self, upstream: Sequence[Message]) -> None:
        for message in upstream:
            if isinstance(message, Steering):
                self._targets = message.targets

    def _build_message(self, block: SeparatedBlock, batch: WindowBatch) -> Audio:
        rate_hz = self.window.rate_hz
        return Audio(
            start_s=batch.origin_s + block.first_sample / rate_hz,
            end_s=batch.origin_s + (block.first_sample + len(block.samples)) / rate_hz,
            shape=block.samples.shape,
            values=block.samples,
            track=block.track_id,
            sample_rate=rate_hz,
            ended=block.is_last,
        )
