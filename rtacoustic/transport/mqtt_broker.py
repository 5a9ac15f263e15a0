"""The connection to an MQTT broker (the `mqtt` extra)."""

import logging
import os
import ssl
import sys
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

lazy from paho.mqtt.client import Client
lazy from paho.mqtt.enums import CallbackAPIVersion, MQTTErrorCode
lazy from paho.mqtt.reasoncodes import ReasonCode

from rtacoustic.errors import InputError, require_extra
from rtacoustic.transport.access import is_loopback
from rtacoustic.transport.connection_log import ConnectionLog

logger = logging.getLogger(__name__)

USERNAME_VARIABLE, PASSWORD_VARIABLE = "RTACOUSTIC_MQTT_USERNAME", "RTACOUSTIC_MQTT_PASSWORD"

_DEFAULT_PORTS = {"mqtt": 1883, "mqtts": 8883}
_KEEPALIVE_S = 20  # the broker publishes the last will after 1.5 times this interval
_MAX_RECONNECT_DELAY_S = 8
_MAX_QUEUED_MESSAGES = 10_000  # buffered while disconnected
_CLOSE_TIMEOUT_S = 2.0


class TlsFiles(NamedTuple):
    """Paths of the PEM files for TLS."""

    ca_file: Path | None = None  # default: the system trust store
    cert_file: Path | None = None  # client certificate, if the broker requires one
    key_file: Path | None = None


@dataclass(frozen=True)
class BrokerSettings:
    """A broker's address, TLS context and credentials."""

    host: str
    port: int
    tls_context: ssl.SSLContext | None
    username: str | None
    password: str | None = field(repr=False)

    @classmethod
    def from_url(
        cls, url: str, tls_files: TlsFiles, allow_plain_password: bool = False
    ) -> BrokerSettings:
        """Parse mqtt[s]://HOST[:PORT], and read the credentials from the environment."""
        scheme, host, port = _parse_url(url)
        username, password = (
            os.environ.get(USERNAME_VARIABLE) or None,
            os.environ.get(PASSWORD_VARIABLE) or None,
        )
        if password and not username:
            raise InputError(f"{PASSWORD_VARIABLE} is set without {USERNAME_VARIABLE}; set both")
        if scheme == "mqtts":
            return cls(host, port, _create_tls_context(tls_files), username, password)
        if any(tls_files):
            raise InputError(f"certificates are for TLS, and {url} has none; write mqtts://")
        if password and not (allow_plain_password or is_loopback(host)):
            raise InputError(
                f"{url} would send the password unencrypted; write mqtts://, or allow it with "
                "--plain-password"
            )
        return cls(host, port, None, username, password)

    def __str__(self) -> str:
        return f"the broker at {self.host}:{self.port}"


