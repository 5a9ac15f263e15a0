import base64
import json
import os
import socket
import subprocess
import sys
from http.client import HTTPConnection
from urllib.parse import urlsplit

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from rtacoustic.config.station import Publish
from rtacoustic.errors import InputError
from rtacoustic.messages.scene import Event
from rtacoustic.messages.sound import Spectrum
from rtacoustic.messages.status import StoreStatus
from rtacoustic.messages.what import Classification
from rtacoustic.transport.access import create_keys
from rtacoustic.transport.publisher import Publisher
from rtacoustic.web import feed
from rtacoustic.web.feed import MessageFeed
from rtacoustic.web.guard import TOKEN_VARIABLE, check_access

SECRET = "0123456789abcdef+/=="
PATHS = ["/", "/main.js", "/stream", "/metrics", "/review.html", "/api/stores"]


def send_get_request(url, path, **headers):
    connection = HTTPConnection(urlsplit(url).netloc, timeout=120)
    connection.request("GET", path, headers={"Connection": "close"} | headers)
    return connection.getresponse()


def fetch_metrics(url):
    families = text_string_to_metric_families(send_get_request(url, "/metrics").read().decode())
    return [sample for family in families for sample in family.samples]


def test_status_is_exported_as_metrics(start_node, start_server, wait_until):
    name = 'lab "1"\n\\'
    lab = start_node(name, channels=["ok", "dead"], lost_s=1.5, store=StoreStatus(events=7))
    url = start_server(lab.endpoint)
    samples = wait_until(lambda: (matched := fetch_metrics(url))[0].value and matched)

    def get_metric_value(metric, **labels):
        labels |= {"endpoint": lab.endpoint, "node": name}
        (matched,) = (s for s in samples if s.name == f"rtacoustic_{metric}" and s.labels == labels)
        return matched.value

    assert (get_metric_value("load_ratio"), get_metric_value("lost_seconds_total")) == (0.02, 1.5)
    assert (
        get_metric_value("state", state="running"),
        get_metric_value("state", state="waiting"),
    ) == (1, 0)
    assert get_metric_value("channel_health", channel="2", health="dead") == 1
    assert get_metric_value("channel_health", channel="2", health="ok") == 0
    assert get_metric_value("store_events_total") == 7
    lab.status["state"] = "stopping"
    wait_until(lambda: [(s.name, s.value) for s in fetch_metrics(url)] == [("rtacoustic_up", 0)])


def test_spectrum_is_subscribed_only_while_client_streams(
    start_node, start_server, wait_until, monkeypatch
):
    monkeypatch.setattr(feed, "_LINGER_S", 1.5)
    lab = start_node("lab")
    url = start_server(lab.endpoint)
    wait_until(lambda: lab.get_requested_topics() == {"status", "event"})
    with send_get_request(url, "/stream"):
        wait_until(lambda: "spectrum" in lab.get_requested_topics())
        assert lab.get_requested_topics().isdisjoint({"features", "delays"})
    wait_until(lambda: lab.get_requested_topics() == {"status", "event"})


@pytest.mark.parametrize(
    ("host", "expected_status"),
    [
        *((host, 200) for host in ("localhost:9", "LOCALHOST", "127.0.0.1:80", "[::1]:9")),
        *((host, 400) for host in ("site.invalid", "localhost.site.invalid", "127.0.0.1.x:9", "")),
    ],
)
def test_only_loopback_host_headers_are_accepted(start_server, endpoint, host, expected_status):
    url = start_server(endpoint)
    assert [send_get_request(url, path, Host=host).status for path in PATHS] == [
        expected_status
    ] * len(PATHS)


