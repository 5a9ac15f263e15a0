"""The publisher, the subscriber and CURVE authentication, on real sockets."""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
import zmq

import rtacoustic
from rtacoustic.config.station import Publish
from rtacoustic.errors import InputError
from rtacoustic.messages.scene import Event
from rtacoustic.messages.sound import Features
from rtacoustic.messages.what import Classification
from rtacoustic.transport.access import check_endpoint, create_keys, is_local
from rtacoustic.transport.publisher import Publisher


def make_classification(start_s=0, stream="a", label="horn"):
    return Classification(
        start_s=start_s, end_s=start_s + 1, stream=stream, label=label, confidence=1, scores={}
    )


@pytest.fixture
def publisher(endpoint):
    with Publisher(Publish(endpoint)) as publisher:
        yield publisher


def test_plain_pyzmq_client_receives_json_and_seq_counts_only_sent_messages(publisher, wait_until):
    publisher.send_message(make_classification())
    with zmq.Context() as context, context.socket(zmq.SUB) as socket:
        socket.connect(publisher.endpoint)
        socket.subscribe("cl")
        wait_until(lambda: publisher.get_requested_topics() == {"class", "click"})
        publisher.send_message(make_classification())
        topic, body = socket.recv_multipart()
    assert (topic, json.loads(body)["label"], json.loads(body)["seq"]) == (b"class", "horn", 0)
    wait_until(lambda: not publisher.get_requested_topics())


def test_subscription_decodes_messages_and_changes_topics(publisher, wait_until):
    values = np.arange(6, dtype=np.float32).reshape(1, 2, 3)
    with rtacoustic.subscribe(publisher.endpoint, ["class"], timeout_s=0.05) as subscription:
        assert subscription.poll() is None
        with pytest.raises(TimeoutError, match=f"{publisher.endpoint} for 0.05 s"):
            next(subscription)
        subscription.change_topics("features")
        wait_until(
            lambda: subscription.connected and publisher.get_requested_topics() == {"features"}
        )
        publisher.send_message(
            Features(start_s=0, end_s=1, names=("a",) * 3, hop_s=1, shape=(1, 2, 3), values=values)
        )
        np.testing.assert_array_equal(subscription.poll(60).values, values)


def test_stalled_subscriber_is_isolated_and_counts_missed_messages(publisher, caplog, wait_until):
    with (
        rtacoustic.subscribe(publisher.endpoint, "class") as stalled,
        rtacoustic.subscribe(publisher.endpoint, "class") as active,
    ):
        for subscriber in (stalled, active):
            wait_until(
                lambda s=subscriber: publisher.send_message(make_classification()) or s.poll(0.01)
            )
        large_label = "x" * 10_000  # also fills the kernel's socket buffers
        for start_s in range(1, 5000):
            publisher.send_message(make_classification(start_s, label=large_label))
            while active.poll(60).start_s != start_s:
                pass
        wait_until(
            lambda: (
                publisher.send_message(make_classification())
                or (list(iter(stalled.poll, None)) and stalled.missed)
            )
        )
        assert active.missed == 0
        assert f"'class' messages from {publisher.endpoint}" in caplog.text


def test_latest_skips_backlog_but_keeps_events(publisher, wait_until):
    event = Event(
        start_s=0, end_s=1, stream="a", id=1, phase="start", label=None, confidence=None, peak_db=0
    )
    with rtacoustic.subscribe(publisher.endpoint, "class,event", latest=True) as subscription:
        wait_until(lambda: publisher.get_requested_topics() == {"class", "event"})
        for start_s in range(100):
            event.end_s = start_s
            publisher.send_message(event)
            publisher.send_message(make_classification(start_s))
        publisher.close()  # blocks until the queued messages are sent
        time.sleep(0.2)
        received = [subscription.poll(60)]
        while (received[-1].topic, received[-1].start_s) != ("class", 99):
            received.append(subscription.poll(60))
    assert sum(message.topic == "event" for message in received) == 100
    assert len(received) < 110


def test_subscriber_waits_for_daemon_and_counts_restarts(endpoint, caplog, wait_until):
    with rtacoustic.subscribe(endpoint, "class") as subscription:
        wait_until(lambda: subscription.poll(0.1) or "no daemon answers" in caplog.text)
        for stream in "ab":
            with Publisher(Publish(endpoint)) as publisher:
                wait_until(lambda: subscription.poll(0.01) or publisher.get_requested_topics())
                publisher.send_message(make_classification(stream=stream))
                assert subscription.poll(60).stream == stream
        assert (subscription.restarts, subscription.missed) == (1, 0)


def test_malformed_messages_are_skipped(endpoint, caplog):
    with (
        zmq.Context() as context,
        context.socket(zmq.XPUB) as socket,
        rtacoustic.subscribe(endpoint, "class") as subscription,
    ):
        socket.bind(endpoint)
        socket.recv()
        for parts in ([b"class"], [b"class", b"{"], [b"class\xff", b"{}"]):
            socket.send_multipart(parts)
        socket.send_multipart(rtacoustic.messages.codec.encode_multipart(make_classification()))
        assert subscription.poll(60).label == "horn"
    assert "ignoring" in caplog.text


