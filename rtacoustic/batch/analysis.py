"""Orchestration of `analyze`: runs jobs locally or on workers, and writes results in order."""

import hashlib
import logging
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import repeat
from pathlib import Path

import msgspec

from rtacoustic.batch.formats import OutputFormat
from rtacoustic.batch.job_result import run_job
from rtacoustic.batch.job_runner import AnalysisTask, BatchTask, get_pipeline
from rtacoustic.batch.jobs import Job
from rtacoustic.batch.output import OutputWriter
from rtacoustic.batch.workers import WorkerPool, open_cluster_pool, open_local_pool
from rtacoustic.config import Config
from rtacoustic.errors import InputError
from rtacoustic.pipeline.catalog import validate_topics
from rtacoustic.progress import ProgressCallback
lazy from rtacoustic.neural.model_file import read_model_kind

logger = logging.getLogger(__name__)


class ErrorReporter:
    """Logs each per-file error as it occurs, and counts them for the exit status."""

    def __init__(self) -> None:
        self.count = 0

    def __call__(self, message: str) -> None:
        self.count += 1
        logger.error("%s", message)


def apply_models(config: Config, model_paths: Sequence[Path]) -> Config:
    """Return `config` with each of `model_paths` set in the section for its model kind."""
    section_names = {
        "classifier": "classify",
        "detector": "detect",
        "ranger": "range",
        "locator": "locate",
    }
    paths_by_kind: dict[str, Path] = {}
    for path in model_paths:
        kind = read_model_kind(path)
        if paths_by_kind.setdefault(kind, path) != path:
            raise InputError(
                f"{paths_by_kind[kind]} and {path} are both {kind}s; give one of each kind"
            )
        section = msgspec.structs.replace(
            getattr(config, section_names[kind]), model=path.absolute()
        )
        config = msgspec.structs.replace(config, **{section_names[kind]: section})
    return config


def make_task(
    config: Config, output_format: OutputFormat, extra_topics: Iterable[str] = ()
) -> AnalysisTask:
    """Build the task, which computes the topics of `output_format` plus `extra_topics`."""
    # The task is sent to cluster workers, and the URL can contain a password.
    input_settings = msgspec.structs.replace(config.input, url=None, ca_file=None)
    config = msgspec.structs.replace(config, input=input_settings)
    topics = tuple(sorted(validate_topics(config, output_format.topics).union(extra_topics)))
    stats = [path.stat() for path in config.referenced_paths if path.exists()]
    model_versions = [(stat.st_size, stat.st_mtime_ns) for stat in stats]
    key_fields = (config, type(output_format), output_format.topics, topics, model_versions)
    return AnalysisTask(
        config, topics, output_format, hashlib.sha256(repr(key_fields).encode()).hexdigest()
    )


def select_feasible_jobs(
    task: AnalysisTask, jobs: Sequence[Job], errors: ErrorReporter
) -> list[Job]:
    """Return the jobs for which a pipeline can be built, and report the others to `errors`.

    If no job is feasible, raise a single InputError instead of reporting each file.
    """
    build_errors: dict[tuple[int, int], InputError] = {}
    jobs_by_format = {(job.rate_hz, job.channels): job for job in jobs}
    for audio_format, job in jobs_by_format.items():
        try:
            get_pipeline(task, job)
        except InputError as error:
            build_errors[audio_format] = error
    if build_errors and len(build_errors) == len(jobs_by_format):
        raise next(iter(build_errors.values()))
    for job in jobs:
        if build_error := build_errors.get((job.rate_hz, job.channels)):
            errors(f"{job.parts[0].name}: {build_error}")
    return [job for job in jobs if (job.rate_hz, job.channels) not in build_errors]


def create_workers(
    task: BatchTask, jobs: Sequence[Job], process_count: int, scheduler_address: str | None
) -> AbstractContextManager[WorkerPool | None]:
    """Return a context manager for the worker pool; it yields None for in-process execution."""
    if scheduler_address:
        return open_cluster_pool(scheduler_address)
    if min(process_count, len(jobs)) < 2:
        return nullcontext()
    task.warm_up(jobs[0])  # once, rather than in every worker
    return open_local_pool(min(process_count, len(jobs)))


def analyze_jobs(
    task: BatchTask,
    jobs: Sequence[Job],
    output: OutputWriter,
    workers: WorkerPool | None,
    errors: ErrorReporter,
    progress: ProgressCallback,
) -> None:
    """Run the jobs that `output` has not completed, and write their results in order."""
    if output.resumed_job_count:
        logger.info("resuming after %d of %d recordings", output.resumed_job_count, len(jobs))
    pending_jobs = jobs[output.resumed_job_count :]
    total_s, completed_s = sum(job.duration_s for job in pending_jobs), 0.0
    job_results = workers and workers.map_ordered(
        partial(run_job, task, workers.spool_directory), pending_jobs
    )
    for job in pending_jobs:
        previous_error_count = errors.count
        chunks: Iterable[tuple[bytes, float]]
        if job_results:
            chunks = zip(next(job_results).read_chunks(errors), repeat(job.duration_s))
        else:
            chunks = task.stream_output(job, errors)
        for chunk, job_progress_s in chunks:
            output.write(chunk)
            if job.pipe_blocks:  # the next read can block indefinitely
                output.flush()
            progress("Analysing", completed_s + job_progress_s, total_s)
        output.finish_job(succeeded=errors.count == previous_error_count)
        completed_s += job.duration_s
