"""The database's format versions, and the migrations between them."""

import sqlite3
from pathlib import Path

from rtacoustic.errors import InputError

_APPLICATION_ID = 0x52544143  # "RTAC"

# The columns that format 2 adds, with their types.
ADDED_COLUMNS = {
    **dict.fromkeys(("track", "channel"), "INTEGER"),
    **dict.fromkeys(("low_hz", "high_hz", "snr_db", "sel_db"), "REAL"),
    "ambiguity": "TEXT",
    **dict.fromkeys(("alternate_azimuth_deg", "latitude_deg", "longitude_deg"), "REAL"),
    **dict.fromkeys(("review", "review_label", "file", "clip_layout"), "TEXT"),
    **dict.fromkeys(("interrupted", "clip_channel", "revision"), "INTEGER"),
}

# Element N converts format N to format N + 1; format 0 is an empty database. Released elements
# never change. Migrations only add columns and indexes, so a reader needs none.
_MIGRATIONS = (
    (
        """CREATE TABLE events (
    number INTEGER PRIMARY KEY,
    time TEXT, duration_s REAL NOT NULL, ended INTEGER NOT NULL,
    label TEXT, confidence REAL, peak_db REAL,
    azimuth_deg REAL, elevation_deg REAL, error_deg REAL, compass_deg REAL,
    x_m REAL, y_m REAL, z_m REAL, error_m REAL,
    node TEXT NOT NULL, stream TEXT NOT NULL, id INTEGER NOT NULL, start_s REAL NOT NULL,
    clip TEXT, clip_bytes INTEGER, clip_offset_s REAL,
    UNIQUE (stream, id)
)""",
        "CREATE INDEX events_by_time ON events (time)",
        "CREATE INDEX events_with_clips ON events (number) WHERE clip IS NOT NULL",
        f"PRAGMA application_id = {_APPLICATION_ID}",
    ),
    (
        *(f"ALTER TABLE events ADD COLUMN {name} {kind}" for name, kind in ADDED_COLUMNS.items()),
        "CREATE INDEX events_by_revision ON events (revision) WHERE revision IS NOT NULL",
    ),
)
SCHEMA_VERSION = len(_MIGRATIONS)


def read_schema_version(connection: sqlite3.Connection, path: Path) -> int:
    """Return the format of the database at `path`; raise InputError if it is not supported."""
    application_id, version, object_count = connection.execute(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master) "
        "FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if not object_count:
        return 0
    if application_id != _APPLICATION_ID or version < 1:
        raise make_foreign_file_error(path)
    if version > SCHEMA_VERSION:
        raise InputError(
            f"{path} has format {version} and this rtacoustic reads up to {SCHEMA_VERSION}; "
            "upgrade it"
        )
    return int(version)


def migrate_schema(connection: sqlite3.Connection, path: Path) -> None:
    """Bring the database to `SCHEMA_VERSION` in one transaction, which a crash rolls back."""
    if (version := read_schema_version(connection, path)) == SCHEMA_VERSION:
        return
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        for statements in _MIGRATIONS[version:]:
            for statement in statements:
                connection.execute(statement)
        connection.execute(f"PRAGMA user_version = {SCHEMA_VERSION}")


def make_foreign_file_error(path: Path) -> InputError:
    return InputError(
        f"{path} is damaged or is not an event store; move it, or use another directory"
    )
