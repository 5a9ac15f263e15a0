"""Rendering of one channel of a clip as a spectrogram, and as audio that any browser plays."""

import io
import math
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import soundfile
import soxr
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from rtacoustic.store.event_table import StoredEvent

MIN_SPEED, MAX_SPEED = 1 / 64, 64

_PLAYBACK_RATE_HZ = 48000
_MAX_PLAYBACK_S = 300
_PLAYBACK_PEAK = 0.7
_AUDIBLE_HZ = (100, 12000)  # what a phone's loudspeaker and an adult's ear have in common
_SHIFTED_HZ = (400, 5000)  # where a sound below or above that range is moved to
_COLUMN_COUNT = 800
_MIN_FRAME_LENGTH, _MAX_FRAME_LENGTH = 128, 1024
_DYNAMIC_RANGE_DB = (30, 80)


class ClipSignal(NamedTuple):
    """One signal for the whole of an event's clip."""

    samples: NDArray[np.float32]  # (samples,), finite and with zero mean
    rate_hz: int
    event: StoredEvent

    @property
    def event_slice(self) -> slice:
        start_s = self.event["clip_offset_s"]
        start = min(max(round(start_s * self.rate_hz), 0), len(self.samples) - 1)
        return slice(
            start, max(round((start_s + self.event["duration_s"]) * self.rate_hz), start + 1)
        )


def choose_playback_speed(signal: ClipSignal) -> float:
    """Return 1, or the power of two that makes an ultrasonic or infrasonic event audible."""
    low_hz, high_hz = signal.event["low_hz"], signal.event["high_hz"]
    if low_hz is None or high_hz is None:  # format 1 has no band, so use the median frequency
        samples = signal.samples[signal.event_slice][: 1 << 20]
        cumulative_power = np.cumsum(np.abs(np.fft.rfft(samples.astype(float))) ** 2)
        median_bin = np.searchsorted(cumulative_power, cumulative_power[-1] / 2)
        low_hz = high_hz = median_bin * signal.rate_hz / len(samples)
    centre_hz = max((low_hz + high_hz) / 2, 1)
    if centre_hz > _AUDIBLE_HZ[1]:
        return max(2.0 ** math.floor(math.log2(_SHIFTED_HZ[1] / centre_hz)), MIN_SPEED)
    if 0 < high_hz < _AUDIBLE_HZ[0]:
        return min(2.0 ** math.floor(math.log2(_SHIFTED_HZ[0] / centre_hz)), MAX_SPEED)
    return 1.0


def encode_playback(signal: ClipSignal, speed: float) -> bytes:
    """Return a 16-bit mono WAV at `speed` times real time, normalised to the event's peak."""
    input_rate_hz = signal.rate_hz * speed
    samples = signal.samples[: round(_MAX_PLAYBACK_S * input_rate_hz)]
    samples = soxr.resample(samples, input_rate_hz, _PLAYBACK_RATE_HZ)
    ratio, interval = _PLAYBACK_RATE_HZ / input_rate_hz, signal.event_slice
    event_samples = samples[math.floor(interval.start * ratio) : math.ceil(interval.stop * ratio)]
    peak = float(np.abs(event_samples).max(initial=0) or np.abs(samples).max(initial=0) or 1)
    samples = np.clip(samples / peak * _PLAYBACK_PEAK, -1, 1)
    soundfile.write(buffer := io.BytesIO(), samples, _PLAYBACK_RATE_HZ, "PCM_16", format="WAV")
    return buffer.getvalue()


def compute_spectrogram(signal: ClipSignal) -> dict[str, Any]:
    """Return the STFT power as bytes (bins, columns), with the highest frequency first.

    The frequency axis ends at twice the top of the event's band. Frames that share a column are
    max-pooled, so that a click stays visible.
    """
    duration_s = len(signal.samples) / signal.rate_hz
    rate_hz = min(max(4 * (signal.event["high_hz"] or math.inf), 200), signal.rate_hz)
    samples = soxr.resample(signal.samples, signal.rate_hz, rate_hz)
    # Time and frequency get about the same number of independent cells.
    frame_length = 1 << round(math.log2(2 * math.sqrt(len(samples) + 1)))
    frame_length = min(max(frame_length, _MIN_FRAME_LENGTH), _MAX_FRAME_LENGTH)
    frames = sliding_window_view(np.pad(samples, frame_length // 2), frame_length)
    taper = np.hanning(frame_length).astype(np.float32)
    edges = np.linspace(0, len(frames) - 1, _COLUMN_COUNT + 1).astype(int)
    magnitudes = [
        np.abs(np.fft.rfft(frames[start : end + 1 : frame_length // 2] * taper)).max(axis=0)
        for start, end in pairwise(edges)
    ]
    levels_db = 20 * np.log10(np.transpose(magnitudes)[::-1] + 1e-20)
    floor_db = np.quantile(levels_db, 0.2)
    high_db = max(levels_db.max(), floor_db + _DYNAMIC_RANGE_DB[0])
    low_db = max(floor_db, high_db - _DYNAMIC_RANGE_DB[1])
    codes = np.interp(levels_db, (low_db, high_db), (0, 255)).astype(np.uint8)
    return {
        "duration_s": duration_s,
        "top_hz": rate_hz / 2,
        "shape": codes.shape,
        "codes": codes.tobytes(),
    }
