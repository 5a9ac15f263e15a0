import numpy as np
import pytest

from rtacoustic.features.channel_selection import select_salient_channel
from rtacoustic.simulate.sounds import synthesize_sound
from rtacoustic.training.augmentation.augmenter import generate_coloured_noise

RATE_HZ = 16000
SOUND_KINDS = ("claps", "drone", "speech", "tone")


def synthesize_unit_sound(kind, seed):
    sound = np.float32(synthesize_sound(kind, 1, RATE_HZ, seed))
    return sound / sound.std()


@pytest.mark.parametrize("kind", SOUND_KINDS)
@pytest.mark.parametrize("noise_db", [-60, -20, 0, 15])
def test_sound_is_selected_over_stationary_noise_of_any_level(kind, noise_db):
    rng = np.random.default_rng(0)
    for seed in range(5):
        samples = np.array([generate_coloured_noise(RATE_HZ, rng) for _ in range(3)])
        samples *= np.float32(10 ** (np.array([[noise_db], [-25], [noise_db]]) / 20))
        samples[1] += synthesize_unit_sound(kind, seed)
        assert select_salient_channel(samples) == 1


@pytest.mark.parametrize("kind", [*SOUND_KINDS, "noise"])
def test_first_channel_is_selected_if_all_have_the_sound(kind):
    rng = np.random.default_rng(0)
    for snr_db in range(-30, 40, 2):
        samples = synthesize_unit_sound(kind, 0) * 10 ** (snr_db / 20) + rng.normal(
            size=(4, RATE_HZ)
        )
        gains = 10 ** (rng.uniform(-3, 3, (4, 1)) / 20)
        assert select_salient_channel(np.float32(samples * gains)) == 0, snr_db


def test_level_decides_among_stationary_noises():
    samples = np.random.default_rng(0).standard_normal((2, RATE_HZ), np.float32)
    assert select_salient_channel(samples * np.float32([[0.1], [1]])) == 1
    assert select_salient_channel(0 * samples) == select_salient_channel(samples[:, :0]) == 0
