import pytest

from rtacoustic.errors import InputError
from rtacoustic.files.labels import read_labelled_clips, read_regression_clips

RAVEN_HEADER = "Selection\tView\tChannel\tBegin Time (s)\tEnd Time (s)\tAnnotation"


def create_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text, encoding="utf-8")
    return root


def read_clip_tuples(data_path):
    return [(c.path.name, c.label, c.start_s, c.end_s) for c in read_labelled_clips(data_path)]


def test_class_directories_give_labels_and_warn_of_skipped_files(tmp_path, caplog):
    names = ["dog/a.wav", "dog/may/b.FLAC", "dog/._a.wav", "Background/c.ogg", "stray.wav"]
    create_files(
        tmp_path, dict.fromkeys(names, "") | {"dog/notes.txt": "from the park", "dog/memo.wac": ""}
    )
    assert [row[:2] for row in read_clip_tuples(tmp_path)] == [
        ("c.ogg", "background"),
        ("a.wav", "dog"),
        ("b.FLAC", "dog"),
    ]
    assert "stray.wav" in caplog.text
    assert "memo.wac" in caplog.text


def test_recording_missing_from_label_table_logs_warning(tmp_path, caplog):
    create_files(tmp_path, {"a.wav": "", "dog/new.wav": "", "labels.csv": "file,label\na.wav,dog"})
    assert read_clip_tuples(tmp_path) == [("a.wav", "dog", 0, None)]
    assert "1 recording(s) not listed in labels.csv" in caplog.text


def test_label_table_parses_optional_columns(tmp_path):
    text = "File;Label;Group;Fold;Start (s);End (s)\na.wav;Dog;Rex;1;0,5;2\n"
    text += "a.wav;dog;rex;1,0;;\na.wav;dog;;;3;\n"
    create_files(tmp_path, {"a.wav": "", "labels.csv": text})
    assert read_clip_tuples(tmp_path) == [
        ("a.wav", "dog", 0.5, 2),
        ("a.wav", "dog", 0, None),
        ("a.wav", "dog", 3, None),
    ]
    clips = read_labelled_clips(tmp_path / "labels.csv")
    assert [(clip.group, clip.fold) for clip in clips] == [("rex", "1"), ("rex", "1"), (None, None)]


def test_audacity_labels_match_recording_by_stem(tmp_path):
    labels = '0,5\t1,5\tbig "dog"\n\\\t100\t900\n3,0\t3,0\tbang\n'
    create_files(tmp_path, {"bay.wav": "", "bay_2.wav": "", "bay_2.txt": labels})
    expected = [("bay_2.wav", 'big "dog"', 0.5, 1.5), ("bay_2.wav", "bang", 3, 3)]
    assert read_clip_tuples(tmp_path) == read_clip_tuples(tmp_path / "bay_2.txt") == expected
    assert read_clip_tuples(tmp_path / "bay_2.wav") == expected


def test_raven_selection_is_deduplicated_across_views(tmp_path):
    table = (
        f"{RAVEN_HEADER}\n1\tWaveform 1\t1\t1.5\t2.5\torca\n1\tSpectrogram 1\t1\t1.5\t2.5\torca\n"
    )
    create_files(tmp_path, {"bay.wav": "", "bay.Table.1.selections.txt": table})
    assert read_clip_tuples(tmp_path) == [("bay.wav", "orca", 1.5, 2.5)]


