"""`separate` and `listen`, end to end."""

import csv
import io
import json
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import soundfile

from rtacoustic.array.angles import spherical_to_cartesian
from rtacoustic.files.audio import write_audio
from rtacoustic.messages.scene import Audio, Track
from rtacoustic.messages.status import Status
from rtacoustic.simulate.noise import add_noise
from rtacoustic.simulate.propagation import FreeField
from rtacoustic.simulate.sounds import synthesize_sound
from rtacoustic.transport.audio_stream import SourceFilter, WavStreamEncoder

RATE_HZ = 16000
SENSORS_M = [(-0.032, 0, 0), (0, -0.032, 0), (0.032, 0, 0), (0, 0.032, 0)]
SCORED_LENGTH = 56000  # the last samples; until the second track starts, the first holds both
PROGRAM = [sys.executable, "-m", "rtacoustic"]


@pytest.fixture(scope="module")
def images():
    """By azimuth, two talkers as the array receives them; they start after 1.5 s."""
    received = {
        azimuth_deg: FreeField().propagate_sound(
            0.2 * synthesize_sound("speech", 4, RATE_HZ, azimuth_deg),
            RATE_HZ,
            spherical_to_cartesian(azimuth_deg, 2),
            SENSORS_M,
        )[: 4 * RATE_HZ]
        for azimuth_deg in (30, 150)
    }
    return {a: np.pad(image, ((24000, 0), (0, 0))) for a, image in received.items()}


@pytest.fixture
def recording(tmp_path, images):
    write_audio(tmp_path / "talk.wav", add_noise(sum(images.values()), 30), RATE_HZ)
    return tmp_path / "talk.wav"


@pytest.fixture
def config_path(tmp_path):
    (tmp_path / "array.yaml").write_text(json.dumps({"array": {"positions_m": SENSORS_M}}))
    return tmp_path / "array.yaml"


def read_rows(directory):
    return list(csv.DictReader((directory / "tracks.csv").read_text().splitlines()))


def compute_snr_db(actual, expected):
    return 10 * np.log10(expected.var() / (actual - expected).var())


def test_each_talker_is_written_from_its_onset(run_cli, tmp_path, recording, config_path, images):
    assert run_cli("separate", recording, "-c", config_path, "-o", tmp_path / "out").code == 0
    rows = sorted(read_rows(tmp_path / "out"), key=lambda row: float(row["azimuth_deg"]))
    assert list(rows[0]) == ["file", "id", "start_s", "end_s", "azimuth_deg", "label"]
    for row, (azimuth_deg, image) in zip(rows, images.items(), strict=True):
        samples, rate_hz = soundfile.read(tmp_path / "out" / row["file"])
        start, end = (round(float(row[key]) * rate_hz) for key in ("start_s", "end_s"))
        assert float(row["azimuth_deg"]) == pytest.approx(azimuth_deg, abs=5)
        assert start <= np.flatnonzero(np.abs(image[:, 0]) > 1e-3)[0]
        assert compute_snr_db(samples[-SCORED_LENGTH:], image[end - SCORED_LENGTH : end, 0]) > 10


@pytest.mark.parametrize("name", ["tracks.csv", "talk_track2.wav"])
def test_existing_output_is_refused_before_anything_is_written(
    run_cli, tmp_path, recording, config_path, name
):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text("notes")
    result = run_cli("separate", recording, "-c", config_path, "-o", tmp_path / "out")
    assert (result.code, name in result.err) == (2, True)
    assert [path.read_text() for path in (tmp_path / "out").iterdir()] == ["notes"]


def test_recordings_with_equal_names_get_distinct_files(run_cli, tmp_path, recording, config_path):
    for name in ("a/x.wav", "a/x.flac", "b/x.wav"):
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        write_audio(tmp_path / "in" / name, soundfile.read(recording)[0], RATE_HZ)
    (tmp_path / "in" / "damaged.wav").write_text("not audio")
    result = run_cli("separate", tmp_path / "in", "-c", config_path, "-o", tmp_path / "out")
    assert (result.code, "damaged.wav" in result.err) == (2, True)
    assert {row["file"] for row in read_rows(tmp_path / "out")} == {
        f"{prefix}_track{track_id}.wav"
        for prefix in ("a/x.wav", "a/x.flac", "b/x")
        for track_id in (1, 2)
    }


def test_configuration_without_array_names_missing_key(run_cli, tmp_path, recording, config_path):
    config_path.write_text("node: lab")
    result = run_cli("separate", recording, "-c", config_path, "-o", tmp_path / "out")
    assert (result.code, "array.positions_m" in result.err) == (2, True)
    assert not (tmp_path / "out").exists()


