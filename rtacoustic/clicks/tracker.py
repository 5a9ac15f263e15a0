"""Assignment of clicks to regular sequences, and of sequences to trains."""

import math
from dataclasses import dataclass

import numpy as np

from rtacoustic.clicks.association import (
    ERROR_RAD,
    FEATURE_COUNT,
    JITTERS,
    MAX_CHAIN_LENGTH,
    MAX_LEVEL_DIFFERENCE_DB,
    MIN_CLICK_COUNT,
    evaluate_interval,
    extract_features,
    find_sequence,
    is_similar,
    mark_similar_rows,
)
from rtacoustic.clicks.echoes import EchoDetector
from rtacoustic.clicks.measurement import MeasuredClick
from rtacoustic.clicks.train import Train
from rtacoustic.dsp.jit import Doubles

_CLUTTER_HISTORY_S, _MAX_CLUTTER_COUNT = 10.0, 2048
_RECENT_CLUTTER_COUNT = 32
_FEATURE_GAIN, _JITTER_GAIN = 0.3, 0.2  # of exponential averages


@dataclass(slots=True, eq=False)
class Assignment:
    """A click, and its train once that is known."""

    click: MeasuredClick | None  # None once it is published
    train: Train | None = None


@dataclass(slots=True, eq=False)
class _Sequence:
    """Clicks at a slowly changing interval. A train has several if its interval jumps."""

    train: Train
    features: Doubles
    interval_s: float
    jitter: float
    last_click_s: float = -math.inf

    def add_click(self, time_s: float, features: Doubles) -> None:
        self.last_click_s = self.train.last_click_s = time_s
        self.features[:ERROR_RAD] += _FEATURE_GAIN * (
            features[:ERROR_RAD] - self.features[:ERROR_RAD]
        )
        if math.isfinite(features[ERROR_RAD]):
            self.features[ERROR_RAD:] = features[ERROR_RAD:]


class TrainTracker:
    """Tracks one stretch of audio without gaps."""

    def __init__(self, start_s: float, max_interval_s: float) -> None:
        self._max_interval_s = max_interval_s
        self.hold_s = MIN_CLICK_COUNT * max_interval_s  # how long a click waits for its train
        self._echoes = EchoDetector()
        self._sequences: list[_Sequence] = []
        # The clicks in no sequence since `_clutter_start_s`, one to a row.
        self._clutter_start_s = start_s
        self._clutter: list[Assignment] = []
        self._times_s = np.empty(2 * _MAX_CLUTTER_COUNT)
        self._features = np.empty((2 * _MAX_CLUTTER_COUNT, FEATURE_COUNT))
        self._chain = np.empty(MAX_CHAIN_LENGTH, np.int64)

    def assign_click(self, click: MeasuredClick) -> Assignment:
        """Return the assignment of the next click. Later clicks may still give it a train."""
        time_s, features, assignment = click.peak_s, extract_features(click), Assignment(click)
        if self._echoes.classify_click(click, features):
            return assignment
        expiry_s = time_s - self._max_interval_s - self.hold_s
        self._sequences = [s for s in self._sequences if s.last_click_s >= expiry_s]
        row_count = self._append_clutter(assignment, time_s, features)
        start_s = max(self._clutter_start_s, time_s - _CLUTTER_HISTORY_S)
        first_row = int(self._times_s[:row_count].searchsorted(start_s))
        is_row_similar = mark_similar_rows(self._features[first_row:row_count], features)
        rows, history_s = first_row + np.flatnonzero(is_row_similar), max(time_s - start_s, 1e-3)
        other_times_s = self._times_s[first_row:row_count][~is_row_similar]
        if len(other_times_s) >= _RECENT_CLUTTER_COUNT:
            history_s = _shorten_history_s(history_s, other_times_s, time_s)
        if sequence := self._continue_sequence(time_s, features, len(rows) / history_s):
            self._clutter.pop()
            assignment.train = sequence.train
        elif len(rows) >= MIN_CLICK_COUNT:
            history_s = _shorten_history_s(history_s, other_times_s, time_s)
            length, jitter = find_sequence(
                self._times_s[rows], history_s, self._max_interval_s, self._chain
            )
            if length:
                self._start_sequence(rows[self._chain[:length]][::-1].tolist(), jitter)
        return assignment

    def _append_clutter(self, assignment: Assignment, time_s: float, features: Doubles) -> int:
        if len(self._clutter) == len(self._times_s):
            self._delete_rows(list(range(_MAX_CLUTTER_COUNT)))
            self._clutter_start_s = float(self._times_s[0])
        row = len(self._clutter)
        self._clutter.append(assignment)
        self._times_s[row], self._features[row] = time_s, features
        return row + 1

    def _delete_rows(self, rows: list[int]) -> None:
        kept_rows = np.delete(np.arange(len(self._clutter)), rows)
        self._clutter = [self._clutter[row] for row in kept_rows.tolist()]
        self._times_s[: len(kept_rows)] = self._times_s[kept_rows]
        self._features[: len(kept_rows)] = self._features[kept_rows]

    def _continue_sequence(
        self, time_s: float, features: Doubles, clutter_hz: float
    ) -> _Sequence | None:
        """Add the click to the sequence that predicts it best, if any does better than clutter."""
        best, best_density, best_deviation = None, clutter_hz, 0.0
        for sequence in self._sequences:
            elapsed_s = time_s - sequence.last_click_s
            if elapsed_s <= self._max_interval_s:
                density, deviation = evaluate_interval(
                    elapsed_s, sequence.interval_s, sequence.jitter
                )
                if density > best_density and is_similar(
                    sequence.features, features, MAX_LEVEL_DIFFERENCE_DB
                ):
                    best, best_density, best_deviation = sequence, density, deviation
        if best:
            best.add_click(time_s, features)
            best.interval_s *= math.exp(best_deviation / 2)
            best.jitter += _JITTER_GAIN * (max(abs(best_deviation), JITTERS[0]) - best.jitter)
        return best

    def _start_sequence(self, rows: list[int], jitter: float) -> None:
        times_s = self._times_s[rows]
        interval_s = float(np.median(np.diff(times_s[-MIN_CLICK_COUNT:])))
        sequence = _Sequence(Train(), self._features[rows[0]].copy(), interval_s, jitter)
        for row in rows:
            sequence.add_click(float(self._times_s[row]), self._features[row])
        # Only spectrum and direction tell animals apart: level and interval change too fast.
        for other in self._sequences:
            is_adjacent = times_s[0] - other.last_click_s <= self._max_interval_s
            if (
                is_adjacent
                and not other.train.has_ended
                and is_similar(other.features, sequence.features, math.inf)
            ):
                sequence.train = other.train
        sequence.train.last_click_s = sequence.last_click_s
        for row in rows:
            self._clutter[row].train = sequence.train
        self._sequences.append(sequence)
        self._delete_rows(rows)


def _shorten_history_s(history_s: float, other_times_s: Doubles, now_s: float) -> float:
    """Return the time in which the dissimilar clicks would have come at their recent rate.

    It is shorter than `history_s` when clutter has just begun, as rain does.
    """
    if not (recent_count := min(len(other_times_s), _RECENT_CLUTTER_COUNT)):
        return history_s
    recent_hz = recent_count / (now_s - float(other_times_s[-recent_count]))
    return min(history_s, len(other_times_s) / recent_hz)
