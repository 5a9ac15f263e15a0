import csv
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import threading
import tracemalloc
from contextlib import closing
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from rtacoustic.config.station import Store as Settings
from rtacoustic.errors import InputError
from rtacoustic.files.audio import Recording, read_audio
from rtacoustic.files.labels import read_labelled_clips
from rtacoustic.messages.scene import Event
from rtacoustic.store import clips
from rtacoustic.store.event_store import EventStore
from rtacoustic.store.event_table import EventFilter, EventTable

RATE_HZ = 1000
START_TIME = datetime(2026, 5, 31, 12, tzinfo=UTC)
AUDIO = np.random.default_rng(0).normal(0, 0.1, (100 * RATE_HZ, 3)).astype(np.float32)


def make_event(event_id, phase, start_s, end_s, label="horn", stream="s"):
    return Event(
        **{"id": event_id, "phase": phase, "start_s": start_s, "end_s": end_s, "label": label},
        **{"confidence": 0.5 + event_id / 100, "peak_db": -20, "azimuth_deg": 60, "stream": stream},
        time=START_TIME + timedelta(seconds=start_s),
    )


def run_store(settings, event_specs, audio=AUDIO, dropped_seconds=(), stream="s"):
    """Feed `audio` in 1 s blocks. Each spec is (start_s, end_s[, label]), reported 1 s late."""
    with closing(EventStore(settings)) as store:
        for second in range(len(audio) // RATE_HZ):
            if second not in dropped_seconds:
                store.append_audio(
                    audio[second * RATE_HZ : (second + 1) * RATE_HZ], second * RATE_HZ, RATE_HZ
                )
            for event_id, (start_s, end_s, *label) in enumerate(event_specs, 1):
                if second == start_s:
                    store.send_message(
                        make_event(event_id, "start", start_s, second + 1, *label, stream=stream)
                    )
                if second == end_s:
                    store.send_message(
                        make_event(event_id, "end", start_s, end_s, *label, stream=stream)
                    )
    return store.writer.status


def read_stored_events(directory):
    with closing(EventTable(directory)) as table:
        return table.select_events(EventFilter())


def test_clip_contains_all_channels_from_pre_roll_to_post_roll(tmp_path):
    status = run_store(Settings(tmp_path), [(1, 2), (20, 23), (21, 90), (98, 200)])
    rows = read_stored_events(tmp_path)
    assert (status.events, status.dropped) == (3, 0)
    assert [(row["duration_s"], row["ended"]) for row in rows] == [(1, 1), (3, 1), (69, 1), (1, 0)]
    assert rows[1]["time"] == "2026-05-31T12:00:20.000Z"
    for row, (start_s, end_s) in zip(rows, [(0, 3), (18, 24), (19, 51), (96, 100)], strict=True):
        np.testing.assert_array_equal(
            read_audio(row["clip"])[0], AUDIO[start_s * RATE_HZ : end_s * RATE_HZ]
        )
        assert Recording(row["clip"]).get_start_time() == START_TIME + timedelta(seconds=start_s)
        assert row["clip_offset_s"] == row["start_s"] - start_s


def test_clip_never_spans_discontinuity(tmp_path):
    run_store(Settings(tmp_path, post_roll_s=5), [(10, 11), (14, 15)], dropped_seconds=[12])
    first, second = (read_audio(row["clip"])[0] for row in read_stored_events(tmp_path))
    np.testing.assert_array_equal(first, AUDIO[8000:12000])
    np.testing.assert_array_equal(second, AUDIO[13000:20000])


def test_16_bit_audio_is_stored_losslessly_as_pcm16(tmp_path):
    audio = np.random.default_rng(0).integers(-32768, 32768, (10 * RATE_HZ, 2)) / np.float32(32768)
    audio[3000] = -1, 32767 / 32768
    run_store(Settings(tmp_path), [(4, 5)], audio.astype(np.float32))
    (clip,) = tmp_path.rglob("*.wav")
    np.testing.assert_array_equal(read_audio(clip)[0], audio[2000:6000])
    assert clip.stat().st_size < 4000 * 2 * 2 + 100


def test_quota_evicts_only_oldest_listed_clips(tmp_path):
    settings = Settings(tmp_path, max_gb=180e-6)  # the database and three clips
    user_file = tmp_path / "clips/2026-05-31/20260531T000000.000Z_1_horn.wav"
    user_file.parent.mkdir(parents=True)
    user_file.write_bytes(b"mine")
    run_store(settings, [(10, 11), (20, 21)])
    run_store(settings, [(30, 31), (40, 41), (50, 51), (60, 90)], stream="restarted")
    assert [bool(row["clip"]) for row in read_stored_events(tmp_path)] == [0, 0, 1, 1, 1, 0]
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.*")) <= 180_000
    assert len(list(tmp_path.rglob("*.wav"))) == 4
    assert user_file.read_bytes() == b"mine"


def test_quota_ignores_clip_path_outside_store(tmp_path):
    (tmp_path / "outside.wav").write_text("mine")
    run_store(Settings(tmp_path / "store"), [(10, 11)])
    with closing(sqlite3.connect(tmp_path / "store/events.db")) as connection, connection:
        connection.execute("UPDATE events SET clip = '../outside.wav', clip_bytes = 1e12")
    run_store(Settings(tmp_path / "store"), [(10, 11)], stream="next")
    assert (tmp_path / "outside.wav").exists()


def test_blocked_disk_does_not_block_caller_and_drops_are_counted(tmp_path, monkeypatch):
    disk_ready, original_write = threading.Event(), clips.write_audio
    monkeypatch.setattr("rtacoustic.store.writer._MAX_QUEUED_CLIPS", 10)
    monkeypatch.setattr(
        clips, "write_audio", lambda *arguments: disk_ready.wait() and original_write(*arguments)
    )
    with closing(EventStore(Settings(tmp_path, pre_roll_s=0, post_roll_s=0))) as store:
        for n in range(30):
            store.append_audio(AUDIO[:10], n * 10, RATE_HZ)
            for phase in ("start", "end"):
                store.send_message(make_event(n, phase, n / 100, (n + 1) / 100))
        assert "faster than the disk" in store.writer.status.problem
        disk_ready.set()
    rows = read_stored_events(tmp_path)
    assert len(rows) == 30
    assert store.writer.status.dropped == sum(row["clip"] is None for row in rows) > 0


WRITER_SCRIPT = """
import sys, time, numpy as np
from pathlib import Path
from rtacoustic.config.station import Store as Settings
from rtacoustic.messages.scene import Event
from rtacoustic.store.event_store import EventStore
store, audio = EventStore(Settings(Path(sys.argv[1]))), np.full((48000, 8), 0.1, "f4")
fields = dict(label="a", confidence=1, peak_db=0)
for n in range(10**6):
    store.append_audio(audio, n * 48000, 48000)
    for phase in ("start", "end"):
        store.send_message(Event(start_s=n, end_s=n + 1, id=n, phase=phase, **fields))
    print(store.writer.status.events, flush=True)
    time.sleep(0.002)
"""


def test_sigkill_during_clip_write_loses_no_stored_event(tmp_path):
    with subprocess.Popen(
        [sys.executable, "-c", WRITER_SCRIPT, tmp_path], stdout=subprocess.PIPE
    ) as process:
        for line in process.stdout:
            stored_count, first_characters = (
                int(line),
                [path.name[0] for path in tmp_path.rglob("*.wav")],
            )
            # A hidden temporary file means that a clip is being written.
            if len(first_characters) > 4 and "." in first_characters:
                break
        process.kill()
    rows = read_stored_events(tmp_path)
    assert len(rows) >= stored_count
    assert {Recording(row["clip"]).frame_count for row in rows[2:] if row["clip"]} == {4 * 48000}
    EventStore(Settings(tmp_path)).close()
    assert {str(path) for path in tmp_path.rglob("*.wav")} == {row["clip"] for row in rows} - {None}


def test_store_rejects_second_writer_and_incompatible_database(tmp_path):
    with closing(EventStore(Settings(tmp_path))), pytest.raises(InputError, match="another daemon"):
        EventStore(Settings(tmp_path))
    with closing(sqlite3.connect(tmp_path / "events.db")) as connection:
        connection.execute("PRAGMA user_version = 3")
    with pytest.raises(InputError, match="format 3"):
        EventStore(Settings(tmp_path))
    (tmp_path / "events.db").write_text("my own notes " * 20)
    with pytest.raises(InputError, match="not an event store"):
        EventStore(Settings(tmp_path))


@pytest.fixture
def store_directory(tmp_path):
    labels = ["horn", "Horn", "=1+1", "../../etc/x'; DROP TABLE events", "ø" * 300, None]
    event_specs = [(10 * n, 10 * n + 2, label) for n, label in enumerate(labels, 1)]
    run_store(Settings(tmp_path / "store"), event_specs)
    return tmp_path / "store"


@pytest.mark.parametrize(
    ("options", "expected_numbers"),
    [
        ([], [1, 2, 3, 4, 5, 6]),
        (["--label", "HORN", "--label", "Ø" * 300], [1, 2, 5]),
        (["--label", "../../etc/x'; DROP TABLE events"], [4]),
        (["--since", "2026-05-31T14:00:20+02:00", "--until", "2026-05-31T12:00:40Z"], [2, 3]),
        (["--min-confidence", "0.545"], [5, 6]),
        (["--last", "2", "--since", "99999d"], [5, 6]),
        (["--label", "cat"], []),
    ],
)
def test_events_command_applies_filters(run_cli, store_directory, options, expected_numbers):
    result = run_cli("events", store_directory, *options)
    assert [json.loads(line)["number"] for line in result.out.splitlines()] == expected_numbers
    assert result.code == 0


def test_labels_are_sanitized_in_paths_and_escaped_in_csv(run_cli, store_directory, tmp_path):
    assert {path.parent for path in tmp_path.rglob("*.wav")} == {
        store_directory / "clips/2026-05-31"
    }
    assert len(list(tmp_path.rglob("*.wav"))) == 6
    assert run_cli("events", store_directory, "-o", tmp_path / "out.csv").code == 0
    assert (
        list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))[2]["label"] == "'=1+1"
    )
    assert "=1+1" in run_cli("events", store_directory, "--format", "table").out


