import numpy as np
import pytest
from scipy import fft, signal

from rtacoustic.dsp.envelope import (
    compute_band_envelope,
    compute_modulation_spectrum,
    estimate_tonal_background,
)

TIMES_S = np.arange(8000) / 8000


def test_band_envelope_matches_hilbert_power_of_in_band_signal():
    amplitude = 1 + 0.5 * np.cos(2 * np.pi * 7 * TIMES_S)
    in_band = amplitude * np.sin(2 * np.pi * 1500 * TIMES_S)
    out_of_band = 5 * np.sin(2 * np.pi * 300 * TIMES_S)
    envelope = compute_band_envelope(fft.rfft(np.float32(in_band + out_of_band)), 1000, 2000, 500)
    expected = (np.abs(signal.hilbert(in_band)) ** 2).reshape(500, -1).mean(axis=1)
    np.testing.assert_allclose(envelope / envelope.mean(), expected / expected.mean(), rtol=0.03)


@pytest.mark.parametrize("taper", [None, np.hanning(8000).astype(np.float32)])
def test_modulation_spectrum_equals_squared_depth_at_any_level(taper):
    envelope = np.float32(1 + 0.3 * np.cos(2 * np.pi * 12 * TIMES_S))
    power = compute_modulation_spectrum(
        np.array([envelope, 1e-6 * envelope, 0 * envelope]), 8000, taper
    )
    assert power[:2].argmax(axis=1).tolist() == [12, 12]
    np.testing.assert_allclose(power[:, 12], [0.09, 0.09, 0], rtol=1e-3)


def test_tonal_background_tracks_slope_and_excludes_line():
    slope = np.geomspace(100, 1, 2000).astype(np.float32)
    power = slope.copy()
    power[700] *= 100
    background = estimate_tonal_background(power, 40)
    np.testing.assert_allclose(background, slope, rtol=0.06)
