"""A channel-major buffer of recent audio at one rate, from which stages read windows."""

import numpy as np
import soxr

from rtacoustic.dsp.frames import deinterleave_block
from rtacoustic.dsp.jit import Floats, Ints

MAX_SAMPLE_MAGNITUDE = 1e5  # admits floats on the 16-bit scale; larger values are corrupt


class SampleBuffer:
    """Sample indices count from the start of the stream or its last gap."""

    def __init__(self, input_rate_hz: int, rate_hz: int, channel_count: int) -> None:
        self.rate_hz = rate_hz
        self.samples: Floats = np.zeros((channel_count, 1024), np.float32)
        self.first_sample = 0  # the index of the sample in column 0
        self.end_sample = 0  # one past the newest sample
        self.retain_from = 0  # the oldest sample that a stage still needs
        self._all_channel_indices = np.arange(channel_count)
        self._resampler = (
            None
            if rate_hz == input_rate_hz
            else soxr.ResampleStream(input_rate_hz, rate_hz, channel_count)
        )

    def append_block(self, block: Floats, channel_indices: Ints) -> int:
        """Append columns `channel_indices` of `block` (samples, channels).

        NaN and out-of-range values are replaced by 0, and their count is returned.
        """
        if self.end_sample - self.first_sample + len(block) > self.samples.shape[1]:
            self._reserve_capacity(len(block))
        invalid_count = deinterleave_block(
            block,
            channel_indices,
            MAX_SAMPLE_MAGNITUDE,
            self.samples,
            self.end_sample - self.first_sample,
        )
        self.end_sample += len(block)
        return invalid_count

    def append_resampled(
        self, source: SampleBuffer, sample_count: int, is_last: bool = False
    ) -> None:
        """Resample and append the newest `sample_count` samples of `source`."""
        assert self._resampler is not None
        stop = source.end_sample - source.first_sample
        block = np.ascontiguousarray(source.samples[:, stop - sample_count : stop].T)
        self.append_block(
            self._resampler.resample_chunk(block, last=is_last), self._all_channel_indices
        )

    def reset_position(self) -> None:
        self.first_sample = self.end_sample = self.retain_from = 0
        if self._resampler is not None:
            self._resampler.clear()

    def _reserve_capacity(self, sample_count: int) -> None:
        retained_samples = self.samples[
            :, self.retain_from - self.first_sample : self.end_sample - self.first_sample
        ]
        required_count = retained_samples.shape[1] + sample_count
        if 2 * required_count > self.samples.shape[1]:  # spare capacity amortises the copies
            self.samples = np.zeros((len(retained_samples), 3 * required_count), np.float32)
        self.samples[:, : retained_samples.shape[1]] = retained_samples
        self.first_sample = self.retain_from
