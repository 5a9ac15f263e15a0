"""`rtacoustic events`."""

import logging
import re
import sys
from contextlib import closing
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from itertools import chain
from pathlib import Path
from typing import Annotated

import typer

from rtacoustic.cli._options import (
    OptionalConfigOption,
    OutputOption,
    OverwriteOption,
    infer_format_name,
)
from rtacoustic.errors import InputError
lazy from rtacoustic.config import load_config
lazy from rtacoustic.files.atomic import replace_atomically
lazy from rtacoustic.files.output_names import OverwriteGuard, check_output_path
lazy from rtacoustic.store.event_table import EventFilter, EventTable
lazy from rtacoustic.store.export import write_events
lazy from rtacoustic.store.training_export import write_training_data

logger = logging.getLogger(__name__)

_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400}


class ExportFormat(StrEnum):
    table = "table"
    jsonl = "jsonl"
    csv = "csv"
    geojson = "geojson"


class ReviewChoice(StrEnum):
    unreviewed = "unreviewed"
    confirmed = "confirmed"
    relabelled = "relabelled"
    rejected = "rejected"


def list_events(
    directory: Annotated[
        Path | None,
        typer.Argument(metavar="DIRECTORY", help="Event store. Default: store.directory from -c."),
    ] = None,
    config_path: OptionalConfigOption = None,
    label: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this label. May be repeated.")
    ] = None,
    since: Annotated[
        str | None,
        typer.Option(
            metavar="TIME",
            help="Such as 2026-05-31 or 2026-05-31T22:00 (local, unless it ends in Z or an "
            "offset), or an age: 30m, 12h, 7d.",
        ),
    ] = None,
    until: Annotated[
        str | None, typer.Option(metavar="TIME", help="Only events before this time.")
    ] = None,
    min_confidence: Annotated[
        float | None, typer.Option(min=0, max=1, metavar="FRACTION", help="From 0 to 1.")
    ] = None,
    review: Annotated[
        list[ReviewChoice] | None, typer.Option(help="Only this review state. May be repeated.")
    ] = None,
    last: Annotated[
        int | None, typer.Option(min=1, max=10**9, metavar="N", help="Only the newest N.")
    ] = None,
    export_format: Annotated[
        ExportFormat | None,
        typer.Option(
            "--format",
            help="Default: a table on a terminal, else JSON Lines, or by suffix: .csv, .geojson.",
        ),
    ] = None,
    output: OutputOption = None,
    overwrite: OverwriteOption = False,
    training: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="Copy the clips here, with a labels.csv for `train`.",
        ),
    ] = None,
) -> None:
    """List, filter and export the events that a daemon has stored."""
    if training and (output or export_format):
        raise InputError("--training writes its own table; omit -o and --format")
    selection = EventFilter(
        tuple(label or ()),
        _parse_time(since),
        _parse_time(until),
        min_confidence,
        last,
        tuple(choice.value for choice in review or ()),
    )
    with closing(EventTable(directory or _get_store_directory(config_path))) as table:
        events = table.iter_events(selection)
        if first_event := next(events, None):
            events = chain([first_event], events)
        else:
            logger.info("No stored event matches.")
        if training:
            print(write_training_data(table, selection, training, overwrite))
        elif output:
            check_output_path(output, "table", [table.path, config_path])
            guard = OverwriteGuard(output, "events", overwrite)
            guard.check_replaceable()
            default_format = infer_format_name(output)
            with (
                replace_atomically(output, guard.guard_replacement) as path,
                path.open("w", encoding="utf-8", newline="") as stream,
            ):
                write_events(events, export_format or default_format, stream)
        else:
            default_format = "table" if sys.stdout.isatty() else "jsonl"
            write_events(events, export_format or default_format, sys.stdout)


def _get_store_directory(config_path: Path | None) -> Path:
    if config_path is None:
        raise InputError("give the store's DIRECTORY, or its configuration with -c")
    if (store := load_config(config_path).store) is None:
        raise InputError(f"{config_path} has no store.directory, so nothing is stored; add one")
    return store.directory


def _parse_time(text: str | None) -> datetime | None:
    """Parse an ISO 8601 time, or an age such as 12h, into a UTC datetime."""
    if text is None:
        return None
    try:
        if age := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhd])", text):
            return datetime.now(UTC) - timedelta(seconds=float(age[1]) * _SECONDS_PER_UNIT[age[2]])
        return datetime.fromisoformat(text).astimezone(UTC)
    except ValueError, OverflowError:
        raise InputError(
            f"'{text}' is not a time; write 2026-05-31, 2026-05-31T22:00 or an age such as 12h"
        ) from None
