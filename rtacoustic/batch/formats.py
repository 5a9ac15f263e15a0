"""The output formats of `analyze`: JSON Lines, CSV, GeoJSON, Raven tables and Audacity labels."""

import csv
import io
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence

import msgspec

from rtacoustic.batch.jobs import Job
from rtacoustic.batch.rows import flatten_message, get_columns
from rtacoustic.batch.selections import Selection, SelectionBuilder
from rtacoustic.config import Config
from rtacoustic.errors import InputError
from rtacoustic.files.audio import format_path
from rtacoustic.files.tables import escape_cell
from rtacoustic.messages import geojson
from rtacoustic.messages.base import Message, Row
from rtacoustic.messages.codec import DEFAULT_TOPICS, encode_json_lines
from rtacoustic.messages.scene import Event
from rtacoustic.pipeline.catalog import get_available_topics

# Called with each batch of a job's messages, then with None; returns complete lines.
Encoder = Callable[[list[Message] | None], bytes]

# Raven column: event field. The headings differ from those of Raven's own measurements.
_RAVEN_EVENT_FIELDS = {
    "Azimuth (deg)": "azimuth_deg",
    "Azimuth Error (deg)": "error_deg",
    "Alternate Azimuth (deg)": "alternate_azimuth_deg",
    "Ambiguity": "ambiguity",
    "Track": "track",
    "Event SNR (dB)": "snr_db",
    "Event SEL (dB)": "sel_db",
}


class OutputFraming:
    """What a writer adds to the jobs' bytes: by default, nothing."""

    header = footer = b""

    def finalize_chunk(self, chunk: bytes, previous_line_count: int) -> bytes:
        """Apply formatting that depends on earlier output, such as row numbers."""
        return chunk


class OutputFormat(OutputFraming, ABC):
    """Base class of the output formats. Concrete class names are hashed into the resumption key."""

    topics: tuple[str, ...]

    @abstractmethod
    def create_encoder(self, job: Job) -> Encoder: ...


def _encode_rows(rows: Iterable[Iterable[object]], delimiter: str = ",") -> bytes:
    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter=delimiter, lineterminator="\n")
    writer.writerows(map(escape_cell, row) for row in rows)
    return buffer.getvalue().encode()


class JsonLines(OutputFormat):
    def __init__(self, config: Config, topics: Sequence[str] | None) -> None:
        available_topics = get_available_topics(config)
        self.topics = tuple(
            topics or (topic for topic in DEFAULT_TOPICS if topic in available_topics)
        )

    def create_encoder(self, job: Job) -> Encoder:
        return lambda messages: encode_json_lines(messages or ())


class Csv(OutputFormat):
    def __init__(self, config: Config, topics: Sequence[str] | None) -> None:
        if not topics or len(topics) > 1:
            raise InputError("a CSV holds one topic; name it, as in --topics bearing")
        self.topics = tuple(topics)
        self._input_channels = config.input.channels
        self._columns = get_columns(topics[0], config)
        self.header = _encode_rows([self._columns])

    def create_encoder(self, job: Job) -> Encoder:
        return lambda messages: _encode_rows(
            map(self._map_channel(message, row).get, self._columns)
            for message in messages or ()
            for row in flatten_message(message)
        )

    def _map_channel(self, message: Message, row: Row) -> Row:
        """Give an event the recording's own channel number, as label tables have."""
        if isinstance(message, Event) and message.channel and self._input_channels:
            row["channel"] = self._input_channels[message.channel - 1]
        return row


class GeoJson(OutputFormat):
    """A Point for each message that has a position. An event's last message stands for it."""

    header, footer = geojson.HEADER, geojson.FOOTER

    def __init__(self, config: Config, topics: Sequence[str] | None) -> None:
        self.topics = tuple(topics or ("event",))
        if not {"event", "fix", "track"}.issuperset(self.topics):
            raise InputError("GeoJSON holds positions; choose --topics among event, fix and track")
        if config.array.local_frame is None:
            raise InputError("GeoJSON needs array.positions_wgs84 or array.origin_wgs84")
        if "fix" not in get_available_topics(config):
            raise InputError("GeoJSON holds positions, which need an array and locate.region_m")

    def create_encoder(self, job: Job) -> Encoder:
        return lambda messages: b"".join(
            geojson.encode_features(
                msgspec.to_builtins(message)
                for message in messages or ()
                if not isinstance(message, Event) or message.phase == "end"
            )
        )

    def finalize_chunk(self, chunk: bytes, previous_line_count: int) -> bytes:
        lines = chunk.splitlines(keepends=True)
        return b"".join(geojson.separate_features(lines, previous_line_count))


class _LabelFormat(OutputFormat):
    """Base class for labelled time intervals: events, or runs of windows of one class."""

    def __init__(self, config: Config, topics: Sequence[str] | None) -> None:
        self._config, self.topics = config, tuple(topics or ("event",))
        if self.topics not in (("event",), ("class",)):
            raise InputError("label formats take one topic: --topics event or --topics class")

    def create_encoder(self, job: Job) -> Encoder:
        builder = SelectionBuilder(job, self._config)
        return lambda messages: self._encode_selections(builder.add_messages(messages), job)

    @abstractmethod
    def _encode_selections(self, selections: list[Selection], job: Job) -> bytes: ...


class Raven(_LabelFormat):
    """Raven selection table: tab-separated, with numbered rows."""

    header = _encode_rows(
        [
            (
                *("Selection", "View", "Channel", "Begin Time (s)", "End Time (s)"),
                *("Low Freq (Hz)", "High Freq (Hz)", "Begin Path", "File Offset (s)"),
                *("Annotation", "Confidence", *_RAVEN_EVENT_FIELDS),
            )
        ],
        "\t",
    )

    def _encode_selections(self, selections: list[Selection], job: Job) -> bytes:
        return _encode_rows((self._make_row(selection, job) for selection in selections), "\t")

    @staticmethod
    def _make_row(selection: Selection, job: Job) -> tuple[object, ...]:
        event = selection.event
        return (
            *("Spectrogram 1", selection.channel),
            # Raven opens several files as one sequence, so times are cumulative across files.
            *(f"{job.timeline_s + time_s:.6f}" for time_s in (selection.start_s, selection.end_s)),
            round((event and event.low_hz) or 0, 1),
            round((event and event.high_hz) or job.rate_hz / 2, 1),
            _replace_control_characters(format_path(selection.path)),
            f"{selection.offset_s:.6f}",
            _replace_control_characters(selection.label),
            selection.confidence,
            *(event and getattr(event, field) for field in _RAVEN_EVENT_FIELDS.values()),
        )

    def finalize_chunk(self, chunk: bytes, previous_line_count: int) -> bytes:
        lines = enumerate(chunk.splitlines(keepends=True), start=previous_line_count + 1)
        return b"".join(b"%d\t%s" % line for line in lines)


class Audacity(_LabelFormat):
    """Audacity label track: start, end and label, tab-separated."""

    def _encode_selections(self, selections: list[Selection], job: Job) -> bytes:
        return "".join(
            f"{selection.start_s:.6f}\t{selection.end_s:.6f}\t"
            f"{_replace_control_characters(selection.label)}\n"
            for selection in selections
        ).encode()


def _replace_control_characters(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", " ", text)


FORMATS: dict[str, Callable[[Config, Sequence[str] | None], OutputFormat]] = {
    "jsonl": JsonLines,
    "csv": Csv,
    "geojson": GeoJson,
    "raven": Raven,
    "audacity": Audacity,
}
