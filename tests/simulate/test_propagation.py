import numpy as np
import pytest
from scipy import signal

from rtacoustic.errors import InputError
from rtacoustic.simulate.noise import add_noise, generate_diffuse_noise
from rtacoustic.simulate.propagation import FreeField
from rtacoustic.simulate.room import Room
from rtacoustic.simulate.sounds import SOUNDS, synthesize_sound

RATE_HZ = 16000
SENSORS_M = np.array([[0, 0, 0], [0.1, 0, 0], [0, 0.7, 0.2]])


def evaluate_tone_burst(time_s):
    return np.exp(-(((time_s - 0.5) / 0.1) ** 2)) * np.sin(2 * np.pi * 5000 * time_s)


@pytest.mark.parametrize("kind", SOUNDS)
@pytest.mark.parametrize("rate_hz", [2000, 48000])
def test_sound_has_unit_rms_and_is_deterministic_per_seed(kind, rate_hz):
    first, repeated, other = (synthesize_sound(kind, 0.7, rate_hz, seed) for seed in (1, 1, 2))
    assert first.shape == (round(0.7 * rate_hz),)
    assert np.sqrt(np.mean(first**2)) == pytest.approx(1)
    assert np.array_equal(first, repeated)
    assert not np.allclose(first, other)


def test_stationary_source_matches_the_free_field_solution():
    received = FreeField(340).propagate_sound(
        evaluate_tone_burst(np.arange(RATE_HZ) / RATE_HZ), RATE_HZ, [1, 2, 0.5], SENSORS_M
    )
    distances_m = np.linalg.norm(SENSORS_M - [1, 2, 0.5], axis=1)
    expected = (
        evaluate_tone_burst(np.arange(len(received))[:, None] / RATE_HZ - distances_m / 340)
        / distances_m
    )
    assert np.abs(received - expected).max() < 1e-6


def test_approaching_source_is_doppler_shifted():
    received = FreeField(340).propagate_sound(
        evaluate_tone_burst(np.arange(RATE_HZ) / RATE_HZ),
        RATE_HZ,
        [[40, 0, 0], [10, 0, 0]],
        SENSORS_M[:1],
    )
    emission_time_s = (np.arange(len(received)) / RATE_HZ - 40 / 340) / (1 - 30 / 340)
    assert (
        np.abs(
            received[:, 0] * (40 - 30 * emission_time_s) - evaluate_tone_burst(emission_time_s)
        ).max()
        < 1e-3
    )


def test_supersonic_source_is_rejected():
    with pytest.raises(InputError, match="faster than sound"):
        FreeField().propagate_sound(np.ones(1600), RATE_HZ, [[100, 0, 0], [1, 0, 0]], SENSORS_M)


def test_room_impulse_responses_match_pyroomacoustics():
    pra = pytest.importorskip("pyroomacoustics")
    absorption, order = pra.inverse_sabine(0.2, [5, 4, 3])
    room = pra.ShoeBox([5, 4, 3], RATE_HZ, materials=pra.Material(absorption), max_order=order)
    room.add_source([3, 3, 1.5]).add_microphone_array((SENSORS_M + 1).T).compute_rir()
    actual = Room((5, 4, 3), 0.2, corner_m=(-1, -1, -1)).compute_impulse_responses(
        RATE_HZ, [2, 2, 0.5], SENSORS_M
    )
    for channel, (expected,) in enumerate(room.rir):
        assert np.corrcoef(actual[:3000, channel], expected[40:3040])[0, 1] > 0.995


def test_nearly_stationary_source_in_room_matches_stationary_source():
    pytest.importorskip("pyroomacoustics")
    room, sound = Room((5, 4, 3), 0.2, corner_m=(-1, -1, -1)), np.pad(np.diff(np.hanning(9)), 500)
    stationary, moving = (
        room.propagate_sound(sound, RATE_HZ, path_m, SENSORS_M)[:3000]
        for path_m in ([2, 2, 0.5], [[2, 2, 0.5], [2, 2.00001, 0.5]])
    )
    assert np.linalg.norm(moving - stationary) < 0.03 * np.linalg.norm(stationary)


def test_source_outside_room_is_rejected():
    with pytest.raises(InputError, match=r"source at \[9.0, 1.0, 1.0\] is outside"):
        Room((5, 4, 3), 0.2).propagate_sound(np.ones(10), RATE_HZ, [9, 1, 1], SENSORS_M + 1)


def test_added_noise_has_the_requested_snr():
    clean = np.full((RATE_HZ, 2), 0.5, np.float32)
    assert np.std(add_noise(clean, 20) - clean) == pytest.approx(0.05, rel=0.02)


def test_diffuse_noise_has_sinc_coherence():
    noise = generate_diffuse_noise(20 * RATE_HZ, RATE_HZ, SENSORS_M)
    frequency_hz, cross_spectrum = signal.csd(noise[:, 0], noise[:, 1], RATE_HZ, detrend=False)
    expected = np.sinc(2 * frequency_hz * 0.1 / 343)
    assert np.abs(cross_spectrum.real * RATE_HZ / 2 - expected)[1:-1].max() < 0.1


@pytest.mark.parametrize(("size_m", "rt60_s"), [((2, 2, 2), 3), ((1.5, 1.5, 40), 5)])
def test_room_with_too_many_reflections_is_rejected_with_feasible_rt60(size_m, rt60_s):
    pytest.importorskip("pyroomacoustics")
    with pytest.raises(InputError, match="lower rt60_s to") as error_info:
        Room(size_m, rt60_s).compute_impulse_responses(RATE_HZ, [0.5, 0.5, 0.5], SENSORS_M + 1)
    suggested_rt60_s = float(str(error_info.value).split("rt60_s to ")[1].split(",")[0])
    # The memory check comes first, so reaching the position check means that it passed.
    with pytest.raises(InputError, match="outside the room"):
        Room(size_m, suggested_rt60_s).compute_impulse_responses(RATE_HZ, [9, 9, 9], SENSORS_M + 1)