def test_publisher_rejects_port_or_path_in_use(publisher, wait_until):
    with pytest.raises(InputError, match="already in use"):
        Publisher(Publish(publisher.endpoint))
    with tempfile.TemporaryDirectory() as directory:
        settings = Publish(f"ipc://{directory}/s")
        with Publisher(settings) as first:
            with pytest.raises(InputError, match="already in use"):
                Publisher(settings)
            with rtacoustic.subscribe(settings.endpoint):
                wait_until(first.get_requested_topics)
        Publisher(settings).close()
        Path(directory, "notes").write_text("user data")
        with pytest.raises(InputError, match="not a socket"):
            Publisher(Publish(f"ipc://{directory}/notes"))
        assert Path(directory, "notes").read_text() == "user data"


@pytest.mark.parametrize("host", ["*", "0.0.0.0", "[::]", "192.0.2.1", "eth0", "127.0.0.1.example"])
def test_non_loopback_endpoint_is_rejected_before_socket_creation(host, monkeypatch):
    monkeypatch.setattr(zmq, "Context", None)
    with pytest.raises(InputError, match=r"publish\.open: true"):
        Publisher(Publish(f"tcp://{host}:5556"))


def test_check_endpoint_accepts_local_and_rejects_malformed():
    for local_endpoint in ("localhost:1", "tcp://127.0.0.2:1", "tcp://[::1]:*", "ipc://a"):
        assert is_local(check_endpoint(local_endpoint))
    for invalid_endpoint in (
        "5556",
        "http://a:1",
        "tcp://a",
        "tcp://a:65536",
        "tcp://a:1;b:2",
        "udp://a:1",
    ):
        with pytest.raises(InputError, match="is not an endpoint"):
            check_endpoint(invalid_endpoint)


def test_curve_admits_only_listed_clients(run_cli, endpoint, tmp_path, caplog, wait_until):
    for name in ("station", "clients/listed", "unlisted"):
        assert run_cli("keygen", tmp_path / name).code == 0
    assert (tmp_path / "station.key_secret").stat().st_mode & 0o077 == 0

    def subscribe_with_key(name):
        keys = {
            "server_key": tmp_path / "station.key",
            "client_key": tmp_path / f"{name}.key_secret",
        }
        return rtacoustic.subscribe(endpoint, "class", **keys)

    settings = Publish(endpoint, tmp_path / "station.key_secret", tmp_path / "clients")
    with Publisher(settings) as publisher, subscribe_with_key("unlisted") as unlisted:
        with rtacoustic.subscribe(endpoint, "class") as keyless:
            wait_until(
                lambda: keyless.poll() or unlisted.poll() or caplog.text.count("refuses") > 1
            )
            assert not publisher.get_requested_topics()
            with subscribe_with_key("clients/listed") as listed:
                wait_until(publisher.get_requested_topics)
                publisher.send_message(make_classification())
                assert listed.poll(60).label == "horn"
            assert keyless.poll(0.1) is unlisted.poll(0.1) is None

        (tmp_path / "unlisted.key").rename(tmp_path / "clients/unlisted.key")
        wait_until(lambda: publisher.send_message(make_classification()) or unlisted.poll(0.05))


def test_invalid_key_settings_raise_error_with_cause(run_cli, endpoint, tmp_path):
    public_path, secret_path = create_keys(tmp_path, "a")
    original_secret = secret_path.read_text()
    assert "exists" in run_cli("keygen", tmp_path / "a").err
    assert secret_path.read_text() == original_secret
    (tmp_path / "junk").write_text('public-key = "short"')
    for key, directory, expected_error in [
        (public_path, tmp_path, "only a public key"),
        (tmp_path / "junk", tmp_path, "not a key file"),
        (tmp_path / "none", tmp_path, "cannot read"),
        (secret_path, tmp_path / "none", "no directory"),
        (secret_path, None, "go together"),
    ]:
        with pytest.raises(InputError, match=expected_error):
            Publisher(Publish(endpoint, key, directory))
    assert "both keys" in run_cli("sub", endpoint, "--server-key", public_path).err


def test_sub_command_times_out_without_importing_numeric_libraries(endpoint):
    command = [sys.executable, "-X", "importtime", "-m", "rtacoustic", "sub", endpoint]
    result = subprocess.run([*command, "--timeout-s", "0"], capture_output=True, text=True)
    assert result.returncode == 1
    assert f"no message came from {endpoint}" in result.stderr
    assert not {"numpy", "numba", "scipy"} & set(result.stderr.split())


@pytest.mark.parametrize("limit_bytes", [0, 100])
def test_keygen_leaves_no_file_if_write_fails(tmp_path, limit_bytes):
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit_bytes, original_limits[1]))
    try:
        with pytest.raises(InputError, match="cannot write"):
            create_keys(tmp_path, "a")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
    assert list(tmp_path.iterdir()) == []
    assert create_keys(tmp_path, "a")[1].stat().st_mode & 0o777 == 0o600
