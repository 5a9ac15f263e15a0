"""Annotated time as segments of bounded length, whose SNR spectrograms are kept on disk."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import IO

import numpy as np

from rtacoustic.dsp.jit import Doubles, Ints
from rtacoustic.errors import InputError
from rtacoustic.features.frame_context import FrameLayout, SnrFrames, SnrSpectrogram
from rtacoustic.neural.arrays import iter_blocks
from rtacoustic.neural.layers import Network
from rtacoustic.pipeline.sample_buffer import MAX_SAMPLE_MAGNITUDE
from rtacoustic.progress import ProgressCallback
from rtacoustic.recognize.detector import compute_posteriors
from rtacoustic.training.datasets.annotations import AnnotatedRecording, LabelledCall

FOLD_COUNT = 3

_MAX_SEGMENT_FRAME_COUNT = 1 << 14  # exceeded only to keep a call whole
_BLOCK_SIZE = 1 << 16


@dataclass(eq=False)
class Segment:
    """Annotated frames of one recording. No call crosses its ends."""

    annotated: AnnotatedRecording
    start_frame: int
    end_frame: int
    calls: Sequence[LabelledCall]
    fold: int = 0

    @property
    def frame_count(self) -> int:
        return self.end_frame - self.start_frame


class SpectrogramStore:
    """Spools SNR spectrograms to `file`, so that memory does not grow with the audio."""

    def __init__(self, layout: FrameLayout, file: IO[bytes]) -> None:
        self.layout, self._file = layout, file
        # Twice the context, for time stretching.
        self._context_count = 2 * max(layout.past_frame_count, layout.future_frame_count) + 2
        self._channels: dict[AnnotatedRecording, Ints] = {}  # of each file, from 1
        self._entries: dict[AnnotatedRecording, tuple[int, int, int]] = {}

    def add_recordings(
        self,
        recordings: Sequence[AnnotatedRecording],
        channels: Sequence[int] | None,
        progress: ProgressCallback,
    ) -> None:
        """Store the 1-based `channels` (None: all) of each recording, up to its last span."""
        total_s, completed_s = sum(entry.spans[-1].end_s for entry in recordings), 0.0
        for annotated in recordings:
            recording = annotated.recording
            if channels and max(channels) > recording.channel_count:
                raise InputError(
                    f"{recording.path} has {recording.channel_count} channel(s), but the "
                    f"configuration selects channel {max(channels)}"
                )
            indices = np.array(channels) - 1 if channels else np.arange(recording.channel_count)
            self._channels[annotated] = indices + 1
            end_s = annotated.spans[-1].end_s
            offset, frame_count = self._file.seek(0, 2), 0
            for snr in self._iter_snr_blocks(annotated, indices):
                self._file.write(snr.tobytes())
                frame_count += len(snr)
                time_s = min(frame_count * self.layout.hop_s, end_s)
                progress("Reading recordings", completed_s + time_s, total_s)
                if frame_count > self.layout.get_frame_index(end_s) + self._context_count:
                    break
            self._entries[annotated] = offset, frame_count, len(indices)
            completed_s += end_s

    def _iter_snr_blocks(self, annotated: AnnotatedRecording, indices: Ints) -> Iterator[SnrFrames]:
        layout, spectrogram = self.layout, SnrSpectrogram(self.layout, len(indices))
        samples = np.zeros((len(indices), 0), np.float32)
        for block in annotated.recording.iter_blocks(_BLOCK_SIZE, layout.rate_hz):
            block = block.T[indices]
            block[~(np.abs(block) <= MAX_SAMPLE_MAGNITUDE)] = 0  # as the pipeline does
            samples = np.concatenate([samples, block], axis=1)
            yield spectrogram.process_samples(samples)
            frame_count = max((samples.shape[1] - layout.frame_length) // layout.hop + 1, 0)
            samples = samples[:, frame_count * layout.hop :]
        yield spectrogram.process_samples(samples, is_last=True)

    def get_frame_count(self, annotated: AnnotatedRecording) -> int:
        return self._entries[annotated][1]

    def select_channel(self, segment: Segment, channels: Sequence[int], scores: Doubles) -> int:
        """Return the index of the stored channel with the highest of `scores`.

        It is one of the file's `channels` (from 1), if any of those is stored.
        """
        is_named = np.isin(self._channels[segment.annotated], channels)
        return int(np.where(is_named | ~is_named.any(), scores, -np.inf).argmax())

    def get_channel_count(self, segment: Segment) -> int:
        return self._entries[segment.annotated][2]

    def read_snr(self, segment: Segment) -> tuple[SnrFrames, int]:
        """Return (frames, channels, bands) with context, and the index of the segment's start."""
        offset, frame_count, channel_count = self._entries[segment.annotated]
        start = max(segment.start_frame - self._context_count, 0)
        end = min(segment.end_frame + self._context_count, frame_count)
        frame_size = channel_count * self.layout.band_count
        self._file.seek(offset + start * frame_size)
        snr = np.frombuffer(self._file.read((end - start) * frame_size), np.uint8)
        return snr.reshape(end - start, channel_count, -1), segment.start_frame - start

    def score_segment(self, segment: Segment, network: Network, stride: int = 1) -> Doubles:
        """Return the posteriors (frames, channels, 1 + classes) of every `stride`th frame."""
        snr, first_index = self.read_snr(segment)
        indices = first_index + np.arange(0, segment.frame_count, stride)
        return score_frames(network, self.layout, snr, indices)


