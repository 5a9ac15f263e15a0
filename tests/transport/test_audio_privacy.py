"""Who receives the `audio` topic, on real sockets."""

from contextlib import ExitStack

import numpy as np
import pytest
import zmq

from rtacoustic.config.station import Publish
from rtacoustic.fusion.core import TOPICS as FUSION_TOPICS
from rtacoustic.messages.codec import DEFAULT_TOPICS, TOPICS
from rtacoustic.messages.scene import Audio
from rtacoustic.messages.what import Classification
from rtacoustic.transport.publisher import Publisher


@pytest.fixture
def connect_client():
    """A function that returns a plain SUB socket with the given prefixes."""
    with zmq.Context() as context, ExitStack() as stack:

        def create_socket(publisher, *prefixes):
            socket = stack.enter_context(context.socket(zmq.SUB))
            socket.linger = 0
            socket.connect(publisher.endpoint)
            for prefix in prefixes:
                socket.subscribe(prefix)
            return socket

        yield create_socket


def collect_topics(publisher, sockets, wait_until):
    """Send audio and class until each socket has two of the latter; return each one's topics.

    A socket must subscribe to `class` last, so that its other subscriptions are then in effect.
    """
    received = [[] for _ in sockets]

    def exchange_messages():
        values = np.zeros(4, np.float32)
        publisher.send_message(
            Audio(start_s=0, end_s=1, shape=(4,), values=values, track=1, sample_rate=4)
        )
        publisher.send_message(
            Classification(start_s=0, end_s=1, label="a", confidence=1, scores={})
        )
        for socket, topics in zip(sockets, received, strict=True):
            while socket.poll(0):
                topics.append(socket.recv_multipart()[0].decode())
        return all(topics.count("class") >= 2 for topics in received)

    wait_until(exchange_messages)
    return [set(topics) for topics in received]


def test_only_clients_that_name_audio_receive_it(endpoint, connect_client, wait_until):
    prefix_lists = [("audio", "class"), ("audio", ""), ("",), ("a", "class"), ("audi", "class")]
    with Publisher(Publish(endpoint)) as publisher:
        sockets = [connect_client(publisher, *prefixes) for prefixes in prefix_lists]
        topics = collect_topics(publisher, sockets, wait_until)
    assert topics == [{"audio", "class"}] * 2 + [{"class"}] * 3


def test_audio_is_requested_only_while_a_client_names_it(endpoint, connect_client, wait_until):
    with Publisher(Publish(endpoint)) as publisher:
        everything = connect_client(publisher, "a", "")
        wait_until(lambda: publisher.get_requested_topics() == set(TOPICS) - {"audio"})
        first, second = (connect_client(publisher, "audio", "class") for _ in range(2))
        collect_topics(publisher, [first, second], wait_until)
        first.close()
        everything.unsubscribe("")
        wait_until(lambda: publisher.get_requested_topics() == {"audio", "class"})
        second.close()
        wait_until(lambda: not publisher.get_requested_topics())


@pytest.mark.parametrize(
    ("settings", "is_sent"),
    [({"open": True}, False), ({"open": True, "audio": True}, True), ({"audio": False}, False)],
)
def test_open_station_sends_audio_only_if_configured(
    endpoint, connect_client, wait_until, caplog, settings, is_sent
):
    with Publisher(Publish(endpoint, **settings)) as publisher:
        (topics,) = collect_topics(
            publisher, [connect_client(publisher, "audio", "class")], wait_until
        )
    assert ("audio" in topics, "publish.audio: true" in caplog.text) == (is_sent, not is_sent)


def test_default_topics_of_sub_web_analyze_and_fuse_exclude_audio():
    assert "audio" not in {*DEFAULT_TOPICS, *FUSION_TOPICS}


def test_mqtt_bridge_refuses_audio_without_its_option(run_cli, endpoint):
    result = run_cli(
        "mqtt", endpoint, "--broker", endpoint.replace("tcp", "mqtt"), "--topics", "event,audio"
    )
    assert result.code == 2
    assert "--allow-audio" in result.err
