"""The pipeline stage that produces the `click` topic."""

import math

import numpy as np
from numpy.typing import NDArray

from rtacoustic.clicks.bearing import MAX_DELAY_S, ClickLocator
from rtacoustic.clicks.detector import PulseDetector
from rtacoustic.clicks.measurement import ClickMeter
from rtacoustic.clicks.reporter import ClickReporter
from rtacoustic.dsp.jit import Floats
from rtacoustic.errors import InputError
from rtacoustic.levels.calibration import LevelCalibration
from rtacoustic.messages.base import Message
from rtacoustic.messages.internal import ClickReport
from rtacoustic.stage import Stage, StageContext, WindowBatch, WindowSpec


def build_detector(context: StageContext) -> tuple[PulseDetector, ClickLocator | None]:
    """Return the pulse detector and, for an array that is small enough, the locator."""
    config, rate_hz = context.config, context.sample_rate
    assert config.click is not None
    locator = ClickLocator(config, rate_hz) if len(config.array.positions_m or ()) > 1 else None
    if locator and locator.max_delay_s > MAX_DELAY_S:
        locator = None
    return PulseDetector(config.click, rate_hz, locator.max_delay_s if locator else 0.0), locator


class ClickStage(Stage):
    """Detects, measures, locates and groups pulses, one detector margin behind the audio."""

    topics = ("click", "click_report")

    def __init__(self, context: StageContext) -> None:
        assert context.config.click is not None
        self._context, self._settings = context, context.config.click
        if (self._settings.channel or 1) > context.channel_count:
            raise InputError(
                f"click.channel is {self._settings.channel}, but {context.channel_count} "
                "channel(s) are in use; count among them, from 1"
            )
        self._detector, self._locator = build_detector(context)
        self.window = WindowSpec(context.sample_rate, self._detector.hop, self._detector.hop)
        self._meter = ClickMeter(
            LevelCalibration(context.config, context.channel_count),
            context.sample_rate,
            self._detector.guard_length,
        )
        self._reporter: ClickReporter | None = None

    def process(self, batch: WindowBatch) -> list[Message]:
        messages: list[Message] = []
        for i in range(batch.window_count):
            start_s, end_s = batch.get_times_s(i)
            pulses = self._detect_clicks(batch.get_samples(i), batch.healthy[i], start_s)
            searched_s = end_s - self._detector.margin_length / self.window.rate_hz
            messages += self._release_messages(start_s, end_s, searched_s, pulses)
        return messages

    def finish(self, tail: WindowBatch) -> list[Message]:
        if not (self._reporter or tail.sample_count):
            return []
        (start_s, end_s), samples = tail.get_times_s(), tail.get_samples()
        pulses = self._detect_clicks(samples, tail.healthy[0], start_s)
        next_start_s = start_s + self.window.hop / self.window.rate_hz
        pulses += self._detect_clicks(samples[:, :0], tail.healthy[0], next_start_s)
        messages = self._release_messages(start_s, end_s, math.inf, pulses)
        self._reporter = None
        return messages

    def _detect_clicks(
        self, samples: Floats, healthy: NDArray[np.bool_], start_s: float
    ) -> list[tuple[float, float | None]]:
        """Process the next hop, or less at the end. Return each pulse's time and azimuth."""
        detector, rate_hz = self._detector, self.window.rate_hz
        overlap_length = 2 * detector.margin_length
        if self._reporter is None:
            self._reporter = ClickReporter(
                self._context, self._settings, start_s, self._meter.frequencies_hz
            )
            self._overlap = samples[:, :1].repeat(overlap_length, axis=1)
            self._valid_columns, self._last_pulse_s = (
                range(overlap_length, overlap_length),
                -math.inf,
            )
        frame = np.concatenate((self._overlap, samples), axis=1)
        if missing_count := detector.frame_length - frame.shape[1]:
            frame = np.pad(frame, ((0, 0), (0, missing_count)), "edge")
        valid = range(self._valid_columns.start, self._valid_columns.stop + samples.shape[1])
        self._overlap = frame[:, detector.hop :]
        self._valid_columns = range(max(valid.start - detector.hop, 0), valid.stop - detector.hop)
        if not valid:
            return []
        channels = np.flatnonzero(healthy)
        if (channel := self._settings.channel) and healthy[channel - 1]:
            channels = np.array([channel - 1])
        elif channel or self._locator:
            channels = channels[:1]
        analytic = detector.filter_frame(frame)
        found = detector.find_pulses(analytic, channels, valid)
        if not len(found.columns):
            return []
        clicks = self._meter.measure_clicks(analytic, found, start_s - overlap_length / rate_hz)
        pulses = []
        for click, column in zip(clicks, found.columns.tolist(), strict=True):
            if (click.peak_s - self._last_pulse_s) * rate_hz < detector.guard_length:
                continue  # an equal maximum, or one that the previous frame found
            if self._locator:
                self._locator.fill_direction(click, analytic, column, healthy)
            self._reporter.add_click(click)
            self._last_pulse_s = click.peak_s
            pulses.append((click.peak_s, click.message.azimuth_deg))
        return pulses

    def _release_messages(
        self,
        start_s: float,
        end_s: float,
        searched_s: float,
        pulses: list[tuple[float, float | None]],
    ) -> list[Message]:
        assert self._reporter is not None
        clicks, events = self._reporter.release_messages(searched_s)
        report = ClickReport(
            start_s=start_s, end_s=end_s, searched_s=searched_s, pulses=pulses, events=events
        )
        return [*clicks, report]
