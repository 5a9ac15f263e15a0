"""Calibration by channel and frequency, and from a calibrator's tone."""

import json

import numpy as np
import pytest
import soundfile
from scipy import signal

from rtacoustic import Config, InputError, Pipeline
from rtacoustic.batch.jobs import Job
from rtacoustic.batch.plot import _Spectrogram
from rtacoustic.config.acoustics import Calibration, Medium, Sonar
from rtacoustic.config.station import Input
from rtacoustic.levels.calibration import LevelCalibration
from tests.levels.signals import WATER, make_sine, measure_levels

HEADER = "frequency_hz,sensitivity_db\n"


@pytest.fixture
def response_path(tmp_path):
    """-170 dB up to 400 Hz, falling to -180 dB at 4 kHz."""
    path = tmp_path / "response.csv"
    path.write_text("Hydrophone 7\nFrequency (Hz);Sensitivity (dB)\n4000;-180,0\n\n400;-170,0\n")
    return path


@pytest.mark.parametrize(
    ("settings", "full_scales_db"),
    [
        ({}, [170, 170]),
        ({"gain_db": (0, 6)}, [170, 164]),
        ({"sensitivity_db": (-170, -171)}, [170, 171]),
        ({"full_scale_db": (150, 160), "reference_hz": 4000}, [140, 150]),
    ],
)
@pytest.mark.parametrize(("frequency_hz", "correction_db"), [(100, 0), (2000, 6.99), (5000, 10)])
def test_level_follows_response(
    response_path, settings, full_scales_db, frequency_hz, correction_db
):
    samples = np.tile(make_sine(frequency_hz + 1, 16000, 2)[:, None], 2) + 0.3
    level = measure_levels(samples, 16000, response=response_path, **settings)[1]
    expected_db = np.array(full_scales_db) - 20 + correction_db
    assert level.reference == "dB re 1 µPa"
    for levels_db in (level.rms_db, level.sel_db, np.max(level.bands_db, axis=1)):
        assert levels_db == pytest.approx(expected_db, abs=0.03)
    assert level.peak_db == pytest.approx(expected_db + 3.01, abs=0.03)


def test_response_restores_peak_and_weighted_level_of_high_passed_pulse(tmp_path):
    pulse = np.pad(0.3 * np.hanning(160) * np.sin(np.arange(160) / 25.3), (8000, 7840))
    shelf = signal.bilinear([1, 2 * np.pi * 20], [1, 2 * np.pi * 200], 16000)
    frequencies_hz = np.geomspace(1, 8000, 60)
    gains_db = 20 * np.log10(abs(signal.freqz(*shelf, frequencies_hz, fs=16000)[1]))
    path = tmp_path / "microphone.csv"
    np.savetxt(path, np.c_[frequencies_hz, gains_db - 30], "%.4f", ",", header=HEADER, comments="")
    (expected,) = measure_levels(pulse, 16000, medium=Medium(), sensitivity_db=-30)
    (level,) = measure_levels(signal.lfilter(*shelf, pulse), 16000, medium=Medium(), response=path)
    for name in ("peak_db", "rms_db", "laeq_db", "lceq_db", "lafmax_db"):
        assert getattr(level, name) == pytest.approx(getattr(expected, name), abs=0.05), name


def test_silence_is_null_with_response(response_path):
    (level,) = measure_levels(np.full(8000, 0.3), 8000, response=response_path)
    assert level.rms_db == level.kurtosis == [None]


def test_spectrum_event_and_plot_use_their_channel_and_frequency(tmp_path):
    path = tmp_path / "response.csv"
    path.write_text("channel," + HEADER + "1,400,-160\n1,4000,-170\n2,400,-170\n2,4000,-180\n")
    samples = 1e-4 * np.random.default_rng(0).standard_normal((6 * 16000, 2))
    samples[48000:64000] += (make_sine(2000, 16000, 1) * signal.windows.tukey(16000, 0.02))[
        :, None
    ] * [0.1, 1]
    config = Config(medium=WATER, sonar=Sonar(False, 2), calibration=Calibration(response=path))
    pipeline = Pipeline(config, 16000, 2, topics=["spectrum", "event"])
    messages = pipeline.process(samples) + pipeline.flush()
    spectrum = next(m for m in messages if m.topic == "spectrum" and m.start_s > 3.3)
    power = np.sum(10 ** (spectrum.values[0] / 10)) * spectrum.step_hz
    assert 10 * np.log10(power) == pytest.approx(156.99, abs=0.05)
    event = [message for message in messages if message.topic == "event"][-1]
    assert event.channel == 2
    assert (event.sel_db, event.peak_db) == pytest.approx((156.99, 160), abs=0.3)

    part = type("Part", (), {"duration_s": 6})
    spectrogram = _Spectrogram(config, Job([part], 16000, 2, 0))
    spectrogram.add_block(samples.astype(np.float32), 0)
    levels_db = spectrogram.compute_level_db()
    column_db = levels_db[:, round(levels_db.shape[1] * 3.5 / 6)]
    power = np.sum(10 ** (column_db / 10)) * 8000 / (len(column_db) - 1)
    assert 10 * np.log10(power) == pytest.approx(126.99, abs=0.05)
    assert "1 µPa²/Hz" in spectrogram.unit_label


