"""Recognition of the table columns that select a segment of a recording: times and a channel."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from rtacoustic.errors import InputError

# Keyed by the standard column name. `offset` is resolved from the other columns.
_ROLE_PATTERNS = {
    "start_s": "start|begin|onset|from|tmin|t_min|xmin",
    "end_s": "end|stop|to|until|tmax|t_max|xmax",
    "duration_s": "duration|dur|delta_time|length(?=.)",
    "offset": "offset",
}
_PREFIX_PATTERN = "(?:(?:t|time|event|call|segment|clip|selection|file)_?)?"
_SECONDS_PER_UNIT = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("ms", "msec", "millis", "milliseconds"), 1e-3),
    **dict.fromkeys(("min", "mins", "minutes"), 60.0),
}
_SUFFIX_PATTERN = f"(?:_?time)?(?:(?:_in)?_?(?P<unit>{'|'.join(_SECONDS_PER_UNIT)}))?"
_CHANNEL_PATTERN = re.compile("(?:channel|chan|ch)(?:_?(?:number|num|no|nr|id))?")

# Columns that match one of these and have no role are refused.
_CHANNEL_LIKE_PATTERN = re.compile(r"(?:^|_)(?:channel|chan(?:_|$)|ch(?:_|$))")
_TIME_LIKE_PATTERN = re.compile(
    r"(?:^|_)(?:start|begin|onset|end|stop|finish|offset|duration|time)"
    r"(?:s|ed|ing|ning|time|stamp|code|sample|frame|pos|idx|index)?(?:_|$)"
    r"|^(?:t[012]?|length)(?:_?(?:m?s|sec|samples?|frames?))?$|^sec(?:ond)?s$"
)
_OTHER_QUANTITY_PATTERN = re.compile(
    r"(?:^|_)(?:k?hz|freq|frequency|k?m|deg|db|lat|lon|latitude|longitude|zone|date)(?:_|$)"
)


class SegmentColumn(NamedTuple):
    name: str
    scale: float  # converts its values to seconds; 1 for a channel


def find_segment_columns(columns: Sequence[str], path: Path) -> dict[str, SegmentColumn]:
    """Map `start_s`, `end_s`, `duration_s` and `channel` to those of `columns` that give them.

    `columns` are the normalized names of the non-empty columns of the table at `path`. Raises
    InputError for one that may select a segment and cannot be interpreted: ignoring it would
    silently attach labels to the wrong audio.
    """
    candidates: dict[str, list[SegmentColumn]] = {}
    unresolved_names = []
    for name in columns:
        if parsed := _parse_column_name(name):
            candidates.setdefault(parsed[0], []).append(SegmentColumn(name, parsed[1]))
        elif not _OTHER_QUANTITY_PATTERN.search(name):
            unresolved_names.append(name)
    for column in candidates.pop("offset", []):
        # DCASE's onset and offset are an interval; so are librosa's offset and duration.
        if any("onset" in start.name for start in candidates.get("start_s", [])):
            candidates.setdefault("end_s", []).append(column)
        elif "file" in column.name or candidates.keys() - {"channel"} == {"duration_s"}:
            candidates.setdefault("start_s", []).append(column)
        else:
            unresolved_names.append(column.name)
    selected = {role: _select_column(role, options, path) for role, options in candidates.items()}
    has_start = "start_s" in selected
    has_interval = has_start and ("end_s" in selected or "duration_s" in selected)
    for name in unresolved_names:
        if "channel" not in selected and _CHANNEL_LIKE_PATTERN.search(name):
            raise InputError(
                f"{path}: the column `{name}` looks like a channel. Name it `channel`, counted "
                "from 1, or rename or delete it if it does not select one."
            )
        # Without a start, a bare `length` is more likely a vessel's or an animal's.
        if not has_interval and _TIME_LIKE_PATTERN.search(name) and (has_start or name != "length"):
            raise InputError(
                f"{path}: the column `{name}` looks like a time. Give the labelled interval as "
                "`start_s` and `end_s`, in seconds from the start of the file, or rename or "
                "delete the column if it does not select one."
            )
    return selected


def _parse_column_name(name: str) -> tuple[str, float] | None:
    """Return the role and the scale of the column `name`, or None if it has no role."""
    if _CHANNEL_PATTERN.fullmatch(name):
        return "channel", 1.0
    for role, pattern in _ROLE_PATTERNS.items():
        if match := re.fullmatch(f"{_PREFIX_PATTERN}(?:{pattern}){_SUFFIX_PATTERN}", name):
            return role, _SECONDS_PER_UNIT[match["unit"] or "s"]
    return None


def _select_column(role: str, options: list[SegmentColumn], path: Path) -> SegmentColumn:
    options = [column for column in options if column.name == role] or options
    if len(options) > 1:
        raise InputError(
            f"{path}: the columns `{options[0].name}` and `{options[1].name}` could both be "
            f"`{role}`. Give that name to the right one."
        )
    return options[0]