def test_exported_training_data_loads_as_labelled_clips(run_cli, store_directory, tmp_path):
    assert run_cli("events", store_directory, "--training", tmp_path / "set").code == 0
    exported_clips = read_labelled_clips(tmp_path / "set")
    assert len(exported_clips) == 5
    assert exported_clips[2].label == "=1+1"
    samples, _ = read_audio(
        exported_clips[2].path, None, exported_clips[2].start_s, exported_clips[2].end_s
    )
    np.testing.assert_array_equal(samples, AUDIO[30 * RATE_HZ : 32 * RATE_HZ])
    assert "corrections" in run_cli("events", store_directory, "--training", tmp_path / "set").err


def test_events_command_reports_invalid_arguments(run_cli, store_directory, tmp_path):
    for arguments, expected_error in [
        ([], "-c"),
        ([tmp_path], "contains no events.db"),
        ([store_directory, "--since", "31/05/2026"], "is not a time"),
        ([store_directory, "-o", store_directory / "events.db"], "also an input"),
    ]:
        result = run_cli("events", *arguments)
        assert (result.code, expected_error in result.err) == (2, True)


def test_empty_block_does_not_interrupt_clip(tmp_path):
    with closing(EventStore(Settings(directory=tmp_path, pre_roll_s=0, post_roll_s=0))) as store:
        store.append_audio(AUDIO[:RATE_HZ], 0, RATE_HZ)
        store.send_message(make_event(1, "start", 0, 1))
        store.append_audio(AUDIO[:0], RATE_HZ, RATE_HZ)
        store.append_audio(AUDIO[RATE_HZ : 2 * RATE_HZ], RATE_HZ, RATE_HZ)
        store.send_message(make_event(1, "end", 0, 2))
    (clip_path,) = (path for path in tmp_path.rglob("*") if path.suffix in (".flac", ".wav"))
    assert len(read_audio(clip_path)[0]) == 2 * RATE_HZ


