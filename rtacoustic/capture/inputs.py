"""The configured input, a device or a network stream, and a single recording from it."""

from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

import numpy as np

from rtacoustic.capture.clock import get_monotonic_s
from rtacoustic.capture.device import DeviceSource
from rtacoustic.capture.reader import CaptureReader
from rtacoustic.capture.source import CaptureSource
from rtacoustic.capture.wakeup_pipe import WakeupPipe
from rtacoustic.config import Config
from rtacoustic.dsp.jit import Floats
from rtacoustic.errors import InputError
lazy from rtacoustic.capture.stream.source import StreamSource

_POLL_INTERVAL_S = 0.5
_PROBE_TIMEOUT_S = 10.0


def create_source(config: Config) -> CaptureSource:
    return StreamSource() if config.input.is_stream else DeviceSource()


class CapturedAudio(NamedTuple):
    """A contiguous recording from the input."""

    device_name: str
    rate_hz: int
    samples: Floats  # (samples, channels), with every device channel and no dropouts
    time_s: float  # POSIX time of the first sample


def capture_audio(
    config: Config, duration_s: float = 1.0, on_progress: Callable[[float], bool] | None = None
) -> CapturedAudio:
    """Capture `duration_s` from the configured input, or raise InputError with the cause.

    `on_progress` receives the seconds captured so far, and stops the capture by returning False. If
    a dropout occurs, the result is truncated before it.
    """
    # A server's initial burst is earlier audio, which the caller's label does not describe.
    source = (
        StreamSource(get_monotonic_s())
        if config.input.is_stream
        else DeviceSource(_PROBE_TIMEOUT_S)
    )
    with closing(source):
        source.open(config, WakeupPipe())
        while (ring := source.ring) is None and source.problem is None:
            source.wait_for_audio(_POLL_INTERVAL_S)
        blocks: list[Floats] = []
        time_s = 0.0
        if ring is not None:
            source.start_capture()
            reader, sample_count = CaptureReader(ring), max(round(duration_s * ring.rate_hz), 1)
            while source.ring is ring and reader.position < sample_count:
                reader.set_wakeup_sample(min(sample_count, reader.position + ring.rate_hz // 10))
                source.wait_for_audio(_POLL_INTERVAL_S)
                chunk = reader.read()
                if chunk and not reader.lost_count:
                    blocks.append(chunk.samples[: sample_count - chunk.first_sample])
                    time_s = chunk.time_s - chunk.first_sample / ring.rate_hz
                if reader.lost_count or (
                    on_progress and not on_progress(reader.position / ring.rate_hz)
                ):
                    break
        if ring is None or not blocks:
            raise InputError(
                source.problem or f"no audio was received from '{source.name}'; try again"
            )
        return CapturedAudio(source.name or "", ring.rate_hz, np.concatenate(blocks), time_s)
