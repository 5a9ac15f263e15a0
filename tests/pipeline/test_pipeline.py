from datetime import UTC, datetime, timedelta
from itertools import cycle

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rtacoustic
from rtacoustic import Config, InputError, Pipeline
from rtacoustic.config.geometry import Array, Locate, Region
from rtacoustic.config.models import ModelUse
from rtacoustic.config.station import Input
from rtacoustic.messages.codec import encode_multipart
from rtacoustic.messages.stream import Stream
from rtacoustic.pipeline.catalog import get_available_topics
from rtacoustic.simulate.propagation import FreeField
from rtacoustic.simulate.sounds import synthesize_sound

RATE_HZ = 24000  # differs from the classifier's rate, so that a resampler runs too
SQUARE_POSITIONS_M = ((0, 0, 0), (0.4, 0, 0), (0.4, 0.4, 0), (0, 0.4, 0.3))


@pytest.fixture(scope="module")
def config(small_classifier):
    return Config(
        array=Array(positions_m=SQUARE_POSITIONS_M),
        locate=Locate(region_m=Region(x=(-1, 1.5), y=(-1, 1.5), z=-1), max_sources=2),
        classify=ModelUse(model=small_classifier),
    )


@pytest.fixture(scope="module")
def pipeline(config):
    return Pipeline(config, RATE_HZ, 4, topics=get_available_topics(config, include_private=True))


@pytest.fixture(scope="module")
def scene_samples():
    """A horn, a pause and speech, with a run of NaN in one channel."""
    sources = [
        (synthesize_sound("horn", 1.5, RATE_HZ, 50), (1, 0.2, -1)),
        (synthesize_sound("speech", 2, RATE_HZ, 51), (-0.5, 1, -1)),
    ]
    horn, speech = (
        FreeField(343).propagate_sound(
            0.1 * s, RATE_HZ, np.array(position_m), np.array(SQUARE_POSITIONS_M)
        )
        for s, position_m in sources
    )
    pause = np.zeros((RATE_HZ, 4))
    samples = np.vstack([pause, horn, pause, speech])
    samples += 1e-3 * np.random.default_rng(0).standard_normal(samples.shape)
    samples[110_000:110_050, 0] = np.nan
    return samples.astype(np.float32)


def encode_by_topic(messages):
    """Encode `messages` as published, grouped by topic: order is defined only within a topic."""
    return sorted(map(encode_multipart, messages), key=lambda parts: parts[0])


def run_pipeline(pipeline, samples, block_lengths):
    pipeline.restart(Stream("lab", "one"))
    messages, start = [], 0
    for block_length in cycle(block_lengths):
        if start >= len(samples):
            return messages + pipeline.flush()
        messages += pipeline.process(samples[start : start + block_length])
        start += block_length


@pytest.fixture(scope="module")
def reference_messages(pipeline, scene_samples):
    return run_pipeline(pipeline, scene_samples, [len(scene_samples)])


def test_every_topic_is_produced_with_sequence_numbers_from_zero(pipeline, reference_messages):
    assert {message.topic for message in reference_messages} == pipeline.topics
    for topic in pipeline.topics:
        sequence_numbers = [message.seq for message in reference_messages if message.topic == topic]
        assert sequence_numbers == list(range(len(sequence_numbers)))


@settings(max_examples=15)
@given(
    block_lengths=st.lists(st.sampled_from([0, 1, 255, 256]) | st.integers(1, 40000), max_size=5)
)
def test_output_is_independent_of_block_length(
    pipeline, scene_samples, reference_messages, block_lengths
):
    assert encode_by_topic(
        run_pipeline(pipeline, scene_samples, [*block_lengths, 700])
    ) == encode_by_topic(reference_messages)


def test_topic_output_is_independent_of_other_topics(
    config, pipeline, scene_samples, reference_messages
):
    for topic in pipeline.topics:
        single_topic_messages = run_pipeline(
            Pipeline(config, RATE_HZ, 4, topics=[topic]), scene_samples, [5000]
        )
        assert encode_by_topic(single_topic_messages) == encode_by_topic(
            m for m in reference_messages if m.topic == topic
        ), topic


def test_output_is_independent_of_subscription_time(config, scene_samples, reference_messages):
    topics = get_available_topics(config, include_private=True)
    pipeline = Pipeline(config, RATE_HZ, 4, topics=topics, stream=Stream("lab", "one"))
    pipeline.warm_up()
    pipeline.requested_topics = []
    assert pipeline.process(scene_samples[:50_000]) == []
    pipeline.requested_topics = pipeline.topics
    received = pipeline.process(scene_samples[50_000:]) + pipeline.flush()
    pipeline.restart()
    skipped_topics = [message.topic for message in pipeline.process(scene_samples[:50_000])]
    for topic in pipeline.topics:
        actual, expected = (
            [
                encode_multipart(msgspec.structs.replace(m, seq=0))
                for m in messages
                if m.topic == topic
            ]
            for messages in (received, reference_messages)
        )
        assert actual == expected[skipped_topics.count(topic) :], topic


