"""The ZeroMQ subscriber: typed messages from one or more daemons."""

import logging
import math
import os
import time
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import zmq
from zmq.utils.monitor import recv_monitor_message

from rtacoustic.config.station import DEFAULT_ENDPOINT
from rtacoustic.errors import InputError
from rtacoustic.messages.base import Message
from rtacoustic.messages.codec import DEFAULT_TOPICS, decode_multipart, parse_topics
from rtacoustic.transport.access import (
    assign_server_keys,
    check_endpoint,
    enable_tcp_keepalive,
    read_key_pair,
    read_public_key,
)
from rtacoustic.transport.connection_log import ConnectionLog

logger = logging.getLogger(__name__)

KeyFile = str | os.PathLike[str]

_MAX_QUEUED_MESSAGES = 1000
_MAX_MESSAGE_BYTES = 64 * 2**20
_CONNECT_TIMEOUT_S = 2.0  # delay before a no-response warning, and before a handshake retry
_BACKLOG_WAIT_MS = 50  # wait for messages that a daemon buffered while this queue was full
_HANDSHAKE_FAILURE_EVENTS = (
    zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
)


class _DaemonConnection:
    """The socket to one daemon, with its connection state and loss counters."""

    def __init__(self, socket: zmq.Socket[bytes], endpoint: str, topics: frozenset[str]) -> None:
        self.socket, self.endpoint = socket, endpoint
        self.monitor = socket.get_monitor_socket(
            zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | _HANDSHAKE_FAILURE_EVENTS
        )
        self.is_connected = False
        self.missed_count = self.restart_count = 0
        self.retry_deadline_s = math.inf  # monotonic time of the next reconnect
        self.warning_deadline_s = time.monotonic() + _CONNECT_TIMEOUT_S
        self._log = ConnectionLog(logger)
        self._stream: str | None = None
        self._next_seq: dict[str, int] = {}
        self._topics: frozenset[str] = frozenset()
        self.set_topics(topics)
        try:
            socket.connect(endpoint)
        except zmq.ZMQError as error:
            raise InputError(f"cannot connect to {endpoint}: {error.strerror}") from None

    def set_topics(self, topics: frozenset[str]) -> None:
        for topic in topics - self._topics:
            self.socket.subscribe(topic)
        for topic in self._topics - topics:
            self.socket.unsubscribe(topic)
            self._next_seq.pop(topic, None)
        self._topics = topics

    def update_state(self) -> None:
        """Process socket monitor events, then any expired warning or retry deadline."""
        while self.monitor.poll(0):
            event = recv_monitor_message(self.monitor)["event"]
            if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self._log.report_connected(self.endpoint)
                self.is_connected = True
                self.warning_deadline_s = self.retry_deadline_s = math.inf
            elif event == zmq.EVENT_DISCONNECTED:
                if self.is_connected:
                    self.is_connected, self.warning_deadline_s = (
                        False,
                        time.monotonic() + _CONNECT_TIMEOUT_S,
                    )
            else:
                self.warning_deadline_s, self.retry_deadline_s = (
                    math.inf,
                    time.monotonic() + _CONNECT_TIMEOUT_S,
                )
                self._log.warn_once(
                    f"{self.endpoint} refuses this subscriber; if it is a daemon with keys, give "
                    "its public key and a client key that is in its publish.clients"
                )
        if time.monotonic() >= self.warning_deadline_s:
            self.warning_deadline_s = math.inf
            self._log.warn_once(f"no daemon answers at {self.endpoint}; still trying")
        if time.monotonic() >= self.retry_deadline_s:  # ZeroMQ does not retry a failed handshake
            self.retry_deadline_s = math.inf
            with suppress(zmq.ZMQError):
                self.socket.disconnect(self.endpoint)
            self.socket.connect(self.endpoint)

    def receive_message(self) -> Message | None:
        """Return the next queued message, or None. Malformed messages are skipped."""
        while True:
            try:
                message = decode_multipart(self.socket.recv_multipart(zmq.NOBLOCK))
            except zmq.Again:
                return None
            except ValueError as error:
                self._log.warn_once(f"ignoring what {self.endpoint} sent: {error}")
            else:
                self._check_sequence(message)
                return message

    def _check_sequence(self, message: Message) -> None:
        """Count daemon restarts and gaps in the sequence numbers."""
        if message.stream != self._stream:
            if self._stream is not None:
                self.restart_count += 1
                logger.warning("the daemon at %s restarted", self.endpoint)
            self._stream, self._next_seq = message.stream, {}
        missed_count = message.seq - self._next_seq.get(message.topic, message.seq)
        self._next_seq[message.topic] = message.seq + 1
        if missed_count > 0:
            self.missed_count += missed_count
            logger.warning(
                "missed %d '%s' messages from %s", missed_count, message.topic, self.endpoint
            )


