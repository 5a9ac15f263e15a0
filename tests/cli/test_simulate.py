import csv

import numpy as np
import pytest
import soundfile

from rtacoustic.config import load_config
from rtacoustic.simulate.dataset import write_dataset
from rtacoustic.simulate.render import SceneRenderer
from rtacoustic.simulate.scene_file import Scene, Source

SENSOR_PAIR_YAML = (
    "array: {positions_m: [[-0.5, 0, 0], [0.5, 0, 0]]}\nmedium: {sound_speed_mps: 320}\n"
)


@pytest.fixture
def run_simulate(run_cli, tmp_path):
    def run_command(scene_text, output_name="out"):
        (tmp_path / "scene.yaml").write_text(scene_text)
        return run_cli("simulate", tmp_path / "scene.yaml", "-o", tmp_path / output_name)

    return run_command


def read_rows(path):
    with path.open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def estimate_lag(samples, first_channel, second_channel):
    correlation = np.correlate(samples[:, second_channel], samples[:, first_channel], "full")
    return np.abs(correlation).argmax() - (len(samples) - 1)


def compute_level_db(samples):
    return 10 * np.log10(np.mean(samples**2))


def test_simulated_recording_matches_ground_truth(run_simulate, tmp_path):
    source = "{sound: noise, at_m: [3, 0], start_s: 0.5, seconds: 0.25, level_db: -20}"
    assert run_simulate(f"{SENSOR_PAIR_YAML}seconds: 1\nsnr_db: 25\nsources: [{source}]").code == 0
    (row,) = read_rows(tmp_path / "out/labels.csv")
    assert [float(row[key]) for key in ("start_s", "end_s", "azimuth_deg", "range_m")] == [
        *(0.5, 0.75, 0, 3)
    ]
    samples, rate_hz = soundfile.read(tmp_path / "out" / row["file"])
    assert (rate_hz, samples.shape) == (16000, (16000, 2))
    assert estimate_lag(samples, 0, 1) == -50
    assert compute_level_db(samples[8000:12000]) == pytest.approx(-20, abs=0.2)
    assert compute_level_db(samples[:7900]) == pytest.approx(-45, abs=0.2)
    assert load_config(tmp_path / "out/config.yaml").medium.speed_mps == 320


def test_separate_recordings_are_randomized_and_reproducible(run_simulate, tmp_path):
    scene = "seconds: 0.3\ntakes: 3\nseparate: true\nsources: [{sound: horn}, {sound: Drone}]"
    run_simulate(scene), run_simulate(scene, "again")
    labels = read_rows(tmp_path / "out/labels.csv")
    assert [row["label"] for row in labels] == ["horn", "drone"] * 3
    assert len({row["azimuth_deg"] for row in labels}) == 6
    for row in labels:
        first_samples, second_samples = (
            soundfile.read(tmp_path / output_name / row["file"])[0]
            for output_name in ("out", "again")
        )
        assert np.array_equal(first_samples, second_samples)


def test_moving_source_has_trajectory_instead_of_position(run_simulate, tmp_path):
    run_simulate(
        f"{SENSOR_PAIR_YAML}seconds: 1\nsources: [{{sound: noise, path_m: [[-2, 2], [2, 2]]}}]"
    )
    assert read_rows(tmp_path / "out/labels.csv")[0]["x_m"] == ""
    trajectory = read_rows(tmp_path / "out/truth.csv")
    assert [float(trajectory[i]["azimuth_deg"]) for i in (0, 5, -1)] == pytest.approx([135, 90, 45])
    samples = soundfile.read(tmp_path / "out/scene-001.wav")[0]
    assert estimate_lag(samples[:400], 0, 1) == pytest.approx(35, abs=1)
    assert estimate_lag(samples[-400:], 0, 1) == pytest.approx(-35, abs=1)


def test_simulate_applies_configured_channel_order_polarity_and_delay(run_simulate, tmp_path):
    (tmp_path / "lab.yaml").write_text(
        "input: {channels: [3, 2], sample_rate: 8000}\n"
        "array: {positions_m: [[-1, 0], [1, 0]], inverted: [2], channel_delays_s: [0, 0.001]}"
    )
    run_simulate("config: lab.yaml\nseconds: 1\nsources: [{sound: noise, azimuth_deg: 90}]")
    samples, rate_hz = soundfile.read(tmp_path / "out/scene-001.wav")
    assert rate_hz == 8000
    assert not samples[:, 0].any()
    assert np.corrcoef(samples[:-8, 2], samples[8:, 1])[0, 1] < -0.99


def test_room_encloses_array_at_origin_and_adds_reverberation(run_simulate, tmp_path):
    room = "room: {size_m: [7, 6, 3], rt60_s: 0.2}\nsnr_db: 100\n"
    assert (
        run_simulate(
            f"{SENSOR_PAIR_YAML}{room}seconds: 0.5\nsources: [{{sound: clap, range_m: 1}}]"
        ).code
        == 0
    )
    samples = soundfile.read(tmp_path / "out/scene-001.wav")[0]
    assert 15 < compute_level_db(samples[800:1600]) - compute_level_db(samples[2400:3200]) < 40


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{sound: dron}", "did you mean 'drone'"),
        ("{at_m: [1, 1]}", "either 'sound'"),
        ("{sound: horn, at_m: [1, 1], azimuth_deg: 3}", "at_m and azimuth_deg"),
        ("{sound: horn, start_s: 9}", "raise 'seconds'"),
        ("{file: missing.wav}", "missing.wav"),
    ],
)
def test_simulate_rejects_invalid_source_without_writing_output(
    run_simulate, tmp_path, source, message
):
    result = run_simulate(f"sources: [{source}]")
    assert result.code == 2
    assert message in result.err
    assert not (tmp_path / "out").exists()


def test_simulate_rejects_nonempty_output_directory(run_simulate, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/labels.csv").write_text("mine")
    assert run_simulate("sources: [{sound: horn}]").code == 2
    assert (tmp_path / "out/labels.csv").read_text() == "mine"


def test_interrupted_simulation_can_be_rerun(tmp_path):
    def raise_interrupt(step, completed, total):
        if completed == 2:
            raise KeyboardInterrupt

    renderer = SceneRenderer(Scene(sources=(Source(sound="horn"),), seconds=0.2, takes=3))
    with pytest.raises(KeyboardInterrupt):
        write_dataset(renderer, tmp_path, raise_interrupt)
    assert write_dataset(renderer, tmp_path) == sorted(tmp_path.glob("*.wav"))
