"""The progress callback of long-running operations."""

from collections.abc import Callable

# Called with the step name, the completed amount and the total amount.
ProgressCallback = Callable[[str, float, float], None]


def ignore_progress(step: str, done: float, total: float) -> None:
    pass
