"""Where segments start and end.

The running floor absorbs a lasting sound, and a shorter one above it starts a nested segment.
"""

import math

import numpy as np

from rtacoustic.dsp.jit import Floats, kernel
from rtacoustic.events.noise_floor import NoiseFloor
from rtacoustic.events.segmentation.segment import MIN_PAUSE_S, Segment
from rtacoustic.events.spectrogram import Block

DEFAULT_MAX_GAP_S = 0.6

# An onset must also exceed the background's typical peak by this ratio, which keeps the false-alarm
# rate constant where the background fluctuates (propellers, wind, rain).
_PEAK_MARGIN = 5.0
# What exceeds the threshold on one channel must add up to as much as one band for a whole block.
_MIN_ONSET_SUM = 8.0
# A nested segment must exceed the peak envelope of the sound beneath it: in any band if that sound
# has settled (had no onset), and otherwise in most bands, provided that it is continuous.
_ENVELOPE_MARGIN, _SETTLING_S, _MIN_BAND_FRACTION = 3.0, 2.0, 0.6
_MAX_SEGMENT_COUNT = 4
_BASELINE_RISE_DB_PER_S = 1 / 60  # a floor that rises faster than this is a lasting sound
_MIN_ABSORBED_RATIO = 2.0  # of the running floor over a segment's own


class Segmenter:
    """Keeps the stack of open segments for one stretch of audio without gaps."""

    def __init__(
        self, floor: NoiseFloor, threshold_db: float, max_gap_s: float | None, hop_s: float
    ) -> None:
        """Without `max_gap_s`, repeated impulses are separate segments."""
        self._floor, self._ratio, self._hop_s = floor, np.float32(10 ** (threshold_db / 10)), hop_s
        self._separates_impulses = max_gap_s is None
        self._max_gap_s = DEFAULT_MAX_GAP_S if max_gap_s is None else max_gap_s
        self._baseline = floor.powers.copy()  # follows the floor down at once, and up slowly
        self._segments: list[Segment] = []  # the most recent is last, on top

    def add_block(self, block: Block) -> Segment | None:
        """Update the segments against the floor from before `block`. Return any that starts."""
        floor, segments = self._floor.powers, self._segments
        powers = block.band_powers * block.healthy[:, None]
        threshold = np.maximum(self._ratio * floor, _PEAK_MARGIN * self._floor.peak_powers)
        onsets_s = _find_onsets_s(block, powers, threshold)
        if segments and self._floor.has_stepped:
            segments[-1].last_onset_s = -math.inf
        now_s = onsets_s[0] if onsets_s else block.start_s
        for segment in list(segments):
            if now_s - segment.end_s > segment.max_gap_s + self._hop_s / 2:
                self._close_segment(segment)
        started = self._start_at_onset(block, powers, threshold, onsets_s[0]) if onsets_s else None
        rise = 10 ** (_BASELINE_RISE_DB_PER_S * (block.end_s - block.start_s) / 10)
        has_risen = _update_baseline(floor, rise, float(self._ratio), self._baseline)
        if has_risen and not (started or segments):
            baseline = self._baseline.copy()
            started = self._make_segment(block.start_s, baseline, self._ratio * baseline)
        if started:
            if len(segments) == _MAX_SEGMENT_COUNT:
                self._close_segment(segments[0])
            segments.append(started)
        above = None
        for segment in reversed(segments):
            segment.add_block(block, powers, floor, above)
            above = segment
        if onsets_s:
            segments[-1].last_onset_s = onsets_s[-1]
        return started

    def _make_segment(self, start_s: float, floor: Floats, threshold: Floats) -> Segment:
        return Segment(start_s, floor, threshold, self._max_gap_s, self._hop_s)

    def _start_at_onset(
        self, block: Block, powers: Floats, threshold: Floats, onset_s: float
    ) -> Segment | None:
        """Return a new segment, or None if the onset belongs to the top one."""
        if not self._segments:
            return self._make_segment(onset_s, self._floor.powers.copy(), threshold)
        top = self._segments[-1]
        if self._separates_impulses and (start_s := top.find_next_impulse(block, powers)):
            self._close_segment(top)
            return self._make_segment(start_s, top.floor, top.threshold)
        threshold = np.maximum(threshold, _ENVELOPE_MARGIN * top.envelope)
        onsets_s = _find_onsets_s(block, powers, threshold)
        has_settled = onset_s - top.last_onset_s > _SETTLING_S
        if onsets_s and not has_settled:
            is_broadband = (powers > threshold).mean(axis=2).max(axis=1) > _MIN_BAND_FRACTION
            onsets_s = block.times_s[is_broadband & top.is_continuous].tolist()
        if not onsets_s or onsets_s[0] - top.resumed_s < MIN_PAUSE_S:  # or it is still rising
            return None
        if onsets_s[0] - top.end_s > MIN_PAUSE_S:  # it follows that sound
            self._close_segment(top)
            return self._make_segment(onset_s, top.floor, top.threshold)
        floor = np.maximum(self._floor.powers, top.recent_powers)
        segment = self._make_segment(onsets_s[0], floor, threshold)
        if not has_settled:
            segment.max_gap_s = 0.0  # or the fluctuations beneath it would prolong it
        return segment

    def _close_segment(self, segment: Segment) -> None:
        # What remains of a sound that raised the floor is not another lasting sound.
        if segment.compute_mean_ratio(self._floor.powers, segment.floor) > _MIN_ABSORBED_RATIO:
            self._baseline[:] = self._floor.powers
        segment.is_open = False
        self._segments.remove(segment)


def _find_onsets_s(block: Block, powers: Floats, threshold: Floats) -> list[float]:
    """Return the times of the first and last frame above `threshold`, unless it is only a blip."""
    first, last, total = _find_exceeding_frames(powers, threshold)
    return [float(block.times_s[t]) for t in (first, last)] if total >= _MIN_ONSET_SUM else []


@kernel
def _find_exceeding_frames(powers: Floats, threshold: Floats) -> tuple[int, int, float]:
    """Return the first and last frame above `threshold`, and the largest sum of one channel."""
    frame_count, channel_count, band_count = powers.shape
    first, last, max_total = frame_count, 0, 0.0
    for m in range(channel_count):
        total = 0.0
        for t in range(frame_count):
            for band in range(band_count):
                if powers[t, m, band] > threshold[m, band]:
                    total += powers[t, m, band] / threshold[m, band]
                    first, last = min(first, t), max(last, t)
        max_total = max(max_total, total)
    return first, last, max_total


@kernel
def _update_baseline(floor: Floats, rise: float, ratio: float, baseline: Floats) -> bool:
    """Move `baseline` toward `floor`; return True if the floor exceeds it by `ratio` anywhere."""
    has_risen = False
    for m, band in np.ndindex(floor.shape):
        baseline[m, band] = min(rise * baseline[m, band], floor[m, band])
        has_risen |= bool(floor[m, band] > ratio * baseline[m, band])
    return has_risen
