"""The complete output of a job, as transferred from a worker to the parent process."""

import gzip
import io
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO, NamedTuple

from rtacoustic.batch.job_runner import BatchTask
from rtacoustic.batch.jobs import Job

_CHUNK_BYTES = 1 << 18


class JobResult(NamedTuple):
    """A job's encoded output and its error messages."""

    payload: Path | bytes  # gzip data, or the path of a gzip file
    errors: list[str]

    def read_chunks(self, on_error: Callable[[str], None]) -> Iterator[bytes]:
        """Report the errors, yield the output in chunks of whole lines, then delete its file."""
        for error in self.errors:
            on_error(error)
        payload = self.payload
        with gzip.open(payload if isinstance(payload, Path) else io.BytesIO(payload)) as file:
            while lines := file.read(_CHUNK_BYTES) + file.readline():
                yield lines
        if isinstance(payload, Path):
            payload.unlink()


def run_job(task: BatchTask, spool_directory: Path | None, job: Job) -> JobResult:
    """Run `job`, buffering its output in `spool_directory`, or compressed in memory if None."""
    if spool_directory:
        with NamedTemporaryFile(dir=spool_directory, delete=False) as file:
            return JobResult(
                Path(file.name), _write_compressed(task, job, file, compression_level=0)
            )
    errors = _write_compressed(task, job, buffer := io.BytesIO(), compression_level=1)
    return JobResult(buffer.getvalue(), errors)


def _write_compressed(
    task: BatchTask, job: Job, target: IO[bytes], compression_level: int
) -> list[str]:
    """Run `job` and gzip its output into `target`; return the error messages."""
    errors: list[str] = []
    with gzip.open(target, "wb", compression_level) as file:
        file.writelines(chunk for chunk, _ in task.stream_output(job, errors.append))
    return errors
