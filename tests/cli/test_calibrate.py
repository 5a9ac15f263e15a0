import csv
import json
import re

import numpy as np
import pytest

from rtacoustic.array.angles import spherical_to_cartesian
from rtacoustic.config import load_config
from rtacoustic.files.audio import write_audio
from rtacoustic.simulate.noise import add_noise
from rtacoustic.simulate.propagation import FreeField, apply_fractional_delays
from rtacoustic.simulate.room import Room
from rtacoustic.simulate.sounds import synthesize_sound

RATE_HZ = 16000
COMPACT_ARRAY_M = np.array([[-0.032, 0, 0], [0, -0.032, 0], [0.032, 0, 0], [0, 0.032, 0]])
AZIMUTHS_DEG = (0, 60, 120, 180, 240, 300)


@pytest.fixture
def run_calibrate(run_cli, tmp_path):
    """Run `calibrate` on `config`, with claps simulated at `true_positions_m`.

    Each source is an azimuth in degrees or an (x, y) position. `transform` models wiring faults.
    """

    def run_command(
        config,
        true_positions_m,
        sources,
        transform=lambda samples: samples,
        medium=None,
        elevation_deg=0,
    ):
        rows = ["file,azimuth_deg,x_m,y_m"]
        for index, source in enumerate(sources):
            is_position = isinstance(source, tuple)
            source_m = (
                (*source, 0) if is_position else spherical_to_cartesian(source, 1.5, elevation_deg)
            )
            clap = np.pad(0.002 * synthesize_sound("clap", 0.5, RATE_HZ, index), 4000)
            received = (medium or FreeField()).propagate_sound(
                clap, RATE_HZ, source_m, true_positions_m
            )
            write_audio(
                tmp_path / f"{index}.wav", transform(add_noise(received, 20, index)), RATE_HZ
            )
            rows.append(
                f"{index}.wav,,{source[0]},{source[1]}"
                if is_position
                else f"{index}.wav,{source},,"
            )
        (tmp_path / "survey.csv").write_text("\n".join(rows))
        (tmp_path / "old.yaml").write_text(json.dumps(config))
        result = run_cli(
            "calibrate", tmp_path, "-c", tmp_path / "old.yaml", "-o", tmp_path / "new.yaml"
        )
        return result, load_config(tmp_path / "new.yaml") if result.code == 0 else None

    return run_command


def make_array_config(positions_m):
    return {"array": {"positions_m": np.asarray(positions_m).tolist()}}


def parse_errors(result, metric="bearing"):
    match = re.search(rf"{metric}: (.*) before, ([\d.]+)", result.out)
    return float(match[1].strip("° cm").replace("none found", "inf")), float(match[2])


def test_calibrate_detects_swapped_and_inverted_channels_in_reverberation(
    run_calibrate, run_cli, tmp_path
):
    def miswire_channels(samples):
        unused_channel = np.zeros((len(samples), 1))
        return np.hstack([unused_channel, samples[:, [2, 0, 1, 3]] * [1, 1, -1, 1], unused_channel])

    config = make_array_config(COMPACT_ARRAY_M) | {
        "input": {"channels": [2, 3, 4, 5]},
        "node": "lab",
    }
    room = Room((6, 5, 3), 0.3, (-2.7, -2.2, -1.2))
    result, new_config = run_calibrate(
        config, COMPACT_ARRAY_M, (0, 90, 180, 270), miswire_channels, room, elevation_deg=20
    )
    assert (new_config.input.channels, new_config.array.inverted, new_config.node) == (
        (3, 4, 2, 5),
        (2,),
        "lab",
    )
    assert "Inverted channels: 4\n" in result.out
    assert np.array(new_config.array.positions_m) == pytest.approx(COMPACT_ARRAY_M, abs=0.001)
    error_before, error_after = parse_errors(result)
    assert error_before > 20 > 2 > error_after
    analysis = run_cli(
        "analyze", tmp_path / "1.wav", "-c", tmp_path / "new.yaml", "--topics", "event"
    )
    assert json.loads(analysis.out.splitlines()[0])["azimuth_deg"] == pytest.approx(90, abs=2)


