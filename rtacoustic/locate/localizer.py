"""Per-window source selection: reject electrical noise and ignored sectors, keep the strongest."""

from rtacoustic.array.geometry import Geometry, select_band_hz, select_window_s
from rtacoustic.array.profile import ArrayProfile
from rtacoustic.array.region import Region
from rtacoustic.config import Config
from rtacoustic.dsp.jit import Floats, Ints
from rtacoustic.locate.doa.compact import CompactDoaEstimator
from rtacoustic.locate.doa.distributed import DistributedDoaEstimator
from rtacoustic.locate.doa.estimator import DoaEstimator, SourceEstimate
from rtacoustic.locate.doa.wide import WideDoaEstimator
from rtacoustic.locate.frontend.common_mode import CommonModeTracker
from rtacoustic.locate.frontend.hum import detect_mains_hum
from rtacoustic.locate.frontend.interference import Covariances, InterferenceSuppressor
from rtacoustic.locate.frontend.stft import StftFraming, plan_frames
from rtacoustic.locate.parameters import COMMON_MODE, DETECTION, HUM, INTERFERENCE

_ESTIMATOR_TYPES: dict[ArrayProfile, type[DoaEstimator]] = {
    ArrayProfile.COMPACT: CompactDoaEstimator,
    ArrayProfile.WIDE: WideDoaEstimator,
    ArrayProfile.DISTRIBUTED: DistributedDoaEstimator,
}


def plan_localization_frames(config: Config, geometry: Geometry, rate_hz: int) -> StftFraming:
    """Return the STFT framing for the configured localisation window and band."""
    return plan_frames(rate_hz, select_window_s(config, geometry), select_band_hz(config, rate_hz))


