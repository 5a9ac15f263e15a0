"""The click detector through the pipeline and the command line, on simulated scenes."""

import json
import math

import numpy as np
import pytest
import soundfile
from msgspec import structs

from rtacoustic import Config, InputError, Pipeline
from rtacoustic.array.angles import wrap_angle_deg
from rtacoustic.capture.replay import ReplaySource
from rtacoustic.config.acoustics import Calibration
from rtacoustic.config.click import ClickSettings
from rtacoustic.messages.codec import encode_multipart
from rtacoustic.messages.stream import Stream
from tests.daemon.test_replay import replay_and_subscribe
from tools.accuracy.clicks import (
    DOLPHIN,
    NOISE_RMS,
    PORPOISE,
    TETRAHEDRON_M,
    Animal,
    Scene,
    match_clicks,
)


def add_train(scene, animal, start_s, end_s, interval_s=0.05, jitter=0.05):
    times_s = scene.draw_times_s(start_s, end_s, interval_s, jitter)
    scene.add_clicks(animal, times_s)
    return times_s


def add_tone(scene, frequency_hz, amplitude, start_s, end_s):
    indices = np.arange(round(start_s * scene.rate_hz), round(end_s * scene.rate_hz))
    phases = 2 * np.pi * frequency_hz * indices / scene.rate_hz
    scene.samples[indices, 0] += amplitude * np.sin(phases)


@pytest.mark.parametrize("rate_hz", [384_000, 500_000])
@pytest.mark.parametrize("animal", [PORPOISE, DOLPHIN])
def test_train_is_one_event_and_its_clicks_are_measured(animal, rate_hz):
    scene = Scene(11, 2, rate_hz)
    times_s = add_train(scene, animal, 0.3, 1.9)
    clicks, (event,) = scene.analyse()
    assert len(match_clicks(clicks, times_s)) == len(clicks) == len(times_s)
    assert {click.train for click in clicks} == {1}
    assert clicks[0].interval_s is None
    np.testing.assert_allclose([c.interval_s for c in clicks[1:]], np.diff(times_s), atol=1e-4)
    assert np.median([c.peak_hz for c in clicks]) == pytest.approx(animal.peak_hz, rel=0.03)
    assert (event.label, event.start_s, event.end_s) == (
        ("click_train", clicks[0].start_s, clicks[-1].end_s)
    )
    assert event.low_hz < animal.peak_hz < event.high_hz


def test_levels_and_bandwidth_match_the_gabor_formulas_with_calibration(tmp_path):
    (tmp_path / "response.csv").write_text(
        "frequency_hz,sensitivity_db\n250,-170\n50000,-170\n90000,-176\n190000,-176\n"
    )
    scene = Scene(12, 1)
    scene.samples[:] = 0  # digital silence must give no other click
    times_s = add_train(scene, PORPOISE._replace(snr_db=40), 0.3, 0.9)
    calibration = Calibration(response=tmp_path / "response.csv")
    config = structs.replace(scene.build_config(), calibration=calibration)
    clicks, (event,) = scene.analyse(config=config)
    assert len(clicks) == len(times_s)
    sigma_s = PORPOISE.duration_s / (2 * math.sqrt(math.log(10)))
    for click in clicks:
        assert click.peak_to_peak_db == pytest.approx(20 * math.log10(0.2) + 176, abs=0.3)
        assert click.bandwidth_hz == pytest.approx(math.log(2) ** 0.5 / math.pi / sigma_s, rel=0.1)
        assert click.end_s - click.start_s == pytest.approx(PORPOISE.duration_s, abs=6e-6)
    exposure = len(times_s) * 0.1**2 / 2 * sigma_s * math.sqrt(math.pi)
    assert event.sel_db == pytest.approx(10 * math.log10(exposure) + 176, abs=0.2)


@pytest.mark.parametrize(
    ("positions_m", "animals"),
    [
        (None, (PORPOISE._replace(snr_db=26), DOLPHIN._replace(snr_db=26))),
        (TETRAHEDRON_M, (PORPOISE._replace(azimuth_deg=40), PORPOISE._replace(azimuth_deg=200))),
        (TETRAHEDRON_M[:2], (Animal(70e3, 22e-6, 26, 50), Animal(70e3, 22e-6, 26, 110))),
    ],
)
def test_interleaved_animals_get_their_own_trains_and_bearings(positions_m, animals):
    scene = Scene(13, 1.6, positions_m=positions_m)
    trains_s = [np.arange(start_s, 1.5, 0.06) for start_s in (0.3, 0.33)]
    for animal, times_s in zip(animals, trains_s, strict=True):
        scene.add_clicks(animal, times_s)
    clicks, _ = scene.analyse(["click"])
    for train, (animal, times_s) in enumerate(zip(animals, trains_s, strict=True), 1):
        found = match_clicks(clicks, times_s)
        assert [click.train for click in found] == [train] * len(times_s)
        if positions_m:
            assert max(abs(wrap_angle_deg(c.azimuth_deg - animal.azimuth_deg)) for c in found) < 3


