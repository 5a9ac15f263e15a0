"""Pipeline construction on a background thread, while the daemon keeps publishing status."""

import ctypes
import gc
import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from itertools import product
from pathlib import Path

import msgspec

from rtacoustic.capture.source import get_required_channel_count
from rtacoustic.capture.wakeup_pipe import WakeupPipe
from rtacoustic.config import Config
from rtacoustic.errors import InputError
from rtacoustic.pipeline.catalog import get_available_topics
from rtacoustic.pipeline.core import Pipeline

logger = logging.getLogger(__name__)


_CANDIDATE_RATES_HZ = (48_000, 16_000, 384_000)
_CANDIDATE_CHANNEL_COUNTS = range(1, 9)


def run_in_background[T](task: Callable[[], T], wakeup_pipe: WakeupPipe) -> Future[T]:
    """Run `task` on a daemon thread, which unlike an executor's does not delay process exit."""
    future: Future[T] = Future()

    def run_task() -> None:
        try:
            future.set_result(task())
        except BaseException as error:
            future.set_exception(error)
        wakeup_pipe.wake_up()

    threading.Thread(target=run_task, name="builder", daemon=True).start()
    return future


def compute_config_fingerprint(config: Config) -> object:
    """Return a value that changes with any setting, and with any file that a setting names."""

    def describe_path(path: Path) -> object:
        status = path.stat() if path.is_file() else None
        return str(path), status and (status.st_ino, status.st_size, status.st_ctime_ns)

    return msgspec.to_builtins(config, enc_hook=describe_path)


def build_pipeline(
    config: Config, rate_hz: int, channel_count: int, defer_background_tasks: bool
) -> Pipeline:
    """Return a pipeline with all its kernels compiled."""
    topics = get_available_topics(config, include_private=config.publish.allows_audio)
    pipeline = Pipeline(
        config, rate_hz, channel_count, topics=topics, defer_background_tasks=defer_background_tasks
    )
    pipeline.warm_up()
    return pipeline


def build_without_device(config: Config) -> Pipeline:
    """Build a pipeline for the first candidate rate and channel count that fit `config`.

    Model errors are then reported immediately, and the kernels are compiled before a device
    connects.
    """
    rates_hz = [config.input.sample_rate] if config.input.sample_rate else _CANDIDATE_RATES_HZ
    is_count_configured = (
        config.input.channels or config.array.positions_m or config.input.device_channels
    )
    channel_counts = (
        [config.input.device_channels or get_required_channel_count(config)]
        if is_count_configured
        else [*map(len, config.calibration.get_channel_lists().values())]
        or _CANDIDATE_CHANNEL_COUNTS
    )
    errors = []
    for rate_hz, channel_count in product(rates_hz, channel_counts):
        try:
            return build_pipeline(config, rate_hz, channel_count, defer_background_tasks=True)
        except InputError as error:
            errors.append(error)
    raise errors[0]


def run_background_tasks(tasks: Sequence[Callable[[], None]]) -> None:
    """Run `tasks`. They are optional for their stages, so a failure is only logged."""
    for task in tasks:
        try:
            task()
        except (InputError, OSError) as error:
            logger.error("%s", error)
        except Exception:
            logger.exception("a background task failed")


def release_memory() -> None:
    """Return the memory of a replaced pipeline to the operating system.

    It has reference cycles, which the collector seldom scans, and glibc retains freed memory in
    per-thread arenas.
    """
    gc.collect()
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)
