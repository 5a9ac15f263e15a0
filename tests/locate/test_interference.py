"""Electrical noise, a machine's own noise, and a tone beside broadband noise."""

import msgspec
import numpy as np
import pytest
import soundfile

from rtacoustic import InputError, Pipeline
from rtacoustic.config.station import Input
from rtacoustic.simulate.sounds import synthesize_sound

TIMES_S = np.arange(3 * 16000) / 16000


def make_tone(frequency_hz):
    return np.sin(2 * np.pi * frequency_hz * TIMES_S)


def simulate_source(testbed, sound, azimuth_deg, elevation_deg=0, snr_db=40):
    position_m = testbed.to_cartesian(azimuth_deg, elevation_deg)
    return testbed.simulate_free_field(sound, position_m, testbed.compact_array, snr_db)


def make_talker(testbed):
    """Return bursts after 0.5 s of silence."""
    return testbed.make_bursts(3) * (TIMES_S > 0.5)


@pytest.mark.parametrize("max_sources", [1, 2])
@pytest.mark.parametrize("frequencies_hz", [(), (300,), (2000,), (7600,), (1000, 2000, 3000)])
@pytest.mark.parametrize("snr_db", [0, 30])
def test_common_mode_noise_yields_no_track(testbed, frequencies_hz, snr_db, max_sources):
    noise = sum(map(make_tone, frequencies_hz)) if frequencies_hz else testbed.make_noise(3)
    samples = testbed.add_noise(np.outer(noise, [1, 0.9, 1.1, 1]), snr_db)
    config = testbed.make_config(testbed.compact_array, max_sources=max_sources)
    assert testbed.run_pipeline(config, samples, "track") == []


@pytest.mark.parametrize("max_sources", [1, 2])
def test_common_mode_noise_does_not_bias_a_source(testbed, max_sources):
    samples = simulate_source(testbed, make_talker(testbed), 30)
    samples += 0.5 * testbed.make_noise(3)[:, None]
    config = testbed.make_config(testbed.compact_array, max_sources=max_sources)
    tracks = testbed.run_pipeline(config, samples, "track")
    assert len(tracks) > 15 and {track.id for track in tracks} == {1}
    assert testbed.compute_angle_errors(tracks, 30).max() < 3
    assert np.median([track.elevation_deg for track in tracks]) < 30


@pytest.mark.parametrize(("kind", "elevation_deg"), [("drone", 90), ("speech", 90), ("noise", 86)])
def test_overhead_source_is_not_taken_for_common_mode_noise(testbed, kind, elevation_deg):
    samples = simulate_source(testbed, synthesize_sound(kind, 3, 16000, 0), 40, elevation_deg, 20)
    bearings = testbed.run_pipeline(testbed.make_config(testbed.compact_array), samples)
    assert len(bearings) >= 15
    assert np.median([b.elevation_deg for b in bearings]) == pytest.approx(elevation_deg, abs=2)


def test_suppression_is_independent_of_block_size(testbed):
    samples = 0.01 * simulate_source(testbed, make_talker(testbed), 30)
    samples += 0.005 * testbed.make_noise(3)[:, None]
    pipeline = Pipeline(testbed.make_config(testbed.compact_array), 16000, 4, topics=["bearing"])
    expected = [bearing.azimuth_deg for bearing in pipeline.process(samples)]
    pipeline.restart()
    blocks = np.array_split(samples, 37)
    assert [b.azimuth_deg for block in blocks for b in pipeline.process(block)] == expected


@pytest.mark.parametrize(("tone_deg", "noise_deg"), [(300, 30), (165, 75)])
def test_harmonic_tone_beside_noise_is_within_5_degrees(testbed, tone_deg, noise_deg):
    harmonics = sum(make_tone(220 * k) / k for k in range(1, 7))
    samples = 0.86 * simulate_source(testbed, harmonics, tone_deg)
    samples += simulate_source(testbed, testbed.make_noise(3), noise_deg)
    config = testbed.make_config(testbed.compact_array, max_sources=2)
    tracks = testbed.run_pipeline(config, samples, "track")
    for track_id, azimuth_deg in ((1, noise_deg), (2, tone_deg)):
        history = [track for track in tracks if track.id == track_id]
        assert len(history) > 15
        assert testbed.compute_angle_errors(history, azimuth_deg).max() < 5


def make_robot_config(testbed, path, samples, channels=None):
    soundfile.write(path, samples, 16000, "FLOAT")
    config, replace = testbed.make_config(testbed.compact_array), msgspec.structs.replace
    return replace(
        config, locate=replace(config.locate, noise_recording=path), input=Input(channels=channels)
    )


@pytest.mark.parametrize("motor_gain", [1, 3])
def test_noise_recording_suppresses_motors_but_not_a_talker(testbed, tmp_path, motor_gain):
    def simulate_motors():
        return 0.01 * simulate_source(testbed, testbed.make_noise(3), 180, -40)

    def add_unused_channel(samples):
        return np.c_[np.zeros(len(samples)), samples]

    def locate(config, samples):
        return Pipeline(config, 16000, samples.shape[1], topics=["bearing"]).process(samples)

    recording = add_unused_channel(simulate_motors() / motor_gain)
    config = make_robot_config(testbed, tmp_path / "motors.wav", recording, (2, 3, 4, 5))
    assert locate(config, add_unused_channel(simulate_motors())) == []
    speech = synthesize_sound("speech", 3, 16000, 0)
    samples = simulate_motors() + 0.02 * simulate_source(testbed, speech, 60)
    unsuppressed = locate(testbed.make_config(testbed.compact_array), samples)
    assert np.median(testbed.compute_angle_errors(unsuppressed, 60)) > 90
    bearings = locate(config, add_unused_channel(samples))
    assert len(bearings) >= 12
    assert testbed.compute_angle_errors(bearings, 60).max() < 10


@pytest.mark.parametrize(
    ("shape", "gain", "message"),
    [((32000, 2), 1, "2 channel"), ((4000, 4), 1, "at least 1 s"), ((32000, 4), 0, "silent")],
)
def test_unusable_noise_recording_raises_input_error(testbed, tmp_path, shape, gain, message):
    config = make_robot_config(testbed, tmp_path / "a.wav", gain * testbed.rng.random(shape))
    with pytest.raises(InputError, match=f"locate.noise_recording.*{message}"):
        Pipeline(config, 16000, 4, topics=["bearing"])
