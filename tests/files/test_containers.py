"""Compressed and malformed containers, through the one reader."""

import io
import subprocess
import sys

import numpy as np
import pytest
import soundfile

from rtacoustic import InputError
from rtacoustic.files.audio import Recording, find_audio_files, read_audio
from tests.recorder_files import RATE_HZ, encode_with_pyav, make_noise

TIME_S = np.arange(12 * RATE_HZ) / RATE_HZ
# A different sweep in each channel, so that a shift in time or a swap of channels shows.
SWEEPS = 0.3 * np.sin(2 * np.pi * np.outer(TIME_S * (200 + 20 * TIME_S), [1, 1.5]))


def write_bytes(path, content):
    path.write_bytes(content)
    return path


def encode_with_libsndfile(samples, container, subtype=None):
    soundfile.write(buffer := io.BytesIO(), samples, RATE_HZ, subtype, format=container)
    return buffer.getvalue()


def compute_error_db(actual, expected):
    return 10 * np.log10(np.mean((actual - expected) ** 2) / np.mean(expected**2) + 1e-20)


@pytest.mark.parametrize(
    ("container", "codec", "max_error_db"),
    [
        ("mp3", "libmp3lame", -20),
        ("ipod", "aac", -15),
        ("mp4", "aac", -15),
        ("ipod", "alac", -80),
        ("wv", "wavpack", -80),
        ("ogg", "libopus", -15),
        ("ogg", "flac", -80),
        ("matroska", "pcm_s24le", -80),
        ("mov", "pcm_u8", -30),
        ("w64", "pcm_f32le", -80),
        ("caf", "alac", -80),
    ],
)
def test_format_is_read_whole_and_seeks_to_the_sample(tmp_path, container, codec, max_error_db):
    # PyAV's MP3 header omits the encoder's delay, so no decoder could remove it.
    is_mp3 = container == "mp3"
    content = (
        encode_with_libsndfile(SWEEPS, "MP3")
        if is_mp3
        else encode_with_pyav(SWEEPS, container, codec)
    )
    path = write_bytes(tmp_path / "misnamed.wav", content)
    samples, _ = read_audio(path, RATE_HZ)
    assert abs(len(samples) - len(SWEEPS)) <= 1024
    assert compute_error_db(samples[: len(SWEEPS) - 1024], SWEEPS[:-1024]) < max_error_db
    whole, rate_hz = read_audio(path)
    for start_s in (0.3, 6.5, 10.25):
        excerpt, start = read_audio(path, None, start_s, start_s + 1)[0], round(start_s * rate_hz)
        assert compute_error_db(excerpt, whole[start : start + rate_hz]) < -40
    blocks = list(Recording(path).iter_blocks(999))
    assert {len(block) for block in blocks[:-1]} == {999}
    np.testing.assert_array_equal(np.vstack(blocks), whole)


@pytest.mark.parametrize(
    "encode",
    [
        lambda samples: encode_with_pyav(samples, "mp3", "libmp3lame"),
        lambda samples: encode_with_pyav(samples, "mp3", "libmp3lame", options={"write_xing": "0"}),
        lambda samples: encode_with_libsndfile(samples, "MP3"),
        lambda samples: encode_with_libsndfile(samples, "OGG"),
        lambda samples: encode_with_pyav(samples, "ogg", "libopus"),
        lambda samples: encode_with_pyav(samples, "adts", "aac"),
    ],
    ids=["mp3", "mp3_without_header", "vbr_mp3", "vorbis", "opus", "aac"],
)
def test_concatenated_files_are_read_whole(tmp_path, caplog, encode):
    path = write_bytes(tmp_path / "joined", encode(SWEEPS) + encode(0.1 * SWEEPS[: 8 * RATE_HZ]))
    recording = Recording(path)
    assert recording.duration_s == pytest.approx(20, abs=0.3)
    assert not recording.has_gaps
    assert not caplog.text
    whole, rate_hz = read_audio(path)
    excerpt = read_audio(path, None, 18, 19)[0]
    assert compute_error_db(excerpt, whole[18 * rate_hz : 19 * rate_hz]) < -40
    assert excerpt.std() == pytest.approx(0.1 * SWEEPS.std(), rel=0.1)


