"""The store's SQLite database, with one row per event."""

import os
import re
import sqlite3
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from rtacoustic.errors import InputError
from rtacoustic.messages.scene import Event
from rtacoustic.store.clip_layout import ClipLayout
from rtacoustic.store.reviews import Review, ReviewState
from rtacoustic.store.schema import (
    ADDED_COLUMNS,
    make_foreign_file_error,
    migrate_schema,
    read_schema_version,
)

DATABASE_FILE_NAME = "events.db"
CLIP_NAME_PATTERN = re.compile(r"clips/\d{4}-\d\d-\d\d/[\w.-]+\.wav")

# The order of exported columns. New ones go last, so that existing ones keep their index.
COLUMNS = (
    *("number", "time", "duration_s", "ended", "label", "confidence", "peak_db", "azimuth_deg"),
    *("elevation_deg", "error_deg", "compass_deg", "x_m", "y_m", "z_m", "error_m", "node"),
    *("stream", "id", "start_s", "clip", "clip_offset_s", "track", "channel", "low_hz", "high_hz"),
    *("snr_db", "sel_db", "ambiguity", "alternate_azimuth_deg", "latitude_deg", "longitude_deg"),
    *("review", "review_label", "interrupted", "clip_channel", "file"),
)
_EVENT_FIELD_COLUMNS = tuple(
    column
    for column in COLUMNS
    if column in Event.__struct_fields__ and column not in ("time", "file")
)
_INSERT_COLUMNS = ("time", "duration_s", "ended", "file", "interrupted", *_EVENT_FIELD_COLUMNS)
# Every update of an event sets this, so that a reader can find the changed rows.
_LAST_REVISION_SQL = "SELECT coalesce(max(revision), 0) FROM {} WHERE revision IS NOT NULL"
_SET_REVISION_SQL = f"revision = 1 + ({_LAST_REVISION_SQL.format('events')})"
_INSERT_SQL = (
    f"INSERT INTO events ({', '.join(_INSERT_COLUMNS)}) "
    f"VALUES ({', '.join('?' * len(_INSERT_COLUMNS))})"
)
_UPSERT_SQL = (
    f"{_INSERT_SQL} ON CONFLICT (stream, id) DO UPDATE SET "
    f"{', '.join(f'{c} = excluded.{c}' for c in _INSERT_COLUMNS)}, {_SET_REVISION_SQL}"
)
_PAGE_ROW_COUNT = 1000

StoredEvent = dict[str, Any]  # keyed by COLUMNS; `clip` is an absolute path


class InterruptedEvent(Event, kw_only=True):
    """An event that ended because the audio did, so that its true length is unknown."""


class StoredClip(NamedTuple):
    """A clip file as recorded in its event's row."""

    event_number: int
    name: str  # path relative to the store directory
    size_bytes: int


class EventFilter(NamedTuple):
    """Criteria for `EventTable.iter_events`."""

    labels: tuple[str, ...] = ()  # any of these, in any case; the user's label, or else the model's
    since: datetime | None = None
    until: datetime | None = None
    min_confidence: float | None = None
    last_count: int | None = None  # limit to the newest events
    reviews: tuple[ReviewState, ...] = ()  # any of these


