"""The `class` topic."""

from collections.abc import Sequence

from rtacoustic.features.channel_selection import select_salient_channel
from rtacoustic.features.model_input import (
    resolve_channel_index,
    warn_if_rate_too_low,
)
from rtacoustic.messages.base import Message
from rtacoustic.messages.internal import LabelEvidence
from rtacoustic.messages.what import Classification
from rtacoustic.recognize.classifier import Classifier, OpenSetScoreSmoother
from rtacoustic.stage import Stage, StageContext, WindowBatch, WindowSpec


class ClassStage(Stage):
    """Classifies one channel, at the model's sample rate and window length."""

    topics = ("class", "label_evidence")

    def __init__(self, context: StageContext) -> None:
        model_config = context.config.classify
        assert model_config.model is not None
        self._classifier = classifier = Classifier.load(model_config.model)
        self._channel_index = resolve_channel_index(
            model_config.channel, context.channel_count, "classify"
        )
        self._score_smoother = OpenSetScoreSmoother()
        self.window = WindowSpec(classifier.rate_hz, classifier.length, classifier.hop)
        warn_if_rate_too_low(model_config.model, classifier.rate_hz, context.sample_rate)

    def process(self, batch: WindowBatch) -> Sequence[Message]:
        return [m for i in range(batch.window_count) for m in self._classify_window(batch, i)]

    def finish(self, tail: WindowBatch) -> Sequence[Message]:
        messages = (
            self._classify_window(tail, 0)
            if tail.first_window_index == 0 and tail.sample_count
            else []
        )
        self._score_smoother.reset_state()
        return messages

    def _classify_window(self, batch: WindowBatch, window_index: int) -> list[Message]:
        samples, healthy = batch.get_samples(window_index), batch.healthy[window_index]
        if (channel_index := self._channel_index) is None:
            samples = samples[healthy] if healthy.any() else samples[:1]
            channel_index = select_salient_channel(samples)
        prediction, evidence = self._classifier.classify_with_evidence(
            samples[channel_index], self._score_smoother
        )
        start_s, end_s = batch.get_times_s(window_index)
        return [
            Classification(start_s=start_s, end_s=end_s, **prediction._asdict()),
            LabelEvidence(start_s=start_s, end_s=end_s, values=evidence),
        ]
