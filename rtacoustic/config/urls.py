"""Validation and redaction of stream URLs, which often contain credentials."""

import re
from urllib.parse import urlsplit

from rtacoustic.errors import InputError

STREAM_SCHEMES = ("rtsp", "rtsps", "http", "https", "rtp")
REDACTION_MARK = "***"
# `Path` reduces a URL's two slashes to one.
URL_AS_PATH_REGEX = rf"(?i)\b({'|'.join(STREAM_SCHEMES)}):/(?!/)\S*[^\s:]"


def check_stream_url(url: str) -> None:
    """Raise InputError, without quoting `url`, unless it is an unambiguous network URL."""
    if url.partition("://")[0].lower() not in STREAM_SCHEMES:
        raise InputError(
            f"url must start with one of {', '.join(f'{name}://' for name in STREAM_SCHEMES)}; "
            "for an SDP file use sdp, and for an audio file `rtacoustic replay`"
        )
    try:
        parts = urlsplit(url)
        # An unescaped delimiter ends the authority early, so part of a password becomes the host.
        is_valid = parts.hostname and parts.port != 0 and url.count("@") == parts.netloc.count("@")
    except ValueError:
        is_valid = False
    if not is_valid:
        raise InputError(
            "url must be SCHEME://[USER:PASSWORD@]HOST[:PORT]/PATH; in a password, path or query, "
            "write / as %2F, ? as %3F, # as %23, [ as %5B, ] as %5D and @ as %40"
        )
    if parts.scheme == "rtp" and parts.port is None:
        raise InputError("url needs the UDP port that RTP is sent to, as in rtp://0.0.0.0:5004")


def redact_url(url: str) -> str:
    """Return a valid `url` with only its scheme, host and port: cameras put tokens in paths too."""
    parts = urlsplit(url)
    origin = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
    return (
        origin if url.removesuffix("/").lower() == origin.lower() else f"{origin}/{REDACTION_MARK}"
    )


def redact_text(text: str) -> str:
    """Return arbitrary `text` for an error message, or a mark if it may be part of a URL."""
    if "://" in text or "@" in text:
        return REDACTION_MARK
    return text


def redact_url_paths(message: str) -> str:
    """Return `message` without the URLs that were given in place of a file's path."""
    return re.sub(URL_AS_PATH_REGEX, rf"\1://{REDACTION_MARK}", message)
