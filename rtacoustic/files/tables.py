"""Reader and writer for CSV files in the dialects that spreadsheets save."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TextIO

from rtacoustic.errors import InputError
from rtacoustic.files.atomic import replace_atomically
from rtacoustic.files.segment_columns import SegmentColumn, find_segment_columns

_Record = tuple[int, list[str]]  # first line number, cells

_DELIMITERS = ",;\t|"
_BYTE_ORDER_MARK = "\ufeff"
# A spreadsheet evaluates a cell with this prefix as a formula. Leading apostrophes match too, so
# that adding one on writing and removing one on reading round-trips any text.
_FORMULA_PATTERN = re.compile(r"'*[=+\-@\t\r]")
# Keyed by decimal mark. The thousands separator is the other mark, a space or an apostrophe.
_NUMBER_PATTERNS = {
    decimal_mark: re.compile(
        rf"[+-]?(?=[{decimal_mark}]?\d)([1-9]\d{{0,2}}([{grouping_mark}\s'\u2019]\d{{3}})+|\d*)"
        rf"([{decimal_mark}]\d*)?([eE][+-]?\d+)?"
    )
    for decimal_mark, grouping_mark in (".,", ",.")
}


@dataclass(frozen=True)
class Row:
    """One record, indexed by column name. A missing cell is treated as empty."""

    source_path: Path
    line_number: int
    cells: Mapping[str, str]
    decimal_mark: str | None
    derived_numbers: Mapping[str, float] = field(default_factory=dict)  # precede `cells`

    @property
    def location(self) -> str:
        return f"{self.source_path}, line {self.line_number}"

    def make_error(self, message: str) -> InputError:
        """Return an InputError that prefixes `message` with this row's file and line number."""
        return InputError(f"{self.location}: {message}")

    def get_optional_text(self, column: str) -> str | None:
        """Return the text in `column`, or None if it is empty."""
        return self.cells.get(column) or None

    def get_text(self, column: str) -> str:
        """Return the text in `column`; raise InputError if it is empty."""
        text = self.get_optional_text(column)
        if text is None:
            raise self.make_error(f"`{column}` is empty. Fill it in or delete the row.")
        return text

    def get_label(self, column: str) -> str:
        """Return the text in `column` with whitespace collapsed; reject control characters."""
        label = " ".join(self.get_text(column).split())
        if any(unicodedata.category(character) == "Cc" for character in label):
            raise self.make_error(f"the label {label!r} contains a control character; retype it")
        return label

    def get_optional_number(self, column: str) -> float | None:
        """Return the finite number in `column`, or None if it is empty."""
        has_value = column in self.derived_numbers or self.get_optional_text(column)
        return self.get_number(column) if has_value else None

    def get_optional_channel(self) -> int | None:
        """Return the 1-based channel number in `channel`, or None if it is empty."""
        channel = self.get_optional_number("channel")
        if channel is not None and (channel < 1 or not channel.is_integer()):
            raise self.make_error(f"`channel` is {channel:g}. Write an integer, counted from 1.")
        return None if channel is None else int(channel)

    def get_number(self, column: str) -> float:
        """Return the finite number in `column`, parsed with the table's decimal mark."""
        if column in self.derived_numbers:
            return self.derived_numbers[column]
        text = self.get_text(column)
        values_by_mark = _parse_number_by_mark(text)
        if not values_by_mark:
            raise self.make_error(f"`{column}` is {text!r}. Write a plain number, such as 12.5.")
        if len(set(values_by_mark.values())) == 1:
            return next(iter(values_by_mark.values()))
        if self.decimal_mark is None:
            raise self.make_error(
                f"`{column}` is {text!r}, which may mean {values_by_mark['.']:g} or "
                f"{values_by_mark[',']:g}. "
                "Write it without a thousands separator, or with one more decimal."
            )
        return values_by_mark[self.decimal_mark]

    def get_path(self, column: str = "file") -> Path:
        """Return the absolute path of the existing file in `column`, relative to the table."""
        text = self.get_text(column)
        for candidate in (text, text.replace("\\", "/")):
            path = self.source_path.parent / Path(candidate).expanduser()
            if path.is_file():
                return path.absolute()
        raise self.make_error(
            f"there is no file {text!r}. "
            f"Paths are relative to {self.source_path.absolute().parent}."
        )


@dataclass(frozen=True)
class Table:
    """A table's normalized column names and its non-empty rows."""

    columns: tuple[str, ...]
    rows: tuple[Row, ...]
    delimiter: str
    decimal_mark: str | None
    header_last_line: int  # 1-based; a quoted heading may span lines


def normalize_column_name(heading: str) -> str:
    """Convert `heading` to snake case: "Range (m)" becomes `range_m`."""
    return "_".join(re.findall(r"[^\W_]+", heading.casefold()))


