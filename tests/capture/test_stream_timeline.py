import numpy as np
import pytest

from rtacoustic.capture.stream.timeline import DecodedFrame, StreamTimeline
from rtacoustic.errors import InputError

FRAME_S = 0.1
SAMPLES = np.zeros((100, 1), np.float32)


def run_timeline(timestamps_s, arrivals_s):
    """Return the end times of the blocks, and the indices of those that follow a gap."""
    timeline = StreamTimeline()
    blocks = [
        block
        for timestamp_s, arrival_s in zip(timestamps_s, arrivals_s, strict=True)
        for block in timeline.add_frame(DecodedFrame(SAMPLES, 1000, timestamp_s), arrival_s)
    ]
    gap_indices = [index for index, block in enumerate(blocks) if block.follows_gap]
    return np.array([block.end_time_s for block in blocks]), gap_indices


@pytest.mark.parametrize("drift", [-2e-4, 0, 2e-4])
def test_burst_jitter_and_drift_cause_no_gap(drift):
    rng = np.random.default_rng(0)
    starts_s = np.arange(36000) * FRAME_S
    expected_s = 500 + (starts_s + FRAME_S) * (1 + drift)
    delays_s = rng.exponential(0.05, len(starts_s)) + 4 * (rng.random(len(starts_s)) < 0.002)
    arrivals_s = np.maximum.accumulate(np.maximum(expected_s + delays_s, 520))
    times_s, gap_indices = run_timeline(starts_s + rng.uniform(0, 0.02, len(starts_s)), arrivals_s)
    assert gap_indices == []
    np.testing.assert_allclose(times_s, expected_s, atol=0.05)


def test_lost_packets_are_measured_from_timestamps():
    starts_s = np.delete(np.arange(200), [3, 100, *range(150, 180)]) * FRAME_S
    times_s, gap_indices = run_timeline(starts_s + 77, starts_s + FRAME_S)
    assert gap_indices == [3, 99, 148]
    np.testing.assert_allclose(times_s, starts_s + FRAME_S)


@pytest.mark.parametrize("step_s", [-3600, -0.3, 5, 3600])
def test_step_of_sender_clock_is_no_gap(step_s):
    starts_s = np.arange(200) * FRAME_S
    times_s, gap_indices = run_timeline(starts_s + step_s * (starts_s > 10), starts_s + FRAME_S)
    assert gap_indices == []
    np.testing.assert_allclose(times_s, starts_s + FRAME_S)


def test_loss_without_timestamps_is_found_from_latency():
    ends_s = np.delete(np.arange(1, 600), range(100, 130)) * FRAME_S
    times_s, gap_indices = run_timeline([None] * len(ends_s), ends_s)
    assert len(gap_indices) == 1
    np.testing.assert_allclose(times_s[gap_indices[0] :], ends_s[gap_indices[0] :])


def test_stream_faster_than_real_time_is_refused():
    starts_s = np.arange(1000) * FRAME_S
    with pytest.raises(InputError, match="faster than real time"):
        run_timeline(starts_s, starts_s / 2)
