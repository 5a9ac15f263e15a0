"""Worker pools with one Executor interface: local processes or a Dask cluster."""

import logging
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future, ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

lazy from distributed import Client, KilledWorker
lazy from distributed.comm import CommClosedError

from rtacoustic.errors import InputError, require_extra

_MAX_PENDING_PER_WORKER = 8  # keeps workers busy behind one long job, in bounded memory
_CONNECT_TIMEOUT_S = 10


class WorkerPool(NamedTuple):
    executor: Executor
    get_worker_count: Callable[[], int]
    spool_directory: Path | None = None  # temporary directory shared with all workers

    def map_ordered[T, R](self, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """Like `map`, in parallel, with a bounded number of pending results."""
        pending: deque[Future[R]] = deque()
        for item in items:
            pending.append(self.executor.submit(function, item))
            while pending and (
                pending[0].done()
                or len(pending) > _MAX_PENDING_PER_WORKER * self.get_worker_count()
            ):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


@contextmanager
def open_local_pool(worker_count: int) -> Iterator[WorkerPool]:
    """Start `worker_count` local processes.

    Call this before any thread starts: on Linux the workers are forked, and inherit loaded kernels.
    """
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    existing_children = set(multiprocessing.active_children())
    spool_directory = Path(tempfile.mkdtemp(prefix="rtacoustic-"))
    executor = ProcessPoolExecutor(
        worker_count, context, initializer=_initialize_worker, initargs=(spool_directory,)
    )
    try:
        executor.submit(int).result()
        yield WorkerPool(executor, lambda: worker_count, spool_directory)
    except BrokenExecutor:
        raise OSError("a worker was killed, perhaps for lack of memory; try fewer --jobs") from None
    except BaseException:
        for worker in set(multiprocessing.active_children()) - existing_children:
            worker.terminate()
        raise
    finally:
        executor.shutdown(cancel_futures=True)
        shutil.rmtree(spool_directory, ignore_errors=True)


def _initialize_worker(spool_directory: Path) -> None:
    """Ignore SIGINT, which the parent handles, and exit when the parent exits or is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def exit_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            shutil.rmtree(spool_directory, ignore_errors=True)
            os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()


@contextmanager
def open_cluster_pool(address: str) -> Iterator[WorkerPool]:
    """Connect to the Dask scheduler at `address`.

    The workers need rtacoustic installed, and the recordings and models at the same paths.
    """
    require_extra("distributed", "cluster", "--cluster")
    # Dask would log full tracebacks for the errors that are reported below.
    logging.getLogger("distributed.client").setLevel(logging.CRITICAL)
    try:
        client = Client(address, timeout=_CONNECT_TIMEOUT_S, set_as_default=False)
    except OSError, ValueError:
        raise InputError(
            f"cannot connect to a Dask scheduler at {address}; start one with `dask scheduler`"
        ) from None
    with client:
        if not client.nthreads():
            logging.getLogger(__name__).warning("the cluster has no workers yet; waiting for one")
        executor = client.get_executor(pure=False)
        try:
            yield WorkerPool(executor, lambda: max(1, sum(client.nthreads().values())))
        except CancelledError, CommClosedError:
            raise OSError(f"lost the Dask scheduler at {address}; start it and run again") from None
        except KilledWorker:
            raise OSError("a job repeatedly killed its worker, perhaps out of memory") from None
