"""Result writers: to a stream, or to a journalled file that an interrupted run can resume."""

import errno
import fcntl
import hashlib
import os
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import BinaryIO

import msgspec

from rtacoustic.batch.formats import OutputFraming
from rtacoustic.batch.jobs import Job
from rtacoustic.errors import InputError
from rtacoustic.files.atomic import is_stream, replace_atomically, sync_directory
from rtacoustic.files.output_names import OverwriteGuard


class _JournalEntry(msgspec.Struct):
    """One journal line: the state of the output file after a job."""

    job: str
    size: int
    lines: int
    crc: int  # CRC-32 of this job's bytes: after a power failure the journal may be ahead of them


class OutputWriter:
    """Writes the encoded output of each job in order."""

    resumed_job_count = 0  # jobs completed by an earlier run

    def __init__(self, file: BinaryIO, output_format: OutputFraming) -> None:
        self._file, self._output_format, self._line_count = file, output_format, 0

    def write(self, chunk: bytes) -> None:
        self._write_bytes(self._output_format.finalize_chunk(chunk, self._line_count))
        self._line_count += chunk.count(b"\n")

    def flush(self) -> None:
        self._file.flush()

    def finish_job(self, succeeded: bool) -> None:
        self.flush()

    def _write_bytes(self, chunk: bytes) -> None:
        self._file.write(chunk)


class _JournalledWriter(OutputWriter):
    """A resumable writer. Journalling stops at the first failed job, so a rerun starts there."""

    def __init__(
        self,
        file: BinaryIO,
        output_format: OutputFraming,
        journal: BinaryIO,
        fingerprints: list[str],
    ) -> None:
        super().__init__(file, output_format)
        self._journal, self._fingerprints, self._all_succeeded = journal, iter(fingerprints), True
        size = journal_size = self._crc = 0
        file.seek(0)
        journal.seek(0)
        # The last job is always rerun, so that --plot has data.
        for line, fingerprint in zip(journal, fingerprints[:-1], strict=False):
            try:
                entry = msgspec.json.decode(line, type=_JournalEntry)
            except msgspec.DecodeError:  # truncated by the interruption
                break
            if (
                entry.job != fingerprint
                or line[-1:] != b"\n"
                or _compute_crc(file, entry.size - size) != entry.crc
            ):
                break
            size, journal_size, self._line_count = entry.size, journal_size + len(line), entry.lines
            self.resumed_job_count += 1
            next(self._fingerprints)
        for handle, length in ((file, size), (journal, journal_size)):
            handle.seek(length)
            handle.truncate()
        if not self.resumed_job_count:
            self._write_bytes(output_format.header)

    def _write_bytes(self, chunk: bytes) -> None:
        super()._write_bytes(chunk)
        self._crc = zlib.crc32(chunk, self._crc)

    def finish_job(self, succeeded: bool) -> None:
        super().finish_job(succeeded)
        entry = _JournalEntry(
            next(self._fingerprints), self._file.tell(), self._line_count, self._crc
        )
        self._crc = 0
        self._all_succeeded &= succeeded
        if self._all_succeeded:
            self._journal.write(msgspec.json.encode(entry) + b"\n")
            self._journal.flush()


def _compute_crc(file: BinaryIO, size: int) -> int | None:
    """Return the CRC-32 of the next `size` bytes of `file`, or None if it is shorter."""
    crc = 0
    while size > 0:
        if not (chunk := file.read(min(size, 1 << 20))):
            return None
        crc, size = zlib.crc32(chunk, crc), size - len(chunk)
    return crc


def _compute_fingerprint(cache_key: str, header: bytes, job: Job) -> str:
    """Hash `cache_key`, `header`, the job, and the sizes and modification times of its files."""
    stats = [path.stat() for part in job.parts for path in part.paths]
    key_fields = (cache_key, header, job, [(stat.st_size, stat.st_mtime_ns) for stat in stats])
    return hashlib.sha256(repr(key_fields).encode()).hexdigest()[:16]


@contextmanager
def open_output(
    path: Path | None,
    output_format: OutputFraming,
    cache_key: str,
    jobs: Sequence[Job],
    overwrite: bool = False,
) -> Iterator[OutputWriter]:
    """Yield a writer for `path`, or for stdout if it is None.

    A regular file is written as `path`.partial with a journal, and renamed when complete.
    Without `overwrite`, it replaces only an unedited output of `analyze`.
    """
    if path is None or is_stream(path):
        with nullcontext(sys.stdout.buffer) if path is None else path.open("ab") as stream:
            stream.write(output_format.header)
            yield OutputWriter(stream, output_format)
            stream.write(output_format.footer)
        return
    guard = OverwriteGuard(path, "analyze", overwrite)
    with open_resumable_output(guard, output_format, cache_key, jobs) as output:
        yield output


@contextmanager
def open_resumable_output(
    guard: OverwriteGuard,
    output_format: OutputFraming,
    cache_key: str,
    jobs: Sequence[Job],
    convert_file: Callable[[Path, Path], None] | None = None,
) -> Iterator[OutputWriter]:
    """Yield a journalled writer for the regular file `guard.path`.

    If given, `convert_file(source, target)` makes the output from the file of the jobs' bytes.
    """
    guard.check_replaceable()
    fingerprints = [_compute_fingerprint(cache_key, output_format.header, job) for job in jobs]
    try:
        with _open_journalled(guard, output_format, fingerprints, convert_file) as output:
            yield output
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise OSError(
            f"cannot write {guard.path}: {error.strerror}; "
            "free space and rerun the command to resume"
        ) from None


@contextmanager
def _open_journalled(
    guard: OverwriteGuard,
    output_format: OutputFraming,
    fingerprints: list[str],
    convert_file: Callable[[Path, Path], None] | None,
) -> Iterator[OutputWriter]:
    path = guard.path.resolve()
    partial_path, journal_path = (
        path.with_name(path.name + suffix) for suffix in (".partial", ".partial.journal")
    )
    with partial_path.open("a+b") as file, journal_path.open("a+b") as journal_file:
        try:
            fcntl.lockf(journal_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError, PermissionError:
            raise InputError(f"another run is writing {path}; choose another output") from None
        yield _JournalledWriter(file, output_format, journal_file, fingerprints)
        file.write(output_format.footer)
        file.flush()
        os.fsync(file.fileno())
        if convert_file:
            with replace_atomically(path, guard.guard_replacement) as temporary_path:
                convert_file(partial_path, temporary_path)
            partial_path.unlink()
        else:
            with guard.guard_replacement(partial_path):
                partial_path.replace(path)
            sync_directory(path.parent)
        journal_path.unlink()
