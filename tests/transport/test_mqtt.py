"""The `mqtt` command between a real publisher and a real mosquitto, all on loopback."""

import getpass
import json
import os
import signal
import socket
import ssl
import subprocess
import sys
import time
from contextlib import suppress

import pytest
from paho.mqtt.client import CallbackAPIVersion, Client

from rtacoustic.config.station import Publish
from rtacoustic.errors import InputError
from rtacoustic.messages.scene import Event
from rtacoustic.messages.status import Status
from rtacoustic.transport.mqtt_bridge import encode_topic_level
from rtacoustic.transport.mqtt_broker import (
    PASSWORD_VARIABLE,
    USERNAME_VARIABLE,
    BrokerSettings,
    TlsFiles,
)
from rtacoustic.transport.publisher import Publisher

TIMEOUT_S = 120  # only bounds a failing test
CREDENTIALS = {USERNAME_VARIABLE: "pier", PASSWORD_VARIABLE: "s3cret pass"}


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class MqttHarness:
    """A broker with an anonymous port for the observer, and a publisher of periodic status."""

    def __init__(self, directory, mosquitto_path):
        self.directory, self.mosquitto_path = directory, mosquitto_path
        self.port, self.observer_port = find_free_port(), find_free_port()
        self.node_name, self.state = "lab", "running"
        self.publisher = Publisher(Publish(endpoint="tcp://127.0.0.1:*"))
        self.received, self.processes, self.observers = [], [], []

    def start_broker(self, *settings):
        lines = ["per_listener_settings true", f"user {getpass.getuser()}"]
        lines += [f"listener {self.observer_port} 127.0.0.1", "allow_anonymous true"]
        lines += [f"listener {self.port} 127.0.0.1", *(settings or ["allow_anonymous true"])]
        (self.directory / "mosquitto.conf").write_text("\n".join(lines) + "\n")
        self.broker = self._spawn_process(
            [self.mosquitto_path, "-c", "mosquitto.conf"], "broker.log"
        )
        self.start_observer()

    def start_observer(self):
        """Start a new MQTT subscriber; its messages replace those in `received`."""
        self.received = received = []
        observer, subscribed = Client(CallbackAPIVersion.VERSION2, reconnect_on_failure=False), []
        observer.on_message = lambda _, __, message: received.append(message)
        observer.on_subscribe = lambda *_: subscribed.append(True)

        def try_connect():
            with suppress(ConnectionRefusedError):
                return observer.connect("127.0.0.1", self.observer_port) == 0

        self.wait_until(try_connect)
        observer.subscribe("#", qos=1)
        observer.loop_start()
        self.observers.append(observer)
        self.wait_until(lambda: subscribed)

    def start_bridge(self, *options, scheme="mqtt", credentials=None, host="127.0.0.1"):
        command = [sys.executable, "-m", "rtacoustic", "mqtt", self.publisher.endpoint]
        command += ["--broker", f"{scheme}://{host}:{self.port}", *options]
        return self._spawn_process(
            command,
            "bridge.log",
            {USERNAME_VARIABLE: "", PASSWORD_VARIABLE: ""} | (credentials or {}),
        )

    @property
    def bridge_log(self):
        return (self.directory / "bridge.log").read_text()

    def send_message(self, message_type, **fields):
        self.publisher.send_message(
            message_type(node=self.node_name, stream="s", start_s=0, end_s=1, **fields)
        )

    def send_event(self, event_id):
        self.send_message(Event, id=event_id, phase="end", label="horn", confidence=0.9, peak_db=-6)

    def wait_until(self, condition):
        deadline = time.monotonic() + TIMEOUT_S
        while not (result := condition()):
            assert time.monotonic() < deadline, "timed out waiting for the condition"
            if self.state:
                status_fields = {"load": 0, "lost_s": 0, "channels": [], "clock_synced": True}
                self.send_message(Status, state=self.state, **status_fields)
            time.sleep(0.05)
        return result

    def get_messages(self, topic):
        return [message for message in self.received if message.topic == topic]

    def wait_for_availability(self, availability, base_topic="rtacoustic/lab"):
        topic = f"{base_topic}/availability"
        self.wait_until(
            lambda: (
                self.get_messages(topic)
                and self.get_messages(topic)[-1].payload.decode() == availability
            )
        )

    def close(self):
        for process in self.processes:
            process.kill()
            process.wait()
        for observer in self.observers:
            observer.loop_stop()
        self.publisher.close()

    def _spawn_process(self, command, log_name, env=None):
        with (self.directory / log_name).open("w") as file:
            env = os.environ | (env or {})
            self.processes.append(
                subprocess.Popen(command, cwd=self.directory, stderr=file, env=env)
            )
        return self.processes[-1]