def test_features_topic_equals_mfcc_and_spectral_features(scene_samples, reference_messages):
    values = np.concatenate(
        [message.values for message in reference_messages if message.topic == "features"]
    )
    finite_samples = np.nan_to_num(scene_samples)
    np.testing.assert_array_equal(values[:, :, :20], rtacoustic.mfcc(finite_samples, RATE_HZ))
    np.testing.assert_array_equal(
        values[:, :, 20:], rtacoustic.spectral_features(finite_samples, RATE_HZ)
    )


def test_gap_splits_windows_and_preserves_timestamps(pipeline, scene_samples):
    start_time = datetime(2027, 1, 3, 12, tzinfo=UTC)
    pipeline.restart()
    before_gap = pipeline.process(scene_samples[: 2 * RATE_HZ], first_sample=0, time=start_time)
    after_gap = (
        pipeline.process(scene_samples[2 * RATE_HZ :], first_sample=10 * RATE_HZ) + pipeline.flush()
    )
    for message in before_gap + after_gap:
        assert message.end_s <= 2.0001 or message.start_s >= 10
        assert message.time == start_time + timedelta(seconds=message.start_s)
    assert {m.topic for m in after_gap if m.start_s >= 10} >= {"bearing", "class", "features"}
    with pytest.raises(InputError, match="precedes the stream position"):
        pipeline.process(scene_samples, first_sample=0)


def test_stream_shorter_than_window_is_classified(pipeline, scene_samples):
    messages = run_pipeline(pipeline, scene_samples[30_000:36_000], [6000])
    assert [message.label for message in messages if message.topic == "class"] == ["horn"]


def test_short_sound_is_classified_at_any_window_alignment(config):
    pipeline = Pipeline(Config(classify=config.classify), 16000, 1, topics=["class"])
    samples = np.pad(0.1 * synthesize_sound("horn", 0.8, 16000, 99), 24000)
    samples += 3e-4 * np.random.default_rng(0).standard_normal(len(samples))
    for offset in range(0, 8000, 1000):
        labels = {
            message.label for message in run_pipeline(pipeline, samples[offset:], [len(samples)])
        }
        assert labels == {"horn", "unknown"}


def test_first_message_is_produced_at_next_output_sample(config, scene_samples):
    pipeline = Pipeline(config, RATE_HZ, 4, topics=["bearing"])
    output_sample = pipeline.next_output_sample
    assert pipeline.process(scene_samples[30_000 : 30_000 + output_sample - 1]) == []
    assert (
        pipeline.process(scene_samples[30_000 + output_sample - 1 : 30_000 + output_sample])[
            0
        ].end_s
        == output_sample / RATE_HZ
    )


@pytest.mark.parametrize("channels", [1, 32])
def test_channels_are_selected_in_configured_order(channels):
    samples = np.random.default_rng(0).standard_normal((4000, channels))
    selected_channels = tuple(range(channels, 0, -2))
    pipeline = Pipeline(
        Config(input=Input(channels=selected_channels)), 16000, channels, topics=["features"]
    )
    first_values = pipeline.process(samples)[0].values
    np.testing.assert_array_equal(
        first_values[..., :20], rtacoustic.mfcc(samples[:, ::-2], 16000)[:8]
    )


@pytest.mark.parametrize(
    ("invalid_call", "error_pattern"),
    [
        (lambda: Pipeline(Config(input=Input(channels=(2, 5))), 16000, 4), "4 channels.*channel 5"),
        (
            lambda: Pipeline(Config(array=Array(positions_m=SQUARE_POSITIONS_M)), 16000, 6),
            "input.channels",
        ),
        (lambda: Pipeline(Config(), 16, 1), "sample rate is 16 Hz"),
        (lambda: Pipeline(Config(), 16000, 2, topics=["bearing"]), "array.positions_m"),
        (lambda: Pipeline(Config(), 16000, 2, topics=["class"]), "classify.model"),
        (lambda: Pipeline(Config(), 16000, 2).process(np.zeros((2, 99))), r"\(samples, 2\)"),
    ],
)
def test_invalid_arguments_raise_descriptive_input_error(invalid_call, error_pattern):
    with pytest.raises(InputError, match=error_pattern):
        invalid_call()
