"""Progress display for long-running commands."""

from collections.abc import Iterator
from contextlib import contextmanager

lazy from rich import progress
lazy from rich.console import Console

from rtacoustic.progress import ProgressCallback


@contextmanager
def show_progress() -> Iterator[ProgressCallback]:
    """Yield a callback that draws a bar on stderr, or prints one line per step if not a TTY."""
    console = Console(stderr=True)
    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )
    task_id, current_step = bar.add_task("", total=None), ""

    def report_progress(step: str, completed: float, total: float) -> None:
        nonlocal current_step
        if step != current_step:
            current_step = step
            bar.reset(task_id, description=step)
            if bar.disable:
                console.print(step, markup=False, highlight=False)
        bar.update(task_id, completed=completed, total=total)

    if bar.disable:
        yield report_progress
    else:
        with bar:
            yield report_progress
