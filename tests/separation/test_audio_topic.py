"""The `audio` topic against the known source signals of free-field scenes."""

from collections import defaultdict
from itertools import pairwise

import numpy as np
import pytest
from pystoi import stoi
from scipy.signal import butter, sosfilt

from rtacoustic import Config, Pipeline
from rtacoustic.array.angles import spherical_to_cartesian
from rtacoustic.config.acoustics import Medium
from rtacoustic.config.geometry import Array, Locate
from rtacoustic.messages.internal import SteeringTarget
from rtacoustic.separation import separator as separator_module
from rtacoustic.separation.separator import SourceSeparator
from rtacoustic.simulate.noise import add_noise
from rtacoustic.simulate.propagation import FreeField
from rtacoustic.simulate.sounds import synthesize_sound

RATE_HZ = 16000
SENSORS_M = np.array([(-0.032, 0, 0), (0, -0.032, 0), (0.032, 0, 0), (0, 0.032, 0)])
CONFIG = Config(array=Array(SENSORS_M.tolist()), locate=Locate(max_sources=2))


def render_source(
    kind, azimuths_deg, start_s=0, end_s=6, seed=0, sensors_m=SENSORS_M, speed_mps=343
):
    """Return the source as the sensors receive it, 6 s long."""
    sound = synthesize_sound(kind, end_s - start_s, RATE_HZ, seed)
    range_m = 50 * np.ptp(sensors_m)
    path_m = [spherical_to_cartesian(a, range_m) for a in np.atleast_1d(azimuths_deg)]
    image = FreeField(speed_mps).propagate_sound(sound, RATE_HZ, np.squeeze(path_m), sensors_m)
    image = np.pad(0.02 * image / image.std(), ((round(start_s * RATE_HZ), 6 * RATE_HZ), (0, 0)))
    return image[: 6 * RATE_HZ]


def collect_audio(samples, config=CONFIG):
    pipeline = Pipeline(config, RATE_HZ, samples.shape[1], topics=["audio"])
    messages_by_track = defaultdict(list)
    for message in pipeline.process(samples) + pipeline.flush():
        messages_by_track[message.track].append(message)
    return list(messages_by_track.values())


def join_audio(messages, length=6 * RATE_HZ):
    """Return a track's samples on the input's time axis."""
    samples = np.concatenate([message.values for message in messages])
    start = round(messages[0].start_s * RATE_HZ)
    return np.pad(samples, (start, length - start - len(samples)))


def compute_best_snr_db(tracks, expected, start_s=2, end_s=6):
    """Return the best track's SNR, with no allowance for a delay or a gain."""
    interval = slice(round(start_s * RATE_HZ), round(end_s * RATE_HZ))
    errors = [(join_audio(messages) - expected)[interval].var() for messages in tracks]
    return 10 * np.log10(expected[interval].var() / min(errors))


@pytest.mark.parametrize("sweep_deg", [0, 90])
def test_two_talkers_are_separated_and_aligned_with_first_channel(sweep_deg):
    images = [render_source("speech", np.linspace(a, a + sweep_deg, 20), seed=a) for a in (30, 150)]
    tracks = collect_audio(add_noise(sum(images), 30))
    assert len(tracks) == 2
    assert min(compute_best_snr_db(tracks, image[:, 0]) for image in images) > 10


@pytest.mark.parametrize("kinds", [("drone", "noise"), ("drone", "drone")])
def test_stationary_sources_do_not_collapse_into_one_track(kinds):
    images = [render_source(kind, a, seed=a) for kind, a in zip(kinds, (30, 120), strict=True)]
    tracks = collect_audio(add_noise(sum(images), 20))
    # Half of the mixture in each track gives 3 dB, and a collapse under 4 dB.
    assert min(compute_best_snr_db(tracks, image[:, 0]) for image in images) > 4.5


def test_separation_corrects_an_inverted_and_delayed_channel():
    array = Array(SENSORS_M.tolist(), inverted=(3,), channel_delays_s=(0, 0, 3 / RATE_HZ, 0))
    images = [render_source("speech", a, seed=a) for a in (30, 150)]
    samples = add_noise(sum(images), 30)
    samples[:, 2] = -np.roll(samples[:, 2], 3)
    tracks = collect_audio(samples, Config(array=array, locate=Locate(max_sources=2)))
    assert min(compute_best_snr_db(tracks, image[:, 0]) for image in images) > 10


def test_hydrophones_separate_two_sources():
    sensors_m = 10 * SENSORS_M
    config = Config(
        array=Array(sensors_m.tolist()),
        medium=Medium(kind="water", sound_speed_mps=1500),
        locate=Locate(max_sources=2),
    )
    images = [
        render_source("speech", a, seed=a, sensors_m=sensors_m, speed_mps=1500) for a in (30, 150)
    ]
    tracks = collect_audio(add_noise(sum(images), 30), config)
    assert min(compute_best_snr_db(tracks, image[:, 0]) for image in images) > 10


def test_audio_is_contiguous_from_onset_to_end_of_track_or_input():
    images = [render_source("noise", 30, 0.5, 2), render_source("noise", 150, 3, 6, seed=1)]
    length = 6 * RATE_HZ - 100
    tracks = collect_audio(add_noise(sum(images), 30)[:length])
    assert len(tracks) == 2
    for messages, image, onset_s in zip(tracks, images, (0.5, 3), strict=True):
        assert all(first.end_s == second.start_s for first, second in pairwise(messages))
        assert [message.ended for message in messages] == [False] * (len(messages) - 1) + [True]
        assert compute_best_snr_db([messages], image[:, 0], onset_s, onset_s + 0.25) > 10
    assert tracks[0][-1].end_s < 5.6
    assert tracks[1][-1].end_s == length / RATE_HZ


