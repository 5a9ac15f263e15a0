import numpy as np
import pytest

from rtacoustic.training.augmentation.augmenter import Augmenter
from rtacoustic.training.augmentation.outliers import OUTLIER_FAMILIES, OutlierGenerator

RATE_HZ = 8000
TONE = np.float32(np.sin(2 * np.pi * 1000 * np.arange(3 * RATE_HZ) / RATE_HZ))


def measure_pitches_hz(augmenter):
    rng = np.random.default_rng(0)
    copies = [augmenter.augment_window(TONE, RATE_HZ, rng) for _ in range(60)]
    assert {(len(augmented), augmented.dtype.name) for augmented in copies} == {
        (RATE_HZ, "float32")
    }
    return np.abs(np.fft.rfft(copies)).argmax(axis=1)


def test_speed_perturbation_shifts_pitch_by_about_14_percent():
    pitches_hz = measure_pitches_hz(Augmenter(RATE_HZ, RATE_HZ, 0))
    assert 840 < pitches_hz.min() < 920
    assert 1080 < pitches_hz.max() < 1170


def test_augmenter_preserves_pitch_without_alter_spectrum():
    assert set(measure_pitches_hz(Augmenter(RATE_HZ, RATE_HZ, 0, alter_spectrum=False))) == {1000}


def test_short_clip_is_unpadded_or_padded_at_random_offset():
    augmenter, rng = Augmenter(RATE_HZ, RATE_HZ, 0), np.random.default_rng(0)
    copies = [augmenter.augment_window(TONE[:400], 0, rng) for _ in range(60)]
    peak_indices = [np.abs(augmented).argmax() for augmented in copies if len(augmented) == RATE_HZ]
    assert 15 < len(peak_indices) < 45
    assert np.ptp(peak_indices) > 0.7 * RATE_HZ


@pytest.mark.parametrize(("rate_hz", "length"), [(2000, 256), (11025, 11026), (384000, 9600)])
def test_outliers_are_finite_and_nonzero_at_any_rate(rate_hz, length):
    generator = OutlierGenerator(rate_hz, length, 0)
    for family_index in list(range(len(OUTLIER_FAMILIES))) * 20:
        samples = generator.generate_window(family_index)
        assert (samples.shape, samples.dtype) == ((length,), np.float32)
        assert 0 < samples.std() < np.inf