class SourceLocalizer:
    """Localises the sources of each window with a subset of the array's channels."""

    def __init__(
        self,
        config: Config,
        framing: StftFraming,
        geometry: Geometry,
        channels: Ints,
        region: Region | None = None,
        ego_noise: Covariances | None = None,
    ) -> None:
        """`channels` holds the zero-based indices to use, in `geometry` and the sample buffer.

        `ego_noise` covers all sensors of `geometry`.
        """
        self.geometry, self.channels = geometry.select_sensors(channels), channels
        profile = ArrayProfile.from_geometry(self.geometry, framing.nominal_frame_s)
        self.estimator = _ESTIMATOR_TYPES[profile](
            framing, self.geometry, channels, config.locate.weighting, region
        )
        self._window, self.max_source_count = framing.window, config.locate.max_sources
        self._settings = config.locate
        self._band_hz = select_band_hz(config, framing.window.rate_hz)
        if ego_noise is not None:
            suppressor = InterferenceSuppressor(
                framing, self.geometry, INTERFERENCE.max_ego_level_ratio
            )
            suppressor.set_covariances(ego_noise[:, channels[:, None], channels])
            self.estimator.add_suppressor(suppressor)
        self._common_mode = CommonModeTracker(framing, self.geometry)
        self.estimator.add_suppressor(self._common_mode.suppressor)

    def localize_sources(
        self, buffer: Floats, offset: int, *, is_contiguous: bool
    ) -> list[SourceEstimate]:
        """Return the sources in the window at sample `offset` of `buffer`, strongest first.

        `is_contiguous` is True if the window starts half a window after the previous one; otherwise
        the estimator's history is reset.
        """
        window = slice(offset, offset + self._window.length)

        def is_reportable(source: SourceEstimate) -> bool:
            return not self._settings.is_azimuth_ignored(source.direction.azimuth_deg) and not (
                self._may_have_zero_tdoa(source) and self._is_electrical(source, buffer, window)
            )

        if not is_contiguous:
            self._common_mode.reset_estimate()
        if self._common_mode.has_estimate:
            self._common_mode.update_estimate(buffer[self.channels, window])
        primary_source = self.estimator.find_primary_source(
            buffer, offset, is_contiguous=is_contiguous
        )
        if primary_source is None:
            return []
        was_suppressing = self._common_mode.is_suppressing
        is_primary_reportable = is_reportable(primary_source)
        if self._common_mode.is_suppressing and not was_suppressing:
            return []  # this window's STFT still contains the noise
        if is_primary_reportable and self.max_source_count == 1:
            return [primary_source]
        extra_source_count = max(
            len(self._settings.ignored_sectors_deg), 0 if is_primary_reportable else 1
        )
        candidates = self.estimator.find_multiple_sources(
            primary_source, self.max_source_count + extra_source_count
        )
        reportable_sources = [
            source
            for source in candidates
            if (is_primary_reportable if source is primary_source else is_reportable(source))
        ]
        return sorted(reportable_sources, key=lambda source: -source.strength)[
            : self.max_source_count
        ]

    def _has_zero_tdoa(self, source: SourceEstimate, max_z: float, delay_fraction: float) -> bool:
        """Return True if the recorded TDOAs are within `max_z` standard deviations of zero.

        `delay_fraction` of the array's maximum TDOA is added to that tolerance.
        """
        arrival_std_s = (source.covariance_s2.trace() / self.geometry.sensor_count) ** 0.5
        tolerance_s = max_z * arrival_std_s + delay_fraction * self.geometry.max_delay_s
        return bool(self._compute_tdoa_span_s(source) < tolerance_s)

    def _compute_tdoa_span_s(self, source: SourceEstimate) -> float:
        recorded_arrivals_s = (source.arrivals_s + self.geometry.channel_delays_s).tolist()
        return float(max(recorded_arrivals_s) - min(recorded_arrivals_s))

    def _may_have_zero_tdoa(self, source: SourceEstimate) -> bool:
        return self._may_be_alias(source) or self._has_zero_tdoa(
            source, HUM.zero_tdoa_z, HUM.negligible_tdoa_fraction
        )

    def _may_be_alias(self, source: SourceEstimate) -> bool:
        """Return True if `source` is aliased, or a tone whose TDOAs span most of a period."""
        return source.is_aliased or (
            source.statistics.is_tone
            and self._compute_tdoa_span_s(source) * source.frequency_hz > 0.5
        )

    def _is_electrical(self, source: SourceEstimate, buffer: Floats, window: slice) -> bool:
        """Return True if common-mode noise or mains hum explains `source`."""
        samples, common_mode = buffer[self.channels, window], self._common_mode
        is_common_mode = self._has_zero_tdoa(
            source, COMMON_MODE.zero_tdoa_z, COMMON_MODE.negligible_tdoa_fraction
        )
        is_candidate = is_common_mode
        if source.statistics.is_tone:
            # A line's sources are often at broadside, where a tone cannot be told from whine.
            is_candidate = self.geometry.shape != "line" and (
                is_common_mode or self._may_be_alias(source)
            )
        if (
            is_candidate
            and not common_mode.has_estimate
            and self.estimator.stationarity > COMMON_MODE.min_stationarity
        ):
            common_mode.update_estimate(samples)
            is_common_mode = True
        return (is_common_mode and common_mode.is_suppressing) or self._is_hum(source, samples)

    def _is_hum(self, source: SourceEstimate, samples: Floats) -> bool:
        """Return True if mains hum in `samples` (sensors, n) could explain all the strength."""
        negligible_tdoa_s = HUM.negligible_tdoa_fraction * self.geometry.max_delay_s
        is_zero_tdoa = self._has_zero_tdoa(source, HUM.zero_tdoa_z, HUM.negligible_tdoa_fraction)
        hum = detect_mains_hum(samples, self._window.rate_hz)
        if hum is None:
            return False
        is_electrical = hum.delay_s < 2 * negligible_tdoa_s
        hum_band_fraction = 2 * hum.bandwidth_hz / (self._band_hz[1] - self._band_hz[0])
        if is_zero_tdoa and is_electrical and source.strength < hum_band_fraction:
            return True  # as one of several sources, even hum has high directness in its few bins
        return (is_zero_tdoa or is_electrical) and (
            source.statistics.direct_fraction < HUM.max_direct_fraction + hum_band_fraction
            or (
                hum.power_fraction > HUM.min_power_fraction
                and self.estimator.stationarity > DETECTION.min_stationarity
            )
        )
