"""Bounds and tracks on AIRA: real talkers around a triangle of microphones."""

import json

import numpy as np
import pytest

from rtacoustic.files.audio import read_audio

SCENES = ["clean-2source", "clean-3source", "noisy-1source", "noisy-2source", "noisy-4source"]


def run_scene(testbed, data_directory, name, topic, max_sources):
    """Return the messages with an azimuth, and each one's error to the nearest talker."""
    truth = json.loads((data_directory / "aira/truth.json").read_text())[f"{name}.flac"]
    samples, rate_hz = read_audio(data_directory / f"aira/{name}.flac")
    config = testbed.make_config(truth["mics_m"], max_sources=max_sources)
    messages = testbed.run_pipeline(config, samples, topic, rate_hz)
    messages = [message for message in messages if message.azimuth_deg is not None]
    errors_deg = [testbed.compute_angle_errors(messages, a) for a in truth["azimuths_deg"]]
    return messages, np.min(errors_deg, axis=0)


@pytest.mark.parametrize("name", SCENES)
def test_three_sensor_bounds_cover_the_true_azimuth(testbed, data_directory, name):
    bearings, errors_deg = run_scene(testbed, data_directory, name, "bearing", 1)
    bounds_deg = [bearing.error_deg for bearing in bearings]
    assert np.mean(errors_deg <= bounds_deg) >= 0.9
    assert np.median(bounds_deg) < 10


def test_lone_talker_in_a_noisy_room_yields_no_opposite_track(testbed, data_directory):
    tracks, errors_deg = run_scene(testbed, data_directory, "noisy-1source", "track", 4)
    assert len(tracks) > 110
    assert errors_deg.max() < 20
