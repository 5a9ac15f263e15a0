"""`rtacoustic soundscape`."""

import logging
import math
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from rtacoustic.cli._options import (
    AsChannelsOption,
    ClusterOption,
    JobsOption,
    OptionalConfigOption,
    OverwriteOption,
    TimeFormatOption,
    TimezoneOption,
)
from rtacoustic.cli._progress import show_progress
from rtacoustic.cli._stopping import interrupt_on_sigterm
from rtacoustic.errors import InputError
from rtacoustic.progress import ignore_progress
lazy from rtacoustic.batch import analysis
lazy from rtacoustic.batch.formats import OutputFraming
lazy from rtacoustic.batch.jobs import plan_jobs
lazy from rtacoustic.batch.output import open_resumable_output
lazy from rtacoustic.batch.soundscape.deployment import order_deployment
lazy from rtacoustic.batch.soundscape.netcdf import write_netcdf
lazy from rtacoustic.batch.soundscape.report import SoundscapeReport
lazy from rtacoustic.batch.soundscape.task import SoundscapeTask
lazy from rtacoustic.config import Config, load_config
lazy from rtacoustic.files.atomic import is_stream
lazy from rtacoustic.files.audio import find_audio_files
lazy from rtacoustic.files.audio.start_time import parse_time_options, parse_time_zone
lazy from rtacoustic.files.output_names import OverwriteGuard, check_output_path


def compute_soundscape(
    paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="PATH", help="One recorder's files or directories; or a FILE.nc to report on."
        ),
    ],
    config_path: OptionalConfigOption = None,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="FILE.nc", help="The NetCDF file.")
    ] = None,
    report_path: Annotated[
        Path | None,
        typer.Option("--report", metavar="FILE.html", help="Also write a report and its tables."),
    ] = None,
    report_timezone: Annotated[
        str | None,
        typer.Option(metavar="ZONE", help="Of the report's days. Default: --timezone, or UTC."),
    ] = None,
    skip_start_s: Annotated[
        float | None,
        typer.Option(
            min=0,
            max=3600,
            metavar="SECONDS",
            help="Exclude the start of every file. Default: 5 s of those with calibration tones.",
        ),
    ] = None,
    overwrite: OverwriteOption = False,
    as_channels: AsChannelsOption = False,
    timezone: TimezoneOption = None,
    time_format: TimeFormatOption = None,
    jobs: JobsOption = 1,
    cluster: ClusterOption = None,
) -> None:
    """Write a deployment's one-minute hybrid millidecade spectra as NetCDF.

    Repeating the command resumes an interrupted run.
    """
    config = load_config(config_path) if config_path else Config()
    time_options = parse_time_options(timezone, time_format)
    zone = parse_time_zone(report_timezone) if report_timezone else time_options.zone
    input_paths = [config_path, *config.referenced_paths]
    report = SoundscapeReport(report_path, zone, overwrite, input_paths) if report_path else None
    if len(paths) == 1 and paths[0].suffix.lower() == ".nc":
        if output or config_path or not report:
            raise InputError(f"{paths[0]} is already measured; give --report, without -o or -c")
        report.write_files(paths[0])
        return
    if not output or output.suffix.lower() not in (".nc", ".nc4") or is_stream(output):
        raise InputError("give the NetCDF file to write, as in -o site.nc")
    if skip_start_s and math.isnan(skip_start_s):
        raise InputError("--skip-start-s is nan; give a value from 0 to 3600")
    check_output_path(output, "table", input_paths)
    errors = analysis.ErrorReporter()
    planned_jobs = plan_jobs(
        find_audio_files(paths, None if as_channels else errors),
        config,
        as_channels=as_channels,
        continuous=False,
        time_options=time_options,
        on_error=errors,
    )
    if not (planned_jobs := order_deployment(planned_jobs)):
        raise typer.Exit(2)
    task = SoundscapeTask(config, planned_jobs[0], skip_start_s)
    guard = OverwriteGuard(output, "soundscape", overwrite)
    with (
        interrupt_on_sigterm(),
        analysis.create_workers(task, planned_jobs, jobs, cluster) as workers,
        open_resumable_output(
            guard, OutputFraming(), task.cache_key, planned_jobs, partial(write_netcdf, task)
        ) as sink,
        show_progress() if sys.stderr.isatty() else nullcontext(ignore_progress) as progress,
    ):
        analysis.analyze_jobs(task, planned_jobs, sink, workers, errors, progress)
    if report:
        report.write_files(output)
    if errors.count:
        logging.getLogger(__name__).info(
            "%d file(s) failed; the rest are in %s", errors.count, output
        )
        raise typer.Exit(2)