def test_approach_and_buzz_are_one_train_and_a_pause_starts_another():
    scene, animal = Scene(14, 3.5), PORPOISE._replace(snr_db=45)
    last_s = add_train(scene, animal, 0.3, 1.2)[-1]
    add_train(scene, animal._replace(snr_db=30), last_s + 0.02, 1.6, 0.003)
    add_train(scene, animal, 2.6, 3.4, jitter=0.15)
    clicks, events = scene.analyse()
    assert [round(event.start_s, 2) for event in events] == [0.3, 2.6]
    assert np.mean([click.train is not None for click in clicks]) > 0.98


def test_surface_echoes_are_neither_a_train_nor_part_of_one():
    scene = Scene(15, 2)
    times_s = add_train(scene, DOLPHIN._replace(snr_db=50), 0.3, 1.9)
    scene.add_clicks(DOLPHIN._replace(snr_db=44), times_s + 0.004)
    clicks, events = scene.analyse()
    in_train = [click for click in clicks if click.train]
    assert len(events) == 1
    assert len(match_clicks(in_train, times_s)) == len(in_train) == len(times_s)


def test_loud_clicks_raise_no_level_event_but_a_whistle_among_them_does():
    scene = Scene(16, 4)
    add_train(scene, Animal(40e3, 15e-6, 55), 1.2, 3.8)
    add_tone(scene, 3000, 0.05, 0, 4)
    add_tone(scene, 12_000, 0.01, 2.0, 2.5)
    events = [event for event in scene.analyse()[1] if event.start_s > 0.1]
    assert sorted(event.label or "" for event in events) == ["", "click_train"]
    (whistle,) = (event for event in events if event.label is None)
    assert (whistle.start_s, whistle.end_s) == pytest.approx((2.0, 2.5), abs=0.05)
    assert len({event.id for event in events}) == 2


@pytest.mark.parametrize("animal", [PORPOISE, DOLPHIN])
def test_train_on_an_array_is_one_event_with_its_direction(animal):
    scene = Scene(24, 2.5, positions_m=TETRAHEDRON_M)
    add_train(scene, animal._replace(snr_db=50, azimuth_deg=70), 1.2, 2.4)
    (event,) = scene.analyse()[1]
    assert (event.azimuth_deg, event.elevation_deg) == pytest.approx((70, 0), abs=1)


def test_reverberant_clicks_raise_no_level_event():
    scene, lags = Scene(25, 3), np.arange(12_000)
    for time_s in add_train(scene, DOLPHIN._replace(snr_db=50), 1.2, 2.8):
        tail = 12 * NOISE_RMS * np.exp(-lags / 1500) * scene.rng.standard_normal(len(lags))
        scene.samples[round(time_s * scene.rate_hz) + lags, 0] += tail
    assert [event.label for event in scene.analyse()[1]] == ["click_train"]


def test_pings_noise_bursts_and_offsets_are_not_clicks():
    scene = Scene(17, 2)
    scene.samples += 0.3
    add_tone(scene, 50_000, 0.2, 0.4, 0.41)
    add_tone(scene, 1000, 0.3, 0, 2)
    scene.samples[400_000:440_000] += 50 * NOISE_RMS * scene.rng.standard_normal((40_000, 1))
    assert scene.analyse(["click"])[0] == []


def test_shrimp_are_rate_limited_and_raise_no_event_but_hide_no_porpoise():
    scene = Scene(18, 6)
    scene.add_snaps(150)
    times_s = add_train(scene, PORPOISE._replace(snr_db=30), 3, 5.5)
    clicks, (event,) = scene.analyse()
    assert event.start_s == pytest.approx(3, abs=0.11)
    assert len(match_clicks([c for c in clicks if c.train], times_s)) > 0.85 * len(times_s)
    assert sum(click.train is None for click in clicks) <= 100 + 5 * 6
    assert sum(click.skipped_count for click in clicks) > 300