def test_token_is_required_on_every_path(start_server, endpoint):
    url = start_server(endpoint, token=SECRET)
    for path in PATHS:
        assert (
            send_get_request(url, path).status
            == send_get_request(url, f"{path}?token=%C3%A9").status
            == 401
        )
        assert send_get_request(url, path, Authorization=f"Bearer {SECRET[:-1]}").status == 401
        assert (
            send_get_request(url, path, Authorization=f"Bearer {SECRET}", Host="pi.invalid").status
            == 200
        )
    redirect = send_get_request(url, f"/?token={SECRET}")
    assert (redirect.status, redirect.headers["location"]) == (303, "./")
    cookie, *flags = redirect.headers["set-cookie"].split("; ")
    assert "HttpOnly" in flags and send_get_request(url, "/stream", Cookie=cookie).status == 200


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "pi.invalid"])
def test_non_loopback_host_requires_token(run_cli, endpoint, monkeypatch, host):
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)
    monkeypatch.setattr(
        socket, "create_server", lambda *_, **__: pytest.fail("create_server must not be called")
    )
    result = run_cli("web", endpoint, "--host", host)
    assert result.code == 2 and TOKEN_VARIABLE in result.err
    check_access(host, SECRET)
    with pytest.raises(InputError, match="16 to 256"):
        check_access(host, "secret")


def test_web_command_reports_port_in_use_and_invalid_endpoint(run_cli, start_server, endpoint):
    result = run_cli("web", endpoint, "--port", urlsplit(start_server(endpoint)).port)
    assert result.code == 2 and "already in use" in result.err
    result = run_cli("web", "lab", "--port", 0)
    assert result.code == 2 and "'lab' is not an endpoint" in result.err


def test_web_command_prints_url_and_exits_cleanly_with_open_stream(endpoint):
    command = [sys.executable, "-m", "rtacoustic", "web", endpoint, "--port", "0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | {TOKEN_VARIABLE: SECRET}, **pipes) as process:
        try:
            url = process.stdout.readline()
            stream = send_get_request(url, "/stream", Authorization=f"Bearer {SECRET}")
            assert stream.readline().startswith(b"id: ")
        finally:
            process.terminate()
        output = url + process.stderr.read()
    assert process.returncode == 0 and SECRET not in output and "Traceback" not in output


def test_stalled_client_skips_backlog_but_keeps_events():
    message_feed = MessageFeed(["lab"])
    cursor, _ = message_feed.read_batch(None)
    time_range = {"start_s": 0, "end_s": 1}
    message_feed.add_message(
        0, Event(**time_range, id=1, phase="end", label="horn", confidence=1, peak_db=0)
    )
    for seq in range(5000):
        message_feed.add_message(
            0, Classification(**time_range, seq=seq, label="x" * 2000, confidence=1, scores={})
        )
    cursor, batch = message_feed.read_batch(cursor)
    assert len(batch) < 4e6
    assert json.loads(batch)["entries"][-1][2]["seq"] == 4999
    assert [event["label"] for _, _, event in json.loads(batch)["events"]] == ["horn"]
    assert json.loads(message_feed.read_batch(cursor)[1])["entries"] == []


def test_spectrum_pooling_preserves_narrowband_peak():
    values = np.zeros((1, 8001), np.float32)
    values[0, :2], values[0, 1237] = (np.nan, -np.inf), 21.3
    axis = {"kind": "lofar", "first_hz": 0, "step_hz": 0.25}
    message_feed = MessageFeed(["lab"])
    message_feed.add_message(
        0, Spectrum(start_s=0, end_s=1, shape=values.shape, values=values, **axis)
    )
    encoded = json.loads(message_feed.read_batch(None)[1])["entries"][0][2]
    codes = np.frombuffer(base64.b64decode(encoded["values"]["half_db"]), np.uint8)
    assert len(codes) <= 1024
    assert encoded["values"]["floor_db"] + codes.max() / 2 == pytest.approx(21.3, abs=0.25)
    assert encoded["first_hz"] + codes.argmax() * encoded["step_hz"] == pytest.approx(309.25, abs=1)


def test_server_subscribes_to_daemon_with_curve_keys(start_server, wait_until, tmp_path):
    (tmp_path / "clients").mkdir()
    daemon_key, daemon_secret = create_keys(tmp_path, "daemon")
    _, viewer_secret = create_keys(tmp_path / "clients", "viewer")
    key_settings = {"secret_key": daemon_secret, "clients": tmp_path / "clients"}
    with Publisher(Publish(endpoint="tcp://127.0.0.1:*", **key_settings)) as publisher:
        start_server(publisher.endpoint, server_keys=[daemon_key], client_key=viewer_secret)
        assert wait_until(lambda: "status" in publisher.get_requested_topics())