@pytest.mark.parametrize(("container", "codec"), [("mp3", "libmp3lame"), ("ogg", "libopus")])
def test_change_of_format_is_an_error_after_the_readable_part(tmp_path, container, codec):
    parts = [encode_with_pyav(SWEEPS[:, :count], container, codec) for count in (2, 1)]
    recording, blocks = Recording(write_bytes(tmp_path / "a", b"".join(parts))), []
    with pytest.raises(InputError, match=r"after 12\.\d s"):
        blocks.extend(recording.iter_blocks(4096))
    assert sum(map(len, blocks)) / recording.rate_hz == pytest.approx(12, abs=0.2)


@pytest.mark.parametrize("subtype", ["pcm_f32le", "pcm_f64le", "pcm_s24le"])
def test_extensible_w64_has_the_right_samples(tmp_path, subtype):
    expected = make_noise(3001, 4)
    path = write_bytes(tmp_path / "a.w64", encode_with_pyav(expected, "w64", subtype))
    np.testing.assert_array_equal(read_audio(path)[0], expected)


def test_six_channel_ogg_keeps_its_channel_order(tmp_path):
    frequencies_hz = [300, 400, 500, 60, 700, 800]  # the fourth channel is low-pass filtered
    tones = 0.2 * np.sin(2 * np.pi * np.outer(TIME_S[:RATE_HZ], frequencies_hz))
    for content in encode_with_libsndfile(tones, "OGG"), encode_with_pyav(tones, "ogg", "libopus"):
        samples = read_audio(write_bytes(tmp_path / "a.ogg", content), RATE_HZ)[0][:RATE_HZ]
        assert abs(np.fft.rfft(samples, RATE_HZ, axis=0)).argmax(axis=0).tolist() == frequencies_hz


@pytest.mark.parametrize("declared_count", [0, 1000, 4096 * 8, 49_999, 50_001, 10**9])
def test_wrong_flac_length_is_corrected(tmp_path, caplog, declared_count):
    expected = make_noise(50_000, 2)
    content = bytearray(encode_with_libsndfile(expected, "FLAC"))
    content[22:26] = declared_count.to_bytes(4)
    path = write_bytes(tmp_path / "a.flac", content)
    np.testing.assert_array_equal(read_audio(path)[0], expected)
    assert ("in its header" in caplog.text) == (declared_count > 0)


def test_concatenated_flac_is_never_read_short_silently(tmp_path):
    first, second = (encode_with_libsndfile(make_noise(n), "FLAC") for n in (50_000, 30_000))
    with pytest.raises(InputError, match="several FLAC files"):
        read_audio(write_bytes(tmp_path / "equal.flac", first + first))
    samples, _ = read_audio(write_bytes(tmp_path / "unequal.flac", first + second))
    np.testing.assert_array_equal(samples, np.vstack([make_noise(50_000), make_noise(30_000)]))


