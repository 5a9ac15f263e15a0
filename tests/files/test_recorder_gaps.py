"""AudioMoth triggered files and HARP XWAV files."""

import io
from datetime import UTC, datetime

import numpy as np
import pytest
import soundfile

from rtacoustic import InputError
from rtacoustic.files.audio import Recording, read_audio
from rtacoustic.files.labels import Clip, read_labelled_clips
from rtacoustic.stage import WindowSpec
from rtacoustic.training.datasets.examples import open_recordings
from rtacoustic.training.datasets.windows import find_windows
from tests.recorder_files import (
    RATE_HZ,
    encode_pcm,
    make_audiomoth_chunk,
    make_audiomoth_marker,
    make_harp_chunk,
    make_noise,
    write_harp_file,
    write_wav,
)

FIRST, SECOND = make_noise(2 * RATE_HZ, seed=1), make_noise(2 * RATE_HZ, seed=2)


def get_intervals(path):
    return [(segment.first_frame, segment.end_frame) for segment in Recording(path).segments]


@pytest.mark.parametrize(
    ("name", "settings", "comment_size", "head_count"),
    [
        ("20240501_063000T.WAV", "", 424, 12),
        ("063000T.WAV", "", 384, 32),
        ("renamed.wav", "Amplitude threshold was 512 with 1s minimum trigger duration.", 424, 12),
    ],
)
def test_triggered_file_is_expanded(tmp_path, name, settings, comment_size, head_count):
    """The file starts and ends untriggered, and has two markers in a row."""
    pcm = bytes(2 * head_count + 512) + make_audiomoth_marker(5) + encode_pcm(FIRST)
    pcm += make_audiomoth_marker(1000) + make_audiomoth_marker(1) + encode_pcm(SECOND)
    pcm += make_audiomoth_marker(7) + bytes(600)
    chunk = make_audiomoth_chunk(settings=settings, size=comment_size)
    path = write_wav(tmp_path / name, pcm, [chunk])
    first_start = head_count + 6 * 256
    second_start = first_start + len(FIRST) + 1001 * 256
    assert get_intervals(path) == [
        (first_start, first_start + len(FIRST)),
        (second_start, second_start + len(SECOND)),
    ]
    expected = np.vstack([np.zeros((first_start, 1)), FIRST, np.zeros((1001 * 256, 1)), SECOND])
    np.testing.assert_array_equal(read_audio(path)[0], expected)
    np.testing.assert_array_equal(read_audio(path, None, 10, 19)[0], expected[160_000:304_000])


def test_triggered_file_keeps_its_gaps_as_flac(tmp_path):
    pcm = encode_pcm(make_noise(12)) + make_audiomoth_marker(9) + encode_pcm(FIRST)
    soundfile.write(tmp_path / "20240501_063000T.flac", np.frombuffer(pcm, "<i2"), RATE_HZ)
    assert get_intervals(tmp_path / "20240501_063000T.flac") == [(0, 12), (2316, 34316)]


def test_expanded_file_has_no_gaps(tmp_path):
    chunk = make_audiomoth_chunk(settings="Amplitude threshold was 512.")
    path = write_wav(tmp_path / "a.WAV", bytes(5000) + encode_pcm(FIRST), [chunk])
    assert not Recording(path).has_gaps


@pytest.mark.parametrize(("version", "channel_count"), [(0, 1), (1, 4), (2, 4)])
def test_harp_segments_start_at_their_own_times(tmp_path, version, channel_count):
    first, second = np.tile(FIRST, channel_count), np.tile(SECOND, channel_count)
    segments = [(250, first), (2251, second), (60_500, first)]  # 1 ms is rounding, not a gap
    path = write_harp_file(tmp_path / "a.x.wav", segments, version, channel_count, 100_000)
    recording = Recording(path)
    assert recording.rate_hz == RATE_HZ
    assert recording.get_start_time() == datetime(2024, 5, 1, 6, 30, 0, 250_000, UTC)
    assert get_intervals(path) == [(0, 64_000), (964_000, 996_000)]
    np.testing.assert_array_equal(read_audio(path, None, 60.25)[0], first)


def test_harp_table_is_read_from_flac_foreign_metadata(tmp_path):
    soundfile.write(buffer := io.BytesIO(), np.vstack([FIRST, SECOND]), RATE_HZ, format="FLAC")
    fmt = write_wav(tmp_path / "a.wav", b"").read_bytes()[20:36]
    blocks = b"".join(
        b"\x02"
        + (12 + len(data)).to_bytes(3)
        + b"riff"
        + name
        + len(data).to_bytes(4, "little")
        + data
        for name, data in [(b"fmt ", fmt), make_harp_chunk([(0, FIRST), (10_000, SECOND)])]
    )
    (tmp_path / "a.x.flac").write_bytes(buffer.getvalue()[:42] + blocks + buffer.getvalue()[42:])
    np.testing.assert_array_equal(read_audio(tmp_path / "a.x.flac", None, 10)[0], SECOND)


def test_truncated_harp_file_is_read_and_inconsistent_one_is_refused(tmp_path):
    path = write_harp_file(tmp_path / "a.x.wav", [(0, FIRST), (9000, SECOND), (20_000, FIRST)])
    path.write_bytes(path.read_bytes()[: -2 * 3 * RATE_HZ])
    assert get_intervals(path) == [(0, 32_000), (144_000, 160_000)]
    with pytest.raises(InputError, match="06:30:01 overlaps"):
        Recording(write_harp_file(tmp_path / "b.x.wav", [(0, FIRST), (1000, SECOND)]))


def test_editor_labels_and_training_windows_respect_gaps(tmp_path):
    path = write_harp_file(tmp_path / "a.x.wav", [(0, FIRST), (600_000, SECOND)])
    (tmp_path / "a.x.txt").write_text("1\t2\tbefore\n2\t3\tafter\n0\t4\tacross\n")
    clips = {clip.label: clip for clip in read_labelled_clips(tmp_path / "a.x.txt")}
    assert {label: (clip.start_s, clip.end_s) for label, clip in clips.items()} == {
        "before": (1, 2),
        "after": (600, 601),
        "across": (0, 602),
    }
    spec, across = WindowSpec(RATE_HZ, RATE_HZ, RATE_HZ // 2), [clips["across"]]
    (windows,) = find_windows(across, open_recordings(across), spec, None, None)
    assert [start_s for *_, start_s in windows.read_windows()] == [0, 0.5, 1, 600, 600.5, 601]
    with pytest.raises(InputError, match="gap at 100 s"):
        open_recordings([Clip(path, "absent", start_s=100, end_s=101)])
