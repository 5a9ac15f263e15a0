"""Execution of one job through the pipeline, in process or on a local or Dask worker."""

import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator
from datetime import datetime, timedelta
from typing import NamedTuple, Protocol

from rtacoustic.batch.formats import OutputFormat
from rtacoustic.batch.jobs import Job
from rtacoustic.config import Config
from rtacoustic.dsp.jit import Floats
from rtacoustic.errors import InputError
from rtacoustic.files.audio import Recording
from rtacoustic.files.audio.blocks import IndexedBlock, resample_indexed_blocks
from rtacoustic.files.audio.multi_file import iter_merged_blocks
from rtacoustic.messages.base import Message
from rtacoustic.messages.stream import Stream
from rtacoustic.pipeline.core import Pipeline

_BLOCK_VALUE_COUNT = 1 << 18
_MAX_CACHED_PIPELINES = 4
_thread_state = threading.local()


class BatchTask(Protocol):
    """What a batch command does with each job. It is pickled for the workers."""

    def warm_up(self, job: Job) -> None:
        """Load the kernels that `job` needs."""

    def stream_output(
        self, job: Job, on_error: Callable[[str], None]
    ) -> Iterator[tuple[bytes, float]]:
        """Yield the job's output incrementally, with the seconds of audio processed."""


class AnalysisTask(NamedTuple):
    """The settings shared by all jobs of one run."""

    config: Config
    topics: tuple[str, ...]  # to compute: those of the output format, plus any that are plotted
    output_format: OutputFormat
    cache_key: str  # hash of the settings and models that affect the output
    observer: JobObserver | None = None  # only for jobs that run in this process

    def warm_up(self, job: Job) -> None:
        get_pipeline(self, job).warm_up()

    def stream_output(
        self, job: Job, on_error: Callable[[str], None]
    ) -> Iterator[tuple[bytes, float]]:
        return stream_job_output(self, job, on_error, self.observer)


def get_pipeline(task: AnalysisTask, job: Job) -> Pipeline:
    """Return this thread's cached pipeline for the job's sample rate and channel count.

    Building a pipeline takes longer than analysing a short file.
    """
    pipelines: dict[object, Pipeline] = vars(_thread_state).setdefault("pipelines", {})
    rate_hz = task.config.input.sample_rate or job.rate_hz
    key = (task.cache_key, rate_hz, job.channels)
    if key not in pipelines:
        if len(pipelines) >= _MAX_CACHED_PIPELINES:
            del pipelines[next(iter(pipelines))]
        pipelines[key] = Pipeline(task.config, rate_hz, job.channels, topics=task.topics)
    return pipelines[key]


class JobObserver(Protocol):
    """Receives a job's audio blocks and messages during processing."""

    def observe_job(self, job: Job) -> None: ...

    def observe_audio(self, block: Floats, first_sample: int) -> None: ...

    def observe_messages(self, messages: list[Message]) -> None: ...


def stream_job_output(
    task: AnalysisTask,
    job: Job,
    on_error: Callable[[str], None],
    observer: JobObserver | None = None,
) -> Iterator[tuple[bytes, float]]:
    """Yield the job's output incrementally, as (complete lines, seconds of audio processed).

    A corrupt file is reported to `on_error`; the audio before the error and later files are still
    processed.
    """
    pipeline = get_pipeline(task, job)
    pipeline.restart(Stream(task.config.node, job.stream_id))
    rate_hz, reader, encode = (
        pipeline.sample_rate,
        JobReader(job),
        task.output_format.create_encoder(job),
    )

    if observer:
        observer.observe_job(job)

    def encode_messages(messages: list[Message]) -> bytes:
        messages = reader.annotate_messages(messages)
        if observer:
            observer.observe_messages(messages)
            messages = [
                message for message in messages if message.topic in task.output_format.topics
            ]
        return encode(messages)

    for block in resample_indexed_blocks(reader.iter_blocks(on_error), job.rate_hz, rate_hz):
        if observer:
            observer.observe_audio(block.samples, block.first_frame)
        messages = pipeline.process(block.samples, block.first_frame)
        yield encode_messages(messages), block.end_frame / rate_hz
    yield encode_messages(pipeline.flush()), job.duration_s
    yield encode(None), job.duration_s


class JobReader:
    """Reads a job's recordings in sequence, and maps stream times to files."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self.offsets_s = job.offsets_s
        self._origins: list[datetime | None] = []
        for part, offset_s in zip(job.parts, self.offsets_s, strict=True):
            origin = part.start and part.start - timedelta(seconds=offset_s)
            previous_origin = self._origins[-1] if self._origins else None
            # Timestamps have 1 s resolution, so prefer the sample count until they diverge.
            is_consistent = (
                origin and previous_origin and abs(origin - previous_origin) < timedelta(seconds=1)
            )
            self._origins.append(previous_origin if is_consistent else origin)

    def iter_blocks(self, on_error: Callable[[str], None]) -> Iterator[IndexedBlock]:
        """Yield the blocks of all parts. What follows a read error in a part is a gap."""
        block_size = _BLOCK_VALUE_COUNT // self._job.channels
        for part, offset_s in zip(self._job.parts, self.offsets_s, strict=True):
            offset = round(offset_s * self._job.rate_hz)
            try:
                if self._job.pipe_blocks:
                    yield from self._job.pipe_blocks
                    continue
                recordings = [Recording(path, warn=False) for path in part.paths]
                for block in iter_merged_blocks(recordings, part.first_frames, block_size):
                    yield IndexedBlock(offset + block.first_frame, block.samples)
            except InputError as error:
                on_error(str(error))

    def annotate_messages(self, messages: list[Message]) -> list[Message]:
        """Set each message's `file` and `time` from the file in which it starts."""
        for message in messages:
            index = max(bisect_right(self.offsets_s, message.start_s) - 1, 0)
            message.file = self._job.parts[index].name
            if origin := self._origins[index]:
                message.time = origin + timedelta(seconds=message.start_s)
        return messages
