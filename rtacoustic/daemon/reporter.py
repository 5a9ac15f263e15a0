"""Status reporting: to the `status` topic, the log and systemd."""

import logging
import time
from collections.abc import Callable
from datetime import UTC, datetime

from rtacoustic.capture.clock import get_monotonic_s, is_clock_synced
from rtacoustic.capture.source import CaptureSource
from rtacoustic.config import Config
from rtacoustic.config.section import to_xyz
from rtacoustic.daemon.relay import StreamProcessor
from rtacoustic.daemon.systemd import notify_systemd
from rtacoustic.messages.status import ChannelHealth, DaemonState, Status, StoreStatus
from rtacoustic.transport.publisher import Publisher

logger = logging.getLogger(__name__)

_INTERVAL_S = 1.0
_OVERLOAD_HOLD_S = 10.0
_MIN_LOG_INTERVAL_S = 60.0  # between log lines about lost audio, or about channel faults
_OVERLOAD_MESSAGE = (
    "overloaded, so audio is skipped; use fewer channels, a lower rate or a faster machine"
)


class StatusReporter:
    """Reports once a second, and immediately when the state changes."""

    last_status: Status

    def __init__(
        self,
        source: CaptureSource,
        processor: StreamProcessor,
        publisher: Publisher,
        get_store_status: Callable[[], StoreStatus | None],
    ) -> None:
        self._source, self._processor, self._publisher = source, processor, publisher
        self._last_report_s, self._busy_s = get_monotonic_s(), 0.0
        self._get_store_status = get_store_status
        self.next_report_s = 0.0
        self._reported_state: tuple[DaemonState, str | None] | None = None
        self._overrun_count, self._overloaded_until_s = 0, 0.0
        self._logged_lost_s, self._next_loss_log_s = 0.0, 0.0
        self._logged_faults, self._next_fault_log_s = "", 0.0

    def report_status(self, config: Config, state: DaemonState, problem: str | None) -> None:
        now_s, reader = get_monotonic_s(), self._processor.reader
        if reader and reader.overrun_count != self._overrun_count:
            self._overrun_count, self._overloaded_until_s = (
                reader.overrun_count,
                now_s + _OVERLOAD_HOLD_S,
            )
        if state == "running" and now_s < self._overloaded_until_s:
            problem = _OVERLOAD_MESSAGE
        if (state, problem) != self._reported_state:
            self._report_state_change(state, problem)
        elif now_s < self.next_report_s:
            return
        self.last_status = status = self._build_status(config, state, problem, now_s)
        self._publisher.send_message(status)
        self._log_losses(status.lost_s, now_s)
        self._log_channel_faults(status.channels, now_s)
        if not self._source.is_hung:
            notify_systemd("WATCHDOG=1")
        self._last_report_s, self._busy_s = now_s, self._processor.busy_s
        # A fixed schedule, so that delays do not accumulate.
        self.next_report_s = max(
            min(self.next_report_s, now_s) + _INTERVAL_S, now_s + _INTERVAL_S / 2
        )

    def _report_state_change(self, state: DaemonState, problem: str | None) -> None:
        previous_state, self._reported_state = self._reported_state, (state, problem)
        ring = self._processor.ring
        if state == "running" and ring and (previous_state is None or previous_state[0] != state):
            logger.info(
                "listening to %s (%d ch, %d Hz); publishing on %s",
                *(self._source.name, ring.channel_count, ring.rate_hz, self._publisher.endpoint),
            )
        if problem == _OVERLOAD_MESSAGE:
            logger.warning("%s", problem)
        elif state == "waiting":
            level = logging.WARNING if self._source.is_live else logging.INFO
            logger.log(level, "waiting: %s", problem)
        assignments = {"starting": [], "stopping": ["STOPPING=1"]}.get(state, ["READY=1"])
        notify_systemd(*assignments, f"STATUS={state}{f': {problem}' if problem else ''}")

    def _build_status(
        self, config: Config, state: DaemonState, problem: str | None, now_s: float
    ) -> Status:
        processor, array, region = self._processor, config.array, config.locate.region_m
        reader, pipeline = processor.reader, processor.pipeline
        position_s = reader.position / reader.ring.rate_hz if reader else 0.0
        load = (processor.busy_s - self._busy_s) / max(now_s - self._last_report_s, _INTERVAL_S / 2)
        status = Status(
            start_s=position_s,
            end_s=position_s,
            state=state,
            load=round(min(load, 1.0), 4),
            lost_s=reader.lost_count / reader.ring.rate_hz if reader else 0.0,
            channels=list(pipeline.health) if pipeline and reader and state != "waiting" else [],
            clock_synced=is_clock_synced(),
            problem=problem,
            device=self._source.name,
            audio=config.publish.allows_audio,
            replay=not self._source.is_live,
            sample_rate=reader.ring.rate_hz if reader else None,
            store=self._get_store_status(),
            sound_speed_mps=config.medium.speed_mps,
            positions_m=[to_xyz(point) for point in array.positions_m]
            if array.positions_m
            else None,
            facing=to_xyz(array.facing) if array.facing else None,
            origin_m=to_xyz(array.origin_m) if array.origin_m else None,
            heading_deg=array.heading_deg,
            origin_wgs84=frame.origin_wgs84 if (frame := array.local_frame) else None,
            region_m=dict(zip("xyz", region.bounds_m, strict=True)) if region else None,
        )
        processor.stream.stamp_message(status)
        if processor.ring is None or status.time is None:  # no audio timestamp is available
            status.time = datetime.fromtimestamp(time.time(), UTC)
        return status

    def _log_losses(self, lost_s: float, now_s: float) -> None:
        if lost_s > self._logged_lost_s and now_s >= self._next_loss_log_s:
            logger.warning("lost %.3f s of audio", lost_s - self._logged_lost_s)
            self._logged_lost_s, self._next_loss_log_s = lost_s, now_s + _MIN_LOG_INTERVAL_S
        self._logged_lost_s = min(self._logged_lost_s, lost_s)  # a new stream counts from 0

    def _log_channel_faults(self, channels: list[ChannelHealth], now_s: float) -> None:
        faults = ", ".join(f"{n} {state}" for n, state in enumerate(channels, 1) if state != "ok")
        if channels and faults != self._logged_faults and now_s >= self._next_fault_log_s:
            level = logging.WARNING if faults else logging.INFO
            logger.log(level, "channels in use: %s", faults or "all ok")
            self._logged_faults, self._next_fault_log_s = faults, now_s + _MIN_LOG_INTERVAL_S
