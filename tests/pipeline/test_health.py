import numpy as np
import pytest

from rtacoustic import Config, Pipeline
from rtacoustic.config.geometry import Array
from rtacoustic.files.audio import read_audio
from rtacoustic.simulate.propagation import FreeField, spherical_to_cartesian
from rtacoustic.simulate.sounds import synthesize_sound

RATE_HZ = 16000
CROSS_POSITIONS_M = ((-0.032, 0, 0), (0, -0.032, 0), (0.032, 0, 0), (0, 0.032, 0))


def generate_noise(*shape):
    return np.random.default_rng(5).standard_normal(shape).astype(np.float32)


def simulate_array_signal(duration_s=3):
    source_signal = 0.1 * synthesize_sound("noise", duration_s, RATE_HZ, 1)
    samples = FreeField(343).propagate_sound(
        source_signal, RATE_HZ, spherical_to_cartesian(50, 1), np.array(CROSS_POSITIONS_M)
    )[: duration_s * RATE_HZ]
    return samples + 0.003 * generate_noise(*samples.shape)


def make_pipeline(positions_m=CROSS_POSITIONS_M, rate_hz=RATE_HZ):
    config = Config(array=Array(positions_m=positions_m))
    return Pipeline(config, rate_hz, len(positions_m), topics=["bearing"])


@pytest.mark.parametrize(
    ("expected_state", "inject_fault"),
    [
        ("ok", lambda x: x[:, 2]),
        ("ok", lambda x: -0.3 * x[:, 2] + 0.2),
        ("dead", lambda x: 0),
        ("dead", lambda x: 0.25),
        ("dead", lambda x: 3e-5 * generate_noise(len(x))[::-1]),
        ("dead", lambda x: 3e-3 * generate_noise(len(x))[::-1]),
        ("noisy", lambda x: 0.1 * generate_noise(len(x))[::-1]),
        ("duplicate", lambda x: x[:, 0]),
        ("nan", lambda x: np.where(np.arange(len(x)) % 5000, x[:, 2], np.nan)),
        ("nan", lambda x: np.inf),
        ("clipped", lambda x: np.clip(30 * x[:, 2], -1, 1)),
    ],
)
def test_faulty_channel_is_flagged_keeps_doa_accurate_and_recovers(expected_state, inject_fault):
    pipeline, samples = make_pipeline(), simulate_array_signal()
    samples[:, 2] = inject_fault(samples)
    bearings = pipeline.process(samples)
    assert pipeline.health == ["ok", "ok", expected_state, "ok"]
    if expected_state != "ok":
        assert bearings[-1].end_s > 2.5
        assert bearings[-1].azimuth_deg == pytest.approx(50, abs=3)
    bearings = pipeline.process(simulate_array_signal())
    assert pipeline.health == ["ok"] * 4
    assert bearings[-1].azimuth_deg == pytest.approx(50, abs=2)


@pytest.mark.parametrize(("static_rms", "gain"), [(0.1, 1), (0.01, 1), (0, 4)])
def test_static_is_flagged_throughout_speech_but_gain_is_not(static_rms, gain):
    speech = 0.02 * synthesize_sound("speech", 5, RATE_HZ, 1)
    speech[np.arange(len(speech)) % 20000 < 5000] = 0
    samples = FreeField(343).propagate_sound(
        speech, RATE_HZ, spherical_to_cartesian(30, 1), np.array(CROSS_POSITIONS_M)
    )[: 5 * RATE_HZ]
    samples += 2e-4 * generate_noise(*samples.shape)
    samples[:, 1] = gain * samples[:, 1] + static_rms * generate_noise(len(samples))[::-1]
    pipeline = make_pipeline()
    pipeline.process(samples[:RATE_HZ])
    for block in np.split(samples[RATE_HZ:], 32):
        bearings = pipeline.process(block)
        assert pipeline.health == ["ok", "noisy" if static_rms else "ok", "ok", "ok"]
        assert all(abs(bearing.azimuth_deg - 30) < 3 for bearing in bearings)


def test_uncorrelated_noise_is_ok_and_sustained_silence_is_dead():
    pipeline = make_pipeline()
    pipeline.process(0.01 * generate_noise(5 * RATE_HZ, 4))
    assert pipeline.health == ["ok"] * 4
    pipeline.process(np.zeros((2 * RATE_HZ, 4)))
    assert pipeline.health == ["dead"] * 4


@pytest.mark.parametrize("name", ["room_noise/indoor_noise", "room_noise/outdoor_noise"])
def test_real_array_recordings_raise_no_false_faults(data_directory, name):
    samples, rate_hz = read_audio(data_directory / f"{name}.flac")
    half_side_m = 0.02875
    pipeline = make_pipeline(
        (
            (half_side_m, half_side_m),
            (-half_side_m, half_side_m),
            (-half_side_m, -half_side_m),
            (half_side_m, -half_side_m),
        ),
        rate_hz,
    )
    for block in np.array_split(samples, 100):
        pipeline.process(block)
        assert pipeline.health == ["ok"] * 4
