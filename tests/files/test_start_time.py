"""Start times from names and metadata."""

from datetime import datetime
from pathlib import Path

import pytest

from rtacoustic import InputError
from rtacoustic.files.audio import Recording
from rtacoustic.files.audio.name_time import parse_formatted_time, parse_name_time
from rtacoustic.files.audio.start_time import parse_time_options
from tests.recorder_files import RATE_HZ, make_audiomoth_chunk, make_bext_chunk, write_wav


def parse_iso(text):
    return text and datetime.fromisoformat(text)


def make_guano_chunk(timestamp):
    return b"guan", f"GUANO|Version: 1.0\nNote: two\nlines\nTimestamp: {timestamp}\r\n\0".encode()


def resolve_time(path, chunks=(), zone=None, time_format=None):
    recording = Recording(write_wav(path, bytes(200), trailing_chunks=chunks))
    start = recording.resolve_start_time(parse_time_options(zone, time_format))
    return start.time, " ".join(start.notes.values())


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("20240131_235958", "2024-01-31 23:59:58"),
        ("20240131235958", "2024-01-31 23:59:58"),
        ("S4A01234_20240131$235958", "2024-01-31 23:59:58"),
        ("S4A01234_0+1_20240131_235958", "2024-01-31 23:59:58"),
        ("pier-2024-01-31T23-59-58Z", "2024-01-31 23:59:58Z"),
        ("20240131T235958.250Z_pier-2_horn", "2024-01-31 23:59:58.25Z"),
        ("AMAR394.20240131T235958.250Z", "2024-01-31 23:59:58.25Z"),
        ("20240131T235958,5", "2024-01-31 23:59:58.5"),
        ("20240131_235958123", "2024-01-31 23:59:58.123"),
        ("20240131T235958.123456789Z", "2024-01-31 23:59:58.123456Z"),
        ("20240131T235958+0100", "2024-01-31 22:59:58Z"),
        ("site_20240501T063000-0300", "2024-05-01 09:30Z"),
        ("2024-05-01_06-30-00-03-30", "2024-05-01 10:00Z"),
        ("2024-05-01 06.30.00 -0300", "2024-05-01 09:30Z"),
        ("2024-05-01T06:30:00+05:45", "2024-05-01 00:45Z"),
        ("2024-05-01T0630-0300", "2024-05-01 09:30Z"),
        ("20240501_063000+02", "2024-05-01 04:30Z"),
        ("20240501_063000_UTC+10", "2024-04-30 20:30Z"),
        ("20240501_063000_utc+5.5", "2024-05-01 01:00Z"),
        ("20240501_063000 (GMT-4)", "2024-05-01 10:30Z"),
        ("20240501_063000_UTC-0930_ch1", "2024-05-01 16:00Z"),
        ("UTC+10_20240501_063000", "2024-04-30 20:30Z"),
        ("UTC-20240501_063000", "2024-05-01 06:30Z"),
        ("20240501_063000_UTC_+2", "2024-05-01 04:30Z"),
        ("20240501_063000_UTC_-3", "2024-05-01 09:30Z"),
        ("20240501_063000_UTC\u20133", "2024-05-01 09:30Z"),
        ("20240501_063000_UTC_plus_2", "2024-05-01 04:30Z"),
        ("20240501_063000_UTCminus3", "2024-05-01 09:30Z"),
        ("20240501_063000_UTC_001", "2024-05-01 06:30Z"),
        ("UTC2024-05-01_06-30-00", "2024-05-01 06:30Z"),
        ("20240501_063000_-0300", "2024-05-01 09:30Z"),
        ("SWIFT_20240501_063000(-0400)", "2024-05-01 10:30Z"),
        ("20240501_063000 [+0200]", "2024-05-01 04:30Z"),
        ("20240501-063000-0030", "2024-05-01 06:30"),  # a counter: no zone has this offset
        ("2024-05-01 6.30.00 p. m.", "2024-05-01 18:30"),
        ("2024-05-01_PM_06-30-00", "2024-05-01 18:30"),
        ("2024-05-01 오후 6.30.00", "2024-05-01 18:30"),
        ("2024-05-01 下午6.30.00", "2024-05-01 18:30"),
        ("2024-05-01 午前12.30.00", "2024-05-01 00:30"),
        ("20240501_063000_CEST", "2024-05-01 04:30Z"),
        ("20240501_063000_CST", "2024-05-01 06:30"),
        ("20240501_063000_Zebra", "2024-05-01 06:30"),
        ("20240501_063000-0001", "2024-05-01 06:30"),
        ("20240501_063000-01", "2024-05-01 06:30"),
        ("20240501_063000-0700", "2024-05-01 06:30"),  # the end of this 30-minute recording
        ("20240501_063000-20240501_070000", "2024-05-01 06:30"),
        ("Recording 2024-05-01 at 6.30.00 PM", "2024-05-01 18:30"),
        ("Recording 2024-05-01 at 06.30.00\u202fpm", "2024-05-01 18:30"),
        ("2024-05-01 12.05.00 AM", "2024-05-01 00:05"),
        ("2024-05-01 12.05 p.m.", "2024-05-01 12:05"),
        ("2024-05-01 630PM", "2024-05-01 18:30"),
        ("2024-05-01_06-30", "2024-05-01 06:30"),
        ("20240501_063000_PMX1", "2024-05-01 06:30"),
        ("Aufnahme 2024-05-01 um 06.30.00", "2024-05-01 06:30"),
        ("2024-05-01_site3_06h30m00s", "2024-05-01 06:30"),
        ("Voice 12 May 2024, 6.30 PM", "2024-05-12 18:30"),
        ("May 1st, 2024 at 6.30.15 AM GMT+2", "2024-05-01 04:30:15Z"),
        ("pond_01MAY2024_063000", "2024-05-01 06:30"),
        ("31-01-2024 10.00.00", "2024-01-31 10:00"),
        ("01312024_100000", "2024-01-31 10:00"),
        ("67416073.210610033655", "2021-06-10 03:36:55"),
        ("north_7001.240501063000", "2024-05-01 06:30"),
        ("7001.200501063000", "2020-05-01 06:30"),
        ("7001.201101120000", "2020-11-01 12:00"),
        ("20240501_SN_123456", None),
        ("2024-05-01 version 1.10", None),
        ("20241399_000000", None),
        ("1-100032-A", None),
    ],
)
def test_name_is_parsed(name, expected):
    result = parse_name_time(name, 1800)
    assert (result.time, result.problem) == (parse_iso(expected), None)