class EventTable:
    """The events table. Each method commits to disk before it returns. Not thread-safe.

    It uses SQLite's rollback journal: a write-ahead log could not be read on a full disk, or by a
    user without write permission for the service's directory.

    With `create`, the database is created or migrated. Without it, any format is read as it is.
    """

    def __init__(self, directory: Path, create: bool = False) -> None:
        self.path = path = directory.absolute() / DATABASE_FILE_NAME
        if not create and not path.is_file():
            raise InputError(
                f"{directory} contains no {DATABASE_FILE_NAME}; give the daemon's store.directory"
            )
        try:
            self._connection = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        except sqlite3.Error as error:
            raise InputError(f"cannot open {path}: {error}; check its permissions") from None
        try:
            self._file_status = path.stat()
            self._prepare_database(create)
        except BaseException:
            self._connection.close()
            raise

    def close(self) -> None:
        self._connection.close()

    @property
    def is_unlinked(self) -> bool:
        """Whether `path` no longer names the open database, as after a deletion or a move."""
        try:
            return not os.path.samestat(self.path.stat(), self._file_status)
        except OSError:
            return True

    def save_events(self, events: list[Event]) -> None:
        """Insert or update `events` in one transaction."""
        with self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            self._connection.executemany(_UPSERT_SQL, map(_make_row, events))

    def save_reviews(self, reviews: Sequence[Review]) -> list[Review]:
        """Apply `reviews` in one transaction, and return those that they replace.

        A database of an earlier format is migrated first.
        """
        try:
            self._prepare_database(create=True)
            with self._connection:
                self._connection.execute("BEGIN IMMEDIATE")
                previous_reviews = [self._read_review(review.number) for review in reviews]
                self._connection.executemany(
                    "UPDATE events SET review = nullif(:review, 'unreviewed'), review_label = "
                    "coalesce(:label, CASE :review WHEN 'confirmed' THEN label END), "
                    f"{_SET_REVISION_SQL} WHERE number = :number",
                    map(msgspec.structs.asdict, reviews),
                )
        except sqlite3.Error as error:
            raise OSError(f"cannot write to {self.path}: {error}") from None
        return previous_reviews

    def read_last_number(self) -> int:
        """Return the highest event number, which is the event count; 0 if there is none."""
        return int(self._fetch_rows(f"SELECT max(number) FROM {self._make_source()}")[0][0] or 0)

    def read_revision(self) -> int:
        """Return a number that each update of an event increases."""
        return int(self._fetch_rows(_LAST_REVISION_SQL.format(self._make_source()))[0][0])

    def has_clip(self, number: int) -> bool:
        query = "SELECT 1 FROM events WHERE number = ? AND clip IS NOT NULL"
        return bool(self._fetch_rows(query, number))

    def read_clip_layout(self, number: int) -> ClipLayout:
        """Return the layout of event `number`'s clip; an empty one if none was stored."""
        query = f"SELECT clip_layout FROM {self._make_source()} WHERE number = ?"
        ((text,),) = self._fetch_rows(query, number)
        return msgspec.json.decode(text or "{}", type=ClipLayout)

    def ensure_event(self, event: Event) -> int:
        """Return the row number of `event`, inserting it if it has no row."""
        query = "SELECT number FROM events WHERE stream = ? AND id = ?"
        row = self._connection.execute(query, (event.stream, event.id)).fetchone()
        if row is None:
            return self._connection.execute(_INSERT_SQL, _make_row(event)).lastrowid or 0
        return int(row[0])

    def attach_clip(
        self, clip: StoredClip, offset_s: float, channel: int, layout: ClipLayout
    ) -> None:
        """Record `clip` in its event's row; the event starts `offset_s` into its `channel`."""
        layout_text = msgspec.json.encode(layout).decode()
        self._connection.execute(
            "UPDATE events SET clip = ?, clip_bytes = ?, clip_offset_s = ?, clip_channel = ?, "
            "clip_layout = ? WHERE number = ?",
            (clip.name, clip.size_bytes, offset_s, channel, layout_text, clip.event_number),
        )

    def detach_clips(self, clips: list[StoredClip]) -> None:
        """Clear the clip columns of these clips' rows in one transaction."""
        with self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            self._connection.executemany(
                "UPDATE events SET clip = NULL, clip_bytes = NULL, clip_offset_s = NULL, "
                "clip_channel = NULL, clip_layout = NULL WHERE number = ?",
                [(clip.event_number,) for clip in clips],
            )

    def list_clips(self, after_number: int = 0, unreviewed_only: bool = False) -> list[StoredClip]:
        """Return the next page of clips, oldest first, after event number `after_number`."""
        query = (
            "SELECT number, clip, clip_bytes FROM events WHERE clip IS NOT NULL AND number > ? "
            f"{'AND review IS NULL' * unreviewed_only} ORDER BY number LIMIT ?"
        )
        return [
            StoredClip(*row)
            for row in self._connection.execute(query, (after_number, _PAGE_ROW_COUNT))
        ]

    def select_events(self, event_filter: EventFilter) -> list[StoredEvent]:
        """Return all of `iter_events` as a list."""
        return list(self.iter_events(event_filter))

    def iter_events(self, event_filter: EventFilter) -> Iterator[StoredEvent]:
        """Yield the matching events in insertion order. `since` and `until` bound start times.

        Each page is its own transaction, so a slow consumer never locks the daemon out. Events that
        are added after the first page are omitted.
        """
        condition, values = _build_condition(event_filter)
        self._connection.create_function("fold", 1, lambda text: text and text.casefold())
        matches = f"SELECT number FROM {self._make_source()} WHERE {condition}"
        if event_filter.last_count:
            matches += f" ORDER BY number DESC LIMIT {event_filter.last_count:d}"
        ((next_number, last_number),) = self._fetch_rows(
            f"SELECT min(number), max(number) FROM ({matches})", *values
        )
        # With the time index, every page would sort all the matches.
        while events := self._select_where(
            f"number BETWEEN ? AND ? AND {condition} ORDER BY number LIMIT {_PAGE_ROW_COUNT}",
            (next_number, last_number, *values),
            index_hint="NOT INDEXED",
        ):
            next_number = events[-1]["number"] + 1
            yield from events

    def select_by_number(self, numbers: Sequence[int]) -> list[StoredEvent]:
        """Return the existing events among `numbers` (at most a few thousand), in that order."""
        events = self._select_where(f"number IN ({', '.join('?' * len(numbers))})", numbers)
        events_by_number = {event["number"]: event for event in events}
        return [events_by_number[number] for number in numbers if number in events_by_number]

    def select_concurrent(self, event: StoredEvent) -> list[StoredEvent]:
        """Return the other events of the stream that overlap `event`, among its neighbours."""
        return self._select_where(
            "stream = ? AND id BETWEEN ? AND ? AND id != ? AND start_s < ? "
            "AND start_s + duration_s > ?",
            (
                *(event["stream"], event["id"] - _PAGE_ROW_COUNT, event["id"] + _PAGE_ROW_COUNT),
                *(event["id"], event["start_s"] + event["duration_s"], event["start_s"]),
            ),
        )

    def iter_new(self, expressions: Sequence[str], after_number: int) -> Iterator[list[Any]]:
        """Yield pages of rows of the SQL `expressions`, the first of which must be `number`."""
        while rows := self._fetch_rows(
            f"SELECT {', '.join(expressions)} FROM {self._make_source()} WHERE number > ? "
            f"ORDER BY number LIMIT {_PAGE_ROW_COUNT}",
            after_number,
        ):
            after_number = rows[-1][0]
            yield rows

    def select_changed(
        self, expressions: Sequence[str], after_revision: int, last_number: int
    ) -> list[Any]:
        """Return the SQL `expressions` for events up to `last_number` with a later revision."""
        # The unary plus makes SQLite search by revision rather than by number.
        return self._fetch_rows(
            f"SELECT {', '.join(expressions)} FROM {self._make_source()} "
            "WHERE revision > ? AND +number <= ?",
            *(after_revision, last_number),
        )

    def _select_where(
        self, condition: str, values: Sequence[object], index_hint: str = ""
    ) -> list[StoredEvent]:
        query = (
            f"SELECT {', '.join(COLUMNS)} FROM {self._make_source(index_hint)} WHERE {condition}"
        )
        events = [dict(zip(COLUMNS, row, strict=True)) for row in self._fetch_rows(query, *values)]
        for event in events:
            path = resolve_clip_path(self.path.parent, event["clip"])
            event.update(
                ended=bool(event["ended"]),
                interrupted=bool(event["interrupted"]),
                clip=path and str(path),
            )
        return events

    def _make_source(self, index_hint: str = "") -> str:
        """Return a subquery of all events, with NULL for the columns that the format lacks."""
        present_columns = {row[1] for row in self._fetch_rows("PRAGMA table_info(events)")}
        columns = ", ".join(
            column if column in present_columns else f"NULL AS {column}"
            for column in dict.fromkeys((*COLUMNS, *ADDED_COLUMNS))
        )
        # Without columns, the daemon has not created the table yet.
        return f"(SELECT {columns} {f'FROM events {index_hint}' if present_columns else 'LIMIT 0'})"

    def _read_review(self, number: int) -> Review:
        query = "SELECT coalesce(review, 'unreviewed'), review_label FROM events WHERE number = ?"
        if not (rows := self._fetch_rows(query, number)):
            raise InputError(f"there is no event {number}")
        return Review(number, *rows[0])

    def _fetch_rows(self, query: str, *values: object) -> list[Any]:
        try:
            return self._connection.execute(query, values).fetchall()
        except sqlite3.Error as error:
            raise InputError(f"cannot read {self.path}: {error}") from None

    def _prepare_database(self, create: bool) -> None:
        try:
            if create:
                # A commit is the journal's deletion, which the default, FULL, does not sync.
                self._connection.execute("PRAGMA synchronous = EXTRA")
                migrate_schema(self._connection, self.path)
            else:
                read_schema_version(self._connection, self.path)
        except sqlite3.OperationalError as error:
            cause = str(error)
            if error.sqlite_errorcode == sqlite3.SQLITE_READONLY_ROLLBACK:
                cause = "a write was interrupted; start the daemon, or read a writable copy"
            raise OSError(f"cannot use {self.path}: {cause}") from None
        except sqlite3.DatabaseError:
            raise make_foreign_file_error(self.path) from None


