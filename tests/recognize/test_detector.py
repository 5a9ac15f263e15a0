import tracemalloc
from itertools import cycle, groupby

import msgspec
import numpy as np
import pytest

from rtacoustic import Config, InputError, Pipeline
from rtacoustic.config.events import EventSettings
from rtacoustic.config.models import ModelUse
from rtacoustic.features.frame_context import (
    STEPS_PER_DB,
    FrameLayout,
    SnrSpectrogram,
    pool_context,
)
from rtacoustic.recognize.detector import Detector
from rtacoustic.recognize.detector_decoding import CallClass, CallDecoder
from tools.accuracy.detector import Sweep, render_recording

RATE_HZ = 8000
# Frames of 20 ms every 10 ms, so that frame i stands for 10 i + 5 to 10 i + 15 ms.
LAYOUT = FrameLayout(RATE_HZ, 160, 80, tuple(range(0, 4001, 500)), (-2, 0, 1, 3), 400, 30)


@pytest.fixture(scope="module")
def scene(call_set):
    return render_recording(call_set._replace(file_s=8), np.random.default_rng(7))


def create_pipeline(model_path, channel_count=1, channel=None, **settings):
    config = Config(detect=ModelUse(model_path, channel), event=EventSettings(**settings))
    return Pipeline(config, RATE_HZ, channel_count, topics=["event"])


def find_events(model_path, samples, block_lengths=(4096,), **settings):
    pipeline = create_pipeline(model_path, samples.shape[1], **settings)
    messages, start = [], 0
    for block_length in cycle(block_lengths):
        if start >= len(samples):
            break
        messages += pipeline.process(samples[start : start + block_length])
        start += block_length
    events = [event for event in messages + pipeline.flush() if event.phase == "end"]
    return sorted((event.start_s, event.end_s, event.label, event.confidence) for event in events)


def assert_events_match(events, calls, tolerance_s=0.06):
    assert [event[2] for event in events] == [call[2] for call in calls]
    np.testing.assert_allclose([e[:2] for e in events], [c[:2] for c in calls], atol=tolerance_s)


def test_each_call_gives_one_event_for_any_block_length_and_gain(small_detector, scene):
    samples, calls = scene
    events = find_events(small_detector, samples)
    assert_events_match(events, calls)
    assert find_events(small_detector, samples, (1, 977, 33, 20_000)) == events
    for gain in (1e-3, 20):
        assert_events_match(find_events(small_detector, gain * samples), events, tolerance_s=0.011)


def test_calls_at_the_first_and_last_sample_are_found(small_detector, scene):
    samples, calls = scene
    start_s, end_s = calls[1][0], calls[4][1]
    events = find_events(small_detector, samples[int(start_s * RATE_HZ) : int(end_s * RATE_HZ)])
    assert_events_match(events, [(a - start_s, b - start_s, label) for a, b, label in calls[1:5]])


def test_calls_are_found_on_any_channel_unless_one_is_selected(small_detector, scene):
    samples, calls = scene
    noise = np.random.default_rng(0).normal(0, 0.1, samples.shape)
    channels = np.hstack([noise, np.zeros_like(samples), samples])
    assert_events_match(find_events(small_detector, channels), calls)
    assert find_events(small_detector, channels, channel=1) == []


def test_digital_silence_gives_no_event_and_keeps_the_noise_floor(small_detector, scene):
    samples, calls = scene
    silence = np.zeros((12 * RATE_HZ, 1))
    events = find_events(small_detector, np.vstack([silence, samples, silence, samples]))
    expected = [(a + delay_s, b + delay_s, label) for delay_s in (12, 32) for a, b, label in calls]
    assert_events_match(events, expected)


def test_unheard_sounds_give_no_event(small_detector, call_set):
    sweeps = (
        Sweep("tone", 0.3, 2500, 2500),
        Sweep("hum", 1.0, 120, 120),
        Sweep("x", 0.2, 3500, 2000),
    )
    samples, _ = render_recording(call_set._replace(sweeps=sweeps), np.random.default_rng(0))
    samples[20_000:22_000] *= 10
    assert find_events(small_detector, samples) == []


def test_events_start_and_end_within_the_latency_bound(small_detector, scene):
    samples, calls = scene
    pipeline, delays_s = create_pipeline(small_detector), {"start": [], "end": []}
    for start in range(0, len(samples), 80):
        for event in pipeline.process(samples[start : start + 80]):
            time_s = event.start_s if event.phase == "start" else event.end_s
            if event.start_s > 1:  # after the noise floor's warm-up
                delays_s[event.phase].append((start + 80) / RATE_HZ - time_s)
    assert len(delays_s["start"]) >= len(calls) - 2
    assert np.median(delays_s["start"]) < 0.5
    assert max(delays_s["start"] + delays_s["end"]) < Detector.load(small_detector).max_latency_s