class Subscription:
    """An iterator of messages that reconnects when a daemon restarts. Not thread-safe."""

    def __init__(self, timeout_s: float | None, latest: bool) -> None:
        self._timeout_s = timeout_s
        self._latest_only = latest
        self._context = zmq.Context()
        self._poller = zmq.Poller()
        self._connections: list[_DaemonConnection] = []
        self._ready_messages: deque[Message] = deque()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Message:
        message = self.poll(self._timeout_s)
        if message is None:
            endpoints = " or ".join(connection.endpoint for connection in self._connections)
            raise TimeoutError(f"no message came from {endpoints} for {self._timeout_s:g} s")
        return message

    @property
    def connected(self) -> bool:
        """True if every daemon is currently connected."""
        for connection in self._connections:
            connection.update_state()
        return all(connection.is_connected for connection in self._connections)

    @property
    def missed(self) -> int:
        """Number of messages sent but not received, as when this subscriber stalled."""
        return sum(connection.missed_count for connection in self._connections)

    @property
    def restarts(self) -> int:
        """Number of times that a daemon started a new stream."""
        return sum(connection.restart_count for connection in self._connections)

    def poll(self, timeout_s: float | None = 0.0) -> Message | None:
        """Return the next message, or None after `timeout_s`; `timeout_s=None` never expires."""
        deadline_s = time.monotonic() + (math.inf if timeout_s is None else timeout_s)
        self._collect_messages()
        while not self._ready_messages:
            for connection in self._connections:
                connection.update_state()
            if time.monotonic() >= deadline_s:
                return None
            wakeup_s = min(
                deadline_s,
                *(
                    min(connection.warning_deadline_s, connection.retry_deadline_s)
                    for connection in self._connections
                ),
            )
            self._poller.poll(math.ceil(1000 * min(max(wakeup_s - time.monotonic(), 0), 60)))
            self._collect_messages()
        return self._ready_messages.popleft()

    def change_topics(self, topics: str | Iterable[str]) -> None:
        """Replace the subscribed `topics`. A daemon does no work for an unsubscribed topic."""
        topic_names = frozenset(parse_topics(topics))
        for connection in self._connections:
            connection.set_topics(topic_names)

    def close(self) -> None:
        for connection in self._connections:
            if not connection.socket.closed:
                connection.socket.disable_monitor()  # else ZeroMQ may block on a closed monitor
        self._context.destroy(linger=0)

    def _add_connection(
        self,
        endpoint: str,
        topics: Sequence[str],
        server_key_file: KeyFile | None,
        client_key_file: KeyFile | None,
    ) -> None:
        socket = self._context.socket(zmq.SUB)
        socket.rcvhwm, socket.maxmsgsize = _MAX_QUEUED_MESSAGES, _MAX_MESSAGE_BYTES
        socket.reconnect_ivl_max = 500
        socket.ipv6 = "[" in endpoint
        enable_tcp_keepalive(socket)
        if server_key_file and client_key_file:
            socket.curve_serverkey = read_public_key(Path(server_key_file))
            socket.curve_publickey, socket.curve_secretkey = read_key_pair(Path(client_key_file))
        connection = _DaemonConnection(socket, endpoint, frozenset(topics))
        self._connections.append(connection)
        self._poller.register(connection.socket, zmq.POLLIN)
        self._poller.register(connection.monitor, zmq.POLLIN)

    def _collect_messages(self) -> None:
        if self._latest_only:
            for connection in self._connections:
                self._ready_messages.extend(_drain_messages(connection))
            self._ready_messages = _filter_latest(self._ready_messages)
        elif not self._ready_messages:
            self._ready_messages.extend(
                filter(None, (connection.receive_message() for connection in self._connections))
            )


def _drain_messages(connection: _DaemonConnection) -> list[Message]:
    messages = list(iter(connection.receive_message, None))
    burst_count = len(messages)
    while burst_count >= _MAX_QUEUED_MESSAGES // 2:
        time.sleep(_BACKLOG_WAIT_MS / 1000)
        new_messages = list(iter(connection.receive_message, None))
        messages, burst_count = [*_filter_latest(messages), *new_messages], len(new_messages)
    return messages


def _filter_latest(messages: Sequence[Message]) -> deque[Message]:
    """Keep each node's latest window of each topic, and all events, which never become stale."""

    def get_key(message: Message) -> tuple[str, str, object]:
        return message.node, message.topic, getattr(message, "kind", None)

    latest_windows = {get_key(message): (message.stream, message.end_s) for message in messages}
    return deque(
        message
        for message in messages
        if message.topic == "event"
        or latest_windows[get_key(message)] == (message.stream, message.end_s)
    )


def subscribe(
    endpoint: str | Sequence[str] = DEFAULT_ENDPOINT,
    topics: str | Iterable[str] | None = None,
    *,
    timeout_s: float | None = None,
    latest: bool = False,
    server_key: KeyFile | Sequence[KeyFile] | None = None,
    client_key: KeyFile | None = None,
) -> Subscription:
    """Subscribe to one or more daemons, whether or not they are running yet.

    `topics` defaults to all but `features`, `spectrum`, `delays` and `audio`. After `timeout_s`
    without a message, iteration raises TimeoutError and can be resumed. With `latest`, a slow
    reader gets each topic's newest window instead of a backlog. A daemon that uses CURVE needs
    `server_key`, its .key file (one for all endpoints, or one per endpoint), and `client_key`, this
    subscriber's .key_secret file.
    """
    endpoints = [check_endpoint(e) for e in ([endpoint] if isinstance(endpoint, str) else endpoint)]
    topic_names = DEFAULT_TOPICS if topics is None else parse_topics(topics)
    server_key_files = (
        [server_key] if isinstance(server_key, str | os.PathLike) else list(server_key or ())
    )
    if not endpoints:
        raise InputError(f"no endpoint is given; name one, such as {DEFAULT_ENDPOINT}")
    if bool(server_key_files) != bool(client_key):
        raise InputError("give both keys: the daemon's .key and this subscriber's .key_secret")
    subscription = Subscription(timeout_s, latest)
    try:
        for address, server_key_file in zip(
            endpoints, assign_server_keys(server_key_files, endpoints), strict=True
        ):
            subscription._add_connection(address, topic_names, server_key_file, client_key)
    except BaseException:
        subscription.close()
        raise
    return subscription