def _build_condition(event_filter: EventFilter) -> tuple[str, list[object]]:
    """Return the SQL condition for `event_filter`, without `last_count`, and its parameters."""
    bounds = {
        "time >= ?": event_filter.since and _format_iso_time(event_filter.since),
        "time < ?": event_filter.until and _format_iso_time(event_filter.until),
        "confidence >= ?": event_filter.min_confidence,
    }
    clauses = [clause for clause, value in bounds.items() if value is not None]
    values: list[object] = [value for value in bounds.values() if value is not None]
    for expression, choices in (
        ("fold(coalesce(review_label, label))", [text.casefold() for text in event_filter.labels]),
        ("coalesce(review, 'unreviewed')", event_filter.reviews),
    ):
        if choices:
            clauses.append(f"{expression} IN ({', '.join('?' * len(choices))})")
            values += choices
    return " AND ".join(clauses) or "1", values


def resolve_clip_path(directory: Path, name: object) -> Path | None:
    """Return the path of clip `name`, or None if it does not exist or is outside `clips/`."""
    if isinstance(name, str) and CLIP_NAME_PATTERN.fullmatch(name) and (directory / name).is_file():
        return directory / name
    return None


def _make_row(event: Event) -> tuple[object, ...]:
    duration_s = round(event.end_s - event.start_s, 6)
    field_values = (getattr(event, column) for column in _EVENT_FIELD_COLUMNS)
    return (
        event.time and _format_iso_time(event.time),
        duration_s,
        event.phase == "end",
        event.file or None,
        isinstance(event, InterruptedEvent),
        *field_values,
    )


def _format_iso_time(time: datetime) -> str:
    """Format `time` as fixed-width UTC, so that lexicographic order is chronological."""
    rounded = time.astimezone(UTC) + timedelta(microseconds=500)
    return rounded.isoformat(timespec="milliseconds").replace("+00:00", "Z")