def read_table(path: Path, required_columns: Sequence[str] = ("file",)) -> Table:
    """Read a UTF-8 table whose header is the first line with all `required_columns`.

    The delimiter is whichever of comma, semicolon, tab and vertical bar yields that header. Title
    rows above it, empty rows and repeated headers are skipped. If `file` is required, the rows'
    `start_s`, `end_s` and `channel` numbers come from whichever columns give them.
    """
    table = _parse_table(read_text(path), Path(path), required_columns)
    if "file" not in required_columns:
        return table
    nonempty_columns = [
        column for column in table.columns if any(row.cells.get(column) for row in table.rows)
    ]
    segment_columns = find_segment_columns(nonempty_columns, Path(path))
    return replace(table, rows=tuple(_derive_segment(row, segment_columns) for row in table.rows))


def _derive_segment(row: Row, segment_columns: Mapping[str, SegmentColumn]) -> Row:
    numbers = {
        role: row.get_number(column.name) * column.scale
        for role, column in segment_columns.items()
        if row.get_optional_text(column.name)
    }
    if "duration_s" in numbers:
        numbers.setdefault("end_s", numbers.get("start_s", 0.0) + numbers["duration_s"])
    return replace(row, derived_numbers=numbers)


def read_headerless_rows(path: Path, columns: Sequence[str]) -> list[Row]:
    """Read tab-separated lines without header or quoting, naming the cells by `columns`."""
    lines = read_text(path).removeprefix(_BYTE_ORDER_MARK).splitlines()
    records = [
        (line_number, [cell.strip() for cell in line.split("\t", len(columns) - 1)])
        for line_number, line in enumerate(lines, start=1)
        if line.strip()
    ]
    decimal_mark = _infer_decimal_mark((cell for _, cells in records for cell in cells), "\t")
    return [
        Row(Path(path), line_number, dict(zip(columns, cells, strict=False)), decimal_mark)
        for line_number, cells in records
    ]


def read_text(path: Path) -> str:
    """Return the UTF-8 text of `path`, preserving line endings and any byte-order mark."""
    try:
        with suppress(UnicodeDecodeError):
            # UTF-16 without a byte-order mark is valid UTF-8 that is full of NULs.
            if "\0" not in (text := Path(path).read_bytes().decode("utf-8")):
                return text
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    raise InputError(
        f"{path} is not UTF-8 text. Save it with the encoding UTF-8 in a text editor, or, if it is "
        'a CSV, as "CSV UTF-8" in a spreadsheet.'
    )


def escape_cell(value: object) -> str:
    """Format `value` as a cell, escaped against formula injection; `read_table` unescapes it."""
    if value is None:
        return ""
    if isinstance(value, str) and _FORMULA_PATTERN.match(value):
        return "'" + value
    return str(value)


class TableWriter:
    """CSV writer that emits the header on construction. Open `stream` with `newline=""`."""

    def __init__(self, stream: TextIO, columns: Sequence[str], delimiter: str = ",") -> None:
        self._columns = tuple(columns)
        self._writer = csv.writer(stream, delimiter=delimiter, lineterminator="\n")
        self._writer.writerow(map(escape_cell, self._columns))

    def write_row(self, row: Mapping[str, object]) -> None:
        """Write the values of `row` in column order; a missing value is an empty cell."""
        self._writer.writerow(escape_cell(row.get(column)) for column in self._columns)


