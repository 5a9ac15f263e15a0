import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rtacoustic.errors import InputError
from rtacoustic.files.tables import TableWriter, append_row, read_table, write_table


def parse_table_text(tmp_path, text, required_columns=("file", "range_m")):
    path = tmp_path / "table.csv"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_table(path, required_columns)


@pytest.mark.parametrize(
    "text",
    [
        "file,range_m\na.wav,1200.5\nb.wav,3\n",
        "\ufefffile,range_m\r\na.wav,1200.5\r\nb.wav,3",
        "file,range_m\ra.wav,1200.5\rb.wav,3\r",
        "File;Range (m)\na.wav;1200,5\nb.wav;3\n",
        "sep=;\nFILE;RANGE_M;;\na.wav;1.200,5;;\n;;;\nb.wav;3;;\n",
        "file\trange_m\na.wav\t1 200,5\nb.wav\t3\n",
        'Survey, May\n\n range_m , file\n"1,200.5", a.wav \n\n range_m , file\n+3e0,"b.wav"\n',
    ],
)
def test_spreadsheet_dialects_parse_to_same_rows(tmp_path, text):
    rows = parse_table_text(tmp_path, text).rows
    assert [(row.get_text("file"), row.get_number("range_m")) for row in rows] == [
        ("a.wav", 1200.5),
        ("b.wav", 3),
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("file,range_m\na,1.234\n", 1.234),
        ("file;range_m\na;1,234\n", 1.234),
        ("file;range_m\na;1.234\nb;2,5\n", 1234),
        ("file;range_m\na;1.234\nb;2.5\n", 1.234),
        ('file,range_m\na,"1,234"\nb,2.5\n', 1234),
    ],
)
def test_decimal_mark_is_inferred_from_other_cells(tmp_path, text, expected):
    assert parse_table_text(tmp_path, text).rows[0].get_number("range_m") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file;range_m\na;1.234\n", "line 2.*1.234 or 1234"),
        ("file,range_m\n\na,far\n", "line 3.*'far'"),
        ("file,range_m\na,nan\n", "'nan'"),
        ("file,range_m\na,1e999\n", "'1e999'"),
        ("file,range_m\na,\n", "`range_m` is empty"),
        ("file,range_m\na,1,5\n", "more cells"),
        ("file,distance\na,1\n", "no column named `range_m`"),
        ("file,range_m,Range (m)\na,1,2\n", "two columns"),
        ('file,range_m,note\na,1,"open\nb,2,\n', "line 2.*quot"),
        ("file,range_m\né,1\n".encode("cp1252"), "UTF-8"),
    ],
)
def test_invalid_or_ambiguous_table_raises_error_with_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        parse_table_text(tmp_path, text).rows[0].get_number("range_m")


def test_paths_resolve_relative_to_table_with_either_separator(tmp_path):
    (tmp_path / "day").mkdir()
    (tmp_path / "day/a.wav").touch()
    rows = parse_table_text(tmp_path, "file\nday/a.wav\nday\\a.wav\nb.wav\n", ["file"]).rows
    assert rows[0].get_path() == rows[1].get_path() == tmp_path / "day/a.wav"
    with pytest.raises(InputError, match=r"line 4.*b\.wav"):
        rows[2].get_path()


def test_writer_escapes_formula_text_but_not_numbers():
    stream = io.StringIO()
    TableWriter(stream, "abcd").write_row({"a": "=1+1", "b": -1.5, "c": "-6 dB"})
    assert stream.getvalue() == "a,b,c,d\n'=1+1,-1.5,'-6 dB,\n"


@given(st.text("=+-@'\",;\n aé", min_size=1).filter(lambda text: text == text.strip()))
def test_cell_text_round_trips(tmp_path_factory, text):
    path = tmp_path_factory.mktemp("table") / "table.csv"
    write_table(path, [{"file": "a", "label": text}])
    append_row(path, {"file": "b", "label": text})
    assert [row.get_text("label") for row in read_table(path).rows] == [text, text]


def test_append_row_preserves_dialect_and_existing_lines(tmp_path):
    path = tmp_path / "table.csv"
    path.write_bytes("\ufeffSurvey\r\nNote;File;X (m)\r\nkeep;a.wav;0,5".encode())
    append_row(path, {"file": "b.wav", "x_m": 1.234, "y_m": -2.5})
    assert path.read_bytes().decode() == (
        "\ufeffSurvey\r\nNote;File;X (m);y_m\r\nkeep;a.wav;0,5\r\n;b.wav;1,2340;-2,5\r\n"
    )
