"""Settings for audio input, message publishing and the event store."""

from pathlib import Path
from typing import Annotated

from msgspec import Meta, structs

from rtacoustic.config.section import Channel, Positive, SampleRateHz, Section
from rtacoustic.config.urls import check_stream_url, redact_url
from rtacoustic.errors import InputError

DEFAULT_ENDPOINT = "tcp://127.0.0.1:5556"


class Input(Section, frozen=True):
    device: str | None = None  # a substring of its name; default: the system default
    url: str | None = None  # an RTSP, HTTP or RTP stream, in place of `device`; may hold secrets
    sdp: Path | None = None  # the description of an RTP stream, in place of `device`
    ca_file: Path | None = None  # the CA of `url`'s TLS certificate; default: the system's
    sample_rate: SampleRateHz | None = None  # default: the device's or the file's
    # The channels to use, in the order of array.positions_m; default: all.
    channels: Annotated[tuple[Channel, ...], Meta(min_length=1)] | None = None
    # The channel count to capture. Default: all channels of a sound card; for a sound server, which
    # reports no count, as many as `channels` or array.positions_m requires.
    device_channels: Channel | None = None
    # The device buffer length. Raising it prevents overruns under load, but adds latency.
    buffer_s: Annotated[float, Meta(ge=0.002, le=0.25)] = 0.032

    def __post_init__(self) -> None:
        if self.channels and len(set(self.channels)) < len(self.channels):
            raise InputError(f"channels {list(self.channels)} repeats a channel; list each once")
        source_keys = [key for key in ("device", "url", "sdp") if getattr(self, key) is not None]
        if len(source_keys) > 1:
            raise InputError(f"{' and '.join(source_keys)} each name the input; keep one")
        if self.device and "://" in self.device:
            raise InputError("device is a URL; give a network stream as url instead")
        if self.url is not None:
            check_stream_url(self.url)
        elif self.ca_file:
            raise InputError("ca_file applies only to url; remove it")

    @property
    def is_stream(self) -> bool:
        return self.url is not None or self.sdp is not None

    def __rich_repr__(self) -> list[tuple[str, object]]:
        return list((structs.asdict(self) | {"url": self.url and redact_url(self.url)}).items())

    def __repr__(self) -> str:
        return f"Input({', '.join(f'{key}={value!r}' for key, value in self.__rich_repr__())})"


class Publish(Section, frozen=True):
    # tcp://ADDRESS:PORT or ipc://PATH. A non-loopback address needs the two keys below, or `open`.
    endpoint: str = DEFAULT_ENDPOINT
    secret_key: Path | None = None  # this daemon's NAME.key_secret, from `rtacoustic keygen`
    clients: Path | None = None  # a directory of the authorised subscribers' NAME.key files
    open: bool = False  # allow unauthenticated, unencrypted subscribers from the network
    audio: bool | None = None  # send `audio` to subscribers who name it; default: unless `open`

    def __post_init__(self) -> None:
        if (self.secret_key is None) != (self.clients is None):
            raise InputError(
                "secret_key and clients go together: the daemon's .key_secret file, and a "
                "directory of its subscribers' .key files; `rtacoustic keygen` makes keys"
            )
        if self.open and self.secret_key:
            raise InputError("open: true and secret_key contradict each other; remove one")

    @property
    def allows_audio(self) -> bool:
        return not self.open if self.audio is None else self.audio

    @property
    def socket_path(self) -> Path | None:
        """The path of an `ipc://` endpoint; None for an abstract or wildcard socket."""
        scheme, _, name = self.endpoint.partition("://")
        return Path(name) if scheme == "ipc" and name[:1] not in ("", "@", "*") else None


class Store(Section, frozen=True):
    directory: Path  # contains events.db and clips/; created if missing
    max_gb: Positive = 5.0  # above this, the oldest clips are deleted; events are kept
    pre_roll_s: Annotated[float, Meta(ge=0, le=30)] = 2.0  # kept before an event's start
    post_roll_s: Annotated[float, Meta(ge=0, le=30)] = 1.0  # kept after its end
    # A longer event's clip is truncated to this duration; 0 disables clips.
    max_clip_s: Annotated[float, Meta(ge=0, le=600)] = 30.0