def test_one_talker_in_quiet_stays_intelligible():
    image = render_source("speech", 30)
    samples = add_noise(image, 40)
    (messages,) = collect_audio(samples)
    before, after = (stoi(image[:, 0], x, RATE_HZ) for x in (samples[:, 0], join_audio(messages)))
    assert after >= before


def test_separation_continues_after_channel_dies():
    images = [render_source("speech", a, seed=a) for a in (30, 150)]
    samples = add_noise(sum(images), 30)
    samples[2 * RATE_HZ :, 2] = 0
    tracks = collect_audio(samples)
    assert min(compute_best_snr_db(tracks, image[:, 0], 4) for image in images) > 7


def test_pipeline_produces_no_audio_by_default():
    assert "audio" not in Pipeline(CONFIG, RATE_HZ, 4).topics


def make_target(azimuth_deg):
    return SteeringTarget(tuple(spherical_to_cartesian(azimuth_deg, 1.0)), None, 1.0)


def run_schedule(samples, first_requested_hop=0):
    """Return {hop: blocks} while tracks start, move and end, and channels fail."""
    separator, blocks_by_hop = SourceSeparator(CONFIG, RATE_HZ), {}
    for index in range(len(samples) // separator.hop):
        targets = {1: make_target(30 + index // 20 * 5)} if index >= 10 else {}
        targets |= {2: make_target(150)} if 50 <= index < 100 else {}
        healthy = np.array([index < 120, index < 150, index < 160, index < 170])
        hop_samples = samples[index * separator.hop :][: separator.hop].T
        separator.append_hop(hop_samples, targets, healthy)
        if index >= first_requested_hop:
            blocks_by_hop[index] = separator.separate_hop()
    return blocks_by_hop


def test_changes_of_tracks_and_channels_make_no_click(monkeypatch):
    monkeypatch.setattr(separator_module, "_MAX_RESTART_INTERVAL_S", 1.0)
    phases = 2 * np.pi * 300 * (np.arange(6 * RATE_HZ)[:, None] / RATE_HZ + SENSORS_M[:, 0] / 343)
    blocks = [b for bs in run_schedule(np.sin(phases, dtype=np.float32)).values() for b in bs]
    signal = np.concatenate([block.samples for block in blocks if block.track_id == 1])
    high_band = sosfilt(butter(8, 3000, "highpass", fs=RATE_HZ, output="sos"), signal)
    assert signal.std() > 0.3
    assert np.abs(high_band[2000:]).max() < 1e-3


@pytest.mark.parametrize("first_hop", [10, 11, 42, 43, 50, 51, 75, 100, 120, 121, 171])
def test_audio_is_independent_of_time_of_first_request(monkeypatch, first_hop):
    monkeypatch.setattr(separator_module, "_MAX_RESTART_INTERVAL_S", 1.0)
    samples = np.random.default_rng(0).standard_normal((6 * RATE_HZ, 4), np.float32)
    expected = run_schedule(samples)
    actual = run_schedule(samples, first_hop)
    np.testing.assert_equal(actual, {index: expected[index] for index in actual})


def test_unrequested_audio_is_not_computed_and_its_queue_is_bounded(monkeypatch):
    monkeypatch.setattr(separator_module, "SpatialFilter", None)  # any use raises
    separator, targets = SourceSeparator(CONFIG, RATE_HZ), {1: make_target(30)}
    for _ in range(120 * RATE_HZ // separator.hop):
        separator.append_hop(np.zeros((4, separator.hop), np.float32), targets, np.ones(4, bool))
        assert len(separator._steps) * separator.hop <= 21 * RATE_HZ


@pytest.mark.parametrize("amplitude", [0, 1e-12, 3e4])
@pytest.mark.parametrize("sensor_count", [2, 12])
def test_output_is_finite_at_any_level(amplitude, sensor_count):
    positions_m = [(0.03 * index, 0.01 * (index % 2)) for index in range(sensor_count)]
    separator = SourceSeparator(Config(array=Array(positions_m)), RATE_HZ)
    rng, targets = np.random.default_rng(0), {1: make_target(90), 2: make_target(90)}
    for _ in range(60):
        identical = np.tile(rng.standard_normal(separator.hop, np.float32), (sensor_count, 1))
        separator.append_hop(amplitude * identical, targets, np.ones(sensor_count, bool))
        assert all(
            np.abs(b.samples).max(initial=0) <= 10 * amplitude for b in separator.separate_hop()
        )


def test_distant_sensors_give_each_source_its_nearest_sensor():
    separator = SourceSeparator(Config(array=Array([(0, 0), (100, 0), (0, 100)])), RATE_HZ)
    samples = np.random.default_rng(0).standard_normal((3, separator.hop), np.float32)
    targets = {1: SteeringTarget((1, 0, 0), (90, 5, 0), 0), 2: make_target(100)}
    for _ in range(2):
        separator.append_hop(samples, targets, np.ones(3, bool))
    outputs = [block.samples for block in separator.separate_hop()]
    np.testing.assert_allclose(outputs, samples[1:], atol=1e-5)
