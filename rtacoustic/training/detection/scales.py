"""Derivation of a detector's time and frequency scales from its labelled calls."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np
from scipy.fft import next_fast_len
from scipy.optimize import brentq

from rtacoustic.dsp.jit import Doubles
from rtacoustic.features.frame_context import STEPS_PER_DB, FrameLayout, SnrSpectrogram
from rtacoustic.files.audio import read_audio
from rtacoustic.training.datasets.annotations import AnnotatedRecording

_FRAMES_PER_CALL = 16  # of the class with the shortest calls
_MIN_HOP_S, _MAX_HOP_S = 0.001, 0.25
_MAX_FRAMES_PER_CALL = 2000  # of the class with the longest calls; bounds the context's memory
_PREFERRED_FRAME_S = 0.016  # resolves harmonics; shortened for calls that are not much longer
_MIN_FRAME_LENGTH = 32
_BAND_COUNT, _SURVEY_BAND_COUNT = 48, 128
_FIRST_POOL_WIDTH = 1.5  # frames
_POOL_GROWTH = 1.7  # of each context pool's width over the previous one's
_SHORT_LOOK_AHEAD_S = 0.2  # leaves time to report a short call within 0.5 s
_LOOK_AHEAD_FRACTION = 0.6  # of the duration of longer calls
_MIN_WARM_UP_S, _MIN_FLOOR_HISTORY_S = 0.35, 8.0
_MAX_FLOOR_FRAME_COUNT = 1 << 15
_SURVEY_CALL_COUNT, _MAX_SURVEY_SAMPLE_COUNT = 48, 1 << 19
_MEL_CORNER_HZ = 700.0
_MARGIN_FRACTION = 0.15  # of the class's median duration


class ClassScale(NamedTuple):
    """The durations of one class's calls."""

    label: str
    short_s: float  # 10th percentile
    median_s: float
    long_s: float  # 90th percentile
    margin_s: float  # at each end of a call; trained as background, so that neighbours split


def measure_classes(recordings: Sequence[AnnotatedRecording]) -> list[ClassScale]:
    """Return the scale of each class, sorted by label."""
    calls = [call for entry in recordings for call in entry.calls]
    scales = []
    for label in sorted({call.label for call in calls}):
        durations_s = [call.end_s - call.start_s for call in calls if call.label == label]
        short_s, median_s, long_s = np.percentile(durations_s, [10, 50, 90]).tolist()
        margin_s = min(_MARGIN_FRACTION * median_s, 0.25 * short_s)
        scales.append(ClassScale(label, short_s, median_s, long_s, margin_s))
    return scales


