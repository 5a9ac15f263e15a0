"""The event stores that the server reads: the one named, or those of local daemons."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from rtacoustic.errors import InputError
from rtacoustic.store.event_index import EventIndex
from rtacoustic.store.event_table import EventTable
from rtacoustic.transport.access import is_local
from rtacoustic.web.feed import DaemonLink


class OpenStore(NamedTuple):
    table: EventTable
    event_index: EventIndex  # the caller refreshes it


class StoreCatalog:
    """Numbers the stores: 0 for `directory`, otherwise the index of the daemon's endpoint."""

    def __init__(self, links: Sequence[DaemonLink], directory: Path | None) -> None:
        self.links, self._directory = links, directory
        self._open_stores: dict[Path, OpenStore] = {}
        # Overlapping readers in one process share a file lock, and could starve the daemon.
        self._lock = threading.Lock()
        if directory:
            with self.open_store(0):  # reports a wrong directory at startup
                pass

    def get_directories(self) -> dict[int, Path]:
        if self._directory:
            return {0: self._directory}
        return {
            store_id: Path(store.directory)
            for store_id, link in enumerate(self.links)
            if is_local(link.endpoint)
            and (store := link.status and link.status.store)
            and store.directory
        }

    @contextmanager
    def open_store(self, store_id: int) -> Iterator[OpenStore]:
        """Yield a store for this thread's exclusive use; raise InputError if there is none."""
        if (directory := self.get_directories().get(store_id)) is None:
            raise InputError(
                "no event store is known; set store.directory in the configuration of a daemon on "
                "this machine, or start with --store DIRECTORY"
            )
        with self._lock:
            if (store := self._open_stores.get(directory)) and store.table.is_unlinked:
                self._open_stores.pop(directory).table.close()
            if directory not in self._open_stores:
                table = EventTable(directory)
                self._open_stores[directory] = OpenStore(table, EventIndex(table))
            yield self._open_stores[directory]

    def preload_indexes(self, stopped: threading.Event) -> None:
        """Index each store when it becomes known, so that the first page does not wait."""
        while True:
            for store_id, directory in self.get_directories().items():
                if directory not in self._open_stores:
                    # A request for the store reports the error.
                    with suppress(InputError, OSError), self.open_store(store_id) as store:
                        store.event_index.refresh_columns()
            if stopped.wait(1.0):
                return

    def close(self) -> None:
        with self._lock:
            while self._open_stores:
                self._open_stores.popitem()[1].table.close()
