"""The job of `analyze -`: one recording of unknown length, from standard input or a FIFO."""

from collections.abc import Callable, Sequence
from pathlib import Path

from rtacoustic.batch.jobs import Job, Part
from rtacoustic.errors import InputError
from rtacoustic.files.atomic import is_stream
from rtacoustic.files.audio import format_path
lazy from rtacoustic.files.audio.pipe import PipeReader


def find_pipe(paths: Sequence[Path], file_options: dict[str, object]) -> Path | None:
    """Return the pipe in `paths`, if any. `file_options` are the values of options it excludes."""
    pipe_path = next((path for path in paths if path == Path("-") or is_stream(path)), None)
    if pipe_path and len(paths) > 1:
        raise InputError(f"{pipe_path} is a pipe, so it must be the only PATH")
    for option, value in file_options.items():
        if pipe_path and value:
            raise InputError(f"{option} needs files, but {pipe_path} is a pipe; save it first")
    return pipe_path


def plan_pipe_job(path: Path, is_stopped: Callable[[], bool]) -> Job:
    """Wait for the first audio from `path`, and return its job, whose durations are 0."""
    try:
        reader = PipeReader(path, is_stopped)
    except InputError:
        if is_stopped():  # the header is incomplete only because of the signal
            raise KeyboardInterrupt from None
        raise
    absolute_path = Path("/dev/stdin") if path == Path("-") else path.absolute()
    part = Part(format_path(path), (absolute_path,), 0.0, None)
    return Job([part], reader.rate_hz, reader.channel_count, 0.0, reader.blocks)
