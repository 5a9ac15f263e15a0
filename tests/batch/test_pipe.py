"""`analyze` on standard input and FIFOs."""

import io
import json
import os
import signal
import struct
import subprocess
import sys
import threading
from contextlib import suppress

import numpy as np
import pytest
import soundfile

from rtacoustic.errors import InputError
from rtacoustic.files.audio import Recording
from rtacoustic.files.audio.pipe import PipeReader

SAMPLES = np.random.default_rng(0).integers(-9000, 9000, (40001, 2)).astype("<i2")


def encode_audio(samples=SAMPLES, rate_hz=16000, format_name="WAV", subtype=None):
    soundfile.write(file := io.BytesIO(), samples, rate_hz, subtype, format=format_name)
    return file.getvalue()


def set_wav_sizes(content, riff_bytes, data_bytes):
    sizes = struct.pack("<I", riff_bytes), struct.pack("<I", data_bytes)
    return content[:4] + sizes[0] + content[8:40] + sizes[1] + content[44:]


@pytest.fixture
def create_fifo(tmp_path):
    def write_fifo(content):
        def write_content():
            with suppress(BrokenPipeError):
                path.write_bytes(content)

        os.mkfifo(path := tmp_path / "fifo")
        threading.Thread(target=write_content, daemon=True).start()
        return path

    return write_fifo


def read_pipe(path):
    return np.concatenate([block.samples for block in PipeReader(path, lambda: False).blocks])


WAV = encode_audio()
TRAILER = b"smpl" + struct.pack("<I", 400) + b"\x7f" * 400
LOSSLESS_INPUTS = {
    "exact length": WAV,
    "zero length": set_wav_sizes(WAV, 36, 0),
    "no sizes": set_wav_sizes(WAV, 0, 0),
    "arecord": set_wav_sizes(WAV, 2**31 + 36, 2**31),
    "ffmpeg": set_wav_sizes(WAV, 2**32 - 1, 2**32 - 1),
    "short length": set_wav_sizes(WAV, 1036, 1000),
    "trailing chunk": set_wav_sizes(WAV, len(WAV + TRAILER) - 8, SAMPLES.nbytes) + TRAILER,
    "appended tag": WAV + b"ID3\x03" + b"\x7f" * 400,
    "repeated header": encode_audio(SAMPLES[:9000]) + encode_audio(SAMPLES[9000:]),
    "24 bits": encode_audio(subtype="PCM_24"),
    "float": encode_audio(SAMPLES / 32768, subtype="FLOAT"),
    "RF64": encode_audio(format_name="RF64"),
    "W64": encode_audio(format_name="W64"),
    "FLAC": encode_audio(format_name="FLAC"),
}


@pytest.mark.parametrize("name", LOSSLESS_INPUTS)
def test_lossless_pipe_gives_exact_samples(create_fifo, name):
    np.testing.assert_array_equal(read_pipe(create_fifo(LOSSLESS_INPUTS[name])), SAMPLES / 32768)


@pytest.mark.parametrize("channel_count", [1, 8, 16])
def test_channels_keep_their_order(create_fifo, channel_count):
    samples = np.tile(np.arange(1, channel_count + 1) / 32, (4001, 1))
    content = encode_audio(samples, subtype="PCM_24")  # with one channel, the data is padded
    np.testing.assert_array_equal(read_pipe(create_fifo(content)), samples)


@pytest.mark.parametrize("format_name", ["OGG", "MP3"])
def test_lossy_pipe_equals_file(create_fifo, tmp_path, format_name):
    (tmp_path / "file").write_bytes(content := encode_audio(format_name=format_name))
    expected = np.concatenate(list(Recording(tmp_path / "file").iter_blocks(4096)))
    actual = read_pipe(create_fifo(content))
    assert 0 <= len(actual) - len(expected) < 1152  # an MP3's end padding needs the file's size
    np.testing.assert_array_equal(actual[: len(expected)], expected)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"", "cannot read .* as audio"),
        (b"not audio\n" * 1000, "arecord -t wav"),
        (WAV[:44], "no audio"),
        (WAV + encode_audio(rate_hz=8000), "WAV of another format"),
    ],
    ids=["empty", "text", "header only", "format change"],
)
def test_invalid_pipe_is_reported(create_fifo, content, expected):
    with pytest.raises(InputError, match=expected):
        read_pipe(create_fifo(content))


def test_analyze_gives_same_rows_as_file(create_fifo, run_cli, tmp_path):
    def analyze_levels(path):
        result = run_cli("analyze", path, "--topics", "level")
        assert result.code == 0, result.err
        return [json.loads(line) | {"file": "", "stream": ""} for line in result.out.splitlines()]

    (tmp_path / "file.wav").write_bytes(WAV)
    expected = analyze_levels(tmp_path / "file.wav")
    assert len(expected) == 3
    assert analyze_levels(create_fifo(WAV)) == expected


@pytest.mark.parametrize(
    ("arguments", "expected"), [(["a.wav"], "only PATH"), (["--plot", "a.png"], "needs files")]
)
def test_options_that_need_files_are_refused(run_cli, arguments, expected):
    result = run_cli("analyze", "-", *arguments)
    assert (result.code, expected in result.err) == (2, True)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_results_appear_live_and_signal_completes_output(tmp_path, wait_until, signal_number):
    output_path = tmp_path / "levels.jsonl"
    partial_path = tmp_path / "levels.jsonl.partial"
    command = [sys.executable, "-m", "rtacoustic", "analyze", "-", "--topics", "level"]
    with subprocess.Popen([*command, "-o", output_path], stdin=subprocess.PIPE) as process:
        process.stdin.write(LOSSLESS_INPUTS["arecord"])
        process.stdin.flush()
        wait_until(lambda: partial_path.exists() and partial_path.read_text().count("\n") == 2)
        process.send_signal(signal_number)
        assert process.wait(60) == 130
    assert json.loads(output_path.read_text().splitlines()[-1])["end_s"] == pytest.approx(
        2.5, abs=0.01
    )