def test_memory_does_not_grow_with_recording_length(run_cli, tmp_path, recording, config_path):
    samples, peaks = soundfile.read(recording)[0][24000:], []
    for index, repeat_count in enumerate((1, 6, 14)):  # the first run loads the kernels
        write_audio(recording, np.tile(samples, (repeat_count, 1)), RATE_HZ)
        if index:
            tracemalloc.start()
        assert (
            run_cli("separate", recording, "-c", config_path, "-o", tmp_path / str(index)).code == 0
        )
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 1e6  # the additional audio of one track is 2 MB


def test_analyze_writes_audio_only_when_named(run_cli, recording, config_path):
    assert '"audio"' not in run_cli("analyze", recording, "-c", config_path).out
    assert '"audio"' in run_cli("analyze", recording, "-c", config_path, "--topics", "audio").out


def run_listen(recording, config_path, settings, *arguments):
    """Return the result of `listen` on a replay of `recording`."""
    config_path.write_text(json.dumps(settings))
    replay = [
        *PROGRAM,
        "replay",
        recording,
        "-c",
        config_path,
        "--speed",
        "4",
        "--wait-for-subscriber",
    ]
    with subprocess.Popen(replay) as daemon:
        try:
            listen = [*PROGRAM, "listen", settings["publish"]["endpoint"], *arguments]
            return subprocess.run(listen, capture_output=True, timeout=180)
        finally:
            daemon.terminate()


def test_listen_streams_talker_at_azimuth(recording, config_path, endpoint, images):
    settings = {
        "array": {"positions_m": SENSORS_M},
        "locate": {"max_sources": 2},
        "publish": {"endpoint": endpoint},
    }
    result = run_listen(recording, config_path, settings, "--azimuth", "140")
    samples, rate_hz = soundfile.read(io.BytesIO(result.stdout))
    assert (result.returncode, rate_hz) == (0, RATE_HZ)
    assert len(samples) > 4 * RATE_HZ
    assert compute_snr_db(samples[-SCORED_LENGTH:], images[150][-SCORED_LENGTH:, 0]) > 10


def test_listen_reports_station_that_sends_no_audio(recording, config_path, endpoint):
    settings = {
        "array": {"positions_m": SENSORS_M},
        "publish": {"endpoint": endpoint, "open": True},
    }
    result = run_listen(recording, config_path, settings)
    assert (result.returncode, result.stdout) == (2, b"")
    assert b"publish.audio: true" in result.stderr


def make_audio(track_id, tenth, value, ended=False):
    """Return 0.1 s of a constant, at 1 kHz."""
    return Audio(
        start_s=tenth / 10,
        end_s=(tenth + 1) / 10,
        shape=(100,),
        values=np.full(100, value, np.float32),
        track=track_id,
        sample_rate=1000,
        ended=ended,
    )


def decode_stream(source_filter, messages):
    encoder = WavStreamEncoder(source_filter)
    return soundfile.read(io.BytesIO(b"".join(map(encoder.encode_message, messages))))[0]


@pytest.mark.parametrize(
    ("source_filter", "expected_values"),
    [
        (SourceFilter(), (0.5, 0.25)),
        (SourceFilter(track_id=2), (0.125, 0.25)),
        (SourceFilter(label="Dog"), (0.125, 0.25)),
        (SourceFilter(azimuth_deg=350), (0.5, 0.0)),
    ],
)
def test_stream_follows_strongest_accepted_track(source_filter, expected_values):
    angles = dict.fromkeys(("elevation_deg", "error_deg", "elevation_error_deg", "compass_deg"))
    messages = [
        Track(start_s=0, end_s=0, id=1, azimuth_deg=10, label="horn", **angles),
        Track(start_s=0, end_s=0, id=2, azimuth_deg=90, label="dog", **angles),
    ]
    for tenth in range(40):
        values = (0.5, 0.125) if tenth < 10 else (0.0, 0.25)
        messages += [make_audio(1, tenth, values[0]), make_audio(2, tenth, values[1])]
    samples = decode_stream(source_filter, messages)
    assert (len(samples), samples[500], samples[-1]) == (4000, *expected_values)


def test_stream_fills_time_between_tracks_with_silence():
    status = Status(
        start_s=2, end_s=2, state="running", load=0, lost_s=0, channels=[], clock_synced=None
    )
    messages = [make_audio(1, 0, 0.5, ended=True), status]
    assert len(decode_stream(SourceFilter(), messages)) == 1000
    samples = decode_stream(SourceFilter(), [*messages, make_audio(2, 15, 0.25)])
    assert (len(samples), samples[110:1500].any(), samples[1550]) == (1600, False, 0.25)
    assert np.abs(np.diff(samples)).max() < 0.11
