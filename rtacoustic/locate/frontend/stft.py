"""Short-time Fourier transform (STFT) with onset weights that favour direct sound.

Kernels process frequency bins in SIMD blocks of LANES, which is the last axis of each spectral
array.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rtacoustic.array.geometry import Geometry
from rtacoustic.dsp.fft import rfft_rows
from rtacoustic.dsp.frames import make_hann_window
from rtacoustic.dsp.jit import Complexes, Doubles, Floats, Ints, kernel
from rtacoustic.dsp.lanes import LANES, splat, sqrt
from rtacoustic.dsp.phasors import (
    abs_squared,
    get,
    get_phasors,
    put,
    reduce_sum,
    scale_by,
    unit_phasor,
)
from rtacoustic.errors import InputError
from rtacoustic.locate.parameters import STFT
from rtacoustic.stage import WindowSpec

EPSILON = 1e-24  # prevents division by zero in silence
_MIN_BIN = 2  # lower bins contain DC leakage


class StftFraming(NamedTuple):
    """The division of a window into STFT frames with 50% overlap, and the bins in use."""

    window: WindowSpec
    hop: int
    n_fft: int
    first_bin: int
    frequencies_hz: Floats  # (blocks, LANES)
    band_mask: Floats  # (blocks, LANES): 1 in the band, 0 in bins that pad a block
    nominal_frame_s: float  # before rounding to a power of two, so the same at every rate

    @property
    def frame_count(self) -> int:
        return self.window.length // self.hop - 1

    @property
    def knee_hz(self) -> float:
        """The frequency above which a real array's enclosure and electronics distort phase."""
        return max(4000.0, float(self.frequencies_hz.max()) / 2)


class NoiseSpectrum(NamedTuple):
    """A background sound to leave out: its one-sided power spectral density on each channel."""

    frequencies_hz: Doubles
    densities: Floats  # mean square per hertz

    def compute_bin_powers(self, framing: StftFraming) -> Floats:
        """Return its expected power in each bin of `framing`; shape (blocks, LANES)."""
        hann_energy = 3 / 8 * 2 * framing.hop
        densities = np.interp(framing.frequencies_hz, self.frequencies_hz, self.densities)
        return np.asarray(densities * (framing.window.rate_hz / 2 * hann_energy), np.float32)


