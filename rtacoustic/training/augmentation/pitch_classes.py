"""Detection of classes, such as two beepers, that differ only by a small pitch interval."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations
from pathlib import Path

import numpy as np
from scipy import fft

from rtacoustic.files.audio import Recording
from rtacoustic.files.labels import Clip
from rtacoustic.stage import WindowSpec
from rtacoustic.training.datasets.windows import find_windows

_MAX_CLIPS_PER_CLASS = 12
_LOG_PITCH_TOLERANCE, _MIN_INLIER_FRACTION = 0.025, 0.7  # criteria for a fixed-pitch class
_MIN_PITCH_STEP = 0.01  # smaller steps are one line, such as mains hum in both classes


def find_min_pitch_step(
    clips: Sequence[Clip],
    recordings: dict[Path, Recording],
    spec: WindowSpec,
    channels: Sequence[int] | None,
) -> float:
    """Return the minimum log frequency ratio between two fixed-pitch classes; inf if none."""
    clips_by_label = defaultdict(list)
    for clip in clips:
        clips_by_label[clip.label].append(clip)
    log_pitches = []
    for class_clips in clips_by_label.values():
        sampled_clips = class_clips[:: -(-len(class_clips) // _MAX_CLIPS_PER_CLASS)]
        log_peaks = np.log(
            [
                1 + np.abs(fft.rfft(samples[start : start + spec.length], spec.length))[1:].argmax()
                for windows in find_windows(
                    sampled_clips, recordings, spec, channels, max_window_count=1
                )
                for samples, start, _ in windows.read_windows()
            ]
        )
        if (
            len(log_peaks)
            and np.mean(np.abs(log_peaks - np.median(log_peaks)) < _LOG_PITCH_TOLERANCE)
            >= _MIN_INLIER_FRACTION
        ):
            log_pitches.append(float(np.median(log_peaks)))
    steps = (abs(first - second) for first, second in combinations(log_pitches, 2))
    return min((step for step in steps if step > _MIN_PITCH_STEP), default=math.inf)