@pytest.mark.parametrize(
    ("name", "expected", "message"),
    [
        ("01-02-2024 10.00.00", None, "2024-02-01 10:00:00 or 2024-01-02 10:00:00"),
        ("01022024_100000", None, "could mean"),
        ("240501_063000", None, "no four-digit year"),
        ("20240501_0630_01", None, "time or a counter"),
        ("20240501_0012", None, "time or a counter"),
        ("20240501_063000_copied_20240612_090000", None, "could mean"),
        ("20240501T063000-03", "2024-05-01 06:30", "offset or a counter"),
        ("20240501_063000_UTC+25", "2024-05-01 06:30", "invalid"),
        ("20240501_063000_UTC2", "2024-05-01 06:30", "invalid"),
    ],
)
def test_ambiguous_name_gets_a_message(name, expected, message):
    result = parse_name_time(name, 60)
    assert result.time == parse_iso(expected)
    assert message in result.problem


@pytest.mark.parametrize(
    ("path", "time_format", "expected"),
    [
        ("pond7_01-02-2024 10.00.00_a.wav", "%d-%m-%Y %H.%M.%S", "2024-02-01 10:00"),
        ("PAM_20240501_063000_250.wav", "%Y%m%d_%H%M%S_%f", "2024-05-01 06:30:00.25"),
        ("5.1.24 6.30 PM -0300.wav", "%m.%d.%y %I.%M %p %z", "2024-05-01 21:30Z"),
        ("a/2024-05-01/063000.wav", "%Y-%m-%d/%H%M%S", "2024-05-01 06:30"),
        ("240501_0630.wav", "%y%m%d_%H%M%S", None),
        ("240501_0630-240501_0700.wav", "%y%m%d_%H%M", None),
    ],
)
def test_time_format_is_found_in_the_name(path, time_format, expected):
    result = parse_formatted_time(Path(path), time_format)
    assert result.time == parse_iso(expected)
    assert (result.problem is None) == (expected is not None)


