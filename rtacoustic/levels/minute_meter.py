"""One-minute hybrid millidecade spectra, by Welch's method, and A-weighted levels."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rtacoustic.dsp.fft import rfft_rows
from rtacoustic.dsp.frames import deinterleave_block, make_hann_window
from rtacoustic.dsp.jit import Complexes, Doubles, Floats, Ints, kernel
from rtacoustic.levels.calibration import LevelCalibration
from rtacoustic.levels.equalizer import Equalizer
from rtacoustic.levels.input_faults import detect_input_faults
from rtacoustic.levels.millidecades import BandIntegrator, compute_millidecade_bands
from rtacoustic.levels.weighting import FAST_TIME_CONSTANT_S, WeightingFilter

MinuteRecords = NDArray[Any]  # of `make_record_type`

LAF_SAMPLE_COUNT = 480  # per minute: one for each time constant
_LAF_SETTLING_S = 4 * FAST_TIME_CONSTANT_S  # to within 0.1 dB
_MAX_MAGNITUDE = 1e6  # its powers stay finite in float32
_BATCH_SAMPLE_COUNT = 1 << 16  # fits the CPU cache
_MIN_BATCH_FRAME_COUNT = 8  # the FFT vectorises across frames


def make_record_type(channel_count: int, band_count: int, is_weighted: bool) -> np.dtype[Any]:
    """Return the type of one recording's part of a minute. Powers lack the calibration's offset."""
    return np.dtype(
        [
            ("minute", "<i8"),  # since 1970, in UTC
            # These add across recordings.
            ("effort_s", "<f8"),
            ("excluded_s", "<f8"),
            ("energy_density", "<f4", (channel_count, band_count)),  # PSD times effort_s
            ("weighted_s", "<f8"),  # unlike effort_s, includes runs shorter than a frame
            ("a_energy", "<f8", (channel_count,)),
            # These combine by their maximum.
            ("is_overloaded", "?", (channel_count,)),
            ("has_dropout", "?", (channel_count,)),  # digital silence or invalid samples
            ("has_signal", "?", (channel_count,)),
            ("fast_maximum", "<f4", (channel_count,)),
            ("fast_powers", "<f4", (channel_count, LAF_SAMPLE_COUNT * is_weighted)),  # 0: no data
        ]
    )


def merge_record(target: np.void, source: np.void) -> None:
    """Add `source` to `target`, which is of the same minute."""
    for name in ("effort_s", "excluded_s", "energy_density", "weighted_s", "a_energy"):
        target[name] += source[name]
    for name in ("is_overloaded", "has_dropout", "has_signal", "fast_maximum", "fast_powers"):
        target[name] = np.maximum(target[name], source[name])


class MinuteMeter:
    """Measures one recording, with 1 s Hann frames that overlap by half.

    A position is a sample index counted from 1970 in UTC. No frame spans a gap or two minutes.
    """

    def __init__(
        self, rate_hz: int, channel_indices: Ints, calibration: LevelCalibration, is_weighted: bool
    ) -> None:
        self._rate_hz, self._channel_indices = rate_hz, channel_indices
        self._hop, self._window = rate_hz - rate_hz // 2, make_hann_window(rate_hz)
        channel_count, bins_hz = len(channel_indices), np.arange(rate_hz // 2 + 1.0)
        edges_hz = compute_millidecade_bands(rate_hz).edges_hz
        self._integrator = BandIntegrator(np.append(bins_hz, bins_hz[-1] + 1) - 0.5, edges_hz)
        self._bandwidths_hz = np.diff(edges_hz)
        psd_scale = 2 / (rate_hz * np.square(self._window, dtype=np.float64).sum())
        self._bin_gains = psd_scale * 10 ** (calibration.compute_corrections_db(bins_hz) / 10)
        self._weighting = WeightingFilter(rate_hz, channel_count) if is_weighted else None
        self._equalizer = None
        if is_weighted and calibration.has_response:
            self._equalizer = Equalizer(calibration, rate_hz)
        self._laf_offsets = (
            np.arange(1, LAF_SAMPLE_COUNT + 1) * 60 * rate_hz // LAF_SAMPLE_COUNT - 1
        )
        frame_count = max(_MIN_BATCH_FRAME_COUNT, _BATCH_SAMPLE_COUNT // rate_hz // 8 * 8)
        self._buffer = np.empty(
            (channel_count, rate_hz + (frame_count - 1) * self._hop), np.float32
        )
        self._frames = np.empty((frame_count, rate_hz), np.float32)
        self._spectra = np.empty((frame_count, len(bins_hz)), np.complex64)
        self._power_sums = np.zeros((channel_count, len(bins_hz)))
        self._record_type = make_record_type(channel_count, len(edges_hz) - 1, is_weighted)
        self._record: np.void | None = None
        self._position = self._run_start = 0  # of the next sample, and of the first since a gap
        self._buffered_count = self._processed_count = self._frame_count = 0

    def process_block(
        self, block: Floats, position: int, is_excluded: bool = False
    ) -> Iterator[np.void]:
        """Add `block`, (samples, channels), at `position`; yield each minute that is complete."""
        if position != self._position or is_excluded:
            self._process_buffer(is_final=True)
            self._position = position
            self._run_start = position + is_excluded * len(block)
            for stateful_filter in (self._equalizer, self._weighting):
                if stateful_filter:
                    stateful_filter.reset_state()
        while len(block):
            minute, offset = divmod(self._position, 60 * self._rate_hz)
            if self._record is None or self._record["minute"] != minute:
                yield from self.finish_minute()
                self._record = np.zeros(1, self._record_type)[0]
                self._record["minute"] = minute
            free_count = self._buffer.shape[1] - self._buffered_count
            count = min(len(block), 60 * self._rate_hz - offset, free_count)
            self._position += count
            if is_excluded:
                self._record["excluded_s"] += count / self._rate_hz
            else:
                self._append_samples(block[:count], self._record)
            block = block[count:]

    def finish_minute(self) -> Iterator[np.void]:
        """Yield the open minute, if there is one."""
        self._process_buffer(is_final=True)
        record, self._record = self._record, None
        if record is None:
            return
        if self._frame_count:
            band_sums = self._integrator.integrate_density(self._power_sums * self._bin_gains)
            frame_weight_s = record["effort_s"] / self._frame_count
            record["energy_density"] = band_sums / self._bandwidths_hz * frame_weight_s
        self._power_sums[:], self._frame_count = 0, 0
        yield record

    def _append_samples(self, block: Floats, record: np.void) -> None:
        if deinterleave_block(
            block, self._channel_indices, _MAX_MAGNITUDE, self._buffer, self._buffered_count
        ):
            is_valid = np.abs(block[:, self._channel_indices]) <= _MAX_MAGNITUDE
            record["has_dropout"] |= ~is_valid.all(axis=0)
        self._buffered_count += len(block)
        if self._buffered_count == self._buffer.shape[1]:
            self._process_buffer(is_final=False)

    def _process_buffer(self, is_final: bool) -> None:
        """Unless `is_final`, keep the samples that the next frame shares with the last one."""
        samples, record = self._buffer[:, : self._buffered_count], self._record
        if record is None:
            return
        first_position = self._position - self._buffered_count
        for start in range(self._processed_count, self._buffered_count, self._rate_hz):
            segment = np.ascontiguousarray(samples[:, start : start + self._rate_hz])
            self._inspect_segment(segment, record)
            if self._weighting:
                self._weight_segment(self._weighting, segment, first_position + start, record)
        has_frame = self._buffered_count >= self._rate_hz
        if has_frame:
            self._add_frame_powers(samples)
        if has_frame or self._processed_count:
            record["effort_s"] += (self._buffered_count - self._processed_count) / self._rate_hz
        kept_count = 0 if is_final else self._rate_hz - self._hop
        self._buffer[:, :kept_count] = samples[:, self._buffered_count - kept_count :]
        self._buffered_count = self._processed_count = kept_count

    def _inspect_segment(self, segment: Floats, record: np.void) -> None:
        faults = detect_input_faults(segment)
        if segment.shape[1] >= self._rate_hz // 10:  # a few samples may be equal by chance
            record["has_dropout"] |= faults.is_constant
        record["is_overloaded"] |= faults.is_overloaded
        record["has_signal"] |= ~faults.is_constant

    def _weight_segment(
        self, weighting: WeightingFilter, segment: Floats, position: int, record: np.void
    ) -> None:
        offset, length = position % (60 * self._rate_hz), segment.shape[1]
        unsettled_count = max(0, self._run_start - position + int(_LAF_SETTLING_S * self._rate_hz))
        bounds = (offset + min(unsettled_count, length), offset + length)
        laf_slice = slice(*np.searchsorted(self._laf_offsets, bounds))
        if self._equalizer:
            segment = self._equalizer.filter_samples(segment)
        powers = weighting.process_segment(segment, self._laf_offsets[laf_slice] - offset)
        record["weighted_s"] += length / self._rate_hz
        record["a_energy"] += powers.a_sums / self._rate_hz
        record["fast_maximum"] = np.maximum(record["fast_maximum"], powers.fast_maxima)
        record["fast_powers"][:, laf_slice] = powers.fast_samples

    def _add_frame_powers(self, samples: Floats) -> None:
        frame_count = (samples.shape[1] - self._rate_hz) // self._hop + 1
        frames, spectra = self._frames[:frame_count], self._spectra[:frame_count]
        for row, power_sums in zip(samples, self._power_sums, strict=True):
            _extract_centred_frames(row, self._window, self._hop, frames)
            rfft_rows(frames, spectra)
            _add_powers(spectra, power_sums)
        self._frame_count += frame_count


@kernel
def _extract_centred_frames(samples: Floats, window: Floats, hop: int, frames: Floats) -> None:
    """Fill `frames` (frames, length) with windowed `samples`, less each frame's mean."""
    length = len(window)
    for index in range(len(frames)):
        source, frame = samples[index * hop : index * hop + length], frames[index]
        first, total = source[0], np.float32(0)  # so that a DC offset costs no precision
        for k in range(length):
            total += source[k] - first
        mean = first + total / np.float32(length)
        for k in range(length):
            frame[k] = (source[k] - mean) * window[k]


@kernel
def _add_powers(spectra: Complexes, power_sums: Doubles) -> None:
    for index in range(len(spectra)):
        spectrum = spectra[index]
        for k in range(len(power_sums)):
            power_sums[k] += spectrum[k].real ** 2 + spectrum[k].imag ** 2