def test_calibrate_maps_90_degree_rotation_to_channel_permutation(run_calibrate):
    _, new_config = run_calibrate(
        make_array_config(COMPACT_ARRAY_M), np.roll(COMPACT_ARRAY_M, 1, axis=0), (0, 120, 240)
    )
    assert new_config.input.channels == (2, 3, 4, 1)


def test_calibrate_recovers_positions_and_channel_delays(run_calibrate):
    rotation = np.array([spherical_to_cartesian(20), spherical_to_cartesian(110), [0, 0, 1]])
    true_positions_m = (
        COMPACT_ARRAY_M + 0.003 * np.array([[1, 0, 0], [0, -1, 0], [0, 1, 0], [-1, 0, 0]])
    ) @ rotation
    delays_s = np.array([0, 300e-6, 0, -60e-6])
    result, new_config = run_calibrate(
        make_array_config(COMPACT_ARRAY_M),
        true_positions_m,
        AZIMUTHS_DEG,
        lambda s: apply_fractional_delays(s, delays_s * RATE_HZ, len(s)),
    )
    assert new_config.input.channels is None
    assert np.array(new_config.array.positions_m) == pytest.approx(true_positions_m, abs=0.0015)
    assert new_config.array.channel_delays_s == pytest.approx(delays_s - delays_s.mean(), abs=3e-6)
    assert parse_errors(result)[1] < 1.5


def test_calibrate_fits_wide_array_to_source_positions(run_calibrate):
    square_m = np.array([[0, 0, 0], [5, 0, 0], [5, 5, 0], [0, 5, 0]])
    true_positions_m = square_m + 0.01 * np.array([[4, 0, 0], [0, -5, 0], [-3, 3, 0], [0, 4, 0]])
    config = make_array_config(square_m) | {"locate": {"region_m": {"x": [0, 5], "y": [0, 5]}}}
    source_positions_m = (1, 1), (4, 1), (4, 4), (1, 4), (2.5, 2), (3, 4.5)
    result, new_config = run_calibrate(config, true_positions_m, source_positions_m)
    assert np.array(new_config.array.positions_m) == pytest.approx(true_positions_m, abs=0.015)
    error_before, error_after = parse_errors(result, "position")
    assert error_before > 1.5 > 0.7 > error_after


def test_calibrate_corrects_swapped_channels_of_real_array(run_cli, data_directory, tmp_path):
    directory = data_directory / "ntnu_tri"
    first, second, third = json.loads((directory / "geometry.json").read_text())["mics_m"]
    (tmp_path / "old.yaml").write_text(json.dumps(make_array_config([second, first, third])))
    with (directory / "truth.csv").open() as file:
        rows = [f"{directory / row['file']},{row['azimuth_deg']}" for row in csv.DictReader(file)]
    (tmp_path / "survey.csv").write_text("\n".join(["file,azimuth_deg", *rows[::5]]))
    result = run_cli(
        "calibrate", tmp_path, "-c", tmp_path / "old.yaml", "-o", tmp_path / "new.yaml"
    )
    assert load_config(tmp_path / "new.yaml").input.channels == (2, 1, 3)
    assert parse_errors(result)[1] < 5


@pytest.mark.parametrize(
    ("sources", "transform", "message"),
    [
        ((0, 90, 90), lambda samples: samples, "from 2 directions; record at least 3"),
        (AZIMUTHS_DEG, lambda samples: samples * [1, 1, 0, 1], "line 2: channel 3 is silent"),
        (AZIMUTHS_DEG, lambda samples: samples[:, :2], "line 2: the input has 2 channels"),
        (
            AZIMUTHS_DEG,
            lambda samples: add_noise(samples, -40),
            "no arrangement of this array fits",
        ),
    ],
)
def test_calibrate_rejects_invalid_survey_without_writing_output(
    run_calibrate, tmp_path, sources, transform, message
):
    result, _ = run_calibrate(
        make_array_config(COMPACT_ARRAY_M), COMPACT_ARRAY_M, sources, transform
    )
    assert result.code == 2
    assert message in result.err
    assert not (tmp_path / "new.yaml").exists()
