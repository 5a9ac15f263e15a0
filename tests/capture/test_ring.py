import select

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rtacoustic.capture.clock import get_monotonic_s
from rtacoustic.capture.reader import CaptureReader
from rtacoustic.capture.ring import RingBuffer, compile_portaudio_callback
from rtacoustic.capture.wakeup_pipe import WakeupPipe
from rtacoustic.config import Config
from rtacoustic.messages.codec import encode_json_lines
from rtacoustic.messages.stream import Stream
from rtacoustic.pipeline.core import Pipeline


def make_ramp(start, end, channel_count):
    return np.arange(start * channel_count, end * channel_count, dtype=np.float32).reshape(
        -1, channel_count
    )


@given(st.lists(st.integers(0, 1400), min_size=20, max_size=60), st.integers(1, 32))
def test_ring_buffer_round_trips_samples_across_wraparound(block_lengths, channel_count):
    ring = RingBuffer(1000, channel_count, WakeupPipe())
    for block_length in block_lengths * 2:
        start = ring.written_count
        ring.write(make_ramp(start, start + block_length, channel_count), 0)
        np.testing.assert_array_equal(
            ring.read(start, ring.written_count),
            make_ramp(start, start + block_length, channel_count),
        )


def test_read_beyond_max_lag_returns_none():
    ring = RingBuffer(1000, 1, WakeupPipe())
    ring.write(make_ramp(0, ring.max_lag + 1, 1), 0)
    assert ring.read(0, 10) is None
    assert ring.read(1, 3).tolist() == [[1], [2]]


def test_portaudio_callback_stores_first_channels_and_signals_at_threshold():
    wakeup_pipe = WakeupPipe()
    ring = RingBuffer(1000, 2, wakeup_pipe, stride=3)
    ring.wakeup_threshold = 8
    block, start_s, signalled = make_ramp(0, 4, 3), get_monotonic_s(), []
    for flags in (0, 2):
        assert (
            compile_portaudio_callback().ctypes(block.ctypes.data, 0, 4, 0, flags, ring.address)
            == 0
        )
        signalled.append(bool(select.select([wakeup_pipe._read_fd], [], [], 0)[0]))
    assert signalled == [False, True]
    np.testing.assert_array_equal(ring.read(4, 8), block[:, :2])
    first, second = ring.read_new_records()
    assert (first.written_count, first.overflow, second.written_count, second.overflow) == (
        4,
        False,
        8,
        True,
    )
    assert start_s <= first.time_s <= second.time_s <= get_monotonic_s()


@given(st.lists(st.integers(50, 9000), min_size=1, max_size=8))
def test_pipeline_output_is_independent_of_block_length_and_wraparound(block_lengths):
    audio = np.random.default_rng(0).normal(0, 0.1, (60_000, 2)).astype(np.float32)
    reference_pipeline, chunked_pipeline = (
        Pipeline(Config(), 8000, 2, topics=["features", "level"], stream=Stream("n", "s"))
        for _ in range(2)
    )
    ring, messages = RingBuffer(8000, 2, WakeupPipe()), []
    reader = CaptureReader(ring)
    while ring.written_count < len(audio):
        for block_length in block_lengths:
            end = min(ring.written_count + block_length, len(audio))
            ring.write(audio[ring.written_count : end], end / 8000)
            while chunk := reader.read():
                messages += chunked_pipeline.process(chunk.samples, chunk.first_sample)
    assert sorted(encode_json_lines(messages).splitlines()) == sorted(
        encode_json_lines(reference_pipeline.process(audio)).splitlines()
    )
