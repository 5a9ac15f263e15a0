"""Detection of mains hum, which is common to all channels and so resembles a zero-TDOA source."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from rtacoustic.dsp.frames import make_hann_window
from rtacoustic.dsp.jit import Floats, Ints
from rtacoustic.locate.parameters import HUM

_MAINS_CANDIDATES_HZ = np.concatenate(
    [np.arange(-0.3, 0.31, 0.05) + nominal for nominal in (50, 60)]
)


class MainsHum(NamedTuple):
    """A detected comb of 50 or 60 Hz harmonics."""

    bandwidth_hz: float  # the mains frequency times the number of prominent harmonics
    power_fraction: float  # of the common-mode power
    delay_s: float  # maximum inter-channel delay; 0 for electrical hum


@lru_cache(maxsize=4)
def _build_harmonic_comb(length: int, rate_hz: int) -> tuple[Floats, Ints, Ints]:
    """Return a Hann window and the FFT bins on and between each mains candidate's harmonics.

    Both bin arrays are (candidates, harmonics) and index an FFT of size 2 * `length`.
    """
    bin_hz, max_hz = rate_hz / (2 * length), min(HUM.max_harmonic_hz, rate_hz / 2 - 1)
    orders = np.arange(1, int(max_hz / _MAINS_CANDIDATES_HZ.min() - 0.5) + 1)
    line_bins, gap_bins = (
        np.rint(
            np.minimum(np.outer(_MAINS_CANDIDATES_HZ, orders + order_offset), max_hz) / bin_hz
        ).astype(np.int64)
        for order_offset in (0, 0.5)
    )
    return make_hann_window(length), line_bins, gap_bins


def detect_mains_hum(samples: Floats, rate_hz: int) -> MainsHum | None:
    """Detect a comb of mains harmonics in the common mode of `samples` (channels, n).

    Return None if there is none, or if the samples span under 75 ms, too short to resolve it.
    """
    length = samples.shape[1]
    if length < HUM.min_window_s * rate_hz:
        return None
    taper, line_bins, gap_bins = _build_harmonic_comb(length, rate_hz)
    common_mode = samples.mean(axis=0, dtype=np.float64)
    power = np.abs(np.fft.rfft((common_mode - common_mode.mean()) * taper, 2 * length)) ** 2
    low_line_powers, low_gap_powers = (
        power[bins[:, : HUM.low_harmonic_count]] for bins in (line_bins, gap_bins)
    )
    if not (low_line_powers > HUM.min_prominence * low_gap_powers).any():  # fast path
        return None
    gap_powers = np.maximum(power[gap_bins], np.median(power[gap_bins[0]]) + 1e-30)
    mains_index = int(
        np.log1p(power[line_bins] / (HUM.min_prominence * gap_powers)).sum(axis=1).argmax()
    )
    line_powers = power[line_bins[mains_index]]
    is_prominent = line_powers > HUM.min_prominence * gap_powers[mains_index]
    if not is_prominent[: HUM.low_harmonic_count].any():
        return None
    # Measure the delay on the harmonic with the most precise phase delay, among those low enough to
    # have no phase wrapping on most arrays.
    low_orders = np.arange(1, HUM.low_harmonic_count + 1)
    line_hz = (
        _MAINS_CANDIDATES_HZ[mains_index]
        * low_orders[np.argmax(line_powers[: HUM.low_harmonic_count] * low_orders**2)]
    )
    tapered = (samples - samples.mean(axis=1, keepdims=True)) * taper
    phasors = tapered @ np.exp(-2j * np.pi * line_hz / rate_hz * np.arange(length))
    return MainsHum(
        float(_MAINS_CANDIDATES_HZ[mains_index] * is_prominent.sum()),
        # The Hann window spreads a line's power over three bins of this zero-padded spectrum.
        float(3 * line_powers.sum() / power[line_bins.min() // 2 :].sum()),
        float(np.ptp(np.angle(phasors * phasors[0].conj())) / (2 * np.pi * line_hz)),
    )
