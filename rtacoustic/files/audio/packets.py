"""Sequential decoding of a PyAV container's first audio stream, with detection of gaps."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import av
import numpy as np

from rtacoustic.files.audio.blocks import Samples

# Not playlists and scripts, which would make FFmpeg open other files or URLs.
DEMUXERS = "aac,ac3,aiff,amr,ape,asf,avi,caf,eac3,flac,flv,matroska,mov,mp3,mpeg,mpegts,mxf,ogg,tta,w64,wav,wv"  # noqa: E501
DEMUXERS_WITHOUT_TIMESTAMPS = ("aac", "ac3", "amr", "eac3", "mp3")
_DEMUXERS_WITH_EXACT_TIMESTAMPS = ("ape", "flac", "tta", "wv")
_TAG_PATTERN = re.compile(b"ID3|TAG|APETAGEX")  # between the parts of a concatenated MP3
_TIMESTAMP_JITTER_S = 0.1
_TIMESTAMP_RESOLUTION_S = 0.002
# FFmpeg's index for each channel of an Ogg stream, which orders channels unlike WAV.
_OGG_CHANNEL_ORDERS = {
    3: [0, 2, 1],
    5: [0, 2, 1, 3, 4],
    6: [0, 2, 1, 4, 5, 3],
    7: [0, 2, 1, 5, 6, 4, 3],
    8: [0, 2, 1, 6, 7, 4, 5, 3],
}


class DecodedPacket(NamedTuple):
    packet: Any
    frames: list[Any]  # empty if the packet is invalid or has no output yet
    gap_frame_count: int  # missing before `frames`


class PacketDecoder:
    """Its attributes describe the packets that `iter_packets` has yielded."""

    def __init__(self, container: Any) -> None:
        self._container = container
        metadata = container.metadata | container.streams.audio[0].metadata
        self.tags: dict[str, str] = {key.lower(): value for key, value in metadata.items()}
        self.rate_hz = self.channel_count = 0
        self.channel_order: list[int] | None = None  # for `convert_samples`
        self.damage_count, self.first_damage_s = 0, 0.0
        self.is_end_damaged = False
        self.has_timestamp_reset = False  # as in a chained Ogg, whose links need their own headers
        self.end_error: str | None = None  # why the rest of the audio cannot be read

    def iter_packets(self) -> Iterator[DecodedPacket]:
        container = self._container
        has_timestamps = container.format.name not in DEMUXERS_WITHOUT_TIMESTAMPS
        is_exact = container.format.name in _DEMUXERS_WITH_EXACT_TIMESTAMPS
        time_base_s = float(container.streams.audio[0].time_base)
        origin_s: float | None = None  # the timestamp of the recording's frame 0
        decoded_bytes = damaged_bytes = decoded_frame_count = end_frame = 0
        try:
            for packet in container.demux(audio=0):
                frames = decode_packet(packet)
                if frames is None and not _TAG_PATTERN.match(bytes(packet)):
                    damaged_bytes += packet.size
                if not frames:
                    yield DecodedPacket(packet, [], 0)
                    continue
                if not self._accept_format(frames[0], end_frame):
                    break
                gap_s, duration_s = 0.0, end_frame / self.rate_hz
                if has_timestamps and frames[0].pts is not None:
                    apparent_origin_s = frames[0].pts * time_base_s - duration_s
                    shift_s = 0.0 if origin_s is None else apparent_origin_s - origin_s
                    is_loss_likely = is_exact or damaged_bytes
                    min_gap_s = _TIMESTAMP_RESOLUTION_S if is_loss_likely else _TIMESTAMP_JITTER_S
                    if shift_s > min_gap_s:
                        gap_s = shift_s
                    elif origin_s is None or shift_s < -_TIMESTAMP_JITTER_S:
                        origin_s, self.has_timestamp_reset = apparent_origin_s, origin_s is not None
                elif decoded_bytes:  # assume the mean bit rate
                    gap_s = damaged_bytes / decoded_bytes * decoded_frame_count / self.rate_hz
                if (damaged_bytes or gap_s) and decoded_frame_count:
                    self.damage_count += 1
                    self.first_damage_s = self.first_damage_s or duration_s
                gap_frame_count = round(gap_s * self.rate_hz)
                yield DecodedPacket(packet, frames, gap_frame_count)
                frame_count = sum(frame.samples for frame in frames)
                decoded_frame_count += frame_count
                end_frame += gap_frame_count + frame_count
                decoded_bytes, damaged_bytes = decoded_bytes + packet.size, 0
        except av.FFmpegError:
            self.end_error = f"is damaged after {end_frame / (self.rate_hz or 1):.1f} s"
        self.is_end_damaged = damaged_bytes > 0

    def _accept_format(self, frame: Any, end_frame: int) -> bool:
        """Take the format from the first frame, and return False if that of `frame` differs."""
        rate_hz, channel_count = frame.sample_rate, frame.layout.nb_channels
        if not end_frame:
            self.rate_hz, self.channel_count = rate_hz, channel_count
            # Unlike other encoders, libsndfile does not convert to Ogg's channel order.
            if self._container.format.name == "ogg" and "libsndfile" in self.tags.get(
                "encoder", ""
            ):
                self.channel_order = _OGG_CHANNEL_ORDERS.get(channel_count)
        elif (rate_hz, channel_count) != (self.rate_hz, self.channel_count):
            self.end_error = (
                f"changes from {self.channel_count} channel(s) at {self.rate_hz} Hz to "
                f"{channel_count} at {rate_hz} Hz after {end_frame / self.rate_hz:.1f} s; "
                "split it there"
            )
        return self.end_error is None


def decode_packet(packet: Any) -> list[Any] | None:
    """Return the frames of `packet`, or None if it is invalid."""
    try:
        return list(packet.decode())
    except av.FFmpegError:
        return None


def view_samples(frame: Any) -> Any:
    """Return a frame's samples as (samples, channels), in the decoder's data type."""
    array = frame.to_ndarray()
    return array.T if frame.format.is_planar else array.reshape(frame.samples, -1)


def convert_samples(samples: Any, channel_order: list[int] | None = None) -> Samples:
    """Return C-contiguous float32 samples with full scale at 1."""
    converted: Samples = np.array(
        samples[:, channel_order] if channel_order else samples, np.float32, order="C"
    )
    if samples.dtype.kind == "u":
        converted -= 128
    if samples.dtype.kind != "f":
        converted *= 2.0 ** (1 - 8 * samples.itemsize)
    return converted