@pytest.mark.parametrize(
    ("table", "settings", "message"),
    [
        (HEADER + "100,-170", {"sensitivity_db": (-170,) * 3}, "3 value.*2 channel"),
        (HEADER, {}, "no rows"),
        (HEADER + "100,0.5", {}, "relative"),
        (HEADER + "100,176", {}, "line 2.*-176"),
        (HEADER + "100,-170\n100,-171", {}, "line 3.*two sensitivities"),
        (HEADER + "100,-170\n200,-17", {}, "ranges from"),
        ("channel," + HEADER + "1,100,-170", {}, "no rows for channel 2"),
        ("frequency_khz,sensitivity_db\n1,-170", {}, "frequency_hz"),
    ],
)
def test_invalid_calibration_is_refused(tmp_path, table, settings, message):
    (path := tmp_path / "response.csv").write_text(table)
    with pytest.raises(InputError, match=message):
        measure_levels(np.zeros((100, 2)), 8000, response=path, **settings)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("air", "sensitivity_db: -170"),
        ("air", "response: response.csv"),
        ("water", "sensitivity_db: [-170, -38]"),
        ("water", "sensitivity_db: 176"),
    ],
)
def test_sensitivity_for_another_medium_is_refused(tmp_path, run_cli, kind, settings):
    (tmp_path / "response.csv").write_text(HEADER + "100,-170")
    path = tmp_path / "site.yaml"
    path.write_text(f"medium: {{kind: {kind}}}\ncalibration: {{{settings}}}")
    result = run_cli("check", "-c", path, "--no-device")
    assert (result.code, "needs medium.kind: water" in result.err) == (2, True)


def test_calibration_stays_with_its_sensor_when_channels_are_reordered(tmp_path):
    (path := tmp_path / "response.csv").write_text("channel," + HEADER + "3,100,-160\n,100,-170")
    calibration = Calibration(gain_db=(1, 2, 3), response=path).reorder_channels([2, 0, 1])
    config = Config(input=Input(channels=(3, 1, 2)), medium=WATER, calibration=calibration)
    assert LevelCalibration(config, 3).offsets_db.tolist() == [157, 169, 168]


def test_check_infers_channel_count_from_calibration(tmp_path, run_cli):
    (path := tmp_path / "site.yaml").write_text(f"calibration: {{full_scale_db: {[120] * 9}}}")
    assert run_cli("check", "-c", path, "--no-device").code == 0


def test_resumption_key_depends_on_response_file(response_path):
    from rtacoustic.batch.analysis import make_task
    from rtacoustic.batch.formats import JsonLines

    config = Config(medium=WATER, calibration=Calibration(response=response_path))
    previous_key = make_task(config, JsonLines(config, ["level"])).cache_key
    response_path.write_text(HEADER + "100,-170")
    assert make_task(config, JsonLines(config, ["level"])).cache_key != previous_key


def write_calibrator_recording(path, rms_values):
    """The calibrator is moved from one sensor to the next, with handling noise and hum."""
    samples = 1e-3 * np.random.default_rng(0).standard_normal((10 * 16000, 2))
    samples += make_sine(120, 16000, 10, rms=0.002)[:, None]
    for channel, rms in enumerate(rms_values):
        start = (1 + 4 * channel) * 16000
        samples[start - 900 : start - 800, channel] = 0.9
        samples[start : start + 48000, channel] += make_sine(1003, 16000, 3, rms)
    soundfile.write(path, np.clip(samples, -1, 1), 16000)


def test_calibrator_output_calibrates_its_own_recording(tmp_path, run_cli):
    write_calibrator_recording(path := tmp_path / "tone.wav", [0.1, 0.05])
    result = run_cli("calibrator", path, "--level-db", "94")
    assert result.out == "calibration:\n  full_scale_db: [114.0, 120.02]\n  reference_hz: 1003\n"
    (config_path := tmp_path / "meter.yaml").write_text(result.out)
    lines = run_cli("analyze", path, "-c", config_path, "--topics", "level").out.splitlines()
    assert json.loads(lines[2])["laeq_db"][0] == pytest.approx(94, abs=0.03)
    assert json.loads(lines[6])["laeq_db"][1] == pytest.approx(94, abs=0.03)


@pytest.mark.parametrize(
    ("rms_values", "message"), [([0.1, 0], "channel 2"), ([0.8, 0.1], "clipped on channel 1")]
)
def test_calibrator_refuses_missing_or_clipped_tone(tmp_path, run_cli, rms_values, message):
    write_calibrator_recording(path := tmp_path / "tone.wav", rms_values)
    result = run_cli("calibrator", path, "--level-db", "94")
    assert (result.code, result.out) == (2, "")
    assert message in result.err
