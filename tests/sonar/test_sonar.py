import numpy as np
import pytest
from scipy import signal

from rtacoustic import Config, InputError, Pipeline, load_config
from rtacoustic.config.acoustics import Medium, Sonar
from rtacoustic.files.audio import read_audio
from rtacoustic.messages.codec import encode_multipart
from rtacoustic.messages.stream import Stream

WATER_CONFIG = Config(medium=Medium(kind="water"))


def run_pipeline(samples, rate_hz, topic="sonar", config=WATER_CONFIG):
    pipeline = Pipeline(config, rate_hz, samples.reshape(len(samples), -1).shape[1], topics=[topic])
    return pipeline.process(0.01 * samples) + pipeline.flush()


def make_white_noise(sample_count, seed=0):
    return np.random.default_rng(seed).standard_normal(sample_count)


def simulate_propeller(rate_hz, shaft_hz, depths, duration_s=16, band=(0.1, 0.6)):
    """Return band noise modulated by `depths[k]` at shaft harmonic k, at 0 dB SNR."""
    shaft_phase = 2 * np.pi * shaft_hz * np.arange(duration_s * rate_hz) / rate_hz
    samples = signal.sosfilt(
        signal.butter(4, band, "band", output="sos"), make_white_noise(len(shaft_phase), 1)
    )
    samples *= 1 + sum(depth * np.cos(k * shaft_phase + k) for k, depth in depths.items())
    return samples / samples.std() + make_white_noise(len(shaft_phase))


@pytest.mark.parametrize(
    ("rate_hz", "shaft_hz", "blade_count", "depths"),
    [
        (2000, 2.0, 4, {1: 0.25, 4: 0.5}),
        (8000, 1.37, 7, {1: 0.15, 7: 0.4}),
        (8000, 3.1, 5, {1: 0.4, 5: 0.3}),
        (11025, 21.7, 3, {1: 0.2, 2: 0.15, 3: 0.4, 4: 0.1, 6: 0.2}),
        (16000, 5.5, 6, {1: 0.15, 2: 0.1, 3: 0.1, 6: 0.4, 12: 0.15}),
        (48000, 12.0, 2, {1: 0.15, 2: 0.4}),
    ],
)
def test_demon_recovers_shaft_rate_and_blade_count_at_0_db_snr(
    rate_hz, shaft_hz, blade_count, depths
):
    reports = run_pipeline(simulate_propeller(rate_hz, shaft_hz, depths), rate_hz)
    assert [report.end_s for report in reports] == list(range(4, 17, 2))
    assert reports[-1].shaft_hz
    for report in (report for report in reports if report.shaft_hz):
        assert (report.shaft_hz, report.blades) == (
            pytest.approx(shaft_hz, rel=0.02),
            blade_count,
        )


def test_blade_rate_alone_reports_modulation_without_shaft_rate():
    last_report = run_pipeline(simulate_propeller(8000, 2.5, {4: 0.5, 8: 0.2}), 8000)[-1]
    assert (last_report.shaft_hz, last_report.blades) == (None, None)
    assert last_report.modulation_hz == pytest.approx(10, rel=0.01)


