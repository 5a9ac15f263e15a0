"""Conversion of the detector's frame posteriors to calls, by hysteresis and gap merging."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct

from rtacoustic.config.events import DurationS, Probability
from rtacoustic.dsp.jit import Doubles
from rtacoustic.features.frame_context import FrameLayout


class CallClass(Struct, frozen=True, forbid_unknown_fields=True):
    """The decoding parameters of one class. A call's core is its run of active frames."""

    label: str
    min_confidence: Probability
    min_duration_s: DurationS  # of the call, with both margins
    max_dropout_s: DurationS  # of inactive frames within a core
    margin_s: DurationS  # from each end of the core to that end of the call
    smoothing_s: Annotated[float, Meta(gt=0, le=3600)]  # time constant of the confidence

    @property
    def max_confirmation_s(self) -> float:
        """The longest time from a call's onset to the frame that confirms it."""
        return self.margin_s + max(self.min_duration_s, 8 * self.smoothing_s)


@dataclass(slots=True, eq=False)
class Call:
    """A call so far. Times count from the first sample of frame 0."""

    first_frame: int
    votes: list[float]  # the summed posterior of each class
    last_frame: int = 0
    active_count: int = 0
    leading_index: int = 0  # the class with the most votes
    mean_posterior: float = 0.0
    confidence: float = 0.0  # the maximum of mean_posterior
    label: str | None = None  # None until the call is confirmed
    onset_s: float = 0.0
    offset_s: float = 0.0


def compute_hold_s(classes: Sequence[CallClass], max_gap_s: float) -> float:
    """Return how long after its core a call stays open, in case another merges with it."""
    return max_gap_s and max_gap_s + max(c.margin_s + c.max_confirmation_s for c in classes)


class CallDecoder:
    """Groups frames whose probability of a call is at least `frame_threshold`.

    A group is confirmed once it reaches its class's confidence and duration. Neither can decrease,
    so a confirmed call is never retracted. Confirmed calls of one label that are less than
    `max_gap_s` apart are merged.
    """

    def __init__(
        self,
        layout: FrameLayout,
        classes: Sequence[CallClass],
        frame_threshold: float,
        max_gap_s: float = 0.0,
    ) -> None:
        self._classes, self._frame_threshold, self._max_gap_s = classes, frame_threshold, max_gap_s
        self._hop_s, self._origin_s = layout.hop_s, layout.get_time_s(0)
        self._max_dropout_counts = [int(c.max_dropout_s / layout.hop_s + 1e-6) for c in classes]
        self._hold_s = compute_hold_s(classes, max_gap_s)
        self._frame_count = 0
        self._candidate: Call | None = None  # the group of the latest active frame
        self.open_call: Call | None = None  # the confirmed call that has not ended

    def process_posteriors(self, posteriors: Doubles, is_last: bool = False) -> list[Call]:
        """Return the calls that end within `posteriors` (frames, 1 + classes), background first."""
        ended_calls: list[Call] = []
        indices = np.flatnonzero(posteriors[:, 0] <= 1 - self._frame_threshold)
        active = posteriors[indices, 1:]
        for frame, class_index, posterior in zip(
            (indices + self._frame_count).tolist(),
            active.argmax(axis=1).tolist(),
            active.max(axis=1).tolist(),
            strict=True,
        ):
            self._close_calls_before(frame, ended_calls)
            call = self._candidate = self._candidate or Call(frame, [0.0] * len(self._classes))
            self._extend_call(call, frame, class_index, posterior)
            if call.label is not None and call is not self.open_call:
                self._open_confirmed_call(call, ended_calls)
        self._frame_count += len(posteriors)
        self._close_calls_before(math.inf if is_last else self._frame_count, ended_calls)
        return ended_calls

    def _close_calls_before(self, frame: float, ended_calls: list[Call]) -> None:
        call = self._candidate
        if call and frame - call.last_frame - 1 > self._max_dropout_counts[call.leading_index]:
            self._candidate = None
        call = self.open_call
        if (
            call
            and call is not self._candidate
            and (frame - call.last_frame) * self._hop_s > self._hold_s
        ):
            ended_calls.append(call)
            self.open_call = None

    def _open_confirmed_call(self, call: Call, ended_calls: list[Call]) -> None:
        previous, self.open_call = self.open_call, call
        if previous is None:
            return
        if previous.label == call.label and call.onset_s - previous.offset_s < self._max_gap_s:
            call.onset_s, call.offset_s = previous.onset_s, max(call.offset_s, previous.offset_s)
            call.confidence = max(call.confidence, previous.confidence)
        else:
            ended_calls.append(previous)

    def _extend_call(self, call: Call, frame: int, class_index: int, posterior: float) -> None:
        call.last_frame = frame
        call.active_count += 1
        call.votes[class_index] += posterior
        if call.votes[class_index] > call.votes[call.leading_index]:
            call.leading_index = class_index
        entry = self._classes[call.leading_index]
        weight = min(max(1 / call.active_count, self._hop_s / entry.smoothing_s), 1.0)
        call.mean_posterior += weight * (posterior - call.mean_posterior)
        call.confidence = max(call.confidence, call.mean_posterior)
        core_end_s = self._origin_s + (frame + 1) * self._hop_s
        call.offset_s = max(call.offset_s, core_end_s + entry.margin_s)
        if call.label is None:
            onset_s = self._origin_s + call.first_frame * self._hop_s - entry.margin_s
            call.onset_s = max(onset_s, core_end_s - entry.max_confirmation_s - self._hop_s, 0.0)
        if (
            call.confidence >= entry.min_confidence
            and call.offset_s - call.onset_s >= entry.min_duration_s
        ):
            call.label = entry.label
