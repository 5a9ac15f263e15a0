"""The daemon's main loop: start, wait for a device, run, reload and stop."""

import logging
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from typing import Self

from msgspec.structs import replace

from rtacoustic.array.profile import estimate_travel_s
from rtacoustic.capture.clock import get_monotonic_s
from rtacoustic.capture.ring import RingBuffer
from rtacoustic.capture.source import CaptureSource
from rtacoustic.capture.wakeup_pipe import WakeupPipe
from rtacoustic.config import Config
from rtacoustic.daemon.pipeline_builder import (
    build_pipeline,
    build_without_device,
    compute_config_fingerprint,
    release_memory,
    run_background_tasks,
    run_in_background,
)
from rtacoustic.daemon.relay import StreamProcessor
from rtacoustic.daemon.reporter import StatusReporter
from rtacoustic.errors import InputError
from rtacoustic.messages.status import DaemonState, Status
from rtacoustic.pipeline.core import Pipeline
from rtacoustic.store.clip_layout import ClipLayout
from rtacoustic.store.event_store import EventStore
from rtacoustic.transport.publisher import Publisher

logger = logging.getLogger(__name__)

_SUBSCRIPTION_DELAY_S = 0.2  # a subscriber's topics arrive one at a time; wait for all


class Daemon:
    """Binds its endpoint on construction.

    `run` may execute on any thread; `stop` and `request_reload` are thread-safe.
    """

    def __init__(
        self, config: Config, source: CaptureSource, wait_for_subscriber: bool = False
    ) -> None:
        self.config = config
        # Of the running pipeline, and of the one that a reload is building.
        self._fingerprint = self._reload_fingerprint = compute_config_fingerprint(config)
        self.wakeup_pipe = WakeupPipe()
        self._source = source
        self._store: EventStore | None = None
        with ExitStack() as stack:
            self._publisher = stack.enter_context(Publisher(config.publish))
            self._processor = StreamProcessor([self._publisher], config.node)
            self._replace_store(self._get_or_create_store(config))
            stack.callback(self._replace_store, None)
            stack.callback(source.close)
            source.open(config, self.wakeup_pipe)
            self._resources = stack.pop_all()
        self.endpoint = self._publisher.endpoint
        self.wakeup_pipe.register_fd(self._publisher.fileno())
        self._reporter = StatusReporter(
            source,
            self._processor,
            self._publisher,
            lambda: self._store.writer.status if self._store else None,
        )
        # The earliest monotonic time at which capture may start; None until a subscriber connects.
        self._capture_start_s = None if wait_for_subscriber else 0.0
        self._build_future: Future[Pipeline] | None = None
        self._build_ring: RingBuffer | None = None  # the ring buffer of the last build
        self._reloading = self._stopping = False
        self._config_loader: Callable[[], Config] | None = None
        self._reload_problem: str | None = None
        self._build_problem: str | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def stop(self) -> None:
        self._stopping = True
        self.wakeup_pipe.wake_up()

    def request_reload(self, config_loader: Callable[[], Config]) -> None:
        """Switch to the result of `config_loader` and its models; on failure, change nothing."""
        self._config_loader = config_loader
        self.wakeup_pipe.wake_up()

    def run(self) -> Status:
        """Publish until `stop`, or until the source ends. Returns the last status."""
        try:
            while not self._stopping and not self._source.has_ended:
                self._source.wait_for_audio(self._run_iteration())
            self._processor.switch_ring(None)
        finally:
            self._reporter.report_status(self.config, "stopping", None)
        return self._reporter.last_status

    def _run_iteration(self) -> float:
        """Handle all pending work and return the timeout in seconds for the next wait."""
        has_backlog = self._processor.process_next_chunk()
        if self._build_future is not None and self._build_future.done():
            self._finish_build(self._build_future)
        if self._capture_start_s is None and self._publisher.get_requested_topics():
            self._capture_start_s = get_monotonic_s() + _SUBSCRIPTION_DELAY_S
        ring = self._source.ring
        if ring is not self._processor.ring:
            self._switch_ring(ring)
        if self._build_future is None:
            self._start_build(ring)
        self._reporter.report_status(self.config, *self._get_state())
        # Drain the socket, or its descriptor stays readable and the loop spins.
        self._publisher.get_requested_topics()
        now_s = get_monotonic_s()
        is_start_delayed = self._capture_start_s is not None and now_s < self._capture_start_s
        return (
            0.0
            if has_backlog
            else min(self._reporter.next_report_s - now_s, 0.05 if is_start_delayed else 1.0)
        )

    def _switch_ring(self, ring: RingBuffer | None) -> None:
        processor = self._processor
        may_start = self._capture_start_s is not None and get_monotonic_s() >= self._capture_start_s
        if ring is not None and processor.pipeline and processor.matches_format(ring) and may_start:
            processor.switch_ring(ring)
            processor.process_next_chunk()
            self._build_problem = None
            self._source.start_capture()
            if tasks := processor.pipeline.background_tasks:
                processor.pipeline.background_tasks = []
                run_in_background(partial(run_background_tasks, tasks), self.wakeup_pipe)
        elif processor.ring is not None:
            processor.switch_ring(None)

    def _start_build(self, ring: RingBuffer | None) -> None:
        pipeline = self._processor.pipeline
        build_task: Callable[[], Pipeline]
        if (
            ring is not None
            and ring is not self._build_ring
            and not self._processor.matches_format(ring)
        ):
            self._build_ring = ring
            build_task = partial(
                build_pipeline, self.config, ring.rate_hz, ring.channel_count, self._source.is_live
            )
        elif pipeline is None and ring is None and self._source.problem:
            build_task = partial(build_without_device, self.config)
        elif pipeline is not None and (config_loader := self._config_loader) is not None:
            self._config_loader, self._reloading = None, True
            reader = self._processor.reader
            build_task = partial(
                self._rebuild_pipeline, config_loader, ring or (reader.ring if reader else None)
            )
        else:
            return
        self._build_future = run_in_background(build_task, self.wakeup_pipe)

    def _rebuild_pipeline(
        self, config_loader: Callable[[], Config], ring: RingBuffer | None
    ) -> Pipeline:
        config = _apply_reloadable_settings(config_loader(), self.config)
        self._reload_fingerprint = compute_config_fingerprint(config)
        if self._reload_fingerprint == self._fingerprint and self._processor.pipeline:
            return self._processor.pipeline  # with its noise floors, tracks and open events
        if ring is None:
            return build_without_device(config)
        return build_pipeline(
            config, ring.rate_hz, ring.channel_count, defer_background_tasks=False
        )

    def _finish_build(self, future: Future[Pipeline]) -> None:
        reloading, self._reloading, self._build_future = self._reloading, False, None
        try:
            pipeline = future.result()
            store = self._get_or_create_store(pipeline.config)
        except Exception as error:
            if reloading:
                self._reload_problem = f"reload failed, so nothing has changed: {error}"
                is_expected = isinstance(error, InputError | OSError)
                logger.error("%s", self._reload_problem, exc_info=not is_expected)
            elif isinstance(error, InputError) and self._processor.reader:
                self._build_problem = str(error)  # different hardware was connected; keep waiting
            else:
                raise
            return
        if pipeline is not self._processor.pipeline:
            self._processor.replace_pipeline(pipeline)
        if store is not self._store:
            self._processor.end_suspended_events()  # in the store that has their starts
            self._replace_store(store)
        if store:
            store.layout = ClipLayout.from_config(pipeline.config)
        self._processor.process_next_chunk()
        self.config = pipeline.config
        if reloading:
            self._reload_problem = self._build_ring = None
            self._fingerprint = self._reload_fingerprint
            logger.info("reloaded the configuration and its models")
            release_memory()

    def _replace_store(self, store: EventStore | None) -> None:
        if self._store is not None:
            self._store.close()
        self._store = store
        self._processor.sinks = [self._publisher, store] if store else [self._publisher]

    def _get_or_create_store(self, config: Config) -> EventStore | None:
        store, travel_s = self._store, estimate_travel_s(config)
        if store and config.store and store.writer.settings.directory == config.store.directory:
            store.writer.settings, store.travel_s = config.store, travel_s
            return store
        return EventStore(config.store, travel_s) if config.store else None

    def _get_state(self) -> tuple[DaemonState, str | None]:
        processor, ring = self._processor, self._source.ring
        if (
            processor.ring
            and processor.reader
            and (processor.reader.has_audio or not self._source.is_live)
        ):
            return "running", self._reload_problem
        if processor.pipeline is None:
            return "starting", self._source.problem
        problem = (ring and self._build_problem) or self._source.problem
        if problem is None and self._capture_start_s is None:
            problem = f"no subscriber has connected to {self.endpoint} yet"
        if problem is None and processor.reader and processor.reader.position:
            problem = "the device is starting"
        return ("waiting", problem) if problem else ("starting", None)


def _apply_reloadable_settings(new_config: Config, old_config: Config) -> Config:
    """Return `new_config`, with the settings that require a restart taken from `old_config`."""
    input_settings = replace(old_config.input, channels=new_config.input.channels)
    for section, changed in (
        ("input", new_config.input != input_settings),
        ("publish", new_config.publish != old_config.publish),
    ):
        if changed:
            logger.warning("the change under '%s:' takes effect at the next restart", section)
    return replace(new_config, input=input_settings, publish=old_config.publish)