@pytest.fixture
def harness(tmp_path, require_program, monkeypatch):
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:/usr/sbin")
    instance = MqttHarness(tmp_path, require_program("mosquitto"))
    yield instance
    instance.close()


def test_bridge_forwards_events_and_retains_only_status_and_availability(harness):
    harness.start_broker()
    bridge = harness.start_bridge()
    harness.wait_for_availability("online")
    harness.send_event(7)
    (event,) = harness.wait_until(lambda: harness.get_messages("rtacoustic/lab/event"))
    assert event.qos == 1
    assert json.loads(event.payload).items() >= {"topic": "event", "id": 7, "label": "horn"}.items()
    harness.start_observer()
    status = harness.wait_until(lambda: harness.get_messages("rtacoustic/lab/status"))[0]
    harness.wait_for_availability("online")
    assert status.retain and json.loads(status.payload)["state"] == "running"
    assert not harness.get_messages("rtacoustic/lab/event")
    bridge.terminate()
    harness.wait_for_availability("offline")
    assert bridge.wait() == 0


def test_availability_goes_offline_on_stop_timeout_and_last_will(harness):
    harness.start_broker()
    bridge = harness.start_bridge()
    for state in ("stopping", None):
        harness.wait_for_availability("online")
        harness.state = state
        harness.wait_for_availability("offline")
        harness.state = "running"
    harness.wait_for_availability("online")
    bridge.kill()
    harness.wait_for_availability("offline")
    harness.start_observer()
    harness.wait_for_availability("offline")


def test_queued_events_arrive_complete_and_in_order(harness):
    """The bridge is suspended while the broker starts, so the observer subscribes first."""
    bridge = harness.start_bridge()
    harness.wait_until(
        lambda: "cannot reach" in harness.bridge_log and "forwarding" in harness.bridge_log
    )
    for event_id in (1, 2, 3):
        harness.send_event(event_id)
    resume_time_s = time.monotonic() + 0.3
    harness.wait_until(lambda: time.monotonic() > resume_time_s)
    bridge.send_signal(signal.SIGSTOP)
    harness.start_broker()
    bridge.send_signal(signal.SIGCONT)
    harness.wait_until(lambda: len(harness.get_messages("rtacoustic/lab/event")) >= 3)
    events = [json.loads(event.payload) for event in harness.get_messages("rtacoustic/lab/event")]
    assert [(event["id"], event["label"], event["peak_db"]) for event in events] == [
        (event_id, "horn", -6) for event_id in (1, 2, 3)
    ]


def test_events_are_queued_while_broker_is_down(harness):
    harness.start_bridge()
    harness.wait_until(
        lambda: "cannot reach" in harness.bridge_log and "forwarding" in harness.bridge_log
    )
    for event_id in (1, 2):
        harness.send_event(event_id)
        # The observer may connect to the new broker after the bridge, so check the broker's log.
        harness.start_broker("allow_anonymous true", "log_type all")
        harness.wait_for_availability("online")
        harness.wait_until(
            lambda: "'rtacoustic/lab/event'" in (harness.directory / "broker.log").read_text()
        )
        harness.broker.kill()
        harness.wait_until(
            lambda event_id=event_id: harness.bridge_log.count("lost the broker") == event_id
        )


def test_node_name_is_encoded_as_one_level_and_topics_are_filtered(harness):
    harness.node_name = "pier/#2+ é"
    harness.start_broker()
    harness.start_bridge("--prefix", "home/ears/", "--topics", "event")
    base_topic = "home/ears/pier%2F%232%2B%20%C3%A9"
    harness.wait_for_availability("online", base_topic)
    harness.send_event(1)
    harness.wait_until(lambda: harness.get_messages(f"{base_topic}/event"))
    assert {message.topic for message in harness.received} == {
        f"{base_topic}/availability",
        f"{base_topic}/event",
    }
    assert len(set(map(encode_topic_level, ["a/b", "a%2Fb", "a_b", "", "%"])) - {""}) == 5


@pytest.fixture
def tls_settings(harness, require_program):
    """Broker configuration lines for TLS and password authentication."""

    def run_command(*command):
        subprocess.run(command, cwd=harness.directory, check=True, capture_output=True)

    for role in ("broker", "client"):
        run_command(
            *(
                require_program("openssl"),
                "req",
                "-x509",
                "-newkey",
                "ed25519",
                "-nodes",
                "-days",
                "2",
            ),
            *("-keyout", f"{role}.key", "-out", f"{role}.pem", "-subj", f"/CN={role}"),
            *("-addext", "subjectAltName=IP:127.0.0.1"),
        )
    run_command(require_program("mosquitto_passwd"), "-c", "-b", "passwords", *CREDENTIALS.values())
    return "certfile broker.pem", "keyfile broker.key", "password_file passwords"


