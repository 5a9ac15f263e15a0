"""The spatial covariance of a machine's own noise, from `locate.noise_recording`."""

from pathlib import Path

import numpy as np

from rtacoustic.errors import InputError
from rtacoustic.locate.frontend.interference import Covariances, compute_spatial_covariances
from rtacoustic.locate.frontend.stft import StftFraming
from rtacoustic.locate.parameters import INTERFERENCE
lazy from rtacoustic.files.audio import read_audio


def load_ego_noise_covariances(
    path: Path, selected_channels: tuple[int, ...] | None, sensor_count: int, framing: StftFraming
) -> Covariances:
    """Return the covariances of the recording at `path`, which has the input's channels.

    `selected_channels` is `input.channels`, counted from 1.
    """
    rate_hz = framing.window.rate_hz
    try:
        samples, _ = read_audio(path, rate_hz, end_s=INTERFERENCE.max_recording_s)
    except InputError as error:
        raise InputError(f"locate.noise_recording: {error}") from error
    sample_count, channel_count = samples.shape
    if selected_channels and max(selected_channels) <= channel_count:
        samples = samples[:, np.array(selected_channels) - 1]
    elif selected_channels or channel_count != sensor_count:
        raise InputError(
            f"locate.noise_recording {path} has {channel_count} channel(s), but the array needs "
            f"{max(selected_channels or [sensor_count])}; record it with `rtacoustic record`"
        )
    min_duration_s = max(INTERFERENCE.min_recording_s, framing.window.length / rate_hz)
    if sample_count < min_duration_s * rate_hz:
        raise InputError(
            f"locate.noise_recording {path} lasts {sample_count / rate_hz:.2f} s; "
            f"record at least {min_duration_s:g} s"
        )
    if not np.isfinite(samples).all() or not np.ptp(samples, axis=0).all():
        raise InputError(
            f"locate.noise_recording {path} has a silent channel or non-finite samples; "
            "record it again"
        )
    # Averaging over segments bounds the memory.
    segments = np.array_split(samples.T, sample_count // framing.window.length, axis=1)
    total = sum(compute_spatial_covariances(segment, framing) for segment in segments)
    return np.asarray(total / len(segments))