def write_table(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    """Replace `path` with a CSV of `rows`, whose keys are its columns."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    with (
        replace_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", newline="") as stream,
    ):
        writer = TableWriter(stream, columns)
        for row in rows:
            writer.write_row(row)


def append_row(path: Path, row: Mapping[str, object]) -> None:
    """Append `row` to the table at `path`, creating the file and any missing column.

    The header is located by the first key of `row`. The table's delimiter, decimal mark and other
    lines are preserved.
    """
    text = read_text(path) if Path(path).exists() else ""
    if not text.strip(_BYTE_ORDER_MARK + " \r\n"):
        write_table(path, [row])
        return
    table = _parse_table(text, Path(path), list(row)[:1])
    lines = io.StringIO(text, newline="").readlines()
    header = lines[table.header_last_line - 1].rstrip("\r\n")
    line_ending = lines[table.header_last_line - 1][len(header) :] or "\n"
    new_columns = [column for column in row if column not in table.columns]
    lines[table.header_last_line - 1] = table.delimiter.join([header, *new_columns]) + line_ending
    lines[-1] = lines[-1].rstrip("\r\n") + line_ending
    with (
        replace_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", newline="") as stream,
    ):
        stream.writelines(lines)
        csv.writer(stream, delimiter=table.delimiter, lineterminator=line_ending).writerow(
            _format_localized_cell(row.get(column), table)
            for column in (*table.columns, *new_columns)
        )


def _format_localized_cell(value: object, table: Table) -> str:
    if not isinstance(value, float):
        return escape_cell(value)
    text = str(value).replace(".", table.decimal_mark or ".")
    # A trailing zero prevents 1.234 from being parsed as 1234.
    return text + "0" if len(set(_parse_number_by_mark(text).values())) > 1 else text


def _parse_table(text: str, source_path: Path, required_columns: Sequence[str]) -> Table:
    delimiter, records = _find_header(
        text.removeprefix(_BYTE_ORDER_MARK), source_path, required_columns
    )
    (header_line, headings), *body = records
    columns = tuple(map(normalize_column_name, headings))
    for column in columns:
        if column and columns.count(column) > 1:
            raise InputError(
                f"{source_path} has two columns named `{column}`. Rename or delete one."
            )
    body = [(line_number, cells) for line_number, cells in body if cells != headings]
    decimal_mark = _infer_decimal_mark((cell for _, cells in body for cell in cells), delimiter)
    rows = []
    for line_number, cells in body:
        row = Row(
            source_path,
            line_number,
            dict(zip(columns, map(_unescape_cell, cells), strict=False)),
            decimal_mark,
        )
        if any(cells[len(columns) :]):
            raise row.make_error(
                f"there are more cells than the header's {len(columns)}. "
                f"Put quotes around a value that contains {delimiter!r}."
            )
        rows.append(row)
    header_last_line = header_line + "".join(headings).count("\n")
    return Table(columns, tuple(rows), delimiter, decimal_mark, header_last_line)


def _find_header(
    text: str, source_path: Path, required_columns: Sequence[str]
) -> tuple[str, list[_Record]]:
    """Return the delimiter and the non-empty records, starting with the header."""
    best_match: list[str] = []
    for delimiter in _DELIMITERS:
        records, quotes_closed = _parse_records(text, delimiter, source_path)
        for index, (_, cells) in enumerate(records):
            names = set(map(normalize_column_name, cells))
            matched_columns = [column for column in required_columns if column in names]
            if len(matched_columns) == len(required_columns):
                if not quotes_closed:
                    raise InputError(f"{source_path}, line {records[-1][0]}: close the open quote")
                return delimiter, records[index:]
            best_match = max(best_match, matched_columns, key=len)
    missing = " or ".join(f"`{column}`" for column in required_columns if column not in best_match)
    raise InputError(
        f"{source_path} has no column named {missing}. "
        f"Its header row needs: {', '.join(required_columns)}."
    )


def _parse_records(text: str, delimiter: str, source_path: Path) -> tuple[list[_Record], bool]:
    """Return the non-empty records, and whether the last record's quotes are closed."""
    lines = io.StringIO(text + "\n\n\n", newline="")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    records, line_number = [], 1
    try:
        for cells in reader:
            records.append((line_number, [cell.strip() for cell in cells]))
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{source_path}, line {line_number}: this is not a table ({error})"
        ) from None
    return [record for record in records if any(record[1])], not records[-1][1]


def _unescape_cell(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA_PATTERN.match(cell) else cell


def _parse_number_by_mark(text: str) -> dict[str, float]:
    """Return the finite value of `text` for each decimal mark with which it parses."""
    text = text.replace("\u2212", "-")
    values_by_mark = {
        decimal_mark: float(re.sub(rf"[^\d{decimal_mark}eE+-]", "", text).replace(",", "."))
        for decimal_mark, pattern in _NUMBER_PATTERNS.items()
        if pattern.fullmatch(text)
    }
    return {
        decimal_mark: value
        for decimal_mark, value in values_by_mark.items()
        if math.isfinite(value)
    }


def _infer_decimal_mark(cells: Iterable[str], delimiter: str) -> str | None:
    """Return the decimal mark of the unambiguous numbers, or else the default for `delimiter`.

    Returns None if the cells are inconsistent or ambiguous.
    """
    numbers = {cell: _parse_number_by_mark(cell) for cell in cells if "." in cell or "," in cell}
    numbers = {cell: values_by_mark for cell, values_by_mark in numbers.items() if values_by_mark}
    unambiguous_marks = {
        decimal_mark
        for values_by_mark in numbers.values()
        if len(values_by_mark) == 1
        for decimal_mark in values_by_mark
    }
    if unambiguous_marks:
        return unambiguous_marks.pop() if len(unambiguous_marks) == 1 else None
    default_mark, grouping_mark = ",." if delimiter == ";" else ".,"
    return None if any(grouping_mark in cell for cell in numbers) else default_mark