def plan_frames(rate_hz: int, window_s: float, band_hz: tuple[float, float]) -> StftFraming:
    """Choose STFT frames short enough to resolve onsets and long enough to resolve `band_hz`.

    Raise InputError if `window_s` is too short for the band.
    """
    low_hz, high_hz = band_hz
    half_window_length = window_s * rate_hz / 2
    frame_s = max(STFT.frame_s, 20 / (high_hz - low_hz))
    n_fft = 2 ** int(np.log2(max(32, min(1.3 * frame_s * rate_hz, half_window_length / 2))))
    frames_per_hop = int(np.ceil(2 * half_window_length / n_fft - 1e-6))
    hop = round(half_window_length / frames_per_hop)
    bin_hz = rate_hz / n_fft
    low_bin = max(_MIN_BIN, int(np.ceil(low_hz / bin_hz)))
    high_bin = min(n_fft // 2 - 1, int(high_hz / bin_hz))
    if frames_per_hop < 2 or high_bin - low_bin < 2:
        raise InputError(
            f"a window of {window_s:g} s is too short to locate in the band from {low_hz:g} to "
            f"{high_hz:g} Hz; lengthen locate.window_s or widen locate.band_hz"
        )
    bin_count = LANES * ((high_bin - low_bin) // LANES + 1)
    first_bin = min(low_bin, n_fft // 2 - bin_count)
    bins = np.arange(first_bin, first_bin + bin_count).reshape(-1, LANES)
    return StftFraming(
        WindowSpec(rate_hz, 2 * frames_per_hop * hop, frames_per_hop * hop),
        hop,
        n_fft,
        first_bin,
        (bins * bin_hz).astype(np.float32),
        ((bins >= low_bin) & (bins <= high_bin)).astype(np.float32),
        min(frame_s, window_s / 4),
    )


def to_lane_blocks(table: Doubles) -> Floats:
    """Reshape `table` from (bins, ...) to float32 (blocks, ..., LANES)."""
    blocks = table.reshape(-1, LANES, *table.shape[1:])
    return np.moveaxis(blocks, 1, -1).astype(np.float32, order="C")


class OnsetWeightedStft:
    """The multichannel STFT of one window at a time, with PHAT whitening and onset weights.

    Reflections arrive after the direct path (the precedence effect), so a time-frequency bin far
    above its frequency's recent power envelope is mostly direct sound and gets a high weight. The
    bins of a stationary sound get a low, uniform weight.
    """

    def __init__(
        self, framing: StftFraming, geometry: Geometry, channels: Ints, *, per_channel: bool
    ):
        """`per_channel` weights each channel separately, where onsets fall in different frames.

        Otherwise all channels form one group and have the same weights.
        """
        self._framing, self._channels = framing, channels
        sensor_count, frame_count, block_count = (
            len(channels),
            framing.frame_count,
            len(framing.band_mask),
        )
        group_count = sensor_count if per_channel else 1
        self._channel_delays_s = geometry.channel_delays_s - geometry.channel_delays_s.mean()
        self._frame_shifts = self._compute_frame_shifts(np.zeros(sensor_count))
        self._tapers = np.outer(geometry.polarities, make_hann_window(2 * framing.hop)).astype(
            np.float32
        )
        self._frames = np.zeros((frame_count * sensor_count, framing.n_fft), np.float32)
        self._spectra = np.zeros((frame_count * sensor_count, framing.n_fft // 2 + 1), np.complex64)
        self.channel_gains = np.zeros(sensor_count, np.float32)  # equalise the channels' levels
        self._mean_psd = np.zeros(block_count * LANES, np.float32)  # over channels and frames
        # The decaying peak envelope of each bin's power, at the start of this window and the next.
        self._envelope = np.zeros((group_count, block_count, LANES), np.float32)
        self._next_envelope = np.zeros_like(self._envelope)
        self._frame_sums = np.zeros((2, frame_count), np.float32)  # power, weight
        self._previous_onset = 0.0
        # STFT coefficients, scaled so that their mean power over a channel group is their weight.
        self.coefficients = np.zeros((block_count, frame_count, sensor_count, LANES), np.complex64)
        self.weights = np.zeros((group_count, block_count, frame_count, LANES), np.float32)
        self.powers = np.zeros_like(self.weights)  # before that scaling
        # Each channel's mean power over the frames.
        self.channel_powers = np.zeros((block_count, sensor_count, LANES), np.float32)
        # Each bin's fraction of a spectral line's power, or 0.
        self.line_fractions = np.zeros(block_count * LANES, np.float32)
        # Bins that do not stand well above this power get no weight.
        self.noise_powers = np.zeros((block_count, LANES), np.float32)
        # Each edits the coefficients in place, before they are weighted.
        self.spatial_filters: list[Callable[[Complexes], None]] = []
        self.stationarity = 0.0  # near 1 if all frames have similar onset weights
        self.is_reverberant_tail = False  # only the decay of an earlier sound

    def process_window(self, buffer: Floats, offset: int, *, is_contiguous: bool) -> None:
        """Compute the STFT of the window at `offset` in `buffer` (channels, samples).

        If `is_contiguous`, it overlaps the previous window by half, and those frames are reused.
        """
        reused_frame_count = self._framing.frame_count // 2 if is_contiguous else 0
        reused_row_count = reused_frame_count * len(self._channels)
        self._spectra[:reused_row_count] = self._spectra[len(self._spectra) - reused_row_count :]
        self._envelope, self._next_envelope = self._next_envelope, self._envelope
        self._compute_stft(buffer, offset, self._frame_shifts, reused_frame_count, is_contiguous)
        frame_powers, frame_onsets = self._frame_sums.tolist()
        third, max_onset = len(frame_powers) // 3, max(frame_onsets)
        sorted_onsets, quartile = sorted(frame_onsets), len(frame_onsets) // 4
        self.stationarity = sorted_onsets[quartile] / (sorted_onsets[-1 - quartile] + EPSILON)
        is_decaying = sum(frame_powers[:third]) > STFT.tail_decay_ratio * sum(frame_powers[-third:])
        self.is_reverberant_tail = (
            is_contiguous
            and is_decaying
            and self._previous_onset > STFT.tail_onset_ratio * max_onset
        )
        if not self.is_reverberant_tail:
            self._previous_onset = max(frame_onsets[: len(frame_onsets) // 2 + 1])

    def process_aligned_window(
        self, buffer: Floats, offset: int, arrivals_s: Doubles, unaligned: OnsetWeightedStft
    ) -> None:
        """Recompute the window of `unaligned`, each channel's frames shifted by `arrivals_s`."""
        self._envelope[0] = unaligned._envelope.mean(axis=0)
        self.noise_powers, self.spatial_filters = unaligned.noise_powers, unaligned.spatial_filters
        self._compute_stft(
            buffer, offset, self._compute_frame_shifts(arrivals_s - arrivals_s.mean()), 0, True
        )

    def _compute_frame_shifts(self, arrivals_s: Doubles) -> Ints:
        """Return each channel's arrival time plus its channel delay, in whole samples."""
        shift_samples = (self._channel_delays_s + arrivals_s) * self._framing.window.rate_hz
        return np.asarray(np.rint(shift_samples), np.int64)

    def _compute_stft(
        self,
        buffer: Floats,
        offset: int,
        frame_shifts: Ints,
        reused_frame_count: int,
        is_contiguous: bool,
    ) -> None:
        window, hop, _, first_bin, frequencies_hz, band_mask, _ = self._framing
        reused_row_count = reused_frame_count * len(self._channels)
        frames = self._frames[reused_row_count:]
        _extract_frames(
            buffer,
            offset,
            window.length,
            self._channels,
            frame_shifts,
            reused_frame_count * hop,
            self._tapers,
            frames,
        )
        rfft_rows(frames, self._spectra[reused_row_count:])
        _extract_band(
            self._spectra, first_bin, frequencies_hz, self._channel_delays_s, frame_shifts,
            window.rate_hz, self.coefficients, self.channel_powers,
        )  # fmt: skip
        for apply_filter in self.spatial_filters:
            apply_filter(self.coefficients)
        max_power = _compute_spectral_statistics(
            self.channel_powers, self._mean_psd, self.channel_gains, self.line_fractions
        )
        _apply_onset_weights(
            self.coefficients, self.channel_gains, self._mean_psd, STFT.leakage_floor * max_power,
            self.noise_powers, band_mask, is_contiguous, self._envelope, self._next_envelope,
            self.weights, self.powers, self._frame_sums,
        )  # fmt: skip


@kernel
def _extract_frames(
    buffer: Floats,
    offset: int,
    length: int,
    channels: Ints,
    frame_shifts: Ints,
    first_sample: int,
    tapers: Floats,
    frames: Floats,
) -> None:
    """Write mean-removed, tapered frames from `first_sample` of the window onward.

    `frames` is (frames * sensors, n_fft) in frame-major order, `tapers` is (sensors, frame length)
    and `frame_shifts` is (sensors,) in samples. Samples outside the window of `length` at `offset`
    are 0.
    """
    sensor_count, frame_length = tapers.shape
    for row in range(frames.shape[0]):
        m = row % sensor_count
        start = first_sample + row // sensor_count * (frame_length // 2) + frame_shifts[m]
        low, high = max(0, -start), min(frame_length, length - start)
        frame = frames[row]
        if high - low < frame_length:
            for k in range(frame_length):
                frame[k] = 0
        if high <= low:
            continue
        samples = buffer[channels[m], offset + start + low : offset + start + high]
        taper, valid_part = tapers[m, low:high], frame[low:high]
        reference, deviation_sum = samples[0], np.float32(0)  # a constant gives exactly 0
        for k in range(high - low):
            deviation_sum += samples[k] - reference
        mean = reference + deviation_sum / np.float32(high - low)
        for k in range(high - low):
            valid_part[k] = (samples[k] - mean) * taper[k]


@kernel
def _extract_band(
    spectra: Complexes,
    first_bin: int,
    frequencies_hz: Floats,
    channel_delays_s: Doubles,
    frame_shifts: Ints,
    rate_hz: int,
    coefficients: Complexes,
    channel_powers: Floats,
) -> None:
    """Copy the band from `spectra`, removing the phase of channel delays and frame shifts.

    `spectra` is (frames * sensors, n_fft / 2 + 1). Writes `coefficients` (blocks, frames, sensors,
    LANES) and their mean power over frames, `channel_powers` (blocks, sensors, LANES).
    """
    block_count, frame_count, sensor_count, _ = coefficients.shape
    for b in range(block_count):
        for m in range(sensor_count):
            rotation = unit_phasor(
                get(frequencies_hz, b) * (channel_delays_s[m] - frame_shifts[m] / rate_hz)
            )
            power_sum = splat(0)
            for t in range(frame_count):
                coefficient = (
                    get_phasors(spectra, t * sensor_count + m, first_bin + b * LANES) * rotation
                )
                put(coefficient, coefficients, b, t, m)
                power_sum += abs_squared(coefficient)
            put(power_sum / frame_count + EPSILON, channel_powers, b, m)


@kernel
def _compute_spectral_statistics(
    channel_powers: Floats, mean_psd: Floats, channel_gains: Floats, line_fractions: Floats
) -> float:
    """Derive spectral statistics from `channel_powers`; return the maximum of `mean_psd`.

    Writes:
        mean_psd: (bins,) mean power over the channels.
        channel_gains: (sensors,) amplitude gains that match each channel to `mean_psd`.
        line_fractions: (bins,) each bin's fraction of a spectral line's power; 0 off the lines.
    """
    block_count, sensor_count, _ = channel_powers.shape
    bin_count, max_power = block_count * LANES, np.float32(0)
    for b in range(block_count):
        mean_power = splat(0)
        for m in range(sensor_count):
            mean_power += get(channel_powers, b, m) / sensor_count
        put(mean_power, mean_psd, b * LANES)
    for m in range(sensor_count):
        relative_power_sum = splat(EPSILON)
        for b in range(block_count):
            relative_power_sum += get(channel_powers, b, m) / get(mean_psd, b * LANES)
        channel_gains[m] = (bin_count / reduce_sum(relative_power_sum)) ** 0.5
    for f in range(bin_count):
        bin_power = mean_psd[f]
        neighbour_power = max(
            mean_psd[f - 3 if f >= 3 else f + 4], mean_psd[f + 3 if f + 3 < bin_count else f - 4]
        )
        line_power = mean_psd[max(f - 1, 0)] + bin_power + mean_psd[min(f + 1, bin_count - 1)]
        line_fractions[f] = (
            bin_power / line_power if bin_power > STFT.min_line_prominence * neighbour_power else 0
        )
        max_power = max(max_power, bin_power)
    return float(max_power)


@kernel
def _apply_onset_weights(
    coefficients: Complexes,
    gains: Floats,
    mean_psd: Floats,
    leakage_floor: float,
    noise_powers: Floats,
    band_mask: Floats,
    is_contiguous: bool,
    envelopes: Floats,
    next_envelopes: Floats,
    weights: Floats,
    powers: Floats,
    frame_sums: Floats,
) -> None:
    """Compute onset weights, and rescale `coefficients` in place to a power equal to them.

    With P a time-frequency bin's mean power over a channel group and E the decaying peak envelope
    of P, the onset ratio is r = P / (P + 0.8 E) and the weight is 0.055 r² + 0.3 r⁴ + r⁸, reduced
    near `leakage_floor` and 0 outside the band. It is also multiplied by the squared gain of
    spectral over-subtraction of `noise_powers`. Dividing by √P is the PHAT whitening.

    Shapes:
        coefficients: (blocks, frames, sensors, LANES).
        weights, powers: (groups, blocks, frames, LANES).
        envelopes, next_envelopes: (groups, blocks, LANES), E before this window and the next.
        frame_sums: (2, frames), the total power and total weight of each frame.
    """
    group_count, block_count, frame_count, _ = weights.shape
    group_size = coefficients.shape[2] // group_count
    for t in range(frame_count):
        frame_sums[0, t] = frame_sums[1, t] = 0
    for group in range(group_count):
        first_sensor, end_sensor = group * group_size, (group + 1) * group_size
        for b in range(block_count):
            mean_power = get(mean_psd, b * LANES)
            floor_gain = max(mean_power / (mean_power + leakage_floor), 1e-3)
            bin_weight = floor_gain * floor_gain * get(band_mask, b)
            if not is_contiguous:
                put(1.5 * mean_power, envelopes, group, b)
            envelope = get(envelopes, group, b)
            noise_power = STFT.noise_oversubtraction * get(noise_powers, b)
            for t in range(frame_count):
                bin_power = splat(EPSILON)
                for m in range(first_sensor, end_sensor):
                    bin_power += abs_squared(scale_by(get_phasors(coefficients, b, t, m), gains[m]))
                bin_power *= 1 / group_size
                onset_ratio = max(bin_power / (bin_power + 0.8 * envelope), 1e-2)
                ratio2 = onset_ratio * onset_ratio
                weight = bin_weight * ratio2 * (0.055 + ratio2 * (0.3 + ratio2 * ratio2))
                noise_gain = max(1.0 - noise_power / bin_power, 1e-2)
                weight *= noise_gain * noise_gain
                scale = sqrt(weight) / sqrt(bin_power)
                for m in range(first_sensor, end_sensor):
                    put(
                        scale_by(get_phasors(coefficients, b, t, m), scale * gains[m]),
                        coefficients,
                        b,
                        t,
                        m,
                    )
                put(weight, weights, group, b, t)
                put(bin_power, powers, group, b, t)
                frame_sums[0, t] += reduce_sum(bin_power)
                frame_sums[1, t] += reduce_sum(weight)
                envelope = max(bin_power, envelope * STFT.envelope_decay)
                if t == frame_count // 2:
                    put(envelope, next_envelopes, group, b)
