"""Continuous recordings with labelled calls, and the spans in which every call is labelled."""

import hashlib
import logging
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from rtacoustic.errors import InputError
from rtacoustic.files.audio import Recording, find_audio_files, read_audio
from rtacoustic.files.labels import ANNOTATED, LABEL_TABLE_NAME, Clip, read_clips_and_spans
from rtacoustic.files.selections import RecordingIndex, detect_label_format, read_selections
from rtacoustic.messages.what import BACKGROUND, UNKNOWN
from rtacoustic.training.datasets.examples import check_clip_channels

MARK_SPAN_ADVICE = (
    f"label every call, or mark each fully labelled span with the label '{ANNOTATED}'"
)

_MAX_OVERHANG_S = 1.0  # by which a call's label may end after its recording
_MIN_EXPECTED_CALL_COUNT = 15  # in an unlabelled start or end that looks unannotated

log = logging.getLogger(__name__)


class Span(NamedTuple):
    start_s: float
    end_s: float


class LabelledCall(NamedTuple):
    start_s: float
    end_s: float
    label: str
    channels: tuple[int, ...] = ()  # of the file, from 1; empty if the label names none


@dataclass(frozen=True, eq=False)
class AnnotatedRecording:
    """Time within `spans` and outside `calls` is background; other time is not used."""

    recording: Recording
    calls: Sequence[LabelledCall]  # sorted; each lies within a span
    spans: Sequence[Span]  # sorted and disjoint
    group: str | None  # recordings of one group are never split between training and validation
    has_marked_spans: bool

    @property
    def annotated_s(self) -> float:
        return sum(end_s - start_s for start_s, end_s in self.spans)

    @cached_property
    def fingerprint(self) -> int:
        """A hash of the length and of some audio, which copies of the recording share."""
        start_s = self.calls[0].start_s if self.calls else 0.0
        samples, _ = read_audio(self.recording.path, None, start_s, start_s + 1)
        digest = hashlib.sha256(b"%d" % self.recording.frame_count + samples.tobytes()).digest()
        return int.from_bytes(digest[:7])


def read_annotations(data_path: Path, max_call_s: float = math.inf) -> list[AnnotatedRecording]:
    """Read recordings with Audacity or Raven labels, or a CSV of file,label,start_s,end_s."""
    call_free_clips = _find_recordings_without_calls(data_path)
    empty_label_files = {clip.location for clip in call_free_clips}
    clips_by_path: dict[Path, list[Clip]] = defaultdict(list)
    for clip in read_clips_and_spans(data_path, call_free_clips):
        clips = clips_by_path[clip.path.resolve()]
        if not (clips and clip.location in empty_label_files):  # another label file prevails
            clips.append(clip)
    return [_annotate_recording(clips, max_call_s) for clips in clips_by_path.values()]


def _find_recordings_without_calls(data_path: Path) -> list[Clip]:
    """Return a background clip for each recording beside an empty label file."""
    if not data_path.is_dir() or (data_path / LABEL_TABLE_NAME).is_file():
        return []
    index = RecordingIndex(find_audio_files([data_path], log_skipped=False))
    return [
        Clip(recording_path, BACKGROUND, location=str(path))
        for path in sorted(data_path.rglob("*.txt", case_sensitive=False))
        if path.is_file()
        and (recording_path := index.find_sibling(path))
        and (
            not read_selections(path, index)
            if detect_label_format(path)
            else not path.read_text("utf-8-sig", "replace").strip()
        )
    ]


def _annotate_recording(clips: Sequence[Clip], max_call_s: float) -> AnnotatedRecording:
    recording = Recording(clips[0].path)
    spans_by_label: dict[str, list[Span]] = defaultdict(list)
    channels: dict[tuple[Span, str], tuple[int, ...]] = {}
    for clip in clips:
        if message := check_clip_channels(clip, recording):
            raise InputError(message)
        span = _validate_span(clip, recording, max_call_s)
        spans_by_label[clip.label].append(span)
        channels[span, clip.label] = channels.get((span, clip.label), ()) + (clip.channels or ())
    marked_spans, background_spans, unknown_spans = (
        spans_by_label.pop(label, []) for label in (ANNOTATED, BACKGROUND, UNKNOWN)
    )
    calls = sorted(
        {
            LabelledCall(*span, label, channels[span, label])
            for label, spans in spans_by_label.items()
            for span in spans
        }
    )
    annotated_spans = (
        marked_spans + background_spans if marked_spans else [Span(0.0, recording.duration_s)]
    )
    spans = _subtract_spans(_merge_spans(annotated_spans), _merge_spans(unknown_spans))
    spans = _merge_spans([*spans, *(Span(call.start_s, call.end_s) for call in calls)])
    group = clips[0].fold or clips[0].group
    return AnnotatedRecording(recording, calls, spans, group, bool(marked_spans))


