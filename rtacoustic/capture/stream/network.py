"""Opening and decoding a network stream with FFmpeg. No error message contains the URL."""

import errno
import io
import ipaddress
import re
import ssl
import warnings
from collections.abc import Generator, Iterator
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import av

from rtacoustic.capture.stream.timeline import DecodedFrame
from rtacoustic.config.station import Input
from rtacoustic.config.urls import REDACTION_MARK, redact_url
from rtacoustic.errors import InputError
from rtacoustic.files.audio.packets import convert_samples, decode_packet, view_samples

_OPEN_TIMEOUT_S = 10.0
READ_TIMEOUT_S = 5.0
_MAX_SDP_BYTES = 16384
_NETWORK_PROTOCOLS = "http,https,httpproxy,tls,tcp,rtp,udp"


class CredentialsError(InputError):
    """The server refused the credentials."""


class NetworkStream:
    """The stream of `input.url` or `input.sdp`. Construction validates the local files."""

    def __init__(self, settings: Input) -> None:
        self._url, self._sdp = settings.url, b""
        # Which options apply depends on the server's answer, such as a redirect to https://.
        warnings.filterwarnings("ignore", category=av.error.UnusedOptionWarning, module=__name__)
        self._options = {
            "protocol_whitelist": _NETWORK_PROTOCOLS,
            "analyzeduration": "1000000",  # microseconds
            "max_probe_packets": "1",  # or WAV is probed for seconds, for a compressed payload
        }
        if settings.sdp:
            self.name, self._scheme = settings.sdp.name, "rtp"
            self._sdp = _read_sdp(settings.sdp)
            match = re.search(rb"^c=IN IP[46] ([\w.:]+)", self._sdp, re.MULTILINE)
            host = match[1].decode() if match else None
        else:
            assert settings.url
            self.name, parts = redact_url(settings.url), urlsplit(settings.url)
            if parts.path == f"/{REDACTION_MARK}":
                raise InputError(
                    f"input.url is {self.name}, as credentials are never written to a file; "
                    "copy the whole URL from the original configuration"
                )
            self._scheme, host = parts.scheme, parts.hostname
            self._url = self._scheme + settings.url[len(self._scheme) :]  # in lower case
        if self._scheme == "rtp":
            with suppress(ValueError):  # FFmpeg would bind every interface
                if ipaddress.ip_address(host or "").is_loopback:
                    self._options["localaddr"] = str(host)
        else:
            self._options["tls_verify"] = "1"  # also for http://, which can redirect
            # FFmpeg's TLS library looks for the CA bundle only where its build machine had it.
            if ca_file := _check_ca_file(settings.ca_file) or ssl.get_default_verify_paths().cafile:
                self._options["ca_file"] = ca_file
        if self._scheme.startswith("rtsp"):
            self._options |= {"rtsp_flags": "prefer_tcp", "allowed_media_types": "audio"}

    def iter_frames(self) -> Generator[DecodedFrame | None]:
        """Connect and yield audio frames, or None for any other packet, until the stream ends.

        Raises InputError with the cause if the connection fails or stalls.
        """
        is_connected = False
        try:
            with av.open(
                self._url or io.BytesIO(self._sdp),
                "r",
                format="sdp" if self._sdp else None,
                container_options=self._options,
                timeout=(_OPEN_TIMEOUT_S, READ_TIMEOUT_S),
            ) as container:
                is_connected = True
                yield from _decode_audio(container)
        except (av.error.HTTPUnauthorizedError, av.error.HTTPForbiddenError) as error:
            raise CredentialsError(
                f"{error.strerror}; check the user name and password in input.url"
            ) from None
        except av.FFmpegError as error:  # str(error) would contain the URL
            raise InputError(self._describe_error(error, is_connected)) from None

    def _describe_error(self, error: av.FFmpegError, is_connected: bool) -> str:
        if isinstance(error, av.error.ExitError | TimeoutError):
            return "timed out waiting for audio"
        if isinstance(error, av.error.InvalidDataError) and self._scheme == "rtp":
            return "cannot decode its RTP payload; describe the payload with input.sdp"
        if isinstance(error, av.error.InvalidDataError):
            return "it has no audio in a known format; use the stream's own URL, not a page or list"
        if error.errno != errno.EIO:
            return str(error.strerror)
        # FFmpeg gives this one code for all three causes.
        if is_connected:
            return "the connection was closed"
        cause = "the host is unknown or closed the connection"
        if self._scheme in ("https", "rtsps"):
            cause += ", or its TLS certificate is untrusted (set input.ca_file) or for another name"
        return cause


def _decode_audio(container: av.container.InputContainer) -> Iterator[DecodedFrame | None]:
    if not container.streams.audio:
        raise InputError("it has no audio track; enable the microphone in the camera's settings")
    stream = container.streams.audio[0]
    for packet in container.demux():
        frames = decode_packet(packet) if packet.stream is stream else None
        if not frames:  # if the packet was invalid, the next timestamp shows the loss
            yield None
        for frame in frames or ():
            yield DecodedFrame(convert_samples(view_samples(frame)), frame.sample_rate, frame.time)


def _read_sdp(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_SDP_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read input.sdp {path}: {error.strerror}") from None
    if len(content) > _MAX_SDP_BYTES or not re.search(rb"^m=audio \d", content, re.MULTILINE):
        raise InputError(f"input.sdp {path} is not an SDP file with an 'm=audio PORT' line")
    return content


def _check_ca_file(path: Path | None) -> str | None:
    if path is None:
        return None
    try:
        ssl.create_default_context(cafile=path)
    except ssl.SSLError:
        raise InputError(f"input.ca_file {path} contains no PEM certificate") from None
    except OSError as error:
        raise InputError(f"cannot read input.ca_file {path}: {error.strerror}") from None
    return str(path)