def test_pcm_and_flac_do_not_import_pyav(tmp_path):
    for frame_count in (1, 192, 4096, 4097, 600_000):
        soundfile.write(tmp_path / f"{frame_count}.flac", make_noise(frame_count), 11025)
    soundfile.write(tmp_path / "a.wav", make_noise(100), RATE_HZ)
    code = (
        "import sys; from rtacoustic.files.audio import read_audio;"
        "[read_audio(path) for path in sys.argv[1:]]; assert 'av' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, *tmp_path.iterdir()], check=True)


def test_missing_packets_are_a_gap(tmp_path):
    content = encode_with_pyav(SWEEPS, "matroska", "flac", skip=range(20, 40))
    path = write_bytes(tmp_path / "camera.mkv", content)
    assert len(Recording(path).segments) == 2
    assert compute_error_db(read_audio(path, None, 10, 11)[0], SWEEPS[160_000:176_000]) < -60


@pytest.mark.parametrize(
    ("container", "codec"), [("flac", "flac"), ("ogg", "libopus"), ("ipod", "aac")]
)
def test_audio_after_damage_keeps_its_time(tmp_path, caplog, container, codec):
    content = bytearray(encode_with_pyav(SWEEPS, container, codec))
    expected = read_audio(write_bytes(tmp_path / "intact", content), None, 10, 11)[0]
    if container == "flac":
        content[22:26] = bytes(4)  # unfinalized, as a streaming encoder leaves it
    content[len(content) // 2 : len(content) // 2 + 600] = bytes(range(200)) * 3
    actual = read_audio(write_bytes(tmp_path / "damaged", content), None, 10, 11)[0]
    assert compute_error_db(actual, expected) < -40
    assert "treated as a gap" in caplog.text


def test_damaged_mp3_keeps_later_times(tmp_path, caplog):
    content = bytearray(encode_with_pyav(SWEEPS, "mp3", "libmp3lame"))
    start, size = len(content) // 3, len(content) // 12
    content[start : start + size] = b"\x55" * size
    recording = Recording(write_bytes(tmp_path / "a.mp3", content))
    assert recording.duration_s == pytest.approx(12, abs=0.1)
    assert recording.has_gaps
    assert "damaged" in caplog.text


def test_playlist_is_not_followed(tmp_path):
    soundfile.write(tmp_path / "a.wav", make_noise(100), RATE_HZ)
    with pytest.raises(InputError, match="as audio"):
        Recording(write_bytes(tmp_path / "a.m4a", b"ffconcat version 1.0\nfile a.wav\n"))


@pytest.mark.parametrize(
    ("container", "codec"),
    [("mp3", "libmp3lame"), ("ipod", "aac"), ("ogg", "libopus"), ("wv", "wavpack")],
)
def test_corrupt_file_is_decoded_or_raises_input_error(tmp_path, container, codec):
    original = np.frombuffer(encode_with_pyav(SWEEPS[:8000], container, codec), np.uint8)
    rng = np.random.default_rng(0)
    for index in range(40):
        content = original.copy()
        content[rng.integers(len(content), size=8)] = rng.integers(256, size=8)
        length = rng.integers(len(content)) if index % 4 == 0 else None
        try:
            assert len(read_audio(write_bytes(tmp_path / f"x{index}", content[:length]))[0]) > 0
        except InputError as error:
            assert f"x{index}" in str(error)


def test_directory_search_counts_skipped_files_by_extension(tmp_path, caplog):
    for name in ("a.sud", "b.SUD", "c.txt", "README"):
        (tmp_path / name).touch()
    with pytest.raises(InputError, match=r"no audio files.*2 \.sud"):
        find_audio_files([tmp_path])
    for name in ("d.M4A", "e.mp4", "f.wv"):
        (tmp_path / name).touch()
    assert len(find_audio_files([tmp_path])) == 3
    assert "4 file(s) by extension: 2 .sud, 1 .txt, 1 without an extension" in caplog.text


@pytest.mark.parametrize(
    ("container", "codec"),
    [
        *(("mp3", "libmp3lame"), ("adts", "aac"), ("ogg", "libopus"), ("ogg", "flac")),
        *(("matroska", "flac"), ("webm", "libopus"), ("tta", "tta")),
        *(("aiff", "pcm_s16be"), ("au", "pcm_s16be"), ("caf", "pcm_s16le")),
    ],
)
def test_truncated_file_is_read_with_a_warning(tmp_path, caplog, container, codec):
    content = encode_with_pyav(SWEEPS, container, codec)
    assert Recording(write_bytes(tmp_path / "whole", content)).duration_s > 11.9
    assert not caplog.text
    recording = Recording(write_bytes(tmp_path / "part", content[: len(content) * 2 // 3]))
    assert 4 < recording.duration_s < 10
    assert f"reading the {recording.duration_s:.1f} s that it contains" in caplog.text


def test_truncated_wavpack_file_is_an_error(tmp_path):
    content = encode_with_pyav(SWEEPS, "wv", "wavpack")
    with pytest.raises(InputError, match=r"damaged after 8\.0 s"):
        read_audio(write_bytes(tmp_path / "part", content[: len(content) * 2 // 3]))


def test_overestimated_duration_of_mp3_without_header_is_no_truncation(tmp_path, caplog):
    samples = np.concatenate([np.zeros((5 * RATE_HZ, 1)), make_noise(5 * RATE_HZ)])
    content = encode_with_libsndfile(samples, "MP3")
    path = write_bytes(tmp_path / "a.mp3", content[content.index(content[:2], 4) :])
    assert Recording(path).duration_s == pytest.approx(10, abs=0.2)
    assert not caplog.text
