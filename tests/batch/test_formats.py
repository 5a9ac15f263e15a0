"""An event's fields in CSV and Raven tables."""

import csv
from datetime import UTC, datetime

import numpy as np
import pytest
import soundfile

from rtacoustic.batch.formats import FORMATS
from rtacoustic.batch.jobs import Job, Part
from rtacoustic.config import Config
from rtacoustic.config.station import Input
from rtacoustic.messages.scene import Event

FIELDS = {"track": 7, "channel": 2, "low_hz": 310.5, "high_hz": 940.0, "snr_db": 21.5}
FIELDS |= {"sel_db": -14.25, "ambiguity": "mirror", "alternate_azimuth_deg": 250.0}


def encode_event(format_name, paths, **fields):
    """Return the row of an event in a recording of which channels 1 and 3 are in use."""
    output_format = FORMATS[format_name](Config(input=Input(channels=(1, 3))), ["event"])
    job = Job([Part("a", tuple(paths), 1.0, None, (0,) * len(paths))], 8000, 4, 0.0)
    event = Event(
        id=1, phase="end", start_s=0, end_s=1, label="owl", confidence=1, peak_db=0, **fields
    )
    event.file = "a"
    chunk = output_format.finalize_chunk(output_format.create_encoder(job)([event]), 0)
    lines = (output_format.header + chunk).decode().splitlines()
    (row,) = csv.DictReader(lines, delimiter="," if format_name == "csv" else "\t")
    return row


def test_csv_contains_event_fields(tmp_path):
    row = encode_event("csv", [tmp_path / "a.wav"], **FIELDS)
    expected = {name: str(value) for name, value in FIELDS.items()} | {"channel": "3"}
    assert row.items() >= expected.items()


@pytest.mark.parametrize(("zone", "suffix"), [(UTC, "Z"), (None, "")])
def test_csv_time_claims_utc_only_if_known(tmp_path, zone, suffix):
    row = encode_event("csv", [tmp_path / "a.wav"], time=datetime(2024, 5, 1, 6, tzinfo=zone))
    assert row["time"] == f"2024-05-01T06:00:00.000000{suffix}"


def test_raven_table_contains_file_channel_and_event_fields(tmp_path):
    row = encode_event("raven", [tmp_path / "a.wav"], **FIELDS)
    expected = {"Channel": "3", "Low Freq (Hz)": "310.5", "High Freq (Hz)": "940.0", "Track": "7"}
    expected |= {"Event SNR (dB)": "21.5", "Event SEL (dB)": "-14.25", "Ambiguity": "mirror"}
    assert row.items() >= (expected | {"Alternate Azimuth (deg)": "250.0"}).items()
    row = encode_event("raven", [tmp_path / "a.wav"])
    assert (row["Channel"], row["Low Freq (Hz)"], row["High Freq (Hz)"]) == ("1", "0", "4000.0")


def test_raven_table_names_file_that_holds_channel(tmp_path):
    paths = [tmp_path / "a.wav", tmp_path / "b.wav"]
    for path, channel_count in zip(paths, (1, 3), strict=True):
        soundfile.write(path, np.zeros((8000, channel_count)), 8000)
    row = encode_event("raven", paths, **FIELDS)
    assert (row["Begin Path"], row["Channel"]) == (str(paths[1]), "2")