def score_frames(network: Network, layout: FrameLayout, snr: SnrFrames, indices: Ints) -> Doubles:
    """Return the result of `compute_posteriors` for ascending `indices`, in bounded memory."""
    posteriors = []
    for block in iter_blocks(len(indices)):
        start = max(indices[block.start] - layout.past_frame_count, 0)
        end = indices[block.stop - 1] + layout.future_frame_count + 1
        posteriors.append(
            compute_posteriors(network, layout, snr[start:end], indices[block] - start)
        )
    return np.concatenate(posteriors)


def split_into_folds(
    recordings: Sequence[AnnotatedRecording], store: SpectrogramStore
) -> tuple[list[Segment], bool]:
    """Return the segments with their folds, and True if no recording is split between folds.

    Recordings are split in time if whole ones would leave a fold without a class to train on.
    """
    groups_by_label: dict[str, Counter[Hashable]] = defaultdict(Counter)
    for entry in recordings:
        for call in entry.calls:
            groups_by_label[call.label][entry.group or entry.fingerprint] += 1
    call_count = sum(counts.total() for counts in groups_by_label.values())
    concentrated_count = sum(
        counts.total()
        for counts in groups_by_label.values()
        if max(counts.values()) > 0.75 * counts.total()
    )
    is_by_recording = concentrated_count <= 0.1 * call_count
    units: dict[Hashable, list[Segment]] = defaultdict(list)
    for entry in recordings:
        for part_index, segment in _cut_recording(entry, store, 1 if is_by_recording else 9):
            key = entry.group or entry.fingerprint
            units[key if is_by_recording else (entry.fingerprint, part_index)].append(segment)
    _assign_folds(list(units.values()))
    return [segment for unit in units.values() for segment in unit], is_by_recording


def _cut_recording(
    annotated: AnnotatedRecording, store: SpectrogramStore, part_count: int
) -> Iterator[tuple[int, Segment]]:
    """Yield segments, each with the index of its part. Parts have about equal call counts."""
    layout, frame_count = store.layout, store.get_frame_count(annotated)

    def to_frames(times_s: Sequence[float]) -> Ints:
        frames: Ints = np.round([layout.get_frame_index(t) for t in times_s]).astype(np.int64)
        return frames.clip(0, frame_count)

    calls = annotated.calls
    starts = to_frames([call.start_s for call in calls])
    ends = to_frames(list(accumulate((call.end_s for call in calls), max)))
    calls_per_part = math.ceil(len(calls) / part_count) or 1
    part_cuts = ((ends[:-1] + starts[1:]) // 2)[calls_per_part - 1 :: calls_per_part]
    for span in annotated.spans:
        first, last = to_frames(span).tolist()
        cuts = np.concatenate([np.arange(first, last, _MAX_SEGMENT_FRAME_COUNT), part_cuts])
        if calls:  # move a cut within a call to that call's end
            previous = np.searchsorted(starts, cuts) - 1
            cuts = np.where(previous >= 0, np.maximum(cuts, ends[previous]), cuts)
        for start, end in pairwise(np.unique([first, *cuts.clip(first, last), last]).tolist()):
            first_call, end_call = np.searchsorted(starts, [start, end])
            part_index = int(np.searchsorted(part_cuts, start, side="right"))
            yield part_index, Segment(annotated, start, end, calls[first_call:end_call])


def _assign_folds(units: Sequence[Sequence[Segment]]) -> None:
    """Give each unit, largest first, to the fold with the smallest share of its classes."""
    unit_counts = [Counter(call.label for s in unit for call in s.calls) for unit in units]
    totals = sum(unit_counts, Counter[str]())
    fold_counts = [Counter[str]() for _ in range(FOLD_COUNT)]
    frame_counts = [0] * FOLD_COUNT
    for unit, counts in sorted(zip(units, unit_counts, strict=True), key=lambda p: -p[1].total()):
        costs = [
            (sum(n * fold[label] / totals[label] ** 2 for label, n in counts.items()), frame_count)
            for fold, frame_count in zip(fold_counts, frame_counts, strict=True)
        ]
        fold_index = costs.index(min(costs))
        fold_counts[fold_index] += counts
        for segment in unit:
            segment.fold = fold_index
            frame_counts[fold_index] += segment.frame_count