def test_output_is_independent_of_block_lengths_and_subscriptions():
    scene = Scene(19, 2.5)
    scene.add_snaps(30)
    add_train(scene, PORPOISE, 0.3, 2.49)
    add_tone(scene, 9000, 0.05, 1.2, 1.6)
    pipeline = Pipeline(scene.build_config(), scene.rate_hz, 1, topics=["click", "event"])

    def run_pipeline(block_length):
        pipeline.restart(Stream("sea", "one"))
        blocks = np.split(scene.samples, range(block_length, len(scene.samples), block_length))
        messages = [m for block in blocks for m in pipeline.process(block)] + pipeline.flush()
        return sorted(map(encode_multipart, messages), key=lambda parts: parts[0])

    expected = run_pipeline(10**7)
    assert sum(parts[0] == b"event" for parts in expected) == 4
    pipeline.warm_up()
    assert run_pipeline(997) == run_pipeline(50_001) == expected
    pipeline.requested_topics = ["event"]
    assert run_pipeline(4096) == [parts for parts in expected if parts[0] == b"event"]


@pytest.mark.parametrize("sample_count", [1, 50, 3000, 28_600, 49_152])
def test_short_segments_between_gaps_keep_their_clicks(sample_count):
    scene = Scene(20, 0.2)
    times_s = [sample_count / scene.rate_hz - 0.002] * (sample_count > 2000)
    scene.add_clicks(PORPOISE._replace(snr_db=30), times_s)
    pipeline = Pipeline(scene.build_config(), scene.rate_hz, 1, topics=["click", "event"])
    messages = pipeline.process(scene.samples[:sample_count])
    messages += pipeline.process(scene.samples[:sample_count], scene.rate_hz) + pipeline.flush()
    expected_s = [*times_s, *np.add(times_s, 1)]
    assert [message.start_s for message in messages] == pytest.approx(expected_s, abs=1e-4)


def test_long_train_sends_continue_and_ends_after_its_last_click():
    scene = Scene(21, 0.1)
    scene.rate_hz = 16_000
    scene.samples = NOISE_RMS * scene.rng.standard_normal((70 * 16_000, 1), np.float32)
    add_train(scene, Animal(4000, 1e-3, 30), 1, 63, 0.3)
    config = Config(click=ClickSettings((2000, 7000), max_duration_s=0.005))
    events = Pipeline(config, 16_000, 1, topics=["event"]).process(scene.samples)
    assert [(e.id, e.phase) for e in events] == [(1, "start"), (1, "continue"), (1, "end")]


def test_analyze_reports_clicks_on_any_channel_by_default(run_cli, tmp_path):
    scene = Scene(22, 1)
    times_s = add_train(scene, PORPOISE, 0.2, 0.9)
    samples = np.hstack([Scene(23, 1).samples, scene.samples])
    soundfile.write(tmp_path / "sea.wav", samples, scene.rate_hz, "PCM_24")
    (tmp_path / "sea.yaml").write_text("click:\n  band_hz: [20000, 180000]\n")
    result = run_cli("analyze", tmp_path / "sea.wav", "-c", tmp_path / "sea.yaml")
    clicks = [m for m in map(json.loads, result.out.splitlines()) if m["topic"] == "click"]
    assert [(click["channel"], click["train"]) for click in clicks] == [(2, 1)] * len(times_s)


def test_daemon_publishes_the_clicks_and_stores_one_event(run_cli, tmp_path):
    scene = Scene(26, 2)
    times_s = add_train(scene, DOLPHIN._replace(snr_db=40), 0.5, 1.9)
    soundfile.write(tmp_path / "sea.wav", scene.samples, scene.rate_hz, "PCM_24")
    (tmp_path / "sea.yaml").write_text(
        "click: {}\nstore: {directory: store}\npublish: {endpoint: 'tcp://127.0.0.1:*'}\n"
    )
    source = ReplaySource([tmp_path / "sea.wav"], speed=4)
    messages = list(replay_and_subscribe(tmp_path / "sea.yaml", source, ["click"]))
    assert sum(message.topic == "click" for message in messages) == len(times_s)
    assert run_cli("events", tmp_path / "store").out.count("click_train") == 1


@pytest.mark.parametrize(
    ("settings", "expected_error"),
    [
        (None, "needs click.band_hz"),
        (ClickSettings((30e3, 90e3)), "click.band_hz starts at 30000 Hz"),
        (ClickSettings((5e3, 20e3), channel=2), "click.channel is 2"),
    ],
)
def test_unusable_settings_name_their_key(settings, expected_error):
    with pytest.raises(InputError, match=expected_error):
        Pipeline(Config(click=settings), 48_000, 1, topics=["click"])
