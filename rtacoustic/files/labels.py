"""Labelled datasets: class directories, CSV tables, Raven tables and Audacity labels."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from rtacoustic.errors import InputError
from rtacoustic.files.audio import AUDIO_SUFFIXES, find_audio_files
from rtacoustic.files.selections import RecordingIndex, detect_label_format, read_selections
from rtacoustic.files.tables import Row, read_table
from rtacoustic.messages.what import BACKGROUND, UNKNOWN

LABEL_TABLE_NAME = "labels.csv"
ANNOTATED = "annotated"  # the label of a span in which every call is labelled; never a class

_UNSUPPORTED_SUFFIXES = frozenset({".wac", ".sud"})

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Clip:
    """A labelled time interval of a recording."""

    path: Path
    label: str = ""
    value: float = 0.0  # regression target
    group: str | None = None  # clips of one group are never split between training and test
    fold: str | None = None
    start_s: float = 0.0
    end_s: float | None = None  # None: to the end of the recording
    channels: tuple[int, ...] | None = None  # of the file, from 1; None if not specified
    location: str = field(default="", compare=False)  # the label file and line, if there is one


def read_labelled_clips(data_path: Path) -> list[Clip]:
    """Read clips from a directory, a `file,label` CSV, a label file or a recording with one."""
    clips = [clip for clip in read_clips_and_spans(data_path) if clip.label != ANNOTATED]
    if not clips:
        raise InputError(f"{data_path} has no label other than '{ANNOTATED}'")
    return clips


def read_merged_clips(data_paths: Sequence[Path]) -> list[Clip]:
    """Return the clips of several datasets. Folds are kept only if every dataset has them."""
    datasets = [read_labelled_clips(path) for path in data_paths]
    if len(datasets) == 1:
        return datasets[0]
    clips = [clip for dataset in datasets for clip in dataset]
    if any(clip.fold is None for clip in clips):
        clips = [replace(clip, fold=None) for clip in clips]
    unique_clips = {replace(clip, path=clip.path.resolve()): clip for clip in clips}
    return _unify_label_spellings(list(unique_clips.values()))


def read_clips_and_spans(data_path: Path, other_clips: Sequence[Clip] = ()) -> list[Clip]:
    """Return the clips of `read_labelled_clips`, the ANNOTATED spans and `other_clips`."""
    if not data_path.exists():
        raise InputError(f"there is no file or directory {data_path}")
    clips = (
        _read_directory_clips(data_path, other_clips)
        if data_path.is_dir()
        else _read_file_clips(data_path)
    )
    if not clips:
        raise InputError(f"{data_path} lists no labelled recordings")
    return _unify_label_spellings(clips)


def read_regression_clips(data_path: Path, column: str) -> list[Clip]:
    """Read clips from a CSV or a directory's labels.csv; `column` is the positive target value."""
    table_path = data_path / LABEL_TABLE_NAME if data_path.is_dir() else data_path
    clips = []
    for row in read_table(table_path, ("file", column)).rows:
        if row.get_number(column) <= 0:
            raise row.make_error(f"`{column}` is {row.get_text(column)}; it must be above 0")
        clips.append(replace(_parse_clip_row(row), value=row.get_number(column)))
    if not clips:
        raise InputError(f"{table_path} lists no recordings")
    return clips


def _read_file_clips(path: Path) -> list[Clip]:
    if detect_label_format(path):
        return _read_selection_clips([path], RecordingIndex(find_audio_files([path.parent])))
    if path.suffix.lower() in (".csv", ".tsv", ".txt"):
        rows = read_table(path, ("file", "label")).rows
        return [replace(_parse_clip_row(row), label=row.get_label("label")) for row in rows]
    recording_index = RecordingIndex([path])
    sibling_label_files = list(
        filter(recording_index.find_sibling, _find_label_files(path.parent, "*"))
    )
    if not sibling_label_files:
        raise InputError(
            f"{path} is not a CSV and has no matching Raven or Audacity label file; "
            "give a CSV of file,label or a directory with a subdirectory for each class"
        )
    return _read_selection_clips(sibling_label_files, recording_index)


