"""Access control for ZeroMQ: endpoint validation, CURVE keys and the client allow list."""

import ipaddress
import logging
import os
import re
from collections.abc import Sequence, Sized
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import zmq
from zmq.auth import create_certificates, load_certificate

from rtacoustic.errors import InputError

logger = logging.getLogger(__name__)

_MAX_KEY_BYTES = 64 * 1024
_Z85_KEY_PATTERN = re.compile(rb"[0-9a-zA-Z.\-:+=^!/*?&<>()\[\]{}@%$#]{40}")


class KeyPair(NamedTuple):
    public: bytes
    secret: bytes


def check_endpoint(endpoint: str) -> str:
    """Validate `endpoint` and return it in ZeroMQ's form; `tcp://` is optional."""
    full_endpoint = endpoint if "://" in endpoint else f"tcp://{endpoint}"
    match = re.fullmatch(r"tcp://[^;/\s]+:(\d{1,5}|\*)|ipc://.+", full_endpoint, re.ASCII)
    if not match or (match[1] not in (None, "*") and int(match[1]) > 65535):
        raise InputError(
            f"'{endpoint}' is not an endpoint; write tcp://HOST:PORT, such as "
            "tcp://127.0.0.1:5556, or ipc://PATH"
        )
    return full_endpoint.replace("tcp://localhost:", "tcp://127.0.0.1:")


def is_local(endpoint: str) -> bool:
    """Return True if the validated `endpoint` is reachable only from this machine."""
    host = endpoint.removeprefix("tcp://").rpartition(":")[0]
    return endpoint.startswith("ipc://") or host == "lo" or is_loopback(host)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def assign_server_keys[K](keys: Sequence[K], endpoints: Sized) -> list[K | None]:
    """Return one server key per endpoint; `keys` has none, one for all, or one per endpoint."""
    if len(keys) not in (0, 1, len(endpoints)):
        raise InputError(
            f"{len(keys)} server keys for {len(endpoints)} endpoints; give one, or one for each"
        )
    return [keys[i % len(keys)] if keys else None for i in range(len(endpoints))]


def create_keys(directory: Path, name: str) -> tuple[Path, Path]:
    """Write NAME.key and NAME.key_secret (mode 0600) and return their paths. Neither may exist."""
    public_path, secret_path = directory / f"{name}.key", directory / f"{name}.key_secret"
    for path in (public_path, secret_path):
        if os.path.lexists(path):
            raise InputError(f"{path} exists; choose another name, or remove it first")
    try:
        directory.mkdir(parents=True, exist_ok=True)
        secret_path.touch(0o600, exist_ok=False)
        with ExitStack() as rollback:  # an incomplete pair would block the next attempt
            for path in (public_path, secret_path):
                rollback.callback(path.unlink, missing_ok=True)
            create_certificates(directory, name)
            rollback.pop_all()
    except OSError as error:
        raise InputError(f"cannot write {secret_path}: {error.strerror}") from None
    return public_path, secret_path


def read_public_key(path: Path) -> bytes:
    return _read_keys(path)[0]


def read_key_pair(path: Path) -> KeyPair:
    public, secret = _read_keys(path)
    if secret is None:
        raise InputError(f"{path} is only a public key; give the .key_secret file")
    return KeyPair(public, secret)


def _read_keys(path: Path) -> tuple[bytes, bytes | None]:
    invalid_key_error = InputError(f"{path} is not a key file; make one with `rtacoustic keygen`")
    try:
        if path.stat().st_size > _MAX_KEY_BYTES or not path.is_file():
            raise invalid_key_error
        public, secret = load_certificate(path)
    except OSError as error:
        raise InputError(f"cannot read the key {path}: {error.strerror}") from None
    except ValueError, IndexError:
        raise invalid_key_error from None
    if not _Z85_KEY_PATTERN.fullmatch(public) or not _Z85_KEY_PATTERN.fullmatch(secret or public):
        raise invalid_key_error
    if secret and zmq.curve_public(secret) != public:
        raise invalid_key_error
    return public, secret


class AllowList:
    """A directory of public keys, reread on each connection so that changes need no restart."""

    def __init__(self, directory: Path) -> None:
        if not directory.is_dir():
            raise InputError(
                f"publish.clients: there is no directory {directory}; create it, and put each "
                "subscriber's .key file there"
            )
        if not any(directory.glob("*.key")):
            logger.warning("%s contains no .key file, so no client can subscribe yet", directory)
        self._directory = directory
        self._last_rejected_key: bytes | None = None

    def callback(self, domain: str, key: bytes) -> bool:
        """Return True to admit the client with `key`; called by pyzmq's authenticator."""
        for path in self._directory.glob("*.key"):
            try:
                if read_public_key(path) == key:
                    return True
            except InputError as error:
                logger.warning("%s", error)
        if key != self._last_rejected_key:
            logger.warning("refused a subscriber whose key is not in %s", self._directory)
        self._last_rejected_key = key
        return False


def enable_tcp_keepalive(socket: zmq.Socket[bytes]) -> None:
    """Disconnect within 25 s from a peer that stops responding, as after a power failure."""
    socket.tcp_keepalive = 1
    socket.tcp_keepalive_idle = 10
    socket.tcp_keepalive_intvl = 5
    socket.tcp_keepalive_cnt = 3
