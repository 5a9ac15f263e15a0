"""Process pool for feature extraction, which runs mostly in Python and so holds the GIL."""

import warnings
from collections.abc import Callable, Iterable, Iterator

import joblib

_MAX_WORKER_COUNT = 2  # each uses about 200 MB
_MIN_PARALLEL_ROW_COUNT = 4000  # smaller jobs take less time than worker start-up
_BATCH_COUNT = 24  # each batch pickles a copy of the function's data
_IDLE_TIMEOUT_S = 2  # an idle worker then exits and frees its memory

# joblib warns when a worker reaches that timeout just as work arrives, and then starts another.
warnings.filterwarnings("ignore", "A worker stopped while some jobs", UserWarning, "joblib")


def map_in_processes[T, R](
    function: Callable[[T], R], items: Iterable[T], item_count: int, row_count: int
) -> Iterator[R]:
    """Yield `map(function, items)` in order, for `item_count` items totalling `row_count` rows."""
    worker_count = (
        min(joblib.cpu_count(), _MAX_WORKER_COUNT) if row_count >= _MIN_PARALLEL_ROW_COUNT else 1
    )
    parallel = joblib.Parallel(
        worker_count,
        return_as="generator",
        batch_size=max(item_count // _BATCH_COUNT, 1),
        max_nbytes=None,
        idle_worker_timeout=_IDLE_TIMEOUT_S,
    )
    yield from parallel(map(joblib.delayed(function), items))
