"""Raven selection tables and Audacity label files, matched to their recordings."""

import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from rtacoustic.errors import InputError
from rtacoustic.files.audio import Recording
from rtacoustic.files.tables import Row, normalize_column_name, read_headerless_rows, read_table

_RAVEN_TIME_COLUMNS = ("begin_time_s", "end_time_s")
_RAVEN_LABEL_COLUMNS = (
    "annotation",
    "label",
    "class",
    "species",
    "call_type",
    "tags",
    "common_name",
)
_TIME_TOLERANCE_S = 0.01  # Raven rounds its columns to different precisions
_AUDACITY_LINE_PATTERN = re.compile(r"^\s*\d[\d.,eE+-]*\t\d[\d.,eE+-]*(\t|$)", re.MULTILINE)


class Selection(NamedTuple):
    """A labelled time interval of the recording at `path`."""

    path: Path
    label: str
    start_s: float
    end_s: float
    channels: tuple[int, ...] | None = None  # of the file, from 1; None if not specified
    location: str = ""  # the label file and line


class RecordingIndex:
    """Recording paths indexed by name and stem: an archive has thousands of them and of labels."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.paths_by_name: dict[str, list[Path]] = defaultdict(list)
        self._paths_by_stem: dict[tuple[Path, str], Path] = {}
        for path in paths:
            self.paths_by_name[path.name].append(path)
            self._paths_by_stem.setdefault((path.parent.resolve(), path.stem.casefold()), path)

    def find_sibling(self, label_path: Path) -> Path | None:
        """Return the sibling recording whose stem is the longest prefix of `label_path.name`."""
        directory, name = label_path.parent.resolve(), label_path.name.casefold()
        stems = (name[:end] for end in range(len(name), 0, -1) if not name[end : end + 1].isalnum())
        return next(
            filter(None, (self._paths_by_stem.get((directory, stem)) for stem in stems)), None
        )


def detect_label_format(path: Path) -> Literal["raven", "audacity"] | None:
    """Return the label format of `path`, or None for other files, such as notes or licences."""
    if path.suffix.lower() != ".txt" or not path.is_file():
        return None
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        # A label file in UTF-16 must be detected too, so that it is refused rather than skipped.
        text = re.sub("[\0\ufffd]", "", file.read(8192))
    if _RAVEN_TIME_COLUMNS[0] in normalize_column_name(text):
        return "raven"
    return "audacity" if _AUDACITY_LINE_PATTERN.search(text) else None


def read_selections(path: Path, recording_index: RecordingIndex) -> list[Selection]:
    """Read the selections of the Raven table or Audacity label file at `path`.

    Those programs show a file without its gaps; the times returned include them.
    """
    selections = _read_stored_selections(path, recording_index)
    recordings: dict[Path, Recording] = {}
    for recording_path in {selection.path for selection in selections}:
        with suppress(InputError):  # reported when the audio is read
            recordings[recording_path] = Recording(recording_path, warn=False)
    for index, selection in enumerate(selections):
        if recording := recordings.get(selection.path):
            start_s = recording.convert_from_stored_s(selection.start_s)
            end_s = recording.convert_from_stored_s(selection.end_s, is_end=True)
            selections[index] = selection._replace(start_s=start_s, end_s=max(start_s, end_s))
    return selections


def _read_stored_selections(path: Path, recording_index: RecordingIndex) -> list[Selection]:
    sibling_path = recording_index.find_sibling(path)
    if detect_label_format(path) == "raven":
        return _read_raven_selections(path, sibling_path, recording_index)
    # A line that starts with a backslash is the frequency range of the preceding label.
    rows = [
        row
        for row in read_headerless_rows(path, ("start", "end", "label"))
        if row.cells["start"] != "\\"
    ]
    return [
        _make_selection(
            row,
            sibling_path,
            row.get_number("start"),
            row.get_number("end"),
            row.get_label("label"),
        )
        for row in rows
    ]


def _read_raven_selections(
    path: Path, sibling_path: Path | None, recording_index: RecordingIndex
) -> list[Selection]:
    table = read_table(path, _RAVEN_TIME_COLUMNS)
    nonempty_columns = (
        name
        for name in _RAVEN_LABEL_COLUMNS
        if any(row.get_optional_text(name) for row in table.rows)
    )
    label_column = next(nonempty_columns, None)
    # Raven lists a selection once for each view and channel.
    channels_by_selection: dict[Selection, set[int]] = defaultdict(set)
    locations: dict[Selection, str] = {}
    for row in table.rows:
        if label_column is None:
            raise InputError(f"{path} has no labels; add a column named Annotation and fill it in")
        begin_s, end_s = map(row.get_number, _RAVEN_TIME_COLUMNS)
        # In a multi-file table, begin and end times are cumulative across files.
        offset_s = row.get_optional_number("file_offset_s")
        start_s = begin_s if offset_s is None else offset_s
        recording_path = _resolve_recording_path(row, sibling_path, recording_index)
        if abs(start_s - begin_s) > _TIME_TOLERANCE_S and not _get_declared_path(row):
            raise row.make_error(
                "`File Offset (s)` differs from `Begin Time (s)`, so the table covers several "
                "files; add Raven's Begin File measurement"
            )
        selection = _make_selection(
            row, recording_path, start_s, start_s + end_s - begin_s, row.get_label(label_column)
        )
        selection = selection._replace(
            location=locations.setdefault(selection._replace(location=""), row.location)
        )
        channel = row.get_optional_channel()
        channels_by_selection[selection].update([channel] if channel else [])
    if (
        "file_offset_s" not in table.columns
        and len({selection.path for selection in channels_by_selection}) > 1
    ):
        raise InputError(f"{path} covers several files; add Raven's File Offset (s) measurement")
    return [
        selection._replace(channels=tuple(sorted(channels)) or None)
        for selection, channels in channels_by_selection.items()
    ]


def _get_declared_path(row: Row) -> str | None:
    return row.get_optional_text("begin_path") or row.get_optional_text("begin_file")


def _resolve_recording_path(
    row: Row, sibling_path: Path | None, recording_index: RecordingIndex
) -> Path | None:
    """Return a Raven row's recording. The declared path may be stale or from another computer."""
    declared_path = _get_declared_path(row)
    if declared_path is None:
        return sibling_path
    path = Path(declared_path.replace("\\", "/"))
    if sibling_path and sibling_path.name == path.name:
        return sibling_path
    if (row.source_path.parent / path).is_file():
        return row.source_path.parent / path
    if len(same_name_paths := recording_index.paths_by_name[path.name]) == 1:
        return same_name_paths[0]
    if sibling_path and sibling_path.stem == path.stem:
        return sibling_path
    raise row.make_error(f"cannot find {declared_path}; put it in this table's directory")


def _make_selection(
    row: Row, recording_path: Path | None, start_s: float, end_s: float, label: str
) -> Selection:
    if recording_path is None:
        raise InputError(
            f"no recording matches {row.source_path}; name it after one in the same directory, "
            "as in bay.wav and bay.txt"
        )
    if not 0 <= start_s <= end_s:
        raise row.make_error(f"a selection cannot run from {start_s:g} s to {end_s:g} s")
    return Selection(recording_path, label, start_s, end_s, location=row.location)
