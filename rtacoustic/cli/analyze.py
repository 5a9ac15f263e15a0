"""`rtacoustic analyze`."""

import logging
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Literal

import typer
lazy from msgspec.structs import replace

from rtacoustic.cli._options import (
    AsChannelsOption,
    ClusterOption,
    JobsOption,
    OptionalConfigOption,
    OutputOption,
    OverwriteOption,
    TimeFormatOption,
    TimezoneOption,
    TopicsOption,
    infer_format_name,
)
from rtacoustic.cli._progress import show_progress
from rtacoustic.cli._stopping import defer_stop_signals, interrupt_on_sigterm
from rtacoustic.errors import InputError
from rtacoustic.progress import ignore_progress
lazy from rtacoustic.batch import analysis
lazy from rtacoustic.batch.formats import FORMATS
lazy from rtacoustic.batch.jobs import plan_jobs, require_time_zones
lazy from rtacoustic.batch.output import open_output
lazy from rtacoustic.batch.pipe_input import find_pipe, plan_pipe_job
lazy from rtacoustic.batch.plot import RecordingPlot, get_plot_topics
lazy from rtacoustic.batch.store_observer import open_store_observer
lazy from rtacoustic.config import Config, load_config
lazy from rtacoustic.config.station import Store
lazy from rtacoustic.files.audio import find_audio_files
lazy from rtacoustic.files.audio.start_time import parse_time_options
lazy from rtacoustic.files.output_names import check_output_path
lazy from rtacoustic.messages.codec import parse_topics


def analyze_recordings(
    context: typer.Context,
    paths: Annotated[
        list[Path], typer.Argument(metavar="PATH", help="Audio files or directories; - is stdin.")
    ],
    config_path: OptionalConfigOption = None,
    model: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="A model file from `train`. May be repeated."),
    ] = None,
    topics: TopicsOption = None,
    format_name: Annotated[
        Literal["jsonl", "csv", "geojson", "raven", "audacity"] | None,
        typer.Option(
            "--format",
            case_sensitive=False,
            help="Default: jsonl, or as the suffix .csv or .geojson says. CSV takes one topic.",
        ),
    ] = None,
    output: OutputOption = None,
    overwrite: OverwriteOption = False,
    min_confidence: Annotated[
        float | None,
        typer.Option(
            min=0,
            max=1,
            metavar="P",
            help="The confidence that an event's label needs. Default: event.min_confidence.",
        ),
    ] = None,
    plot: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Also plot the recording (.png, .svg, .pdf)."),
    ] = None,
    store: Annotated[
        Path | None,
        typer.Option(metavar="DIRECTORY", help="Also store the events and clips, for `web`."),
    ] = None,
    as_channels: AsChannelsOption = False,
    continuous: Annotated[
        bool, typer.Option("--continuous", help="Join contiguous files into one stream.")
    ] = False,
    timezone: TimezoneOption = None,
    time_format: TimeFormatOption = None,
    jobs: JobsOption = 1,
    cluster: ClusterOption = None,
) -> None:
    """Run the pipeline on audio files or directories at maximum speed.

    With -o, repeating the command resumes an interrupted run.
    """
    config = load_config(config_path) if config_path else Config()
    config = analysis.apply_models(config, model) if model else config
    if min_confidence is not None:
        if not 0 <= min_confidence <= 1:  # NaN passes the option's range check
            raise InputError(f"--min-confidence is {min_confidence}; give a value from 0 to 1")
        config = replace(config, event=replace(config.event, min_confidence=min_confidence))
    if store:
        if plot or cluster or jobs > 1:
            raise InputError("--store cannot be combined with --plot, --jobs or --cluster")
        settings = replace(config.store or Store(store), directory=store.absolute())
        config = replace(config, store=settings)
    format_type = FORMATS[format_name or infer_format_name(output)]
    output_format = format_type(config, None if topics is None else parse_topics(topics))
    extra_topics = ["event"] if store else get_plot_topics(config) if plot else []
    task = analysis.make_task(config, output_format, extra_topics)
    time_options = parse_time_options(timezone, time_format)
    errors = analysis.ErrorReporter()
    pipe_path = find_pipe(paths, {"--plot": plot, "--cluster": cluster})
    audio_paths = [] if pipe_path else find_audio_files(paths, None if as_channels else errors)
    if output and plot and output.resolve() == plot.resolve():
        raise InputError(f"-o and --plot both name {plot}; give each its own file")
    if output:
        check_output_path(output, "table", [*audio_paths, config_path, *config.referenced_paths])
    if plot:
        check_output_path(plot, "picture")
    interrupted = None
    if pipe_path:  # a live pipe ends only by a signal, after which the output must be complete
        interrupted = context.with_resource(defer_stop_signals())
        planned_jobs = [plan_pipe_job(pipe_path, interrupted.is_set)]
    else:
        planned_jobs = plan_jobs(
            audio_paths,
            config,
            as_channels=as_channels,
            continuous=continuous,
            time_options=time_options,
            on_error=errors,
        )
    if store:
        require_time_zones(planned_jobs, "--store keeps times in UTC")
    if len(planned_jobs) > 1 and (plot or format_name == "audacity"):
        option = "--plot" if plot else "--format audacity"
        raise InputError(f"{option} requires one recording, got {len(planned_jobs)}")
    if not (planned_jobs := analysis.select_feasible_jobs(task, planned_jobs, errors)):
        raise typer.Exit(2)

    recording_plot = RecordingPlot(config, planned_jobs[0]) if plot else None
    # A bar would garble results printed to the same terminal, and wastes time without a terminal.
    is_progress_visible = sys.stderr.isatty() and (output is not None or not sys.stdout.isatty())
    is_progress_visible &= not pipe_path  # its length is unknown
    with (
        nullcontext() if pipe_path else interrupt_on_sigterm(),
        analysis.create_workers(task, planned_jobs, jobs, None if plot else cluster) as workers,
        open_output(output, output_format, task.cache_key, planned_jobs, overwrite) as sink,
        open_store_observer(settings, task) if store else nullcontext(recording_plot) as observer,
        show_progress() if is_progress_visible else nullcontext(ignore_progress) as progress,
    ):
        task = task._replace(observer=observer)
        analysis.analyze_jobs(task, planned_jobs, sink, workers, errors, progress)
    if plot and recording_plot:
        recording_plot.save(plot)
    if interrupted and interrupted.is_set():
        raise KeyboardInterrupt
    if errors.count:
        if len(audio_paths) > 1:
            logging.getLogger(__name__).info("%d file(s) failed; the rest succeeded", errors.count)
        raise typer.Exit(2)