def _validate_span(clip: Clip, recording: Recording, max_call_s: float) -> Span:
    prefix, duration_s = f"{clip.location or clip.path}: '{clip.label}'", recording.duration_s
    is_call = clip.label not in (ANNOTATED, BACKGROUND, UNKNOWN)
    if is_call and clip.end_s is None:
        raise InputError(
            f"{prefix} has no end time; give each call's start and end in Audacity or Raven "
            "labels, or in a CSV with start_s and end_s. Whole clips suit `train classifier`"
        )
    end_s = duration_s if clip.end_s is None else clip.end_s
    if clip.start_s >= duration_s - 1 / recording.rate_hz or (
        is_call and end_s > duration_s + _MAX_OVERHANG_S
    ):
        raise InputError(
            f"{prefix} runs from {clip.start_s:g} to {end_s:g} s, but {recording.path.name} lasts "
            f"{duration_s:.2f} s; check that the times are seconds from that file's start"
        )
    if end_s <= clip.start_s:
        raise InputError(
            f"{prefix} is a point label at {clip.start_s:g} s; select its start and its end"
        )
    if is_call and end_s - clip.start_s > max_call_s:
        raise InputError(
            f"{prefix} lasts over {max_call_s:g} s; use `train classifier` for so long a sound"
        )
    return Span(clip.start_s, min(end_s, duration_s))


def _merge_spans(spans: Iterable[Span]) -> list[Span]:
    merged: list[Span] = []
    for span in sorted(spans):
        if merged and span.start_s <= merged[-1].end_s:
            merged[-1] = Span(merged[-1].start_s, max(merged[-1].end_s, span.end_s))
        else:
            merged.append(span)
    return merged


def _subtract_spans(spans: Sequence[Span], holes: Sequence[Span]) -> list[Span]:
    remainders = []
    for start_s, end_s in spans:
        for hole in holes:
            if hole.start_s < end_s and hole.end_s > start_s:
                remainders.append(Span(start_s, hole.start_s))
                start_s = hole.end_s
        remainders.append(Span(start_s, end_s))
    return [span for span in remainders if span.end_s > span.start_s]


def rename_calls(
    annotated: AnnotatedRecording, labels_by_name: dict[str, str]
) -> AnnotatedRecording:
    """Return `annotated` with its calls relabelled; a call that has no entry becomes background."""
    calls = [
        call._replace(label=labels_by_name[call.label])
        for call in annotated.calls
        if call.label in labels_by_name
    ]
    return replace(annotated, calls=calls)


def warn_if_labels_stop(recordings: Sequence[AnnotatedRecording]) -> None:
    """Warn if a recording's labels are dense in one part, and absent before or after it."""
    suspects = []
    for annotated in recordings:
        calls = annotated.calls
        if annotated.has_marked_spans or len(calls) < 5:
            continue
        start_s, end_s = calls[0].start_s, max(call.end_s for call in calls)
        unlabelled_s = max(start_s - annotated.spans[0].start_s, annotated.spans[-1].end_s - end_s)
        max_gap_s = max(later.start_s - earlier.end_s for earlier, later in pairwise(calls))
        expected_count = len(calls) * unlabelled_s / (end_s - start_s)
        if expected_count >= _MIN_EXPECTED_CALL_COUNT and unlabelled_s > 4 * max_gap_s:
            suspects.append(
                f"{annotated.recording.path} has labels only from {start_s:.1f} to {end_s:.1f} s "
                f"of {annotated.recording.duration_s:.1f} s"
            )
    if suspects:
        log.warning(
            "%d recording(s) look partly labelled: %s. Unlabelled calls count as background; %s",
            *(len(suspects), suspects[0], MARK_SPAN_ADVICE),
        )
