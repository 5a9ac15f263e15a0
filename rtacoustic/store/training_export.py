"""Export of stored clips and their reviews as training data."""

import logging
import math
import shutil
from collections.abc import Iterator
from pathlib import Path

from rtacoustic.errors import InputError
from rtacoustic.files.audio import Recording
from rtacoustic.files.labels import LABEL_TABLE_NAME, normalize_label
from rtacoustic.files.tables import write_table
from rtacoustic.messages.what import BACKGROUND, UNKNOWN
from rtacoustic.store.event_table import EventFilter, EventTable, StoredEvent

logger = logging.getLogger(__name__)

_MAX_GROUP_GAP_S = 5.0  # same-label events this close share a train/test split group


def write_training_data(
    table: EventTable, event_filter: EventFilter, output_directory: Path, overwrite: bool = False
) -> Path:
    """Copy the clips to `output_directory`, write a labels.csv for `train`, and return its path.

    Rejected events become `background`. Unless `event_filter` names review states, unreviewed
    events are exported only if there are no reviewed ones: their labels repeat the model's errors.
    Unlabelled and `unknown` events are skipped, unless there are no others: then the label column
    is left empty.
    """
    table_path = output_directory / LABEL_TABLE_NAME
    if table_path.exists() and not overwrite:
        raise InputError(
            f"{table_path} exists and may contain your corrections; choose another directory, "
            "or replace it with --overwrite"
        )
    events = table.select_events(event_filter)
    events_with_clips = [
        event | {"label": _get_training_label(event)}
        for event in events
        if event["clip"] and not _is_contradicted(event, table)
    ]
    if not event_filter.reviews:
        events_with_clips = [e for e in events_with_clips if e["review"]] or events_with_clips
    labelled_events = [
        event
        for event in events_with_clips
        if normalize_label(event["label"] or UNKNOWN) != UNKNOWN
    ]
    if not events_with_clips:
        raise InputError("none of these events has a clip; select others")
    output_directory.mkdir(parents=True, exist_ok=True)
    rows = []
    for event, group in _assign_groups(labelled_events or events_with_clips):
        try:
            copy_path = Path(shutil.copy(event["clip"], output_directory))
        except FileNotFoundError:  # the running daemon just evicted it to meet its quota
            continue
        start_s = max(event["clip_offset_s"], 0.0)
        end_s = min(event["clip_offset_s"] + event["duration_s"], Recording(copy_path).duration_s)
        rows.append(
            {
                "file": copy_path.name,
                "label": event["label"] if labelled_events else "",
                "group": group,
                "start_s": start_s,
                "end_s": math.floor(end_s * 1e4) / 1e4,
                "channel": event["clip_channel"],
            }
        )
    write_table(table_path, rows)
    label_notice = (
        "are model predictions: check them" if labelled_events else "are empty: fill them in"
    )
    if labelled_events and all(event["review"] for event in labelled_events):
        label_notice = "are from your reviews"
    logger.info("Exported %d of %d events. The labels %s.", len(rows), len(events), label_notice)
    return table_path


def _get_training_label(event: StoredEvent) -> str | None:
    return BACKGROUND if event["review"] == "rejected" else event["review_label"] or event["label"]


def _is_contradicted(event: StoredEvent, table: EventTable) -> bool:
    """Return whether `event` is rejected, but its audio also has a sound that the user accepted."""
    return event["review"] == "rejected" and any(
        other["review_label"] not in (None, BACKGROUND, UNKNOWN)
        for other in table.select_concurrent(event)
    )


def _assign_groups(events: list[StoredEvent]) -> Iterator[tuple[StoredEvent, str]]:
    """Yield (event, group); nearby events with the same stream and label share a group."""
    # (stream, label) -> (end_s, group)
    latest_by_key: dict[tuple[str, str], tuple[float, str]] = {}
    for event in events:
        key = event["stream"], event["label"]
        end_s, group = latest_by_key.get(key, (-math.inf, ""))
        if event["start_s"] - end_s > _MAX_GROUP_GAP_S:
            group = f"event {event['number']}"
        latest_by_key[key] = event["start_s"] + event["duration_s"], group
        yield event, group