SAMPLE_COUNT = 40 * 4000
TIMES_S = np.arange(SAMPLE_COUNT) / 4000
APERIODIC_SIGNALS = {
    "white": make_white_noise(SAMPLE_COUNT),
    "brown": np.cumsum(make_white_noise(SAMPLE_COUNT)) / 100,
    "band": signal.sosfilt(
        signal.cheby1(10, 1, (0.1, 0.3), "band", output="sos"), make_white_noise(SAMPLE_COUNT)
    ),
    "snaps": np.random.default_rng(0).standard_t(2, SAMPLE_COUNT),
    "burst": make_white_noise(SAMPLE_COUNT) * (1 + 99 * (TIMES_S // 1 == 3)),
    "silence": np.zeros(SAMPLE_COUNT),
}
PERIODIC_SIGNALS = {
    "hum": make_white_noise(SAMPLE_COUNT)
    + sum(np.sin(2 * np.pi * 50 * k * TIMES_S) / k for k in range(1, 20)),
    "tone": np.sin(2 * np.pi * 123.27 * TIMES_S),
    "pings": make_white_noise(SAMPLE_COUNT) * (1 + 20 * (TIMES_S % 0.5 < 0.01)),
}


@pytest.mark.parametrize("name", [*APERIODIC_SIGNALS, *PERIODIC_SIGNALS])
def test_non_propeller_signals_give_no_false_detections(name):
    reports = run_pipeline((APERIODIC_SIGNALS | PERIODIC_SIGNALS)[name], 4000)
    assert {(report.shaft_hz, report.blades) for report in reports} == {(None, None)}
    if name in APERIODIC_SIGNALS:
        assert not any(report.tonals_hz or report.modulation_hz for report in reports)


@pytest.mark.parametrize("rate_hz", [2000, 44100, 384000])
def test_lofar_resolves_weak_tonal_adjacent_to_strong_tonal(rate_hz):
    times_s = np.arange(6 * rate_hz) / rate_hz
    amplitudes = {12.3: 1, 60.0: 100, 68.25: 1, min(0.41 * rate_hz, 37500.2): 1}
    samples = sum(
        amplitude * np.sin(2 * np.pi * hz * times_s) for hz, amplitude in amplitudes.items()
    )
    last_report = run_pipeline(
        0.1 * samples + make_white_noise(len(times_s)) * np.sqrt(rate_hz) / 300, rate_hz
    )[-1]
    assert last_report.tonals_hz == pytest.approx(list(amplitudes), abs=0.1)
    assert np.argmax(last_report.tonals_db) == 1


def test_lofar_rejects_multipath_fringes():
    impulse_response = np.zeros(1000)
    impulse_response[np.random.default_rng(0).integers(1000, size=12)] = make_white_noise(12)
    reports = run_pipeline(
        signal.lfilter(impulse_response, 1, make_white_noise(SAMPLE_COUNT))
        + 0.3 * make_white_noise(SAMPLE_COUNT, 1),
        4000,
    )
    assert np.mean([len(report.tonals_hz) for report in reports]) < 1


def test_spectra_peak_at_tone_and_modulation_frequencies():
    samples = simulate_propeller(8000, 2.5, {4: 0.5}, 8) + np.sin(
        2 * np.pi * 1500 * np.arange(64000) / 8000
    )
    latest = {spectrum.kind: spectrum for spectrum in run_pipeline(samples, 8000, "spectrum")}
    for kind, expected_hz in (("spectrogram", 1500), ("lofar", 1500), ("demon", 10)):
        spectrum = latest[kind]
        assert spectrum.values.shape == spectrum.shape
        assert spectrum.first_hz + spectrum.values[-1].argmax() * spectrum.step_hz == expected_hz


@pytest.mark.parametrize("rate_hz", [2000, 16000, 192000])
def test_air_medium_emits_only_spectrogram_with_correct_psd(rate_hz):
    config = Config(sonar=Sonar(channel=2))
    spectra = run_pipeline(
        make_white_noise(5 * rate_hz)[:, None] * [0.1, 1], rate_hz, "spectrum", config
    )
    assert {spectrum.kind for spectrum in spectra} == {"spectrogram"}
    power = np.mean([10 ** (spectrum.values[:, 2:-1] / 10) for spectrum in spectra])
    assert power == pytest.approx(1e-4 / (rate_hz / 2), rel=0.05)
    with pytest.raises(InputError, match=r"sonar\.channel is 2"):
        run_pipeline(make_white_noise(rate_hz), rate_hz, "spectrum", config)


def test_three_second_input_emits_one_report():
    (report,) = run_pipeline(PERIODIC_SIGNALS["tone"][:12000], 4000)
    assert report.tonals_hz == pytest.approx([123.27], abs=0.1)


def test_output_is_independent_of_block_size_subscriptions_and_previous_stream():
    samples, topics = 0.01 * simulate_propeller(4000, 3, {1: 0.3, 4: 0.5}, 9), ["sonar", "spectrum"]
    reference_pipeline = Pipeline(
        WATER_CONFIG, 4000, 1, topics=topics, stream=Stream("pier", "one")
    )
    expected = reference_pipeline.process(samples) + reference_pipeline.flush()
    blockwise_pipeline = Pipeline(WATER_CONFIG, 4000, 1, topics=topics)
    blockwise_pipeline.process(PERIODIC_SIGNALS["hum"][:30001])
    blockwise_pipeline.restart(Stream("pier", "one"))
    actual = []
    for start in range(0, len(samples), 777):
        blockwise_pipeline.requested_topics = topics if start > 20000 else []
        actual += blockwise_pipeline.process(samples[start : start + 777])
    actual += blockwise_pipeline.flush()
    for message in actual + expected:
        message.seq = 0
    # The last block without a subscription ends at sample 26 * 777.
    expected = [message for message in expected if message.end_s > 26 * 777 / 4000]
    assert {message.topic for message in expected} == set(topics)
    assert list(map(encode_multipart, actual)) == list(map(encode_multipart, expected))


def load_preset(run_cli, name, directory):
    assert run_cli("init", name, "-o", directory / "sea.yaml").code == 0
    return load_config(directory / "sea.yaml")


def test_tanker_recording_blade_rate_matches_welch_envelope_peak(run_cli, data_directory, tmp_path):
    samples, rate_hz = read_audio(data_directory / "deepship2" / "Tanker_35.flac")
    reports = run_pipeline(samples, rate_hz, config=load_preset(run_cli, "hydrophone", tmp_path))[
        2:
    ]
    # Reference: the blade-rate line in the Welch spectrum of the rectified high-pass signal.
    band = signal.sosfilt(signal.butter(4, 1000, "high", fs=rate_hz, output="sos"), samples[:, 0])
    hz, power = signal.welch(np.abs(band), rate_hz, nperseg=8 * rate_hz)
    blade_hz = hz[(power * (hz > 6) * (hz < 15)).argmax()]
    assert reports
    for report in reports:
        assert report.shaft_hz * report.blades == pytest.approx(blade_hz, rel=0.02)


def test_fish_recording_is_localised_below_array(run_cli, data_directory, tmp_path):
    samples, rate_hz = read_audio(data_directory / "hydrophone_xav" / "fish.flac", end_s=2.7)
    pipeline = Pipeline(
        load_preset(run_cli, "hydrophone-array", tmp_path), rate_hz, 6, topics=["fix"]
    )
    fixes = pipeline.process(samples)
    assert len(fixes) >= 3
    # Reference position: a grid search over the cross-correlations of the three pulses.
    positions_m = np.array([(fix.x_m, fix.y_m, fix.z_m) for fix in fixes])
    assert np.median(np.linalg.norm(positions_m - (-0.5, -0.27, -1.24), axis=1)) < 0.3
