"""The `features` topic: MFCCs and spectral features of every frame, in batches."""

import math

import numpy as np

from rtacoustic.dsp.features import FrameAnalyser
from rtacoustic.dsp.jit import Floats
from rtacoustic.dsp.spectral import SPECTRAL_NAMES
from rtacoustic.errors import InputError
from rtacoustic.messages.sound import Features
from rtacoustic.stage import Stage, StageContext, WindowBatch, WindowSpec

_MESSAGE_INTERVAL_S = 0.128  # sending a message costs more than analysing a frame


def get_default_n_fft(rate_hz: int) -> int:
    """Return a power of two: 512 at 16 kHz and 1024 at 48 kHz, 16 to 32 ms in general."""
    return max(128, 1 << int(math.log2(0.032 * rate_hz)))


def get_feature_names(n_mfcc: int) -> tuple[str, ...]:
    return (*(f"mfcc_{k}" for k in range(n_mfcc)), *SPECTRAL_NAMES)


class FeatureStage(Stage):
    """Emits one message of consecutive frames about every `_MESSAGE_INTERVAL_S`."""

    topics = ("features",)

    def __init__(self, context: StageContext) -> None:
        settings, rate_hz = context.config.features, context.sample_rate
        n_fft = settings.n_fft or get_default_n_fft(rate_hz)
        hop = settings.hop or n_fft // 2
        if hop > n_fft:
            raise InputError(f"features.hop ({hop}) cannot exceed features.n_fft ({n_fft})")
        self._analyser = FrameAnalyser(rate_hz, n_fft, hop, settings.n_mels, settings.n_mfcc)
        self._frames_per_message = max(1, round(_MESSAGE_INTERVAL_S * rate_hz / hop))
        self._names = get_feature_names(settings.n_mfcc)
        self._previous_hop = np.empty((context.channel_count, 0), np.float32)  # precedes the batch
        self.window = WindowSpec(
            rate_hz, n_fft + (self._frames_per_message - 1) * hop, self._frames_per_message * hop
        )

    def process(self, batch: WindowBatch) -> list[Features]:
        frames_per_message, messages = self._frames_per_message, []
        if "features" in batch.requested_topics:
            values = self._extract_features(batch, batch.window_count * frames_per_message)
            messages = [
                self._build_message(
                    values[i * frames_per_message : (i + 1) * frames_per_message],
                    *batch.get_times_s(i),
                )
                for i in range(batch.window_count)
            ]
        stop = batch.offset + batch.window_count * self.window.hop
        self._previous_hop = batch.buffer[:, stop - self._analyser.hop : stop].copy()
        return messages

    def finish(self, tail: WindowBatch) -> list[Features]:
        analyser, messages = self._analyser, []
        if (
            frame_count := analyser.count_frames(tail.sample_count)
        ) and "features" in tail.requested_topics:
            start_s, _ = tail.get_times_s()
            duration_s = ((frame_count - 1) * analyser.hop + analyser.n_fft) / self.window.rate_hz
            messages = [
                self._build_message(
                    self._extract_features(tail, frame_count), start_s, start_s + duration_s
                )
            ]
        self._previous_hop = self._previous_hop[:, :0]
        return messages

    def _extract_features(self, batch: WindowBatch, frame_count: int) -> Floats:
        """Return features of shape (frames, channels, features).

        Spectral flux needs the previous frame, so that frame is analysed again and dropped.
        """
        extra_count = 1 if self._previous_hop.size else 0
        samples = batch.buffer[:, batch.offset : batch.offset + batch.sample_count]
        buffer = np.concatenate((self._previous_hop, samples), axis=1)
        features = self._analyser.compute_features(
            buffer, 0, frame_count + extra_count, mfcc=True, spectral=True
        )
        return np.concatenate(
            (features.mfcc[extra_count:], features.spectral[extra_count:]), axis=2
        )

    def _build_message(self, values: Floats, start_s: float, end_s: float) -> Features:
        return Features(
            start_s=start_s,
            end_s=end_s,
            names=self._names,
            hop_s=self._analyser.hop / self.window.rate_hz,
            shape=values.shape,
            values=values,
        )
