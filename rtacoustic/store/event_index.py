"""An in-memory columnar index of a store, for interactive filters and counts.

SQLite takes about a second to group a million rows, and its read lock would block the daemon's
writes for that long. The index needs 45 bytes an event, and is updated in short transactions.
"""

from collections import defaultdict
from itertools import count
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from rtacoustic.files.labels import normalize_label
from rtacoustic.store.event_table import EventTable
from rtacoustic.store.reviews import REVIEW_STATES, ReviewState

SECTOR_COUNT = 24

_Degrees = Annotated[float, Meta(ge=0, le=360)]
_UnixTime = Annotated[float, Meta(ge=-1e12, le=1e12)]
_Indices = NDArray[np.intp]

# Name: (SQL expression, dtype). NULL becomes NaN, and text becomes an integer code.
_COLUMNS: dict[str, tuple[str, type]] = {
    "number": ("number", np.int64),
    "time_s": ("coalesce(round((julianday(time) - 2440587.5) * 86400, 3), -9e999)", np.float64),
    "confidence": ("confidence", np.float64),
    "direction_deg": ("coalesce(compass_deg, azimuth_deg)", np.float64),
    "is_compass": ("compass_deg IS NOT NULL", np.bool_),
    "label": ("coalesce(review_label, label, '')", np.int32),
    "node": ("node", np.int32),
    "review": ("coalesce(review, 'unreviewed')", np.int32),
}


class EventQuery(Struct, frozen=True, forbid_unknown_fields=True):
    """Criteria that an event must all meet. The label is the user's, or else the model's."""

    since_s: _UnixTime | None = None
    until_s: _UnixTime | None = None  # exclusive
    label: str | None = None
    node: str | None = None
    review: ReviewState | None = None
    min_confidence: Annotated[float, Meta(ge=0, le=1)] | None = None
    max_confidence: Annotated[float, Meta(ge=0, le=1)] | None = None
    from_deg: _Degrees | None = None  # from_deg > to_deg wraps through 0
    to_deg: _Degrees | None = None  # exclusive


class EventIndex:
    """Events are addressed by their index in the columns, which are sorted by number."""

    def __init__(self, table: EventTable) -> None:
        self._table = table
        self._columns: dict[str, NDArray[Any]] = {
            name: np.empty(0, dtype) for name, (_, dtype) in _COLUMNS.items()
        }
        self._codes = {
            name: defaultdict[str, int](count().__next__) for name in ("label", "node", "review")
        }
        self._revision = table.read_revision()

    def refresh_columns(self) -> None:
        """Read the events that were added or changed since the last call."""
        expressions, numbers = [sql for sql, _ in _COLUMNS.values()], self._columns["number"]
        last_number = int(numbers[-1]) if len(numbers) else 0
        revision = self._table.read_revision()
        if pages := list(map(self._convert_rows, self._table.iter_new(expressions, last_number))):
            self._columns = {
                name: np.concatenate([column, *(page[name] for page in pages)])
                for name, column in self._columns.items()
            }
        if rows := self._table.select_changed(expressions, self._revision, last_number):
            changed = self._convert_rows(rows)
            indices = np.searchsorted(numbers, changed["number"])
            for name, column in self._columns.items():
                column[indices] = changed[name]
        self._revision = revision

    def find_matches(self, query: EventQuery) -> _Indices:
        """Return the indices of the matches, sorted by time and then by number."""
        columns = self._columns
        mask = np.ones(len(columns["number"]), bool)
        for name, compare, bound in (
            ("time_s", np.greater_equal, query.since_s),
            ("time_s", np.less, query.until_s),
            ("confidence", np.greater_equal, query.min_confidence),
            ("confidence", np.less_equal, query.max_confidence),
        ):
            if bound is not None:
                mask &= compare(columns[name], bound)
        if query.until_s is not None:
            mask &= np.isfinite(columns["time_s"])
        if query.label is not None:
            key = normalize_label(query.label)
            is_equal = [normalize_label(label) == key for label in self._codes["label"]]
            mask &= np.array(is_equal, bool)[columns["label"]]
        for name, text in (("node", query.node), ("review", query.review)):
            if text is not None:
                mask &= columns[name] == self._codes[name].get(text, -1)
        if (query.from_deg, query.to_deg) != (None, None):
            low_deg, high_deg = query.from_deg or 0, 360 if query.to_deg is None else query.to_deg
            combine = np.logical_and if low_deg <= high_deg else np.logical_or
            directions_deg = columns["direction_deg"]
            mask &= combine(directions_deg >= low_deg, directions_deg < high_deg)
        indices = np.flatnonzero(mask)
        return indices[np.argsort(columns["time_s"][indices], kind="stable")]

    def get_numbers(self, matches: _Indices) -> NDArray[np.int64]:
        return self._columns["number"][matches]

    def select_earlier(self, matches: _Indices, number: int) -> _Indices:
        """Return the `matches` that sort before event `number`, which need not be one of them."""
        numbers, times_s = self._columns["number"], self._columns["time_s"]
        if (index := np.searchsorted(numbers, number)) == len(numbers):
            return matches
        time_s, match_times_s = times_s[index], times_s[matches]
        is_earlier = (match_times_s < time_s) | ((match_times_s == time_s) & (matches < index))
        return np.compress(is_earlier, matches)

    def summarize_matches(self, matches: _Indices, utc_offset_s: int) -> dict[str, Any]:
        """Count `matches` by review state, by hour of the zone `utc_offset_s` and by sector."""
        times_s = self._columns["time_s"][matches]
        hours = np.floor((times_s[np.isfinite(times_s)] + utc_offset_s) / 3600)
        first_indices = np.flatnonzero(np.diff(hours, prepend=-np.inf))
        # Compass directions and azimuths have different origins, so only one kind is counted.
        is_compass = self._columns["is_compass"][matches]
        directions_deg = self._columns["direction_deg"][
            matches[is_compass] if is_compass.any() else matches
        ]
        sectors = (directions_deg[np.isfinite(directions_deg)] * (SECTOR_COUNT / 360)).astype(int)
        review_counts = self._count_texts("review", matches)
        return {
            "reviews": {state: review_counts.get(state, 0) for state in REVIEW_STATES},
            "hour_starts_s": (3600 * hours[first_indices] - utc_offset_s).astype(int).tolist(),
            "hour_counts": np.diff(first_indices, append=len(hours)).tolist(),
            "sector_counts": np.bincount(sectors % SECTOR_COUNT, minlength=SECTOR_COUNT).tolist(),
            "is_compass": bool(is_compass.any()),
        }

    def list_texts(self, name: str) -> list[str]:
        """Return the distinct non-empty values of the column `name`: label or node."""
        return sorted(filter(None, self._count_texts(name, slice(None))), key=str.casefold)

    def _count_texts(self, name: str, indices: _Indices | slice) -> dict[str, int]:
        counts = np.bincount(self._columns[name][indices]).tolist()
        return {text: n for text, n in zip(self._codes[name], counts, strict=False) if n}

    def _convert_rows(self, rows: list[Any]) -> dict[str, NDArray[Any]]:
        return {
            name: np.array(
                list(map(self._codes[name].__getitem__, values)) if name in self._codes else values,
                dtype,
            )
            for (name, (_, dtype)), values in zip(
                _COLUMNS.items(), zip(*rows, strict=True), strict=True
            )
        }