def derive_layout(
    recordings: Sequence[AnnotatedRecording], scales: Sequence[ClassScale], rate_hz: int
) -> FrameLayout:
    """Return frames that resolve the shortest class, and a context that spans the longest."""
    shortest_s = min(scale.median_s for scale in scales)
    longest_s = max(scale.median_s for scale in scales)
    hop_s = max(shortest_s / _FRAMES_PER_CALL, longest_s / _MAX_FRAMES_PER_CALL, _MIN_HOP_S)
    hop = max(round(min(hop_s, _MAX_HOP_S) * rate_hz), 2)
    hop_s = hop / rate_hz
    frame_s = max(2 * hop_s, min(_PREFERRED_FRAME_S, shortest_s / 4))
    frame_length = next_fast_len(max(round(frame_s * rate_hz), _MIN_FRAME_LENGTH), real=True)
    future_s = max(min(1.5 * longest_s, _SHORT_LOOK_AHEAD_S), _LOOK_AHEAD_FRACTION * shortest_s)
    past_edges = _compute_pool_edges(2 * longest_s / hop_s)
    future_edges = _compute_pool_edges(future_s / hop_s)
    history_s = max(_MIN_FLOOR_HISTORY_S, 10 * max(scale.long_s for scale in scales))
    bin_indices = np.arange(frame_length // 2 + 1)
    log_density = 1 / (bin_indices + 4.0)
    survey_layout = FrameLayout(
        rate_hz,
        frame_length,
        hop,
        _compute_band_edges_hz(log_density, _SURVEY_BAND_COUNT, rate_hz / frame_length),
        context_edges=(*(-edge for edge in past_edges[::-1]), *(edge + 1 for edge in future_edges)),
        floor_frame_count=min(math.ceil(history_s / hop_s), _MAX_FLOOR_FRAME_COUNT),
        warm_up_frame_count=math.ceil(max(_MIN_WARM_UP_S, 2.5 * longest_s) / hop_s),
    )
    # Half of the bands follow the mel scale, and half the frequencies at which the calls are.
    bins_hz = bin_indices * rate_hz / frame_length
    contrast_db = _measure_contrast_db(recordings, survey_layout)
    call_density = np.interp(bins_hz, survey_layout.edges_hz[1:-1], contrast_db**2) * log_density
    mel_density = 1 / (bins_hz + _MEL_CORNER_HZ)
    density = mel_density / mel_density.sum() + call_density / max(call_density.sum(), 1e-9)
    edges_hz = _compute_band_edges_hz(density, _BAND_COUNT, rate_hz / frame_length)
    return msgspec.structs.replace(survey_layout, edges_hz=edges_hz)


def _compute_pool_edges(frame_count: float) -> list[int]:
    """Return distances from 0 to about `frame_count`, whose differences grow geometrically."""
    width_ratio = 1 + frame_count * (_POOL_GROWTH - 1) / _FIRST_POOL_WIDTH
    pool_count = max(round(math.log(width_ratio, _POOL_GROWTH)), 1)
    distances = np.cumsum(_POOL_GROWTH ** np.arange(pool_count))
    return sorted({0, *np.ceil(distances * frame_count / distances[-1]).astype(int).tolist()})


def _compute_band_edges_hz(density: Doubles, band_count: int, bin_hz: float) -> tuple[float, ...]:
    """Return band edges that follow the positive `density` (bins,), at least one bin apart."""
    density = density[:-1] / density.min()
    step_count = min(band_count + 1, len(density) - 1)
    scale = brentq(
        lambda scale: np.minimum(scale * density, 1).sum() - step_count, 0, 1, xtol=1e-15
    )
    positions = np.concatenate([[0], np.minimum(scale * density, 1).cumsum()])
    edges = np.interp(np.arange(step_count + 1), positions, np.arange(len(positions)))
    return tuple((edges * bin_hz).tolist())


def _measure_contrast_db(recordings: Sequence[AnnotatedRecording], layout: FrameLayout) -> Doubles:
    """Return each band's mean SNR in a sample of the calls, above that of their surroundings."""
    calls = [(entry.recording, call) for entry in recordings for call in entry.calls]
    layout = msgspec.structs.replace(layout, warm_up_frame_count=layout.floor_frame_count)
    contrasts_db = [np.zeros(layout.band_count)]
    for recording, call in calls[:: math.ceil(len(calls) / _SURVEY_CALL_COUNT)]:
        duration_s = min(call.end_s - call.start_s, _MAX_SURVEY_SAMPLE_COUNT / layout.rate_hz)
        start_s = max(call.start_s - duration_s, 0)
        end_s = call.start_s + 2 * duration_s + layout.frame_length / layout.rate_hz
        samples, _ = read_audio(recording.path, layout.rate_hz, start_s, end_s)
        spectrogram = SnrSpectrogram(layout, recording.channel_count)
        snr_db = spectrogram.process_samples(np.nan_to_num(samples.T), True) / STEPS_PER_DB
        times_s = start_s + layout.get_time_s(0.5) + layout.hop_s * np.arange(len(snr_db))
        is_call = (times_s >= call.start_s) & (times_s < call.end_s)
        if is_call.any() and not is_call.all():
            contrast_db = snr_db[is_call].mean(axis=0) - snr_db[~is_call].mean(axis=0)
            contrasts_db.append(contrast_db[contrast_db.sum(axis=1).argmax()])
    mean_contrast_db: Doubles = np.maximum(np.mean(contrasts_db, axis=0), 0)
    return mean_contrast_db
