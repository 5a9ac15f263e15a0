"""The `sonar` and `spectrum` topics, from one channel."""

from collections.abc import Set as AbstractSet
from typing import Literal

import numpy as np

from rtacoustic.dsp.jit import Floats
from rtacoustic.features.model_input import (
    get_mono_window,
    resolve_channel_index,
    select_mono_channel,
)
from rtacoustic.levels.calibration import LevelCalibration
from rtacoustic.messages.base import Message
from rtacoustic.messages.sound import Sonar, Spectrum
from rtacoustic.sonar import demon, lofar
from rtacoustic.sonar.propeller import estimate_modulation
from rtacoustic.sonar.spectrogram import Spectrogram, convert_to_db
from rtacoustic.stage import Stage, StageContext, WindowBatch

_REPORT_INTERVAL_S, _FIRST_REPORT_S = 2, 4


class SonarStage(Stage):
    """Computes the spectrogram only on request, and LOFAR and DEMON if sonar is enabled."""

    topics = ("sonar", "spectrum")

    def __init__(self, context: StageContext) -> None:
        config = context.config
        self._spectrogram = Spectrogram(context.sample_rate)
        self.window = self._spectrogram.window
        self._channel_index = resolve_channel_index(
            config.sonar.channel, context.channel_count, "sonar"
        )
        calibration = LevelCalibration(config, context.channel_count)
        self._gains_db = calibration.compute_gains_db(self._spectrogram.bins_hz).astype(np.float32)
        self._lofar_hz = config.sonar.lofar_hz
        self._sonar_enabled = "sonar" in context.topics or config.sonar.is_enabled_in(config.medium)
        self._analyser: _SonarAnalyser | None = None

    def process(self, batch: WindowBatch) -> list[Message]:
        messages: list[Message] = []
        rate_hz, _, hop = self.window
        spectrum_requested = "spectrum" in batch.requested_topics
        for i in range(batch.window_count if spectrum_requested or self._sonar_enabled else 0):
            samples, start_s = (
                get_mono_window(batch, i, self._channel_index),
                batch.get_times_s(i)[0],
            )
            if spectrum_requested:
                rows_db = convert_to_db(self._spectrogram.compute_psd(samples))
                rows_db += self._gains_db[select_mono_channel(batch, i, self._channel_index)]
                times_s = (start_s, start_s + hop / rate_hz)
                messages.append(
                    _build_spectrum_message(
                        "spectrogram", rows_db, self._spectrogram.step_hz, times_s
                    )
                )
            messages += self._update_sonar(samples[:hop], batch)
        return messages

    def finish(self, tail: WindowBatch) -> list[Message]:
        messages = self._update_sonar(get_mono_window(tail, 0, self._channel_index), tail)
        analyser, self._analyser = self._analyser, None
        if analyser and 2 <= analyser.duration_s < _FIRST_REPORT_S:
            messages += analyser.build_messages(tail.requested_topics)
        return messages

    def _update_sonar(self, samples: Floats, batch: WindowBatch) -> list[Message]:
        if not self._sonar_enabled:
            return []
        analyser = self._analyser or _SonarAnalyser(
            self.window.rate_hz, batch.origin_s, self._lofar_hz
        )
        self._analyser = analyser
        is_due = analyser.append_samples(samples) and analyser.duration_s % _REPORT_INTERVAL_S == 0
        return (
            analyser.build_messages(batch.requested_topics)
            if is_due and analyser.duration_s >= _FIRST_REPORT_S
            else []
        )


class _SonarAnalyser:
    """LOFAR and DEMON over one contiguous segment of audio."""

    def __init__(self, rate_hz: int, origin_s: float, lofar_hz: float) -> None:
        self._rate_hz, self._origin_s, self._lofar_hz = rate_hz, origin_s, lofar_hz
        self._lofar = lofar.LofarAnalyser(rate_hz)
        self._demon = demon.DemonAnalyser(self._lofar.bin_count)
        self._frame = np.empty(2 * rate_hz, np.float32)
        self._buffered_count = 0
        self.duration_s = 0

    def append_samples(self, samples: Floats) -> bool:
        """Buffer less than one second of `samples`; return True if they completed a frame."""
        frame, hop = self._frame, self._rate_hz
        copied_count = min(len(samples), len(frame) - self._buffered_count)
        frame[self._buffered_count : self._buffered_count + copied_count] = samples[:copied_count]
        self._buffered_count += copied_count
        if self._buffered_count < len(frame):
            return False
        self._demon.process_spectrum(self._lofar.process_frame(frame))
        self.duration_s = max(self.duration_s + 1, 2)
        frame[:hop], self._buffered_count = frame[hop:], hop
        self.append_samples(samples[copied_count:])
        return True

    def build_messages(self, requested_topics: AbstractSet[str]) -> list[Message]:
        messages: list[Message] = []
        if requested_topics.isdisjoint(SonarStage.topics):
            return messages
        end_s = self._origin_s + self.duration_s
        power, prominence = self._demon.compute_spectrum()
        if "spectrum" in requested_topics:
            times_s = (end_s - _REPORT_INTERVAL_S, end_s)
            rows_db = convert_to_db(self._lofar.compute_display_spectrum(self._lofar_hz)[None])
            messages.append(_build_spectrum_message("lofar", rows_db, lofar.STEP_HZ, times_s))
            messages.append(
                _build_spectrum_message(
                    "demon", convert_to_db(prominence[None]), demon.STEP_HZ, times_s
                )
            )
        if "sonar" in requested_topics:
            tonals_hz, tonal_prominences = self._lofar.find_tonals()
            modulation = estimate_modulation(power, prominence, self._demon.duration_s)
            modulation_hz, blade_count = (
                (round(modulation.rate_hz, 3), modulation.blade_count)
                if modulation
                else (None, None)
            )
            messages.append(
                Sonar(
                    start_s=end_s - self._demon.duration_s - 2,
                    end_s=end_s,
                    tonals_hz=tonals_hz.round(2).tolist(),
                    tonals_db=convert_to_db(tonal_prominences).astype(float).round(1).tolist(),
                    shaft_hz=modulation_hz if blade_count else None,
                    blades=blade_count,
                    modulation_hz=modulation_hz,
                )
            )
        return messages


def _build_spectrum_message(
    kind: Literal["spectrogram", "lofar", "demon"],
    rows_db: Floats,
    step_hz: float,
    times_s: tuple[float, float],
) -> Spectrum:
    return Spectrum(
        start_s=times_s[0],
        end_s=times_s[1],
        kind=kind,
        first_hz=0.0,
        step_hz=step_hz,
        shape=rows_db.shape,
        values=rows_db,
    )
