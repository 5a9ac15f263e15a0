"""`analyze --store`: writes the jobs' events and clips to an event store."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager

from msgspec.structs import replace

from rtacoustic.batch.job_runner import AnalysisTask, JobObserver, get_pipeline
from rtacoustic.batch.jobs import Job
from rtacoustic.config.station import Store
from rtacoustic.dsp.jit import Floats
from rtacoustic.messages.base import Message
from rtacoustic.messages.scene import Event
from rtacoustic.store.clip_layout import ClipLayout
from rtacoustic.store.event_store import EventStore


@contextmanager
def open_store_observer(settings: Store, task: AnalysisTask) -> Iterator[JobObserver]:
    """Yield an observer of the jobs of `task`; raise OSError if a write fails."""
    with closing(EventStore(settings)) as store:
        store.layout = ClipLayout.from_config(task.config)
        yield _StoreObserver(store, task)
        store.flush_segment()
        store.writer.wait_for_queues()
    store.writer.wait_for_queues()  # reports a failure of the last clip


class _StoreObserver:
    def __init__(self, store: EventStore, task: AnalysisTask) -> None:
        self._store, self._task = store, task
        self._rate_hz, self._stream_id = 0, ""

    def observe_job(self, job: Job) -> None:
        self._store.flush_segment()
        self._rate_hz = get_pipeline(self._task, job).sample_rate
        self._stream_id = _compute_stream_id(self._task, job)

    def observe_audio(self, block: Floats, first_sample: int) -> None:
        self._store.writer.wait_for_queues()
        self._store.append_audio(block.copy(), first_sample, self._rate_hz)

    def observe_messages(self, messages: list[Message]) -> None:
        for message in messages:
            if isinstance(message, Event):
                self._store.send_message(replace(message, stream=self._stream_id))


def _compute_stream_id(task: AnalysisTask, job: Job) -> str:
    """Return an ID that repeats only with the same settings and files.

    A rerun then updates its own rows, and never puts another event under an existing review.
    """
    paths = [path for part in job.parts for path in part.paths]
    if not paths or not all(path.is_file() for path in paths):  # a pipe
        return os.urandom(6).hex()
    versions = [(path.resolve(), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    settings = replace(task.config, store=None)
    models = [path.stat().st_mtime_ns for path in settings.model_paths]
    starts = [part.start for part in job.parts]
    return hashlib.sha256(repr((settings, models, versions, starts)).encode()).hexdigest()[:12]
