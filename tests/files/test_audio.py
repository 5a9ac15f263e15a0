import os
from datetime import UTC, datetime

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from rtacoustic import InputError
from rtacoustic.files.audio import Recording, find_audio_files, read_audio
from rtacoustic.files.audio.multi_file import iter_merged_blocks

SAMPLES = (np.random.default_rng(0).integers(-9999, 9999, (3000, 3)) / 32768).astype(np.float32)
FORMATS = [
    ("WAV", "PCM_16"),
    ("WAV", "PCM_24"),
    ("WAV", "FLOAT"),
    ("WAVEX", "PCM_24"),
    ("RF64", "PCM_24"),
    ("W64", "FLOAT"),
    ("FLAC", "PCM_24"),
]


def write_sound_file(path, container="WAV", subtype="PCM_16", samples=SAMPLES):
    soundfile.write(path, samples, 8000, subtype, format=container)
    return path


@pytest.mark.parametrize(("container", "subtype"), FORMATS)
def test_read_audio_is_lossless_for_each_format(tmp_path, container, subtype):
    samples, rate_hz = read_audio(write_sound_file(tmp_path / "a.wav", container, subtype))
    assert rate_hz == 8000
    np.testing.assert_array_equal(samples, SAMPLES)


@pytest.mark.parametrize("declared_frame_count", [0, 1000])
@pytest.mark.parametrize(("container", "subtype"), [*FORMATS[:-1]])
def test_read_audio_recovers_frames_beyond_stale_header_length(
    tmp_path, container, subtype, declared_frame_count
):
    """Simulate a power loss: the header length is stale, and the last frame is incomplete."""
    complete_bytes = write_sound_file(tmp_path / "complete", container, subtype).read_bytes()
    stale_bytes = write_sound_file(
        tmp_path / "stale", container, subtype, SAMPLES[:declared_frame_count]
    ).read_bytes()
    data_offset = stale_bytes.index(b"data") + (24 if container == "W64" else 8)
    (tmp_path / "truncated.wav").write_bytes(
        stale_bytes[:data_offset] + complete_bytes[data_offset:-1]
    )
    np.testing.assert_array_equal(read_audio(tmp_path / "truncated.wav")[0], SAMPLES[:-1])


def test_read_audio_recovers_complete_blocks_of_unfinalized_flac(tmp_path):
    samples = np.tile(SAMPLES, (30, 1))
    content = bytearray(
        write_sound_file(tmp_path / "a.flac", "FLAC", "PCM_16", samples).read_bytes()
    )
    content[22:26] = bytes(4)  # total sample count in STREAMINFO
    (tmp_path / "a.flac").write_bytes(content[:-100])
    actual = read_audio(tmp_path / "a.flac")[0]
    assert len(actual) > len(samples) - 2 * 4096
    np.testing.assert_array_equal(actual, samples[: len(actual)])


def test_frame_count_excludes_trailing_tag(tmp_path):
    path = write_sound_file(tmp_path / "a.wav")
    for tag in (b"LIST" + (500).to_bytes(4, "little") + bytes(500), b"ID3\x03" + bytes(500)):
        (tmp_path / "b.wav").write_bytes(path.read_bytes() + tag)
        assert Recording(tmp_path / "b.wav").frame_count == len(SAMPLES)


def test_read_audio_slices_and_resamples(tmp_path):
    path = write_sound_file(tmp_path / "a.wav")
    np.testing.assert_array_equal(read_audio(path, None, 0.125, 0.25)[0], SAMPLES[1000:2000])
    assert read_audio(path, 16000)[0].shape == (6000, 3)


@pytest.mark.parametrize(("rate_hz", "gains"), [(16000, [1, 1]), (11025, [1, 1]), (4000, [1, 0])])
def test_resampling_preserves_passband_and_suppresses_aliases(tmp_path, rate_hz, gains):
    def make_tones(rate_hz):
        return 0.5 * np.sin(2 * np.pi * np.outer(np.arange(rate_hz) / rate_hz, [440, 3000]))

    soundfile.write(tmp_path / "a.wav", make_tones(8000), 8000, "FLOAT")
    samples, actual_rate_hz = read_audio(tmp_path / "a.wav", rate_hz)
    assert actual_rate_hz == rate_hz
    expected = make_tones(rate_hz) * gains
    np.testing.assert_allclose(samples[400:-400], expected[400:-400], atol=1e-3)