def test_training_export_omits_unknown_events(run_cli, tmp_path):
    run_store(Settings(tmp_path / "store"), [(10, 11, "unknown"), (20, 21), (30, 31, "Unknown")])
    command = ("events", tmp_path / "store", "--training", tmp_path / "set")
    for options, expected_labels in [
        ((), ["horn"]),
        (("--overwrite", "--label=unknown"), [""] * 2),
    ]:
        assert run_cli(*command, *options).code == 0
        rows = csv.DictReader((tmp_path / "set/labels.csv").read_text().splitlines())
        assert [row["label"] for row in rows] == expected_labels


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
def test_export_replaces_only_own_unedited_output(run_cli, store_directory, tmp_path, name):
    output = tmp_path / name
    command = ("events", store_directory, "-o", output)
    assert [run_cli(*command).code, run_cli(*command, "--last", 5).code] == [0, 0]
    output.write_text(edited := output.read_text().replace("Horn", "bell"))
    assert (run_cli(*command).code, output.read_text()) == (2, edited)
    assert (run_cli(*command, "--overwrite").code, "bell" in output.read_text()) == (0, False)


@pytest.mark.parametrize("export_format", ["csv", "jsonl"])
def test_export_memory_does_not_depend_on_event_count(run_cli, tmp_path, export_format):
    with closing(EventTable(tmp_path, create=True)) as table:
        table.save_events([make_event(n, "end", n, n + 1) for n in range(12_345)])
    command = ("events", tmp_path, "--format", export_format, "-o", tmp_path / "out")
    run_cli(*command, "--last", 1)  # imports
    tracemalloc.start()
    run_cli(*command)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 4e6  # all the rows take 15 MB
    assert len((tmp_path / "out").read_text().splitlines()) == 12_345 + (export_format == "csv")


