"""A bridge from one daemon's messages to an MQTT broker."""

import logging
import math
import time
from collections.abc import Collection
from typing import Self
from urllib.parse import quote

from rtacoustic.errors import InputError
from rtacoustic.messages.base import Message
from rtacoustic.messages.codec import encode_json_lines
from rtacoustic.messages.status import Status
from rtacoustic.transport.home_assistant import HomeAssistantDevice
from rtacoustic.transport.mqtt_broker import BrokerConnection, BrokerSettings

logger = logging.getLogger(__name__)

_OFFLINE_TIMEOUT_S = 5.0  # the daemon is offline after this long without a message
_MAX_PREFIX_LENGTH = 256


def encode_topic_level(name: str) -> str:
    """Percent-encode `name` as one topic level. Distinct names stay distinct."""
    return quote(name, safe="") or "%"


class MqttBridge:
    """Publishes PREFIX/NODE/TOPIC, and keeps PREFIX/NODE/availability `online` or `offline`."""

    def __init__(
        self,
        broker: BrokerSettings,
        prefix: str,
        topics: Collection[str],
        discovery_prefix: str | None = None,
    ) -> None:
        """With `discovery_prefix`, the node is also announced to Home Assistant."""
        self._broker, self._prefix, self._topics = broker, _validate_prefix(prefix), topics
        self._discovery_prefix = (
            None if discovery_prefix is None else _validate_prefix(discovery_prefix)
        )
        self._device: HomeAssistantDevice | None = None
        self._base_topic: str | None = None
        # The last will needs the node name, not known yet; until then this one tests the login.
        self._connection = BrokerConnection(broker, None)
        self._was_accepted = False
        self._last_rejection: str | None = None
        self._online_until_s = -math.inf
        self._status: Status | None = None
        self._published_state: tuple[int, bool] | None = None  # (session count, is online)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.close()

    def forward_message(self, message: Message) -> None:
        """Publish `message`, first reconnecting with a new last will if the node name changed."""
        base_topic = f"{self._prefix}/{encode_topic_level(message.node)}"
        if base_topic != self._base_topic:
            self._connection.close()
            self._connection = BrokerConnection(
                self._broker, (f"{base_topic}/availability", "offline")
            )
            self._base_topic, self._published_state, self._status = base_topic, None, None
            logger.info("forwarding to %s/#", base_topic)
            if self._discovery_prefix:
                self._device = HomeAssistantDevice(
                    self._connection, self._discovery_prefix, message.node, base_topic
                )
        if self._device:
            self._device.update_entities(message)
        self._online_until_s = time.monotonic() + _OFFLINE_TIMEOUT_S
        if isinstance(message, Status):
            self._status = message
            if message.state == "stopping":
                self._online_until_s = -math.inf
        self._publish_message(message)

    def update_availability(self) -> None:
        """Publish availability changes; call it periodically.

        Raises InputError if the broker rejects the connection and has never accepted this bridge.
        """
        connection = self._connection
        self._was_accepted |= connection.session_count > 0
        rejection, previous_rejection = connection.rejection, self._last_rejection
        self._last_rejection = rejection
        if rejection and not self._was_accepted:
            raise InputError(rejection)
        if rejection and rejection != previous_rejection:
            logger.warning("%s; still trying", rejection)
        if self._device:
            self._device.update_announcement()
        state = connection.session_count, time.monotonic() < self._online_until_s
        if self._base_topic and connection.session_count and state != self._published_state:
            is_new_session = self._published_state is None or self._published_state[0] != state[0]
            self._published_state = state
            availability = "online" if state[1] else "offline"
            connection.publish_at_most_once(
                f"{self._base_topic}/availability", availability, retain=True
            )
            if is_new_session and self._status:
                self._publish_message(self._status)

    def _publish_message(self, message: Message) -> None:
        if message.topic not in self._topics:
            return
        topic, payload = (
            f"{self._base_topic}/{message.topic}",
            encode_json_lines([message]).rstrip(),
        )
        if message.topic == "event":
            self._connection.publish_at_least_once(topic, payload)
        else:
            self._connection.publish_at_most_once(topic, payload, retain=message.topic == "status")


def _validate_prefix(prefix: str) -> str:
    prefix = prefix.strip("/")
    has_reserved_character = prefix.startswith("$") or "+" in prefix or "#" in prefix
    if (
        has_reserved_character
        or not prefix.isprintable()
        or not 0 < len(prefix) <= _MAX_PREFIX_LENGTH
    ):
        raise InputError(
            f"{prefix!r} cannot begin a topic; give a short prefix without +, # or a leading $"
        )
    return prefix
