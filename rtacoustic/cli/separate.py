"""`rtacoustic separate`."""

import logging
import sys
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Annotated

import typer
lazy from msgspec.structs import replace

from rtacoustic.cli._options import ConfigOption
from rtacoustic.cli._progress import show_progress
from rtacoustic.cli._stopping import interrupt_on_sigterm
from rtacoustic.progress import ignore_progress
lazy from rtacoustic.batch import analysis
lazy from rtacoustic.batch.job_runner import stream_job_output
lazy from rtacoustic.batch.jobs import plan_jobs
lazy from rtacoustic.batch.track_files import TABLE_NAME, TrackFiles
lazy from rtacoustic.config import load_config
lazy from rtacoustic.files.audio import find_audio_files
lazy from rtacoustic.files.audio.start_time import parse_time_options

_DEFAULT_MAX_SOURCES = 4


def separate_recordings(
    paths: Annotated[
        list[Path], typer.Argument(metavar="PATH", help="Audio files or directories.")
    ],
    config_path: ConfigOption,
    output_directory: Annotated[
        Path, typer.Option("-o", "--output", metavar="DIR", help="Created if it is missing.")
    ],
    model: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="A model file from `train`. May be repeated."),
    ] = None,
    max_sources: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=8,
            metavar="N",
            help=f"Default: locate.max_sources, or {_DEFAULT_MAX_SOURCES} if that is 1.",
        ),
    ] = None,
    as_channels: Annotated[
        bool, typer.Option("--as-channels", help="The files of each take are its channels.")
    ] = False,
) -> None:
    """Write each source in audio files to its own WAV file, and list them in tracks.csv."""
    config = analysis.apply_models(load_config(config_path), model or ())
    if max_sources or config.locate.max_sources == 1:
        locate = replace(config.locate, max_sources=max_sources or _DEFAULT_MAX_SOURCES)
        config = replace(config, locate=locate)
    track_files, errors = TrackFiles(output_directory), analysis.ErrorReporter()
    task = analysis.make_task(config, track_files)
    jobs = plan_jobs(
        find_audio_files(paths, None if as_channels else errors),
        config,
        as_channels=as_channels,
        continuous=False,
        time_options=parse_time_options(None, None),
        on_error=errors,
    )
    if not (jobs := analysis.select_feasible_jobs(task, jobs, errors)):
        raise typer.Exit(2)
    total_s, completed_s = sum(job.duration_s for job in jobs), 0.0
    with (
        interrupt_on_sigterm(),
        closing(track_files.open_table(jobs)),
        show_progress() if sys.stderr.isatty() else nullcontext(ignore_progress) as progress,
    ):
        for job in jobs:
            for _, job_progress_s in stream_job_output(task, job, errors):
                progress("Separating", completed_s + job_progress_s, total_s)
            completed_s += job.duration_s
    logging.getLogger(__name__).info(
        "%d track(s), listed in %s", track_files.track_count, output_directory / TABLE_NAME
    )
    if errors.count:
        raise typer.Exit(2)
