"""The `range` topic."""

from rtacoustic.features.model_input import (
    get_mono_window,
    resolve_channel_index,
    warn_if_rate_too_low,
)
from rtacoustic.messages.what import Range
from rtacoustic.sonar.ranger import Ranger
from rtacoustic.stage import Stage, StageContext, WindowBatch, WindowSpec


class RangeStage(Stage):
    """Estimates range from one channel, at the model's sample rate and window length."""

    topics = ("range",)

    def __init__(self, context: StageContext) -> None:
        model_config = context.config.range
        assert model_config.model is not None
        self._ranger = Ranger.load(model_config.model)
        self._channel_index = resolve_channel_index(
            model_config.channel, context.channel_count, "range"
        )
        rate_hz, length = self._ranger.features.rate_hz, self._ranger.features.length
        self.window = WindowSpec(rate_hz, length, length // 2)
        warn_if_rate_too_low(model_config.model, rate_hz, context.sample_rate)

    def process(self, batch: WindowBatch) -> list[Range]:
        return self._estimate_ranges(batch, batch.window_count)

    def finish(self, tail: WindowBatch) -> list[Range]:
        """Estimate the range of a stream shorter than one window, if it spans at least half."""
        return self._estimate_ranges(
            tail, int(tail.first_window_index == 0 and tail.sample_count >= self.window.hop)
        )

    def _estimate_ranges(self, batch: WindowBatch, window_count: int) -> list[Range]:
        messages = []
        for i in range(window_count if "range" in batch.requested_topics else 0):
            if estimate := self._ranger.estimate_range(
                get_mono_window(batch, i, self._channel_index)
            ):
                start_s, end_s = batch.get_times_s(i)
                range_m, low_m, high_m = (float(f"{distance_m:.5g}") for distance_m in estimate)
                messages.append(
                    Range(start_s=start_s, end_s=end_s, range_m=range_m, low_m=low_m, high_m=high_m)
                )
        return messages
