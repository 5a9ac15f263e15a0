"""A click's DOA, from the TDOAs of its envelope."""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from scipy import fft

from rtacoustic.array.angles import convert_to_compass_deg
from rtacoustic.array.geometry import Geometry
from rtacoustic.clicks.measurement import MeasuredClick
from rtacoustic.config import Config
from rtacoustic.dsp.jit import Complexes, Doubles, Ints
from rtacoustic.locate.doa.wavefront import WavefrontFitter, find_mirror_azimuth_deg

MAX_DELAY_S = 0.05  # across a wider array, successive clicks cannot be told apart
_MIN_PEAK_RATIO = 15.0  # of a correlation's peak power to its median
_MAX_RIVAL_RATIO = 0.25  # of the power of any other feasible peak to the best one's
_MIN_TIMING_STD_SAMPLES = 0.05  # of the parabolic interpolation


class ClickLocator:
    """Matched-filters every channel with the click, and fits a wavefront to the envelope peaks.

    The correlation's envelope has one peak, where a narrow-band click's carrier has one a cycle.
    """

    def __init__(self, config: Config, rate_hz: int) -> None:
        self._geometry = geometry = Geometry.from_config(config)
        self._rate_hz, self._heading_deg = rate_hz, config.array.heading_deg
        # With an allowance for errors in the positions and the sound speed.
        self._max_delays_s = (
            1.03 * geometry.spacings_m + 3 * geometry.position_error_m
        ) / geometry.speed_mps + np.ptp(geometry.channel_delays_s)
        self.max_delay_s = float(self._max_delays_s.max())
        self._get_subarray = lru_cache(maxsize=4)(self._build_subarray)

    def fill_direction(
        self, click: MeasuredClick, analytic: Complexes, column: int, healthy: NDArray[np.bool_]
    ) -> None:
        """Set the direction of the click at `column`, if every healthy channel has it once."""
        message, channels = click.message, np.flatnonzero(healthy)
        max_delays_s = self._max_delays_s[message.channel - 1, channels]
        if len(channels) < 2:
            return
        if not (timing := self._estimate_delays(click, analytic, column, channels, max_delays_s)):
            return
        geometry, fitter, projection = self._get_subarray(channels.tobytes())
        arrivals_s = timing[0] - geometry.channel_delays_s
        arrivals_s -= arrivals_s.mean()
        direction = fitter.fit_direction(
            arrivals_s, np.diag(timing[1]), geometry.centre_m + projection @ arrivals_s
        )
        message.azimuth_deg, message.elevation_deg = direction[:2]
        message.error_deg, message.elevation_error_deg = direction[2:]
        message.compass_deg = convert_to_compass_deg(direction.azimuth_deg, self._heading_deg)
        message.ambiguity = geometry.ambiguity
        message.alternate_azimuth_deg = find_mirror_azimuth_deg(direction, geometry)

    def _estimate_delays(
        self,
        click: MeasuredClick,
        analytic: Complexes,
        column: int,
        channels: Ints,
        max_delays_s: Doubles,
    ) -> tuple[Doubles, Doubles] | None:
        """Return each channel's delay in s and its variance in s², or None if one is ambiguous."""
        guard, rate_hz = len(click.template) // 2, self._rate_hz
        reach = 2 * guard + math.ceil(max_delays_s.max() * rate_hz)
        n_fft = fft.next_fast_len(2 * reach + 1)
        template = fft.fft(click.template, n_fft)
        spectra = fft.fft(analytic[channels, column - reach : column + reach + 1], n_fft)
        lags = np.arange(guard - reach, reach - guard + 1)
        powers = np.abs(fft.ifft(spectra * template.conj())[:, : len(lags)]) ** 2 + 1e-36
        feasible = powers * (np.abs(lags) <= max_delays_s[:, None] * rate_hz + 1)
        rows, indices = np.arange(len(channels)), feasible.argmax(axis=1)
        left, peak, right = (powers[rows, indices + k].astype(np.float64) for k in (-1, 0, 1))
        medians = np.partition(powers, len(lags) // 2)[:, len(lags) // 2]
        width = 2 + 1.5 * (click.message.end_s - click.message.start_s) * rate_hz
        rivals = (feasible * (np.abs(lags - lags[indices, None]) > width)).max(axis=1)
        is_clear = (peak > _MIN_PEAK_RATIO * medians) & (rivals < _MAX_RIVAL_RATIO * peak)
        if not (is_clear & (peak > np.maximum(left, right))).all():
            return None
        curvatures = np.log(peak / left) + np.log(peak / right)
        delays = lags[indices] + 0.5 * np.log(right / left) / curvatures
        # The Cramér-Rao bound for an envelope: 1 / (SNR × the curvature of its log power).
        variances = medians / math.log(2) / (peak * curvatures) + _MIN_TIMING_STD_SAMPLES**2
        return delays / rate_hz, variances / rate_hz**2

    def _build_subarray(self, channels: bytes) -> tuple[Geometry, WavefrontFitter, Doubles]:
        """The matrix (3, sensors) maps arrival times to a far point in the plane wave's DOA."""
        geometry = self._geometry.select_sensors(np.frombuffer(channels, np.int64))
        axes = geometry.axes[: geometry.dimension_count]
        delays_s = (geometry.centre_m - geometry.positions_m) @ axes.T / geometry.speed_mps
        projection = 1e3 * geometry.aperture_m * axes.T @ np.linalg.pinv(delays_s)
        return geometry, WavefrontFitter(geometry), projection
