"""Export of stored events as a text table, JSON Lines, CSV or GeoJSON."""

from collections.abc import Iterable
from datetime import datetime
from itertools import batched, chain
from typing import TextIO

import msgspec

from rtacoustic.files.tables import TableWriter
from rtacoustic.messages import geojson
from rtacoustic.messages.terminal import format_columns
from rtacoustic.store.event_table import COLUMNS, StoredEvent

_COLUMN_FORMATS = {
    "number": "d",
    "time": "",
    "duration_s": ".2f",
    "label": "",
    "confidence": ".2f",
    "review": "",
    "review_label": "",
    "peak_db": ".0f",
    "sel_db": ".0f",
    "snr_db": ".0f",
    "low_hz": ".0f",
    "high_hz": ".0f",
    "channel": "d",
    "track": "d",
    "azimuth_deg": ".0f",
    "alternate_azimuth_deg": ".0f",
    "x_m": ".2f",
    "y_m": ".2f",
    "latitude_deg": ".6f",
    "longitude_deg": ".6f",
    "clip": "",
}
_TABLE_ROW_COUNT = 10_000  # rows are aligned, and the header repeats, in blocks of this size


def write_events(events: Iterable[StoredEvent], output_format: str, stream: TextIO) -> None:
    """Write `events` to `stream`; `output_format` is jsonl, csv, geojson or table."""
    if output_format == "jsonl":
        stream.writelines(msgspec.json.encode(event).decode() + "\n" for event in events)
    elif output_format == "geojson":
        features = geojson.separate_features(geojson.encode_features(events))
        stream.writelines(map(bytes.decode, chain([geojson.HEADER], features, [geojson.FOOTER])))
    elif output_format == "csv":
        writer = TableWriter(stream, COLUMNS)
        for event in events:
            writer.write_row(event)
    else:
        for block in batched(events, _TABLE_ROW_COUNT, strict=False):
            columns = [c for c in _COLUMN_FORMATS if any(event[c] is not None for event in block)]
            rows = [[_format_cell(event, column) for column in columns] for event in block]
            print(format_columns([columns, *rows]), file=stream)


def _format_cell(event: StoredEvent, column: str) -> str:
    if event[column] is None:
        return "-"
    if column == "time":
        return f"{datetime.fromisoformat(event[column]).astimezone():%Y-%m-%d %H:%M:%S %Z}"
    return format(event[column], _COLUMN_FORMATS[column])
