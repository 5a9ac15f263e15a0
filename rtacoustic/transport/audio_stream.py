"""One source's live audio, selected from the `audio` and `track` topics, as a WAV stream."""

import math
import struct
from dataclasses import dataclass

import numpy as np

from rtacoustic.array.angles import wrap_angle_deg
from rtacoustic.messages.base import Message
from rtacoustic.messages.scene import Audio, Track
from rtacoustic.messages.status import Status

MAX_AZIMUTH_ERROR_DEG = 30.0

_POWER_DECAY_S = 0.5
_SWITCH_POWER_RATIO = 2.0  # hysteresis: another track must be this much stronger
_ONSET_MARGIN_S = 1.0  # silence is written this late, to leave room for a new track's onset
_MAX_SILENCE_S = 5.0  # a longer gap is an outage, which a player must not have to catch up on
_FADE_S = 0.005


@dataclass(frozen=True)
class SourceFilter:
    """The conditions on a track; None accepts any value."""

    track_id: int | None = None
    label: str | None = None
    azimuth_deg: float | None = None

    def accepts_track(self, track_id: int, track: Track | None) -> bool:
        """`track` is the latest message with `track_id`, if any has been received."""
        label, azimuth_deg = (track.label, track.azimuth_deg) if track else (None, None)
        return (
            self.track_id in (None, track_id)
            and (self.label is None or self.label.casefold() == (label or "").casefold())
            and (
                self.azimuth_deg is None
                or (
                    azimuth_deg is not None
                    and abs(wrap_angle_deg(azimuth_deg - self.azimuth_deg)) <= MAX_AZIMUTH_ERROR_DEG
                )
            )
        )


class WavStreamEncoder:
    """Encodes the strongest accepted track as 16-bit PCM, and silence while there is none.

    The stream starts with the first accepted audio.
    """

    def __init__(self, source_filter: SourceFilter) -> None:
        self._filter = source_filter
        self._rate_hz = 0  # 0 until the header is written
        self._stream_id: str | None = None
        self._tracks: dict[int, Track] = {}
        self._powers: dict[int, tuple[float, float]] = {}  # by track: (mean square, its time in s)
        self._selected_id: int | None = None
        self._next_sample: int | None = None  # in the daemon's stream
        self._last_value = 0.0
        self.has_ended = False  # the one track that the filter names is over

    def encode_message(self, message: Message) -> bytes:
        """Return the bytes that `message` adds to the stream."""
        if message.stream != self._stream_id:  # ids and times start again
            self.has_ended |= self._filter.track_id is not None and self._rate_hz > 0
            self._stream_id, self._selected_id, self._next_sample = message.stream, None, None
            self._tracks, self._powers = {}, {}
        if isinstance(message, Track):
            self._tracks[message.id] = message
        elif isinstance(message, Status) and self._next_sample is not None:
            return self._encode_silence(round((message.end_s - _ONSET_MARGIN_S) * self._rate_hz))
        elif isinstance(message, Audio) and not self.has_ended:
            previous_id = self._selected_id
            self._select_track(message)
            is_selected = message.track == self._selected_id
            if message.ended:
                self._forget_track(message.track)
                self.has_ended = message.track == self._filter.track_id
            if is_selected:
                return self._encode_audio(message, message.track == previous_id)
        return b""

    def _forget_track(self, track_id: int) -> None:
        self._tracks.pop(track_id, None)
        self._powers.pop(track_id, None)
        if self._selected_id == track_id:
            self._selected_id = None

    def _select_track(self, audio: Audio) -> None:
        """Update the track's power, and select it if it is clearly the strongest."""
        for track_id, (_, time_s) in list(self._powers.items()):
            if audio.end_s - time_s > _ONSET_MARGIN_S:  # its last message was lost
                self._forget_track(track_id)
        block_power = float(audio.values @ audio.values) / max(len(audio.values), 1)
        power, _ = self._powers.get(audio.track, (block_power, 0.0))
        power += (block_power - power) * -math.expm1((audio.start_s - audio.end_s) / _POWER_DECAY_S)
        self._powers[audio.track] = power, audio.end_s
        if not self._filter.accepts_track(audio.track, self._tracks.get(audio.track)):
            if self._selected_id == audio.track:
                self._selected_id = None
        elif (
            self._selected_id is None
            or power > _SWITCH_POWER_RATIO * self._powers[self._selected_id][0]
        ):
            self._selected_id = audio.track

    def _encode_audio(self, audio: Audio, is_same_track: bool) -> bytes:
        header = b"" if self._rate_hz else _encode_wav_header(audio.sample_rate)
        if self._rate_hz not in (0, audio.sample_rate):
            raise OSError(f"the sample rate changed from {self._rate_hz} to {audio.sample_rate} Hz")
        self._rate_hz = audio.sample_rate
        first_sample = round(audio.start_s * self._rate_hz)
        if self._next_sample is None:
            self._next_sample = first_sample
        is_continuous = is_same_track and first_sample == self._next_sample
        silence = self._encode_silence(first_sample)
        samples = audio.values[self._next_sample - first_sample :]
        return header + silence + self._encode_samples(samples, is_continuous)

    def _encode_silence(self, end_sample: int) -> bytes:
        assert self._next_sample is not None
        self._next_sample = max(
            self._next_sample, end_sample - round(_MAX_SILENCE_S * self._rate_hz)
        )
        return self._encode_samples(np.zeros(max(end_sample - self._next_sample, 0)), False)

    def _encode_samples(self, samples: np.ndarray, is_continuous: bool) -> bytes:
        assert self._next_sample is not None
        if not len(samples):
            return b""
        if not is_continuous:  # a step would be heard as a click
            fade = np.minimum(np.arange(1, len(samples) + 1) / (_FADE_S * self._rate_hz), 1)
            samples = fade * samples + (1 - fade) * self._last_value
        self._next_sample += len(samples)
        self._last_value = float(samples[-1])
        return bytes(np.clip(np.rint(samples * 32768), -32768, 32767).astype("<i2").tobytes())


def _encode_wav_header(rate_hz: int) -> bytes:
    """Return a mono 16-bit header whose sizes are the maximum, which marks an unknown length."""
    return struct.pack(
        "<4sI4s4sIHHIIHH4sI",
        *(b"RIFF", 0xFFFFFFFF, b"WAVE"),
        *(b"fmt ", 16, 1, 1, rate_hz, 2 * rate_hz, 2, 16),
        *(b"data", 0xFFFFFFFF),
    )
