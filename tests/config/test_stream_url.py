import pickle

import pytest

from rtacoustic.batch.analysis import make_task
from rtacoustic.batch.formats import FORMATS
from rtacoustic.capture.inputs import capture_audio
from rtacoustic.config import load_config
from rtacoustic.errors import InputError
from rtacoustic.files.config_file import save_config

URL = "rtsp://admin:secret@127.0.0.1:8554/secret?token=secret"


def load_text(directory, text):
    (directory / "station.yaml").write_text(text)
    return load_config(directory / "station.yaml")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"input:\n  url: {URL}\n  device: USB", "device and url each name the input"),
        (f"input:\n  url: {URL}\n  sdp: a.sdp", "url and sdp each name the input"),
        (f"input:\n  device: {URL}", "give a network stream as url"),
        (f"input: {URL}", "expected keys"),
        (f"input:\n  url:{URL}", "expected keys"),
        (f"input:\n  sample_rate: {URL}", "expected a whole number"),
        (f'input:\n  url: "{URL}\\a"', "expected text"),
        ("input: {url: rtsp://admin:a,secret@127.0.0.1/}", "unknown key"),
        ("input:\n  url: admin:secret@127.0.0.1/live", "must start with"),
        ("input:\n  url: file:///secret.wav", "must start with"),
        ("input:\n  url: concat:http://127.0.0.1/secret", "must start with"),
        ("input:\n  url: rtsp://admin:secret/x@127.0.0.1/", "write / as %2F"),
        ("input:\n  url: rtsp://secret:1#x@127.0.0.1/", "# as %23"),
        ("input:\n  url: rtsp://admin:[secret@127.0.0.1/", "as %5B"),
        ("input:\n  url: rtsp://admin:secret", "HOST"),
        ("input:\n  url: rtp://127.0.0.1", "UDP port"),
        ("input:\n  ca_file: ca.pem", "applies only to url"),
    ],
)
def test_invalid_url_is_refused_without_quoting_it(tmp_path, text, expected):
    with pytest.raises(InputError, match=expected) as error:
        load_text(tmp_path, text)
    assert "secret" not in str(error.value).replace(str(tmp_path), "")


def test_repr_worker_task_and_written_config_are_redacted(tmp_path, caplog):
    config = load_text(tmp_path, f"input:\n  url: {URL}")
    assert config.input.url == URL
    assert "url='rtsp://127.0.0.1:8554/***'" in repr(config)
    assert b"secret" not in pickle.dumps(make_task(config, FORMATS["jsonl"](config, None)))
    save_config(config, tmp_path / "new.yaml")
    assert "secret" not in (tmp_path / "new.yaml").read_text()
    assert "copy it in" in caplog.text
    with pytest.raises(InputError, match="copy the whole URL"):
        capture_audio(load_config(tmp_path / "new.yaml"))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("sdp: missing.sdp", "cannot read input.sdp"),
        ("sdp: station.yaml", "not an SDP file"),
        (f"url: {URL}\n  ca_file: missing.pem", "cannot read input.ca_file"),
        (f"url: {URL}\n  ca_file: station.yaml", "no PEM certificate"),
    ],
)
def test_invalid_file_is_refused_before_connecting(tmp_path, settings, expected):
    with pytest.raises(InputError, match=expected):
        capture_audio(load_text(tmp_path, f"input:\n  {settings}"))


def test_url_given_as_a_path_is_redacted(run_cli, tmp_path):
    url = "rtsp://admin:hunter2@127.0.0.1/live?token=hunter2"
    (path := tmp_path / "site.yaml").write_text(f"input: {{sdp: '{url}'}}")
    for arguments, expected in (
        (("analyze", url), "input.url"),
        (("check", "-c", url), "rtsp://***"),
        (("check", "-c", path), "rtsp://***"),
    ):
        result = run_cli(*arguments)
        assert (result.code, expected in result.err) == (2, True), result.err
        assert "hunter2" not in result.out + result.err
