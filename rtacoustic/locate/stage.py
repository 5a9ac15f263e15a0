"""The pipeline stage that produces the `delays` (TDOA), `bearing` (DOA) and `fix` topics."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from rtacoustic.array.angles import convert_to_compass_deg
from rtacoustic.array.geometry import Geometry, select_band_hz
from rtacoustic.array.region import estimate_timing_error_s
from rtacoustic.config import Config
from rtacoustic.dsp.jit import Doubles, Floats
from rtacoustic.locate.doa.estimator import SourceEstimate
from rtacoustic.locate.doa.wavefront import find_mirror_azimuth_deg, refine_with_position
from rtacoustic.locate.frontend.ego_noise import load_ego_noise_covariances
from rtacoustic.locate.frontend.stft import NoiseSpectrum
from rtacoustic.locate.localizer import SourceLocalizer, plan_localization_frames
from rtacoustic.locate.position.estimator import PositionEstimator
from rtacoustic.messages.base import Message
from rtacoustic.messages.where import Bearing, Delays, Fix
from rtacoustic.stage import Stage, StageContext, WindowBatch, WindowSpec


def get_locate_window(config: Config, rate_hz: int) -> WindowSpec:
    """Return the window specification of `LocateStage`."""
    return plan_localization_frames(config, Geometry.from_config(config), rate_hz).window


class LocateStage(Stage):
    """Emits, per window, the strongest source's TDOAs, then a bearing and a fix for each source."""

    def __init__(self, context: StageContext) -> None:
        self._config = config = context.config
        self._geometry = Geometry.from_config(config)
        self._framing = plan_localization_frames(config, self._geometry, context.sample_rate)
        self.window, self.topics = self._framing.window, ("delays", "bearing")
        self._position_estimator = None
        if config.locate.region_m is not None or config.locate.model is not None:
            timing_std_s = estimate_timing_error_s(select_band_hz(config, context.sample_rate))
            self._position_estimator = PositionEstimator(config, self._geometry, timing_std_s)
            self._geometry = self._position_estimator.region.geometry
            self.topics += ("fix",)
            if self._position_estimator.needs_training and "fix" in context.topics:
                self.background_task = self._position_estimator.train_network
        self._ego_noise = None
        if path := config.locate.noise_recording:
            self._ego_noise = load_ego_noise_covariances(
                path, config.input.channels, self._geometry.sensor_count, self._framing
            )
        self._get_localizer = lru_cache(maxsize=4)(self._build_localizer)
        self._get_localizer(np.ones(context.channel_count, bool).tobytes())
        self._previous_localizer: SourceLocalizer | None = None

    def process(self, batch: WindowBatch) -> list[Message]:
        messages: list[Message] = []
        for i in range(batch.window_count):
            localizer = self._get_localizer(batch.healthy[i].tobytes())
            is_contiguous, self._previous_localizer = (
                localizer is self._previous_localizer,
                localizer,
            )
            if localizer is None:
                continue
            offset = batch.offset + i * self.window.hop
            sources = localizer.localize_sources(batch.buffer, offset, is_contiguous=is_contiguous)
            if sources and "delays" in batch.requested_topics:
                strengths = localizer.estimator.compute_pair_correlations(sources[0])
                messages.append(
                    _build_delays_message(localizer, sources[0], strengths, *batch.get_times_s(i))
                )
            if "bearing" in batch.requested_topics or "fix" in batch.requested_topics:
                for rank, source in enumerate(sources):
                    messages += self._build_bearing_and_fix(
                        localizer, source, rank, *batch.get_times_s(i)
                    )
        return messages

    def locate_foreground(
        self,
        buffer: Floats,
        offset: int,
        healthy: NDArray[np.bool_],
        times_s: tuple[float, float],
        noise: NoiseSpectrum | None,
        max_source_count: int,
        *,
        is_contiguous: bool,
    ) -> list[Message]:
        """Return the bearings and fixes of what stands above `noise` in one window.

        This replaces `process`, on an instance that is not part of the pipeline.
        """
        localizer = self._get_localizer(healthy.tobytes())
        is_contiguous &= localizer is self._previous_localizer
        self._previous_localizer = localizer
        if localizer is None:
            return []
        localizer.max_source_count = max_source_count
        localizer.estimator.set_noise(noise)
        sources = localizer.localize_sources(buffer, offset, is_contiguous=is_contiguous)
        return [
            message
            for rank, source in enumerate(sources)
            for message in self._build_bearing_and_fix(localizer, source, rank, *times_s)
        ]

    def finish(self, tail: WindowBatch) -> list[Message]:
        self._previous_localizer = None
        return []

    def _build_localizer(self, healthy_mask: bytes) -> SourceLocalizer | None:
        channels = np.flatnonzero(np.frombuffer(healthy_mask, bool)).astype(np.int64)
        if len(channels) < 2:
            return None
        region = None if self._position_estimator is None else self._position_estimator.region
        return SourceLocalizer(
            self._config, self._framing, self._geometry, channels, region, self._ego_noise
        )

    def _build_bearing_and_fix(
        self,
        localizer: SourceLocalizer,
        source: SourceEstimate,
        rank: int,
        start_s: float,
        end_s: float,
    ) -> Iterator[Message]:
        direction, heading_deg = source.direction, self._config.array.heading_deg
        position = (
            None
            if self._position_estimator is None
            else self._position_estimator.estimate_position(source, localizer.channels)
        )
        if position is not None:
            direction = refine_with_position(
                direction, self._geometry, *position.least_squares_solution
            )
        yield Bearing(
            start_s=start_s,
            end_s=end_s,
            azimuth_deg=direction.azimuth_deg,
            elevation_deg=direction.elevation_deg,
            error_deg=direction.error_deg,
            elevation_error_deg=direction.elevation_error_deg,
            strength=source.strength,
            rank=rank,
            ambiguity="aliased" if source.is_aliased else localizer.geometry.ambiguity,
            compass_deg=convert_to_compass_deg(direction.azimuth_deg, heading_deg),
            alternate_azimuth_deg=source.alias_azimuth_deg
            if source.is_aliased
            else find_mirror_azimuth_deg(direction, localizer.geometry),
        )
        if position is not None:
            x_m, y_m, z_m = position.point_m.tolist()
            yield Fix(
                start_s=start_s,
                end_s=end_s,
                x_m=x_m,
                y_m=y_m,
                z_m=z_m,
                error_m=position.error_m,
                method=position.method,
                frame="array",
                rank=rank,
            )


def _build_delays_message(
    localizer: SourceLocalizer,
    source: SourceEstimate,
    strengths: Doubles,
    start_s: float,
    end_s: float,
) -> Delays:
    pairs = localizer.geometry.pairs
    return Delays(
        start_s=start_s,
        end_s=end_s,
        pairs=[(first, second) for first, second in (localizer.channels[pairs] + 1).tolist()],
        delays_s=np.diff(source.arrivals_s[pairs]).ravel().tolist(),
        strengths=strengths.tolist(),
    )
