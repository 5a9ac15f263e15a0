"""The internal `detection` topic, from which the event stage makes one event for each call."""

from collections.abc import Sequence

import numpy as np

from rtacoustic.features.frame_context import SnrSpectrogram
from rtacoustic.features.model_input import resolve_channel_index, warn_if_rate_too_low
from rtacoustic.messages.base import Message
from rtacoustic.messages.internal import Detection
from rtacoustic.recognize.detector import Detector, compute_posteriors, merge_channels
from rtacoustic.recognize.detector_decoding import Call
from rtacoustic.stage import Stage, StageContext, WindowBatch


class DetectStage(Stage):
    """Runs the detector on every healthy channel, and reports an open call in every window."""

    topics = ("detection",)

    def __init__(self, context: StageContext) -> None:
        config = context.config
        assert config.detect.model is not None
        self._detector = Detector.load(config.detect.model).apply_settings(config.event)
        index = resolve_channel_index(config.detect.channel, context.channel_count, "detect")
        self._channels = slice(None) if index is None else slice(index, index + 1)
        self._channel_count = context.channel_count if index is None else 1
        self.window = self._detector.window
        warn_if_rate_too_low(config.detect.model, self._detector.rate_hz, context.sample_rate)
        self._reset_state()

    def _reset_state(self) -> None:
        layout = self._detector.layout
        self._spectrogram = SnrSpectrogram(layout, self._channel_count)
        self._decoder = self._detector.create_decoder()
        self._snr = np.zeros((0, self._channel_count, layout.band_count), np.uint8)
        self._next_index = 0  # in `_snr`, of the first frame that is not scored yet
        self._call_id = 1  # of the open or next call; counted from the last gap

    def process(self, batch: WindowBatch) -> Sequence[Message]:
        # One window at a time, so that array shapes and rounding do not depend on block lengths.
        return [
            detection
            for i in range(batch.window_count)
            for detection in self._process_window(batch, i, is_last=False)
        ]

    def finish(self, tail: WindowBatch) -> Sequence[Message]:
        detections = self._process_window(tail, 0, is_last=True)
        self._reset_state()
        return detections

    def _process_window(self, batch: WindowBatch, i: int, is_last: bool) -> list[Detection]:
        layout = self._detector.layout
        new_snr = self._spectrogram.process_samples(batch.get_samples(i)[self._channels], is_last)
        snr = np.concatenate([self._snr, new_snr])
        end_index = max(len(snr) - (0 if is_last else layout.future_frame_count), self._next_index)
        posteriors = np.zeros((0, self._detector.network.output_count))
        if end_index > self._next_index:
            usable_snr = snr[:, batch.healthy[i]] if self._channel_count > 1 else snr
            frame_indices = np.arange(self._next_index, end_index)
            posteriors = merge_channels(
                compute_posteriors(self._detector.network, layout, usable_snr, frame_indices)
            )
        expired_count = max(end_index - layout.past_frame_count, 0)
        self._snr, self._next_index = snr[expired_count:], end_index - expired_count

        detections = []
        for call in self._decoder.process_posteriors(posteriors, is_last):
            detections.append(self._make_detection(call, batch, i, is_final=True))
            self._call_id += 1
        if open_call := self._decoder.open_call:
            detections.append(self._make_detection(open_call, batch, i, is_final=False))
        return detections

    def _make_detection(self, call: Call, batch: WindowBatch, i: int, is_final: bool) -> Detection:
        assert call.label is not None
        start_s, end_s = batch.get_times_s(i)
        return Detection(
            start_s=start_s,
            end_s=end_s,
            id=self._call_id,
            onset_s=batch.origin_s + call.onset_s,
            offset_s=min(batch.origin_s + call.offset_s, end_s),
            label=call.label,
            confidence=call.confidence,
            is_final=is_final,
        )
