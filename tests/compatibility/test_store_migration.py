"""Stores of every format are read unchanged, and migrated atomically by the daemon."""

import csv
import json
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import msgspec
import pytest

from rtacoustic.config.station import Store
from rtacoustic.messages.scene import Event
from rtacoustic.store.event_store import EventStore
from rtacoustic.store.event_table import EventFilter, EventTable

FIXTURES = Path(__file__).parent
NEW_FIELDS = {"track": 7, "channel": 3, "low_hz": 310.0, "high_hz": 940.0, "snr_db": 21.5}
NEW_FIELDS |= {"sel_db": 104.25, "ambiguity": "mirror", "alternate_azimuth_deg": 250.0}
NEW_FIELDS |= {"latitude_deg": 40.4401, "longitude_deg": -79.9902}

# Migrates each directory in a child that is killed before one more SQL statement than the last.
# The one-page cache makes SQLite write to the database before the commit.
KILLED_MIGRATION_SCRIPT = """
import os, signal, sqlite3, sys
from pathlib import Path
from rtacoustic.store.schema import migrate_schema

for kill_index, directory in enumerate(sys.argv[1:]):
    if not (pid := os.fork()):
        connection = sqlite3.connect(path := Path(directory, "events.db"), isolation_level=None)
        connection.execute("PRAGMA cache_size = 1")
        indices = iter(range(1000))
        connection.set_trace_callback(
            lambda _: next(indices) == kill_index and os.kill(os.getpid(), signal.SIGKILL)
        )
        migrate_schema(connection, path)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
"""


def copy_store(version, directory):
    return shutil.copytree(FIXTURES / f"format_{version}/store", directory)


def read_format(directory):
    """Return the format version and the column count."""
    with closing(sqlite3.connect(directory / "events.db")) as connection:
        query = (
            "SELECT user_version, count(*) FROM pragma_user_version, pragma_table_info('events')"
        )
        return connection.execute(query).fetchone()


def assert_released_events(directory):
    with closing(EventTable(directory)) as table:
        events = table.select_events(EventFilter())
    lines = (FIXTURES / "format_1/events.jsonl").read_text().splitlines()
    assert events[:3] == [
        event
        | dict.fromkeys([*NEW_FIELDS, "review", "review_label", "clip_channel", "file"])
        | {"interrupted": False}
        | {"clip": str(directory / event["clip"][6:])}
        for event in map(json.loads, lines)
    ]
    return events[3:]


@pytest.mark.parametrize("mode", [0o755, 0o555])
def test_listing_does_not_modify_format_1_store(require_program, tmp_path, mode):
    directory = copy_store(1, tmp_path / "store")
    for path in (directory, directory / "events.db"):
        path.chmod(mode)
    original_bytes, original_time_ns = path.read_bytes(), directory.stat().st_mtime_ns
    assert assert_released_events(directory) == []
    command = [sys.executable, "-m", "rtacoustic", "events", directory]
    if os.getuid() == 0:  # root ignores file modes unless it drops this capability
        command[:0] = require_program("setpriv"), "--bounding-set=-dac_override"
    assert b"drone" in subprocess.check_output(command)
    assert (path.read_bytes(), directory.stat().st_mtime_ns) == (original_bytes, original_time_ns)


def test_daemon_migrates_format_1_store_while_it_is_read(tmp_path):
    directory = copy_store(1, tmp_path / "store")
    line = (FIXTURES / "format_2/messages.jsonl").read_text().splitlines()[0]
    with closing(EventTable(directory)) as reader:
        events = reader.iter_events(EventFilter())
        assert next(events)["label"] == "horn"
        with closing(EventStore(Store(directory))) as store:
            store.send_message(msgspec.json.decode(line, type=Event))
        assert [event["label"] for event in events] == ["drone", "unknown"]
        assert reader.select_events(EventFilter())[3].items() >= NEW_FIELDS.items()
    assert len(assert_released_events(directory)) == 1


def test_migration_killed_at_any_statement_is_rolled_back(tmp_path):
    directories = [copy_store(1, tmp_path / str(index)) for index in range(30)]
    command = [sys.executable, "-c", KILLED_MIGRATION_SCRIPT, *directories]
    exit_codes = subprocess.run(command, capture_output=True, text=True).stdout.split()
    assert (exit_codes[:12], exit_codes[-1]) == (["-9"] * 12, "0")
    for directory, exit_code in zip(directories, exit_codes, strict=True):
        assert assert_released_events(directory) == []
        assert read_format(directory) == ((2, 39) if exit_code == "0" else (1, 22))
        EventTable(directory, create=True).close()
        assert (read_format(directory), assert_released_events(directory)) == ((2, 39), [])


def test_format_2_store_lists_every_stored_field(run_cli, tmp_path):
    directory = copy_store(2, tmp_path / "store")
    messages = (FIXTURES / "format_2/messages.jsonl").read_text().splitlines()
    for _ in range(2):
        listing = run_cli("events", directory).out.splitlines()
        for event, message in zip(map(json.loads, listing), map(json.loads, messages), strict=True):
            names = message.keys() - {"topic", "v", "seq", "end_s", "phase", "time"}
            assert {name: event[name] for name in names} == {name: message[name] for name in names}
            assert (event["duration_s"], event["ended"]) == (2.25, message["phase"] == "end")
        assert [json.loads(line)["review_label"] for line in listing] == ["siren", None]
        EventStore(Store(directory)).close()  # a later format migrates here
    row = next(csv.DictReader(run_cli("events", directory, "--format", "csv").out.splitlines()))
    assert row.items() >= {name: str(value) for name, value in NEW_FIELDS.items()}.items()
    assert "104" in run_cli("events", directory, "--format", "table").out