def merge_channels(paths, block_size):
    blocks = iter_merged_blocks([Recording(path) for path in paths], [0] * len(paths), block_size)
    return (block.samples for block in blocks)


def test_merged_blocks_have_the_channels_of_all_files(tmp_path):
    paths = [write_sound_file(tmp_path / f"Tr{k}.wav", samples=SAMPLES[:, k]) for k in range(3)]
    np.testing.assert_array_equal(np.vstack(list(merge_channels(paths, 700))), SAMPLES)


def test_find_audio_files_recurses_sorts_naturally_and_skips_non_audio(tmp_path):
    (tmp_path / "b").mkdir()
    (tmp_path / "b" / "up").symlink_to(tmp_path)
    for name in ("a10.wav", "a2.WAV", "b/c.flac", "._a2.WAV", "notes.txt"):
        (tmp_path / name).touch()
    assert [path.name for path in find_audio_files([tmp_path])] == ["a2.WAV", "a10.wav", "c.flac"]


def test_unreadable_file_error_names_path_and_cause(tmp_path):
    (tmp_path / "text.wav").write_text("hello")
    os.mkfifo(tmp_path / "pipe.wav")
    write_sound_file(tmp_path / "empty.wav", samples=SAMPLES[:0])
    expected_errors = {
        "text": "as audio",
        "pipe": "pipe",
        "empty": "no audio",
        "absent": "No such file",
    }
    for name, expected_error in expected_errors.items():
        with pytest.raises(InputError, match=f"{name}.wav.*{expected_error}"):
            Recording(tmp_path / f"{name}.wav")


@settings(max_examples=300)
@given(
    container=st.sampled_from(FORMATS),
    edits=st.lists(st.tuples(st.integers(0, 130), st.integers(0, 255)), max_size=4),
    length=st.one_of(st.none(), st.integers(0, 4000)),
)
def test_corrupt_file_is_decoded_or_raises_input_error(tmp_path_factory, container, edits, length):
    path = write_sound_file(tmp_path_factory.getbasetemp() / "corrupt.wav", *container)
    content = bytearray(path.read_bytes())
    for byte_index, value in edits:
        content[byte_index] = value
    path.write_bytes(content[:length])
    try:
        Recording(path).get_start_time()
        assert len(read_audio(path)[0]) > 0
    except InputError as error:
        assert "corrupt.wav" in str(error)


def test_real_recorder_files_give_expected_start_times_and_samples(data_directory):
    expected = {
        "67416073.210610033655.flac": datetime(2021, 6, 10, 3, 36, 55),
        "A101_3.WAV": datetime(2018, 12, 31, 12, 40, 6),
        "Scene_1_2AG-T001_Tr1.WAV": datetime(2019, 2, 13, 22, 40, 18),
        "metadata.wav": datetime(2020, 4, 4, 10, 25, tzinfo=UTC),
        "wavinfo_Test_Project_-_Audio_-_Quad.wav": datetime(2022, 12, 2, 10, 21, 6),
    }
    for name, time in expected.items():
        path = data_directory / "recorders" / name
        assert Recording(path).get_start_time() == time
        expected_samples = soundfile.read(path, dtype="float32", always_2d=True)[0]
        np.testing.assert_array_equal(read_audio(path)[0], expected_samples)


def test_multi_file_recording_yields_frames_before_corruption(tmp_path):
    samples = np.tile(SAMPLES, (30, 1))
    paths = [
        write_sound_file(tmp_path / f"{k}.flac", "FLAC", samples=samples[:, k]) for k in range(3)
    ]
    paths[1].write_bytes(paths[1].read_bytes()[:100_000])
    blocks = []
    with pytest.raises(InputError, match=r"1\.flac is damaged"):
        blocks.extend(merge_channels(paths, 32768))
    actual = np.vstack(blocks)
    assert len(actual) > 40_000
    np.testing.assert_array_equal(actual, samples[: len(actual)])


@pytest.mark.parametrize(("container", "subtype"), FORMATS[:-1])
def test_truncation_warning_is_logged_only_for_truncated_file(tmp_path, caplog, container, subtype):
    path = write_sound_file(tmp_path / "a.wav", container, subtype, SAMPLES[:-1])
    Recording(path)
    assert not caplog.text
    path.write_bytes(path.read_bytes()[:-1000])
    Recording(path)
    assert "shorter than its header declares" in caplog.text