@pytest.mark.parametrize("time_format", ["%H%M%S", "%m%d%H", "%Y%m%d %I%M", "%Y%Y%m%d%H", "%Q"])
def test_incomplete_time_format_is_refused(time_format):
    with pytest.raises(InputError, match="--time-format"):
        parse_time_options(None, time_format)


AUDIOMOTH = make_audiomoth_chunk("06:30:00 01/05/2024 (UTC-3:30)")
GUANO = make_guano_chunk("2024-05-01T06:30:00.5+02:00")
BWF = make_bext_chunk("2024-05-01 06:30:00")


@pytest.mark.parametrize(
    ("name", "chunks", "zone", "expected", "note"),
    [
        ("a", [GUANO], None, "04:30:00.5Z", ""),
        ("a", [make_guano_chunk("2024-05-01 06:30:00")], None, "06:30", ""),
        ("20240501_063000", [make_guano_chunk("soon")], None, "06:30", "ignoring"),
        ("a", [BWF], None, "06:30", ""),
        ("a", [BWF], "GMT-4", "10:30Z", ""),
        (
            "a",
            [make_bext_chunk("2024-05-01 06:30:00", 46801 * RATE_HZ // 2)],
            None,
            "06:30:00.5",
            "",
        ),
        ("20240501_063000+0200", [BWF], None, "04:30Z", ""),
        ("20240501_043000Z", [BWF], "Europe/Oslo", "04:30Z", ""),
        ("20240501_043000Z", [BWF], None, "04:30Z", "only the name has a zone"),
        ("20240501_063000", [AUDIOMOTH], "-03:30", "10:00Z", ""),
        ("20240501_063000_250", [AUDIOMOTH], None, "10:00:00.25Z", ""),
        ("20240501_063000", [AUDIOMOTH], "Europe/Oslo", "10:00Z", "--timezone applies only"),
        ("20240501_070000", [AUDIOMOTH], None, "10:30Z", "not 2024-05-01 06:30:00-03:30 from"),
        ("20240501_063500", [BWF], None, "06:35", "split"),
        ("20200101_000000", [AUDIOMOTH], None, "10:00Z", "not 2020-01-01 00:00:00 from the name"),
        ("20240501_083000", [GUANO], None, "04:30:00.5Z", "the name has no zone"),
        ("a", [GUANO, make_bext_chunk("2024-06-01 00:00:00")], None, "04:30:00.5Z", "precedence"),
        ("240501_063000", [BWF], None, "06:30", ""),
    ],
)
def test_sources_are_reconciled(tmp_path, name, chunks, zone, expected, note):
    time, notes = resolve_time(tmp_path / f"{name}.wav", chunks, zone)
    assert time == parse_iso(f"2024-05-01 {expected}")
    assert note in notes if note else not notes


def test_time_format_takes_precedence_over_metadata(tmp_path):
    time, notes = resolve_time(tmp_path / "010223_1000.wav", [BWF], None, "%d%m%y_%H%M")
    assert time == parse_iso("2023-02-01 10:00")
    assert "--time-format" in notes


@pytest.mark.parametrize("name", ["20241027_023000", "20240331_023000"])
def test_time_in_a_clock_change_keeps_no_zone(tmp_path, name):
    time, notes = resolve_time(tmp_path / f"{name}.wav", zone="Europe/Oslo")
    assert time.tzinfo is None
    assert "clock change" in notes


def test_soundtrap_log_gives_utc(tmp_path):
    path, log_path = (tmp_path / f"7001.240501183000{suffix}" for suffix in (".wav", ".log.xml"))
    events = (
        f'<PROC_EVENT ID="4"><WavFileHandler {field} /></PROC_EVENT>'
        for field in (
            'SamplingStartTimeUTC="2024-05-01T06:30:00"',
            'SamplingStartTimeSubS="250 us"',
        )
    )
    log_path.write_text(f"<ST>{''.join(events)}</ST>")
    assert resolve_time(path) == (parse_iso("2024-05-01 06:30:00.00025Z"), "")
    log_path.write_text("<ST>")
    time, notes = resolve_time(path)
    assert time == parse_iso("2024-05-01 18:30")
    assert "SoundTrap log" in notes


def test_unknown_zone_is_refused():
    with pytest.raises(InputError, match="Mars/Olympus"):
        parse_time_options("Mars/Olympus", None)
