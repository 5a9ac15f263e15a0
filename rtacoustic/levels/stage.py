"""The `level` topic: broadband, weighted and decidecade band levels per interval."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rtacoustic.dsp.jit import Doubles, Floats
from rtacoustic.levels.bands import (
    MIN_BAND_HZ,
    RELATIVE_BANDWIDTH,
    BandMeter,
    compute_decidecade_centres_hz,
)
from rtacoustic.levels.calibration import LevelCalibration
from rtacoustic.levels.equalizer import Equalizer
from rtacoustic.levels.interval import IntervalAccumulator
from rtacoustic.levels.weighting import WeightingFilter, supports_weighting
from rtacoustic.messages.sound import Level
from rtacoustic.stage import Stage, StageContext, WindowBatch, WindowSpec

# Minimum bandwidth-time (BT) product at which a sine at a band's centre measures within 0.1 dB, for
# frames that overlap by 1/8 of a segment and by a whole segment.
_MIN_BT_SHORT_OVERLAP, _MIN_BT_FULL_OVERLAP = 5.5, 2.2
_MIN_TAIL_S = 0.05


class LevelStage(Stage):
    """Accumulates each interval in segments under 2 s, so memory use is bounded."""

    topics = ("level",)

    def __init__(self, context: StageContext) -> None:
        config, rate_hz = context.config, context.sample_rate
        self._segment_count = max(1, math.floor(config.level.interval_s))
        length = round(config.level.interval_s * rate_hz / self._segment_count)
        self.window = WindowSpec(rate_hz, length, length)
        self._calibration = calibration = LevelCalibration(config, context.channel_count)
        self._equalizer = Equalizer(calibration, rate_hz) if calibration.has_response else None
        self._weighting = None
        if supports_weighting(config.medium, rate_hz):
            self._weighting = WeightingFilter(rate_hz, context.channel_count)
        min_hz = max(
            MIN_BAND_HZ[config.medium.kind],
            self._compute_min_centre_hz(_MIN_BT_FULL_OVERLAP, length),
        )
        self._centres_hz = compute_decidecade_centres_hz(min_hz, rate_hz)
        self._rounded_centres_hz = [float(f"{centre_hz:.7g}") for centre_hz in self._centres_hz]
        narrow_band_count = int(
            np.sum(self._centres_hz < self._compute_min_centre_hz(_MIN_BT_SHORT_OVERLAP, length))
        )
        groups = (
            (self._centres_hz[:narrow_band_count], length),
            (self._centres_hz[narrow_band_count:], length // 8),
        )
        self._meters = [
            BandMeter(rate_hz, centres_hz, length + ramp_length, ramp_length)
            for centres_hz, ramp_length in groups
            if len(centres_hz)
        ]
        self._overlap_length = max([1, *(meter.ramp_length for meter in self._meters)])
        self._previous_samples: Floats | None = None  # the end of the previous segment
        self._accumulator: IntervalAccumulator | None = None

    def process(self, batch: WindowBatch) -> list[Level]:
        messages, is_requested = [], "level" in batch.requested_topics
        for i in range(batch.window_count):
            samples, (start_s, end_s) = batch.get_samples(i), batch.get_times_s(i)
            # A subscriber may join in the middle of an interval of several segments.
            self._process_segment(samples, start_s, is_requested or self._segment_count > 1)
            if self._accumulator and (batch.first_window_index + i + 1) % self._segment_count == 0:
                messages.append(self._build_message(self._accumulator, end_s))
                self._accumulator = None
        return messages

    def finish(self, tail: WindowBatch) -> list[Level]:
        start_s, end_s = tail.get_times_s()
        should_measure = (
            self._accumulator or not tail.first_window_index or end_s - start_s >= _MIN_TAIL_S
        )
        if tail.sample_count and should_measure:
            self._process_segment(tail.get_samples(), start_s, should_measure=True)
        for stateful_filter in (self._equalizer, self._weighting):
            if stateful_filter:
                stateful_filter.reset_state()
        accumulator, self._accumulator, self._previous_samples = self._accumulator, None, None
        return [self._build_message(accumulator, end_s)] if accumulator else []

    def _compute_min_centre_hz(self, min_bt_product: float, length: int) -> float:
        return min_bt_product * self.window.rate_hz / (RELATIVE_BANDWIDTH * length)

    def _process_segment(self, raw_samples: Floats, start_s: float, should_measure: bool) -> None:
        """The filters keep state, so they run even if the segment is not measured."""
        samples = raw_samples = np.ascontiguousarray(raw_samples)
        if self._equalizer:
            samples = self._equalizer.filter_samples(raw_samples)
        weighted = self._weighting.process_segment(samples) if self._weighting else None
        if should_measure:
            dc_offsets = samples.mean(axis=1)
            self._accumulator = self._accumulator or IntervalAccumulator(start_s, dc_offsets)
            band_powers = self._measure_bands(samples, dc_offsets)
            self._accumulator.add_segment(samples, band_powers, weighted)
            self._accumulator.inspect_input(raw_samples)
        self._previous_samples = samples[:, -self._overlap_length :].copy()

    def _measure_bands(self, samples: Floats, dc_offsets: Floats) -> Doubles:
        previous_samples = self._previous_samples
        if previous_samples is None or samples.shape[1] < self.window.length:
            return self._measure_without_overlap(samples, dc_offsets)
        return np.hstack(
            [
                meter.measure_bands(previous_samples[:, -meter.ramp_length :], samples, dc_offsets)
                for meter in self._meters
            ]
        )

    def _measure_without_overlap(self, samples: Floats, dc_offsets: Floats) -> Doubles:
        """Measure band powers of a stream's first or short last segment, without overlap."""
        channel_count, length = samples.shape
        band_powers = np.full((channel_count, len(self._centres_hz)), np.nan)
        is_resolved = self._centres_hz >= self._compute_min_centre_hz(_MIN_BT_FULL_OVERLAP, length)
        if is_resolved.any():
            meter = BandMeter(
                self.window.rate_hz, self._centres_hz[is_resolved], length, length // 8
            )
            band_powers[:, is_resolved] = meter.measure_bands(samples[:, :0], samples, dc_offsets)
        return band_powers

    def _build_message(self, interval: IntervalAccumulator, end_s: float) -> Level:
        variances, fourth_moments = interval.compute_central_moments()
        sample_count, is_varying = interval.sample_count, interval.is_varying & (variances > 0)
        broadband_powers = (
            variances,
            interval.compute_peaks() ** 2,
            interval.a_sums / sample_count,
            interval.c_sums / sample_count,
            interval.fast_maxima,
            variances * (sample_count / self.window.rate_hz),
        )
        powers = np.vstack((*broadband_powers, interval.compute_band_powers().T)) * is_varying
        levels_db = 10 * np.log10(np.maximum(powers, 1e-300)) + self._calibration.offsets_db
        rms_db, peak_db, laeq_db, lceq_db, lafmax_db, sel_db = _round_values(
            levels_db[:6], powers[:6] > 0
        )
        kurtosis = fourth_moments / np.maximum(variances**2, 1e-300)
        return Level(
            start_s=interval.start_s,
            end_s=end_s,
            rms_db=rms_db,
            peak_db=peak_db,
            bands_hz=self._rounded_centres_hz,
            bands_db=_round_values(levels_db[6:].T, powers[6:].T > 0),
            reference=self._calibration.reference,
            laeq_db=laeq_db,
            lceq_db=lceq_db,
            lafmax_db=lafmax_db,
            sel_db=sel_db,
            kurtosis=_round_values(kurtosis, is_varying),
            overload=interval.overload.tolist(),
        )


def _round_values(values: Doubles, is_valid: NDArray[np.bool_]) -> Any:
    """Return `values` as nested lists, to 2 decimals, with None where `is_valid` is False."""
    rounded = values.round(2).astype(object)
    rounded[~is_valid] = None
    return rounded.tolist()
