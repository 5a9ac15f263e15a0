"""Files written by commit 24ab9f5 open and give that commit's results."""

import csv
import hashlib
import json
import shutil
from pathlib import Path

import pytest
import soundfile

import rtacoustic

FIXTURE_DIRECTORY = Path(__file__).with_name("format_1")


@pytest.fixture
def directory(tmp_path):
    """A copy of the fixtures, because opening a store may migrate it."""
    return shutil.copytree(FIXTURE_DIRECTORY, tmp_path / "format_1")


def parse_json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def compute_digest(path):
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


@pytest.mark.parametrize(
    ("topic", "tolerances"),
    [
        ("class", {"label": 0, "confidence": 1e-3, "scores": 1e-3}),
        ("range", {"range_m": 0.5, "low_m": 0.5, "high_m": 0.5}),
        ("fix", {"method": 0, "x_m": 0.005, "y_m": 0.005, "z_m": 0, "error_m": 0.005}),
        ("level", {"reference": 0, "rms_db": 0.02, "peak_db": 0.02}),
    ],
)
def test_models_and_configuration_give_released_results(directory, topic, tolerances):
    released = parse_json_lines((directory / "messages.jsonl").read_text())
    expected_messages = [message for message in released if message["topic"] == topic]
    samples, rate_hz = soundfile.read(directory / "recording.flac")
    config = rtacoustic.load_config(directory / "config.yaml")
    pipeline = rtacoustic.Pipeline(config, rate_hz, 4, topics=[topic])
    messages = pipeline.process(samples) + pipeline.flush()
    assert len(messages) == len(expected_messages) > 0
    for message, expected in zip(messages, expected_messages, strict=True):
        for name, tolerance in ({"node": 0, "start_s": 1e-6, "end_s": 1e-6} | tolerances).items():
            assert getattr(message, name) == pytest.approx(expected[name], abs=tolerance), name


def test_configuration_keeps_every_released_value(directory):
    config = rtacoustic.load_config(directory / "config.yaml")
    assert (config.input.device_channels, config.input.buffer_s) == (4, 0.064)
    assert (tuple(config.array.origin_m[:2]), config.array.heading_deg) == ((100, 50), 30)
    features = config.features
    assert (features.n_fft, features.hop, features.n_mels, features.n_mfcc) == (128, 64, 12, 6)
    assert (config.sonar.enabled, config.sonar.channel, config.sonar.lofar_hz) == (True, 2, 500)
    assert config.publish.endpoint == "tcp://127.0.0.1:5591"
    store = config.store
    assert (store.max_gb, store.pre_roll_s, store.post_roll_s) == (1, 0.25, 0.25)
    assert (store.directory, store.max_clip_s) == (directory / "store", 1)


def test_store_lists_released_events_with_unchanged_clips(run_cli, directory):
    expected_events = parse_json_lines((directory / "events.jsonl").read_text())
    digests = json.loads((directory / "clip_digests.json").read_text())
    for _ in range(2):  # the second listing reads the store after any migration
        result = run_cli("events", "-c", directory / "config.yaml")
        assert result.code == 0, result.err
        events = parse_json_lines(result.out)
        assert len(events) == len(expected_events) > 0
        for event, expected in zip(events, expected_events, strict=True):
            assert compute_digest(event["clip"]) == digests[expected["clip"]]
            assert Path(event["clip"]).is_relative_to(directory)
            assert {name: event[name] for name in expected} == expected | {"clip": event["clip"]}


def test_store_exports_released_clip_as_training_data(run_cli, directory, tmp_path):
    output_directory = tmp_path / "training"
    arguments = (directory / "store", "--label", "horn", "--training", output_directory)
    assert run_cli("events", *arguments).code == 0
    (row,) = csv.DictReader((output_directory / "labels.csv").read_text("utf-8-sig").splitlines())
    (clip_path,) = (FIXTURE_DIRECTORY / "store").rglob("*_horn.wav")
    assert row["label"] == "horn"
    assert compute_digest(output_directory / row["file"]) == compute_digest(clip_path)