def _read_directory_clips(directory: Path, other_clips: Sequence[Clip]) -> list[Clip]:
    table_path = directory / LABEL_TABLE_NAME
    clips = (
        _read_file_clips(table_path) if table_path.is_file() else _infer_directory_clips(directory)
    )
    clips += other_clips
    used_paths = {clip.path.resolve() for clip in clips}
    unused_paths = [
        path for path in _glob_visible(directory, "**/*") if path.resolve() not in used_paths
    ]
    unlabelled_reason = (
        f"not listed in {LABEL_TABLE_NAME}" if table_path.is_file() else "with no label"
    )
    for suffixes, reason in (
        (AUDIO_SUFFIXES, unlabelled_reason),
        (_UNSUPPORTED_SUFFIXES, "to be converted to WAV or FLAC first"),
    ):
        if skipped_paths := [path for path in unused_paths if path.suffix.lower() in suffixes]:
            logger.warning(
                "skipped %d recording(s) %s, such as %s",
                len(skipped_paths),
                reason,
                skipped_paths[0],
            )
    return clips


def _infer_directory_clips(directory: Path) -> list[Clip]:
    audio_paths = find_audio_files([directory], log_skipped=False)
    label_files = _find_label_files(directory, "**/*")
    clips = _read_selection_clips(label_files, RecordingIndex(audio_paths))
    if not label_files:
        relative_paths = [
            (path, path.absolute().relative_to(directory.absolute())) for path in audio_paths
        ]
        clips = [
            Clip(path, relative_path.parts[0])
            for path, relative_path in relative_paths
            if len(relative_path.parts) > 1
        ]
    if not clips:
        raise InputError(
            f"the recordings in {directory} have no labels; put them in a subdirectory for each "
            "class, give a CSV of file,label, or save Raven or Audacity labels in the same "
            "directory"
        )
    return clips


def _parse_clip_row(row: Row) -> Clip:
    start_s, end_s = row.get_optional_number("start_s") or 0.0, row.get_optional_number("end_s")
    if start_s < 0 or (end_s is not None and end_s <= start_s):
        raise row.make_error("`start_s` must be 0 or more, and `end_s` after it")
    group, fold = (
        _normalize_optional_label(row.get_optional_text(column)) for column in ("group", "fold")
    )
    channel = row.get_optional_channel()
    channels = (channel,) if channel else None
    return Clip(
        row.get_path(),
        group=group,
        fold=fold,
        start_s=start_s,
        end_s=end_s,
        channels=channels,
        location=row.location,
    )


def _normalize_optional_label(cell: str | None) -> str | None:
    return cell and normalize_label(cell)


def _glob_visible(directory: Path, pattern: str) -> list[Path]:
    return [
        path
        for path in sorted(directory.glob(pattern))
        if not any(part.startswith(".") for part in path.relative_to(directory).parts)
    ]


def _find_label_files(directory: Path, pattern: str) -> list[Path]:
    return list(filter(detect_label_format, _glob_visible(directory, pattern)))


def _read_selection_clips(
    label_files: Sequence[Path], recording_index: RecordingIndex
) -> list[Clip]:
    selections = (
        selection for path in label_files for selection in read_selections(path, recording_index)
    )
    return [
        Clip(
            selection.path,
            selection.label,
            start_s=selection.start_s,
            end_s=selection.end_s,
            channels=selection.channels,
            location=selection.location,
        )
        for selection in selections
    ]


def normalize_label(label: str) -> str:
    """Return a comparison key that ignores case, whitespace, Unicode form and a final period."""
    label = re.sub(r"^(\d+)[.,]0+$", r"\1", label)  # a spreadsheet may format 3 as 3.0
    return " ".join(unicodedata.normalize("NFKC", label).casefold().split()).rstrip(".")


def _unify_label_spellings(clips: Sequence[Clip]) -> list[Clip]:
    """Replace equivalent labels with their most frequent, or their reserved, spelling."""
    spellings = {BACKGROUND: BACKGROUND, UNKNOWN: UNKNOWN, ANNOTATED: ANNOTATED}
    for label, _ in Counter(clip.label for clip in clips).most_common():
        # macOS may store a directory name in decomposed form (NFD).
        spellings.setdefault(normalize_label(label), unicodedata.normalize("NFC", label))
    return [replace(clip, label=spellings[normalize_label(clip.label)]) for clip in clips]