def test_multi_file_raven_table_resolves_foreign_paths(tmp_path):
    table = f"{RAVEN_HEADER}\tBegin Path\tFile Offset (s)\n"
    table += "1\tS\t1\t1\t2\torca\tC:\\sea\\a.wav\t1\n2\tS\t1\t63\t65\tship\tC:\\sea\\b.wav\t3\n"
    create_files(tmp_path, {"a.wav": "", "june/b.wav": "", "all.txt": table})
    assert read_clip_tuples(tmp_path) == [("a.wav", "orca", 1, 2), ("b.wav", "ship", 3, 5)]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "have no labels"),
        ({"b.txt": "0\t1\tdog\n"}, "no recording matches"),
        ({"a.txt": "2\t1\tdog\n"}, "line 1.*from 2 s to 1 s"),
        ({"a.txt": f"{RAVEN_HEADER}\n1\tS\t1\t1\t2\t\n"}, "Annotation"),
        ({"labels.csv": "file,label\n"}, "no labelled recordings"),
        ({"labels.csv": "file,label\na.wav,\n"}, "line 2.*`label` is empty"),
        ({"labels.csv": "file,label,start_s,end_s\na.wav,x,2,1\n"}, "line 2.*end_s"),
    ],
)
def test_invalid_labels_raise_error_with_cause(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        read_labelled_clips(create_files(tmp_path, {"a.wav": ""} | files))


def test_regression_clips_parse_target_column(tmp_path):
    create_files(tmp_path, {"a.wav": "", "labels.csv": "file;Range (m)\na.wav;1200,5\n"})
    assert [clip.value for clip in read_regression_clips(tmp_path, "range_m")] == [1200.5]


def test_directory_label_is_normalized_to_nfc(tmp_path):
    (tmp_path / "cafe\u0301").mkdir()
    (tmp_path / "cafe\u0301" / "1.wav").touch()
    assert [clip.label for clip in read_labelled_clips(tmp_path)] == ["caf\u00e9"]


def write_label_table(directory, columns, cells):
    text = f"file,label,{columns}\na.wav,dog,{cells}\n"
    return create_files(directory, {"a.wav": "", "labels.csv": text})


@pytest.mark.parametrize(
    ("columns", "cells"),
    [
        ("start,end", "1.5,6"),
        ("Begin Time (s),End Time (s)", "1.5,6"),
        ("startTime,stopTime", "1.5,6"),
        ("offset,onset", "6,1.5"),
        ("offset,duration", "1.5,4.5"),
        ("from,to", "1.5,6"),
        ("tmin,tmax", "1.5,6"),
        ("t_start,Length (s)", "1.5,4.5"),
        ("Start [ms],End [min]", "1500,0.1"),
        ("time,start_s,end_s,start", "2024-05-01T06:00Z,1.5,6,9"),
    ],
)
def test_time_columns_select_segment(tmp_path, columns, cells):
    write_label_table(tmp_path, columns, cells)
    assert read_clip_tuples(tmp_path) == [("a.wav", "dog", 1.5, 6)]


def test_unrelated_and_empty_columns_are_ignored(tmp_path):
    columns = "range_start_m,End Freq (Hz),length,gender,date,time_zone,change,time"
    write_label_table(tmp_path, columns, "1782,900,120,f,2024-05-01,UTC,no,")
    assert read_clip_tuples(tmp_path) == [("a.wav", "dog", 0, None)]


@pytest.mark.parametrize(
    ("columns", "cells", "message"),
    [
        ("start_sample,end_sample", "100,900", "`start_sample` looks like a time"),
        ("StartFrame,end", "1,9", "`startframe` looks like a time"),
        ("time", "1.5", "`time` looks like a time"),
        ("t0,t1", "1,2", "`t0` looks like a time"),
        ("start,offset", "1,2", "`offset` looks like a time"),
        ("start,length", "1,2", "`length` looks like a time"),
        ("start,end", "0:01,0:02", "line 2: `start` is '0:01'"),
        ("begin,onset,end", "1,2,3", "`begin` and `onset`"),
        ("Begin Time (s),End Time (s),File Offset (s)", "61,62,1", "could both be"),
        ("channel_index", "1", "looks like a channel"),
        ("channel", "0", "line 2: `channel` is 0"),
        ("ch", "left", "line 2: `ch` is 'left'"),
    ],
)
def test_ambiguous_time_or_channel_column_is_refused(tmp_path, columns, cells, message):
    with pytest.raises(InputError, match=message):
        read_labelled_clips(write_label_table(tmp_path, columns, cells))


@pytest.mark.parametrize("column", ["channel", "Ch", "Channel No."])
def test_channel_column_selects_channel(tmp_path, column):
    (clip,) = read_labelled_clips(write_label_table(tmp_path, column, "2"))
    assert clip.channels == (2,)


def test_raven_channels_are_collected_for_each_selection(tmp_path):
    rows = ["1\tS\t2\t1\t2\torca", "2\tS\t3\t4\t5\torca", "2\tS\t1\t4\t5\torca"]
    create_files(tmp_path, {"a.wav": "", "a.txt": "\n".join([RAVEN_HEADER, *rows])})
    assert [clip.channels for clip in read_labelled_clips(tmp_path)] == [(2,), (1, 3)]


def test_multi_file_raven_table_without_file_names_is_refused(tmp_path):
    table = f"{RAVEN_HEADER}\tFile Offset (s)\n1\tS\t1\t63\t65\tship\t3\n"
    with pytest.raises(InputError, match=r"line 2.*Begin File"):
        read_labelled_clips(create_files(tmp_path, {"a.wav": "", "a.txt": table}))


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", f"{RAVEN_HEADER}\n1\tS\t1\t1\t2\t{{}}\n"),
        ("a.txt", "1\t2\t{}\n"),
        ("labels.csv", "file,label\na.wav,{}\n"),
    ],
    ids=["raven", "audacity", "csv"],
)
def test_other_encoding_is_refused_with_remedy(tmp_path, name, text, encoding):
    create_files(tmp_path, {"a.wav": "", "b.wav": "", "b.txt": "1\t2\towl\n"})
    label = "m\u00e5ke" if encoding == "cp1252" else "gull"
    (tmp_path / name).write_text(text.format(label), encoding=encoding)
    for data_path in (tmp_path, tmp_path / name):
        with pytest.raises(InputError, match=f"{name} is not UTF-8 text. Save it"):
            read_labelled_clips(data_path)