def test_paused_reader_does_not_block_writer(tmp_path):
    with closing(EventTable(tmp_path, True)) as writer, closing(EventTable(tmp_path)) as reader:
        writer.save_events([make_event(n, "end", n, n + 1) for n in range(2500)])
        events = reader.iter_events(EventFilter(since=START_TIME, last_count=2100))
        assert next(events)["id"] == 400
        writer.save_events([make_event(2500, "end", 0, 1)])
        assert [event["id"] for event in events] == list(range(401, 2500))


@pytest.mark.parametrize(
    "remove_store",
    [
        shutil.rmtree,
        lambda directory: directory.rename(directory.with_name("archive")),
        lambda directory: (directory / "events.db").unlink(),
    ],
    ids=["directory deleted", "directory moved", "database deleted"],
)
def test_store_is_recreated_after_removal(tmp_path, wait_until, remove_store):
    settings = Settings(tmp_path / "store", pre_roll_s=0)
    with closing(EventStore(settings)) as store:
        store.append_audio(AUDIO[:RATE_HZ], 0, RATE_HZ)
        for phase in ("start", "end"):
            store.send_message(make_event(1, phase, 0, 1))
        wait_until(lambda: store.writer.status.events == 1)
        remove_store(settings.directory)  # before the first event's clip is complete
        store.append_audio(AUDIO[RATE_HZ : 5 * RATE_HZ], RATE_HZ, RATE_HZ)
        for phase in ("start", "end"):
            store.send_message(make_event(2, phase, 3, 4))
        wait_until(lambda: store.writer.status.events == 2)
        with pytest.raises(InputError, match="another daemon"):
            EventStore(settings)
    rows = read_stored_events(settings.directory)
    assert {row["id"]: Recording(row["clip"]).duration_s for row in rows} == {1: 2, 2: 2}
    assert (store.writer.status.dropped, store.writer.status.problem) == (0, None)


def test_commits_clips_and_new_directories_are_synced(tmp_path, monkeypatch):
    synced_inodes = []
    monkeypatch.setattr(os, "fsync", lambda fd: synced_inodes.append(os.fstat(fd).st_ino))
    run_store(Settings(tmp_path / "new/store"), [(10, 11)])
    (clip,) = tmp_path.rglob("*.wav")
    assert {path.stat().st_ino for path in (clip, *clip.parents[:5])} == set(synced_inodes)
    with closing(EventTable(tmp_path / "new/store", create=True)) as table:
        assert table._connection.execute("PRAGMA synchronous").fetchone() == (3,)  # EXTRA
