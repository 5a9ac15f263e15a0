"""The ZeroMQ publisher."""

import errno
import logging
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Self

import zmq
lazy from zmq.auth.thread import ThreadAuthenticator

from rtacoustic.config.station import Publish
from rtacoustic.errors import InputError
from rtacoustic.files.lock import acquire_lock
from rtacoustic.messages.base import Message
from rtacoustic.messages.codec import PRIVATE_TOPICS, TOPICS, encode_multipart
from rtacoustic.sink import Sink
from rtacoustic.transport.access import (
    AllowList,
    check_endpoint,
    enable_tcp_keepalive,
    is_local,
    read_key_pair,
)

logger = logging.getLogger(__name__)

_PRIVATE_NAMES = frozenset(topic.encode() for topic in PRIVATE_TOPICS)
_MAX_QUEUED_MESSAGES = 1000  # per subscriber; beyond this, its newest messages are dropped
_LINGER_MS = 1000
_MAX_INCOMING_BYTES = 4096  # subscribers only send a handshake and topic names

# Plain integers: pyzmq's enums cost more than the calls that take them.
_EVENTS, _READABLE, _MORE = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.SNDMORE)


class Publisher(Sink):
    """An XPUB socket that never blocks on a subscriber. Not thread-safe."""

    def __init__(self, settings: Publish) -> None:
        endpoint = check_endpoint(settings.endpoint)
        if not (is_local(endpoint) or settings.open or settings.secret_key):
            raise InputError(
                f"{endpoint} would let anyone on the network subscribe; set publish.secret_key and "
                "publish.clients (see `rtacoustic keygen`), or allow it with publish.open: true"
            )
        self._allows_audio = settings.allows_audio
        self._has_refused_audio = False
        self._subscriber_counts: Counter[bytes] = Counter()  # by filter
        self._requested_topics: frozenset[str] = frozenset()
        self._stream = ""
        self._sent_counts: Counter[str] = Counter()
        with ExitStack() as stack:
            if settings.socket_path:
                _lock_socket_path(stack, settings.socket_path, endpoint)
            context = stack.enter_context(zmq.Context())
            self._socket = socket = stack.enter_context(context.socket(zmq.XPUB))
            socket.sndhwm, socket.linger = _MAX_QUEUED_MESSAGES, _LINGER_MS
            socket.xpub_manual = True  # ZeroMQ's own prefix matching would leak private topics
            socket.maxmsgsize = _MAX_INCOMING_BYTES
            socket.ipv6 = "[" in endpoint
            enable_tcp_keepalive(socket)
            if settings.secret_key and settings.clients:
                _enable_curve(stack, socket, settings.secret_key, settings.clients)
            _bind_socket(socket, endpoint)
            self._resources = stack.pop_all()
        self.endpoint = socket.getsockopt_string(zmq.LAST_ENDPOINT)  # resolves a wildcard port

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._resources.close()

    def fileno(self) -> int:
        """Return a descriptor that becomes readable when `get_requested_topics` must be called."""
        return int(self._socket.fileno())

    def get_requested_topics(self) -> frozenset[str]:
        """Process subscription changes and return the topics that have a subscriber."""
        while int(self._socket.get(_EVENTS)) & _READABLE:
            self._apply_subscription(self._socket.recv())
        return self._requested_topics

    def send_message(self, message: Message) -> None:
        """Assign a sequence number to `message` and send it, if its topic has a subscriber."""
        topic = message.topic
        if topic not in self.get_requested_topics():
            return
        if message.stream != self._stream:
            self._stream, self._sent_counts = message.stream, Counter()
        message.seq = self._sent_counts[topic]
        self._sent_counts[topic] += 1
        *frames, last_frame = encode_multipart(message)
        for frame in frames:
            self._socket.send(frame, _MORE)
        self._socket.send(last_frame)

    def _apply_subscription(self, frame: bytes) -> None:
        """Add or remove the filters of the subscriber that sent `frame`."""
        action, prefix = frame[:1], frame[1:]
        if action not in (b"\0", b"\1"):
            return
        if prefix in _PRIVATE_NAMES and not self._allows_audio:
            if action == b"\1" and not self._has_refused_audio:
                self._has_refused_audio = True
                logger.warning("a subscriber asked for audio; sending it needs publish.audio: true")
            return
        for topic_filter in _get_topic_filters(prefix):
            if action == b"\1":
                self._socket.subscribe(topic_filter)
                self._subscriber_counts[topic_filter] += 1
            else:
                self._socket.unsubscribe(topic_filter)
                self._subscriber_counts -= Counter([topic_filter])
        filters = tuple(self._subscriber_counts)
        self._requested_topics = frozenset(t for t in TOPICS if t.encode().startswith(filters))


def _get_topic_filters(prefix: bytes) -> set[bytes]:
    """Return filters for the topics that start with `prefix`; a private one needs its full name."""
    names = [topic.encode() for topic in TOPICS if topic.encode().startswith(prefix)]
    if prefix in names or (names and _PRIVATE_NAMES.isdisjoint(names)):
        return {prefix}
    return {
        f
        for name in names
        if name not in _PRIVATE_NAMES
        for f in _get_topic_filters(name[: len(prefix) + 1])
    }


def _lock_socket_path(stack: ExitStack, path: Path, endpoint: str) -> None:
    """Lock `path`; ZeroMQ would replace a running daemon's socket or delete an existing file."""
    if path.exists() and not path.is_socket():
        raise InputError(f"{path} exists and is not a socket; choose another path for {endpoint}")
    stack.enter_context(acquire_lock(Path(f"{path}.lock"), _format_in_use_error(endpoint)))


def _enable_curve(
    stack: ExitStack, socket: zmq.Socket[bytes], secret_key_path: Path, clients_directory: Path
) -> None:
    """Enable CURVE encryption, admitting only clients with a key in `clients_directory`."""
    socket.curve_publickey, socket.curve_secretkey = read_key_pair(secret_key_path)
    socket.curve_server = True
    # Without these two options, CURVE admits every client whenever no authenticator is running.
    socket.zap_domain, socket.zap_enforce_domain = b"rtacoustic", True
    allow_list = AllowList(clients_directory)
    authenticator = ThreadAuthenticator(socket.context, log=logging.getLogger("zmq.auth"))
    authenticator.configure_curve_callback("rtacoustic", allow_list)
    authenticator.start()
    stack.callback(authenticator.stop)


def _bind_socket(socket: zmq.Socket[bytes], endpoint: str) -> None:
    try:
        socket.bind(endpoint)
    except zmq.ZMQError as error:
        if error.errno == errno.EADDRINUSE:
            raise InputError(_format_in_use_error(endpoint)) from None
        raise InputError(
            f"cannot publish on {endpoint}: {zmq.strerror(error.errno or 0)}; give an address of "
            "this machine and a port above 1023, or a short path in an existing directory"
        ) from None


def _format_in_use_error(endpoint: str) -> str:
    return f"{endpoint} is already in use; stop the program that has it, or change publish.endpoint"