def test_tls_connection_requires_trusted_ca_and_valid_credentials(harness, tls_settings):
    harness.start_broker(*tls_settings)
    assert harness.start_bridge(scheme="mqtts", credentials=CREDENTIALS).wait(TIMEOUT_S) == 2
    assert "cannot be trusted" in harness.bridge_log and "--ca-file" in harness.bridge_log
    ca_options = "--ca-file", "broker.pem"
    wrong_credentials = CREDENTIALS | {PASSWORD_VARIABLE: "mistaken"}
    assert (
        harness.start_bridge(*ca_options, scheme="mqtts", credentials=wrong_credentials).wait(
            TIMEOUT_S
        )
        == 2
    )
    assert "refuses the login" in harness.bridge_log and "mistaken" not in harness.bridge_log
    assert harness.received == []
    harness.start_bridge(*ca_options, scheme="mqtts", credentials=CREDENTIALS)
    harness.wait_for_availability("online")


def test_private_ca_from_mosquitto_manual_is_accepted_and_verified(harness, require_program):
    # The commands of mosquitto-tls(7), with -nodes and -subj in place of the prompts.
    new_ca = "req -new -x509 -days 2 -extensions v3_ca -nodes -subj /CN=home"
    for command in (
        f"{new_ca} -keyout ca.key -out ca.crt",
        f"{new_ca} -keyout other.key -out other.crt",
        "genrsa -out server.key 2048",
        "req -out server.csr -key server.key -new -subj /CN=localhost",
        "x509 -req -in server.csr -CA ca.crt -CAkey ca.key -CAcreateserial -out server.crt -days 2",
    ):
        arguments = [require_program("openssl"), *command.split()]
        subprocess.run(arguments, cwd=harness.directory, check=True, capture_output=True)
    harness.start_broker("certfile server.crt", "keyfile server.key", "allow_anonymous true")
    for ca_name, host in (("other.crt", "localhost"), ("ca.crt", "127.0.0.1")):
        bridge = harness.start_bridge("--ca-file", ca_name, scheme="mqtts", host=host)
        assert (bridge.wait(TIMEOUT_S), "cannot be trusted" in harness.bridge_log) == (2, True)
    harness.start_bridge("--ca-file", "ca.crt", scheme="mqtts", host="localhost")
    harness.wait_for_availability("online")
    default_context = BrokerSettings.from_url("mqtts://localhost", TlsFiles()).tls_context
    assert default_context.verify_flags & ssl.VERIFY_X509_STRICT


def test_bridge_authenticates_with_client_certificate(harness, tls_settings):
    harness.start_broker(*tls_settings, "cafile client.pem", "require_certificate true")
    bridge = harness.start_bridge()
    harness.wait_until(lambda: "write mqtts://" in harness.bridge_log)
    bridge.kill()
    tls_options = "--ca-file", "broker.pem", "--cert-file", "client.pem", "--key-file", "client.key"
    harness.start_bridge(*tls_options, scheme="mqtts", credentials=CREDENTIALS)
    harness.wait_for_availability("online")


@pytest.mark.parametrize(
    ("url", "files", "expected_error"),
    [
        ("mqtt://broker.invalid", (), "unencrypted"),
        ("mqtt://me:s3cret@127.0.0.1", (), USERNAME_VARIABLE),
        ("http://127.0.0.1", (), "is not a broker"),
        ("mqtt://127.0.0.1:99999", (), "is not a broker"),
        ("mqtt://127.0.0.1", (__file__,), "write mqtts://"),
        ("mqtts://127.0.0.1", (__file__,), "give a PEM file"),
        ("mqtts://127.0.0.1", (None, "missing.pem"), "missing.pem"),
    ],
)
def test_invalid_broker_settings_are_rejected_without_leaking_password(
    monkeypatch, url, files, expected_error
):
    for variable, value in CREDENTIALS.items():
        monkeypatch.setenv(variable, value)
    with pytest.raises(InputError, match=expected_error) as error_info:
        BrokerSettings.from_url(url, TlsFiles(*files))
    assert "s3cret" not in str(error_info.value)


def test_prefix_with_wildcard_is_rejected(run_cli, endpoint):
    result = run_cli(
        "mqtt", endpoint, "--broker", f"127.0.0.1:{find_free_port()}", "--prefix", "a/#"
    )
    assert result.code == 2 and "'a/#' cannot begin a topic" in result.err
