import numpy as np
import pytest
from scipy import signal

from rtacoustic.files.audio import read_audio
from rtacoustic.files.tables import read_table
from rtacoustic.simulate.modes import WaveguideParameters
from rtacoustic.simulate.scene_file import Source
from rtacoustic.simulate.waveguide import Waveguide
from tools.accuracy.sea_recordings import compute_kraken_pressure

SAND_SITE = WaveguideParameters(100.0, 1500.0, 1700.0, 1.8, 0.5)
SENSOR_M = [(0, 0, -25)]
SCENE_YAML = """
sample_rate: 2000
seconds: 1
takes: 3
array: {positions_m: [[0, 0, -50]]}
waveguide: {depth_m: [98, 102], sound_speed_mps: [1480, 1500]}
sources: [{sound: ship, range_m: [1000, 5000], z_m: -10}]
"""


@pytest.mark.parametrize("site", [SAND_SITE, WaveguideParameters(30.0, 1480.0, 1600.0, 1.5, 1.0)])
def test_transmission_loss_matches_kraken(site):
    pytest.importorskip("pelagic")
    ranges_m, impulse = np.linspace(1000, 5000, 21), np.eye(1, 1000, 200)[0]
    received = [
        Waveguide(site).propagate_sound(impulse, 2000, (range_m, 0, -10), SENSOR_M)[:, 0]
        for range_m in ranges_m
    ]
    spectra = np.array([np.fft.rfft(waveform, 10000) for waveform in received])
    for frequency_hz in (50, 130, 400, 800):
        ratios = spectra[:, 5 * frequency_hz] / compute_kraken_pressure(
            site, frequency_hz, 10, 25, ranges_m
        )
        assert np.median(np.abs(20 * np.log10(np.abs(ratios)))) < 0.3


def test_impulse_has_the_expected_travel_time_and_delay_spread():
    received = Waveguide(SAND_SITE).propagate_sound(
        np.eye(1, 400)[0], 4000, (3000, 0, -10), SENSOR_M
    )[:, 0]
    cumulative_energy = np.cumsum(received**2) / np.sum(received**2)
    first_s, last_s = np.searchsorted(cumulative_energy, [0.01, 0.99]) / 4000
    assert first_s == pytest.approx(2, abs=0.005)
    assert 2.05 < last_s < 3000 * 1700 / 1500**2


def test_slow_source_matches_stationary_source():
    """The stationary solution is the reference; other tests compare it with KRAKEN."""
    sound = np.random.default_rng(0).standard_normal(4000)
    stationary, moving = (
        Waveguide(SAND_SITE).propagate_sound(sound, 2000, path_m, SENSOR_M)[:7000]
        for path_m in ((2000, 0, -10), [(2000, 0, -10), (2000, 0.5, -10)])
    )
    assert np.linalg.norm(moving - stationary) < 0.15 * np.linalg.norm(stationary)
    # Control: the same displacement along the range axis exceeds the tolerance.
    radial_path_m = [(2000, 0, -10), (2000.5, 0, -10)]
    radial = Waveguide(SAND_SITE).propagate_sound(sound, 2000, radial_path_m, SENSOR_M)[:7000]
    assert np.linalg.norm(radial - stationary) > 0.3 * np.linalg.norm(stationary)


def test_approaching_tone_is_doppler_shifted():
    tone = np.sin(2 * np.pi * 400 * np.arange(8000) / 2000)
    received = Waveguide(SAND_SITE).propagate_sound(
        tone, 2000, [(2000, 0, -10), (1960, 0, -10)], SENSOR_M
    )
    peak_hz = np.abs(np.fft.rfft(received[:, 0], 40000)).argmax() / 20
    assert peak_hz == pytest.approx(400 / (1 - 10 / 1500), abs=0.25)


def test_ship_noise_is_modulated_at_shaft_and_blade_rates():
    ship = Source(sound="ship", shaft_hz=2.5, blades=5)
    sound = ship.synthesize_signal(20, 4000, np.random.default_rng(0))
    high_passed = signal.sosfilt(signal.butter(4, 0.5, "high", output="sos"), sound)
    frequencies_hz, power = signal.periodogram(high_passed**2, 4000)
    assert frequencies_hz[power.argmax()] == 12.5
    assert power[frequencies_hz == 2.5] > 10 * np.median(power[frequencies_hz < 30])


def test_simulate_writes_recordings_range_labels_and_water_config(run_cli, tmp_path):
    (tmp_path / "sea.yaml").write_text(SCENE_YAML)
    assert run_cli("simulate", tmp_path / "sea.yaml", "-o", tmp_path / "out").code == 0
    rows = read_table(tmp_path / "out" / "labels.csv", ("file", "range_m")).rows
    assert len({row.get_number("range_m") for row in rows}) == 3
    for row in rows:
        assert read_audio(row.get_path())[0].std() == pytest.approx(10 ** (-30 / 20), rel=0.05)
    assert "kind: water" in (tmp_path / "out" / "config.yaml").read_text()


@pytest.mark.parametrize(
    ("old_text", "new_text", "expected_message"),
    [
        ("-50]", "0]", "a sensor is at z = 0 m"),
        ("z_m: -10", "z_m: 10", "a source is at z = 10 m"),
        ("[98, 102]", "40", "between -40 and 0"),
        ("1500]}", "1500], bottom_speed_mps: 1400}", "raise waveguide.bottom_speed_mps"),
        ("rate: 2000", "rate: 384000", "lower sample_rate"),
        ("sound: ship", "sound: horn, blades: 4", "blades needs the sound 'ship'"),
        ("takes: 3", "room: {size_m: [5, 5, 3], rt60_s: 0.3}", "a room or a waveguide"),
    ],
)
def test_invalid_scene_error_names_the_problem(
    run_cli, tmp_path, old_text, new_text, expected_message
):
    (tmp_path / "sea.yaml").write_text(SCENE_YAML.replace(old_text, new_text))
    result = run_cli("simulate", tmp_path / "sea.yaml", "-o", tmp_path / "out")
    assert result.code == 2
    assert expected_message in " ".join(result.err.split())