class BrokerConnection:
    """A non-blocking MQTT client that connects and reconnects on a background thread."""

    def __init__(self, broker: BrokerSettings, last_will: tuple[str, str] | None) -> None:
        """`last_will` (topic, payload) is published and retained when the connection ends."""
        self._broker, self._last_will = broker, last_will
        self._log = ConnectionLog(logger)
        self._is_closing = False
        self._received_payloads: dict[str, deque[bytes]] = {}  # by subscribed topic
        self.session_count = 0  # connections that the broker accepted
        self.rejection: str | None = None  # an error that a retry is unlikely to resolve
        self._client = client = _create_client()
        client.on_connect, client.on_connect_fail = self._on_connect, self._on_connect_fail
        client.on_disconnect = self._on_disconnect
        client.max_queued_messages_set(_MAX_QUEUED_MESSAGES)
        client.reconnect_delay_set(1, _MAX_RECONNECT_DELAY_S)
        if broker.username:
            client.username_pw_set(broker.username, broker.password)
        if broker.tls_context:
            client.tls_set_context(broker.tls_context)
        if last_will:
            client.will_set(*last_will, qos=1, retain=True)
        client.connect_async(broker.host, broker.port, _KEEPALIVE_S)
        client.loop_start()

    def publish_at_most_once(self, topic: str, payload: bytes | str, retain: bool = False) -> None:
        """Publish with QoS 0; the message is dropped while disconnected."""
        if self._client.is_connected():
            self._client.publish(topic, payload, qos=0, retain=retain)

    def publish_at_least_once(self, topic: str, payload: bytes) -> None:
        """Publish with QoS 1; the message is queued while disconnected."""
        if self._client.publish(topic, payload, qos=1).rc == MQTTErrorCode.MQTT_ERR_QUEUE_SIZE:
            self._log.warn_once(
                f"{_MAX_QUEUED_MESSAGES} events are queued for {self._broker}; "
                "newer ones are dropped"
            )

    def subscribe_topic(self, topic: str) -> deque[bytes]:
        """Return the queue that receives the payloads of `topic`, in this and later sessions."""
        self._received_payloads[topic] = payloads = deque[bytes](maxlen=_MAX_QUEUED_MESSAGES)
        self._client.message_callback_add(
            topic, lambda _, __, message: payloads.append(bytes(message.payload))
        )
        if self._client.is_connected():
            self._client.subscribe(topic)
        return payloads

    def close(self) -> None:
        self._is_closing = True
        if self._last_will and self._client.is_connected():
            with suppress(RuntimeError, ValueError):  # the broker just disconnected
                self._client.publish(*self._last_will, qos=1, retain=True).wait_for_publish(
                    _CLOSE_TIMEOUT_S
                )
        self._client.disconnect()
        self._client.loop_stop()

    def _on_connect(self, _: Client, __: Any, ___: Any, reason: ReasonCode, ____: Any) -> None:
        if not reason.is_failure:
            self._log.report_connected(self._broker, always=self._last_will is not None)
            self.rejection = None
            for topic in list(self._received_payloads):
                self._client.subscribe(topic)
            self.session_count += 1
        elif reason.getName() in ("Not authorized", "Bad user name or password"):
            self.rejection = (
                f"{self._broker} refuses the login; "
                f"check {USERNAME_VARIABLE} and {PASSWORD_VARIABLE}"
            )
        else:
            self._log.warn_once(f"{self._broker} returned: {reason}; still trying")

    def _on_connect_fail(self, *_: Any) -> None:
        error = sys.exception()  # paho calls this from its exception handler, without the error
        if isinstance(error, ssl.SSLCertVerificationError):
            self.rejection = (
                f"the certificate of {self._broker} cannot be trusted ({error.verify_message}); "
                "use the name that it was issued for, and give its authority with --ca-file"
            )
        else:
            self._log.warn_once(f"cannot reach {self._broker} ({error}); still trying")

    def _on_disconnect(self, *_: Any) -> None:
        if self._is_closing or self.rejection:
            return
        if self.session_count:
            self._log.warn_once(f"lost {self._broker}; still trying")
        else:
            self._log.warn_once(
                f"{self._broker} closed the connection; if it needs TLS write mqtts://, and if it "
                "needs a certificate give --cert-file; still trying"
            )


def _create_client() -> Client:
    require_extra("paho", "mqtt", "forwarding to MQTT")
    # One client ID for all sessions, so that a dead session's will cannot follow the next connect.
    return Client(CallbackAPIVersion.VERSION2, client_id=f"rtacoustic{os.urandom(6).hex()}")


def _parse_url(url: str) -> tuple[str, str, int]:
    if "@" in url:  # the URL is not echoed: it may contain a password
        raise InputError(
            f"the broker URL contains credentials; "
            f"put them in {USERNAME_VARIABLE} and {PASSWORD_VARIABLE}"
        )
    with suppress(ValueError):
        parts = urlsplit(url if "://" in url else f"mqtt://{url}")
        if parts.scheme in _DEFAULT_PORTS and parts.hostname and parts.path in ("", "/"):
            parts.hostname.encode("idna")
            return parts.scheme, parts.hostname, parts.port or _DEFAULT_PORTS[parts.scheme]
    raise InputError(f"'{url}' is not a broker; write mqtt://HOST[:PORT] or mqtts://HOST[:PORT]")


def _create_tls_context(tls_files: TlsFiles) -> ssl.SSLContext:
    if tls_files.key_file and not tls_files.cert_file:
        raise InputError(f"the key {tls_files.key_file} needs its certificate; give --cert-file")
    current_file = tls_files.ca_file
    try:
        context = ssl.create_default_context(cafile=tls_files.ca_file)
        if tls_files.ca_file:
            # Strict mode requires extensions, such as keyUsage, that mosquitto-tls(7) does not add.
            # The chain and the host name are still verified.
            context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if current_file := tls_files.cert_file:
            context.load_cert_chain(current_file, tls_files.key_file)
    except OSError as error:
        raise InputError(f"cannot use {current_file} ({error.strerror}); give a PEM file") from None
    return context
