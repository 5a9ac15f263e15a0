"""The store's audio clip files, limited by a disk quota."""

import errno
import shutil
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rtacoustic.dsp.jit import Floats
from rtacoustic.files.atomic import create_directory
from rtacoustic.files.audio import write_audio
from rtacoustic.files.names import make_recording_name
from rtacoustic.messages.scene import Event
from rtacoustic.store.clip_layout import ClipLayout
from rtacoustic.store.event_table import (
    CLIP_NAME_PATTERN,
    EventTable,
    StoredClip,
    resolve_clip_path,
)

_RESERVE_BYTES = 64 * 2**20  # disk space reserved for events; at most a tenth of the disk


class PendingClip(NamedTuple):
    """An event's audio, not yet written to disk."""

    event: Event
    blocks: list[Floats]  # consecutive, each (samples, channels)
    rate_hz: int
    offset_s: float  # start of the event relative to the start of the clip
    layout: ClipLayout

    @property
    def size_bytes(self) -> int:
        return sum(block.nbytes for block in self.blocks)


class ClipDirectory:
    """Writes and evicts clips.

    It deletes only files that the table lists, and lists each file before writing it.
    Reviewed clips are evicted last.
    """

    def __init__(self, table: EventTable) -> None:
        self._table = table
        self._directory = table.path.parent
        self._clip_bytes = 0

    @property
    def used_bytes(self) -> int:
        return self._clip_bytes + self._table.path.stat().st_size

    def reconcile_files(self) -> None:
        """Recompute the total clip size, and clean up after a crash or a manual deletion."""
        missing_clips: list[StoredClip] = []
        self._clip_bytes = after_number = 0
        while page := self._table.list_clips(after_number):
            for clip in page:
                if resolve_clip_path(self._directory, clip.name):
                    self._clip_bytes += clip.size_bytes
                else:
                    missing_clips.append(clip)
            after_number = page[-1].event_number
        for day_directory in {
            Path(clip.name).parent
            for clip in missing_clips
            if CLIP_NAME_PATTERN.fullmatch(clip.name)
        }:
            for partial_file in (self._directory / day_directory).glob(".????????.part.wav"):
                partial_file.unlink()
        self._table.detach_clips(missing_clips)

    def write_clip(self, clip: PendingClip, quota_bytes: int) -> None:
        """Write an event's clip, evicting old ones. Raises OSError if it does not fit."""
        event_number = self._table.ensure_event(clip.event)
        if self._table.has_clip(event_number):  # a recording is analysed again
            return
        samples = np.concatenate(clip.blocks)
        is_pcm16 = all(map(_is_exact_pcm16, clip.blocks))
        size_bytes = _estimate_header_bytes(samples) + samples.nbytes // (2 if is_pcm16 else 1)
        if size_bytes + self.used_bytes - self._clip_bytes > quota_bytes:
            raise OSError("store.max_gb leaves no room for this clip")
        disk_usage = shutil.disk_usage(self._directory)
        growth_bytes = min(size_bytes, quota_bytes - self.used_bytes)
        if disk_usage.free - growth_bytes < min(_RESERVE_BYTES, disk_usage.total // 10):
            raise OSError(errno.ENOSPC, "the disk is full")
        self._evict_oldest_clips(quota_bytes - size_bytes)
        stored_clip = StoredClip(event_number, _make_clip_name(clip, event_number), size_bytes)
        channel = min(clip.layout.get_clip_channel(clip.event.channel), samples.shape[1])
        self._table.attach_clip(stored_clip, clip.offset_s, channel, clip.layout)
        path = self._directory / stored_clip.name
        try:
            create_directory(path.parent)
            write_audio(path, samples, clip.rate_hz, "PCM_16" if is_pcm16 else "FLOAT")
        except BaseException:
            self._table.detach_clips([stored_clip])
            raise
        self._clip_bytes += size_bytes

    def _evict_oldest_clips(self, limit_bytes: int) -> None:
        while (excess_bytes := self.used_bytes - limit_bytes) > 0 and (
            page := self._table.list_clips(unreviewed_only=True) or self._table.list_clips()
        ):
            removed_clips = []
            for clip in page:
                if path := resolve_clip_path(self._directory, clip.name):
                    path.unlink()
                    with suppress(OSError):  # succeeds only if the day's directory is now empty
                        path.parent.rmdir()
                removed_clips.append(clip)
                if (excess_bytes := excess_bytes - clip.size_bytes) <= 0:
                    break
            self._table.detach_clips(removed_clips)
            self._clip_bytes -= sum(clip.size_bytes for clip in removed_clips)


def _is_exact_pcm16(samples: Floats) -> bool:
    """Return True if 16-bit PCM represents `samples` losslessly."""
    scaled = samples * np.float32(32768)
    return bool(np.array_equal(scaled, np.clip(np.rint(scaled), -32768, 32767)))


def _estimate_header_bytes(samples: Floats) -> int:
    return 128 + 8 * int(samples.shape[1])  # upper bound: format chunks plus per-channel peaks


def _make_clip_name(clip: PendingClip, event_number: int) -> str:
    start_time = (clip.event.time or datetime.now(UTC)) - timedelta(seconds=clip.offset_s)
    return (
        f"clips/{start_time:%Y-%m-%d}/"
        f"{make_recording_name(start_time, str(event_number), clip.event.label or '')}"
    )
