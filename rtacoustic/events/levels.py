"""An event's peak level, sound exposure level (SEL), SNR and frequency bounds."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rtacoustic.dsp.jit import Doubles, Floats, Ints, kernel
from rtacoustic.events.spectrogram import Block, BlockAnalyser
from rtacoustic.levels.calibration import LevelCalibration
from rtacoustic.messages.scene import Event

_FLOOR_BIAS = 1.1  # the noise's mean power over its floor, which is a low quantile
_MIN_BAND_RATIO = 3.0  # over the floor, for a band to count toward the frequency bounds
_ENERGY_QUANTILES = (0.05, 0.95)


class Exposure(NamedTuple):
    """Sums over frames, which add across blocks."""

    signal: Doubles  # (channels, bands): power above the noise
    noise: Doubles  # (channels, bands)
    spectrum: Doubles  # (bins,): power well above the noise, summed over channels
    peaks: Doubles  # (channels,): a maximum, not a sum

    def add_exposure(self, other: Exposure) -> Exposure:
        return Exposure(
            self.signal + other.signal,
            self.noise + other.noise,
            self.spectrum + other.spectrum,
            np.maximum(self.peaks, other.peaks),
        )

    def scale_by(self, fraction: float) -> Exposure:
        """Return the part that is due to a source with `fraction` of the signal's power."""
        return Exposure(
            fraction * self.signal,
            self.noise,
            fraction * self.spectrum,
            math.sqrt(fraction) * self.peaks,
        )


class LevelMeter:
    """Measures the sound above a noise floor, for the blocks of one analyser."""

    def __init__(self, analyser: BlockAnalyser, calibration: LevelCalibration) -> None:
        self._analyser = analyser
        bins_hz = analyser.bin_hz * np.arange(float(analyser.edge_bins[-1]))
        self._power_gains = 10 ** (calibration.compute_gains_db(bins_hz) / 10)

    def measure_block(
        self,
        block: Block,
        is_active: NDArray[np.bool_],
        floor: Floats,
        ceiling: Floats | None = None,
    ) -> Exposure:
        """Sum the active frames' power above `floor`. Power above `ceiling` is another sound's."""
        _, channel_count, bin_count = block.bin_powers.shape
        exposure = Exposure(
            np.zeros(floor.shape),
            np.zeros(floor.shape),
            np.zeros(bin_count),
            np.zeros(channel_count),
        )
        _sum_exposure(
            block.bin_powers, block.band_powers, block.peaks, np.flatnonzero(is_active),
            np.flatnonzero(block.healthy), self._analyser.edge_bins, floor,
            np.full_like(floor, np.inf) if ceiling is None else ceiling, *exposure,
        )  # fmt: skip
        if ceiling is not None:  # the largest sample is then the other sound's
            np.minimum(exposure.peaks, np.sqrt(2 * ceiling.sum(axis=1)), out=exposure.peaks)
        return exposure

    def fill_levels(self, event: Event, exposure: Exposure) -> None:
        """Set the level fields of `event`, from the channel with the highest SNR in any band."""
        analyser, signal, noise = self._analyser, exposure.signal, exposure.noise
        clarity = np.log1p(np.maximum(signal, 0) / (noise + 1e-6 * signal.max() + 1e-30))
        channel = int(clarity.sum(axis=1).argmax())
        event.channel = channel + 1
        gain_db = self._compute_gain_db(exposure, channel)
        event.peak_db = 20 * math.log10(max(exposure.peaks[channel], 1e-15)) + gain_db
        if (energy := float(signal[channel].sum()) * analyser.hop_s) > 0:
            event.sel_db = 10 * math.log10(energy) + gain_db
        cumulative = np.cumsum(exposure.spectrum)
        if cumulative[-1] <= 0:
            return
        low, high = np.searchsorted(cumulative, cumulative[-1] * np.array(_ENERGY_QUANTILES))
        event.low_hz = float(low - 0.5) * analyser.bin_hz
        event.high_hz = float(high + 0.5) * analyser.bin_hz
        edges = analyser.edge_bins
        overlaps = np.maximum(np.minimum(edges[1:], high + 1) - np.maximum(edges[:-1], low), 0)
        noise_sum = float(noise[channel] @ (overlaps / np.diff(edges)))
        signal_sum = float(signal[channel, overlaps > 0].sum())
        if noise_sum > 0 and signal_sum > 0:
            event.snr_db = 10 * math.log10(signal_sum / noise_sum)

    def _compute_gain_db(self, exposure: Exposure, channel: int) -> float:
        """Return the calibration's power gain, averaged over the event's spectrum on `channel`."""
        starts, gains = self._analyser.edge_bins[:-1], self._power_gains[channel]
        spectrum = exposure.spectrum[: len(gains)] + 1e-30  # flat in a band that has no power
        band_gains = np.add.reduceat(gains * spectrum, starts) / np.add.reduceat(spectrum, starts)
        band_powers = np.maximum(exposure.signal[channel], 1e-30)
        return 10 * math.log10(np.average(band_gains, weights=band_powers))


@kernel
def _sum_exposure(
    bin_powers: Floats,
    band_powers: Floats,
    frame_peaks: Floats,
    frames: Ints,
    channels: Ints,
    edge_bins: Ints,
    floor: Floats,
    ceiling: Floats,
    signal: Doubles,
    noise: Doubles,
    spectrum: Doubles,
    peaks: Doubles,
) -> None:
    for t in frames:
        for m in channels:
            peaks[m] = max(peaks[m], frame_peaks[t, m])
            for band in range(floor.shape[1]):
                noise_power = _FLOOR_BIAS * floor[m, band]
                if not math.isfinite(noise_power):
                    continue
                power = min(band_powers[t, m, band], ceiling[m, band])
                signal[m, band] += power - noise_power
                noise[m, band] += noise_power
                if power > _MIN_BAND_RATIO * noise_power:
                    gain = (power - noise_power) / band_powers[t, m, band]
                    low, high = edge_bins[band], edge_bins[band + 1]
                    powers, sums = bin_powers[t, m, low:high], spectrum[low:high]
                    for k in range(high - low):
                        sums[k] += gain * powers[k]