def test_user_settings_replace_the_trained_thresholds(small_detector, scene):
    samples, calls = scene
    falls = [call for call in calls if call[2] != "rise"]
    assert 0 < len(falls) < len(calls)
    assert_events_match(find_events(small_detector, samples, min_confidence={"rise": 1.0}), falls)
    assert find_events(small_detector, samples, min_duration_s=1.0) == []
    runs = [list(run) for _, run in groupby(calls, key=lambda call: call[2])]
    assert len(runs) < len(calls)
    merged_calls = [(run[0][0], run[-1][1], run[0][2]) for run in runs]
    assert_events_match(find_events(small_detector, samples, max_gap_s=6.0), merged_calls)


def test_memory_does_not_grow(small_detector, scene):
    pipeline, sizes = create_pipeline(small_detector), []
    pipeline.process(scene[0])
    tracemalloc.start()
    for _ in range(6):
        pipeline.process(scene[0])
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[-1] - sizes[2] < 50_000


def test_a_model_whose_network_does_not_fit_is_refused(small_detector, tmp_path):
    detector = Detector.load(small_detector)
    path = tmp_path / "damaged.safetensors"
    Detector(LAYOUT, detector.network, detector.classes, 0.5, np.zeros(0)).save(path)
    with pytest.raises(InputError, match="does not match its features"):
        Detector.load(path)


def test_snr_follows_a_step_in_the_noise():
    samples = np.random.default_rng(0).standard_normal((1, 12 * RATE_HZ)).astype(np.float32)
    samples[:, 5 * RATE_HZ :] *= 10
    snr_db = SnrSpectrogram(LAYOUT, 1).process_samples(samples) / STEPS_PER_DB
    assert snr_db[:490].mean() < 1.5
    assert snr_db[505:600].mean() == pytest.approx(20, abs=1.5)
    assert snr_db[920:].mean() < 1.5


def test_pools_average_their_frames_and_count_missing_ones_as_zero():
    snr = (STEPS_PER_DB * np.array([[2], [4], [6], [8]])).astype(np.uint8)
    pooled_db = pool_context(snr, np.array([0, 2]), np.array(LAYOUT.context_edges))
    np.testing.assert_allclose(pooled_db[..., 0], [[0, 2, 5], [3, 6, 4]], rtol=1e-6)


@pytest.mark.parametrize("block_length", [1, 7, 100])
@pytest.mark.parametrize(
    ("settings", "expected_spans_s"),
    [
        ({}, [(0.095, 0.215), (0.235, 0.355), (0.595, 0.635)]),
        ({"max_dropout_s": 0.04}, [(0.095, 0.355), (0.595, 0.635)]),
        ({"max_gap_s": 0.03}, [(0.095, 0.355), (0.595, 0.635)]),
        ({"max_gap_s": 0.3}, [(0.095, 0.635)]),  # the unconfirmed run at 0.8 s does not extend it
        ({"min_duration_s": 0.05}, [(0.095, 0.215), (0.235, 0.355)]),
        (
            {"min_confidence": 0.55},
            [(0.095, 0.215), (0.235, 0.355), (0.595, 0.635), (0.795, 0.915)],
        ),
    ],
)
def test_decoder_applies_margin_gap_duration_and_confidence(
    settings, expected_spans_s, block_length
):
    scores = np.zeros(100)
    scores[10:20] = scores[24:34] = scores[60:62] = 0.9
    scores[80:90] = 0.6
    entry = CallClass(
        "call", 0.8, min_duration_s=0, max_dropout_s=0, margin_s=0.01, smoothing_s=0.03
    )
    settings = dict(settings)
    max_gap_s = settings.pop("max_gap_s", 0.0)
    decoder = CallDecoder(LAYOUT, [msgspec.structs.replace(entry, **settings)], 0.5, max_gap_s)
    posteriors = np.column_stack([1 - scores, scores])
    calls = [
        call
        for start in range(0, 100, block_length)
        for call in decoder.process_posteriors(
            posteriors[start : start + block_length], is_last=start + block_length >= 100
        )
    ]
    np.testing.assert_allclose([(c.onset_s, c.offset_s) for c in calls], expected_spans_s)
