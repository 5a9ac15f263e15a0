"""The store's writer thread, which keeps a slow or full disk from blocking the pipeline."""

import logging
import sqlite3
import threading
from collections import deque
from pathlib import Path
from typing import BinaryIO

from msgspec.structs import replace

from rtacoustic.config.station import Store as StoreSettings
from rtacoustic.errors import InputError
from rtacoustic.files.atomic import create_directory
from rtacoustic.files.audio import format_path
from rtacoustic.files.lock import acquire_lock
from rtacoustic.messages.scene import Event
from rtacoustic.messages.status import StoreStatus
from rtacoustic.store.clips import ClipDirectory, PendingClip
from rtacoustic.store.event_table import EventTable

logger = logging.getLogger(__name__)

_MAX_QUEUED_EVENTS = 2000
_MAX_QUEUED_CLIPS = 200
_MAX_QUEUED_CLIP_BYTES = 128 * 2**20
_RETRY_INTERVAL_S = 2.0
_CLOSE_TIMEOUT_S = 20.0
_WRITE_ERRORS = (OSError, sqlite3.Error, InputError)


class StoreWriter:
    """Bounded write queues. Events have priority over clips, and stay queued while writes fail."""

    def __init__(self, settings: StoreSettings) -> None:
        self.settings = settings
        self._lock_file = _lock_directory(settings.directory)
        self._status = StoreStatus(directory=format_path(settings.directory.absolute()))
        self._condition = threading.Condition()
        self._queued_events: dict[tuple[str, int], Event] = {}  # latest message by (stream, id)
        self._queued_clips: deque[PendingClip] = deque()
        self._is_closing = False
        self._counted_keys: deque[tuple[str, int]] = deque(maxlen=_MAX_QUEUED_CLIPS)
        self._storage: tuple[EventTable, ClipDirectory] | None = None
        self._table: EventTable | None = None
        try:
            self._table = EventTable(settings.directory, create=True)
        except OSError as error:  # a disk that is full at startup may have space later
            self._record_failure(error)
        except InputError:
            self._lock_file.close()
            raise
        self._thread = threading.Thread(target=self._run_write_loop, name="store", daemon=True)
        self._thread.start()

    @property
    def status(self) -> StoreStatus:
        return replace(self._status)

    def enqueue_event(self, event: Event) -> None:
        """Queue `event`, replacing any queued message of the same event. Drops it if full."""
        key = event.stream, event.id
        with self._condition:
            if key in self._queued_events or len(self._queued_events) < _MAX_QUEUED_EVENTS:
                self._queued_events[key] = event
                self._condition.notify()
            elif event.phase == "end":
                self._record_drop("events arrive faster than the disk can write them")

    def enqueue_clip(self, clip: PendingClip) -> None:
        """Queue `clip`, or drop it if the queue is full."""
        with self._condition:
            queued_bytes = sum(queued_clip.size_bytes for queued_clip in self._queued_clips)
            if (
                len(self._queued_clips) < _MAX_QUEUED_CLIPS
                and queued_bytes < _MAX_QUEUED_CLIP_BYTES
            ):
                self._queued_clips.append(clip)
                self._condition.notify()
            else:
                self._record_drop("clips arrive faster than the disk can write them")

    def wait_for_queues(self) -> None:
        """Block until the queues are empty, so that a caller faster than the disk drops nothing.

        Raises OSError if a write has failed.
        """
        with self._condition:
            self._condition.wait_for(
                lambda: self._status.problem or not (self._queued_events or self._queued_clips)
            )
            if self._status.problem:
                raise OSError(f"cannot store in {self.settings.directory}: {self._status.problem}")

    def close(self) -> None:
        """Drain the queues, waiting at most `_CLOSE_TIMEOUT_S`."""
        with self._condition:
            self._is_closing = True
            self._condition.notify()
        self._thread.join(_CLOSE_TIMEOUT_S)
        if self._queued_events:
            logger.error("store: %d events could not be written", len(self._queued_events))

    def _run_write_loop(self) -> None:
        try:
            while True:
                with self._condition:
                    is_closing = self._is_closing
                    events = list(self._queued_events.values())
                    clip = self._queued_clips.popleft() if self._queued_clips else None
                events_written = self._write_batch(events, clip)
                with self._condition:
                    self._condition.notify_all()
                    if self._queued_clips or (events_written and self._queued_events):
                        continue
                    if is_closing:
                        break
                    if not self._is_closing:
                        self._condition.wait(None if events_written else _RETRY_INTERVAL_S)
        finally:
            self._close_storage()

    def _close_storage(self) -> None:
        if self._table:
            self._table.close()
        self._table = self._storage = None
        self._lock_file.close()

    def _write_batch(self, events: list[Event], clip: PendingClip | None) -> bool:
        """Write `events`, then `clip`; return True if the events were written."""
        try:
            table, clip_directory = self._open_storage()
            if events:
                table.save_events(events)
            self._status.total = table.read_last_number()
        except _WRITE_ERRORS as error:
            self._record_failure(error, dropped=clip is not None)
            return False
        with self._condition:
            for event in events:
                # An interrupted event is written twice, unless its first message was still queued.
                if event.phase == "end" and (event.stream, event.id) not in self._counted_keys:
                    self._counted_keys.append((event.stream, event.id))
                    self._status.events += 1
                if self._queued_events[event.stream, event.id] is event:
                    del self._queued_events[event.stream, event.id]
        try:
            if clip:
                clip_directory.write_clip(clip, int(self.settings.max_gb * 1e9))
            self._status.used_gb = clip_directory.used_bytes / 1e9
        except _WRITE_ERRORS as error:
            self._record_failure(error, dropped=clip is not None)
        else:
            if self._status.problem and (clip or (events and not self.settings.max_clip_s)):
                logger.info("store: writing again")
                self._status.problem = None
        return True

    def _open_storage(self) -> tuple[EventTable, ClipDirectory]:
        if self._table and self._table.is_unlinked:
            logger.warning("store: %s was deleted or moved; creating a new one", self._table.path)
            self._close_storage()
        if self._storage is None:
            if self._table is None:  # the lock file may have been deleted too
                self._lock_file.close()
                self._lock_file = _lock_directory(self.settings.directory)
            self._table = self._table or EventTable(self.settings.directory, create=True)
            clip_directory = ClipDirectory(self._table)
            clip_directory.reconcile_files()
            self._storage = self._table, clip_directory
        return self._storage

    def _record_drop(self, problem: str) -> None:
        self._record_failure(OSError(problem), dropped=True)

    def _record_failure(self, error: Exception, dropped: bool = False) -> None:
        problem = getattr(error, "strerror", None) or str(error)
        with self._condition:
            if self._status.problem is None:
                logger.error("store: %s", problem)
            self._status.problem = problem
            self._status.dropped += dropped


def _lock_directory(directory: Path) -> BinaryIO:
    """Create `directory` if necessary, and return its held lock file."""
    try:
        create_directory(directory)
    except OSError as error:
        raise InputError(f"cannot create store.directory {directory}: {error.strerror}") from None
    return acquire_lock(
        directory / ".lock",
        f"another daemon stores in {directory}; give each its own store.directory",
    )
