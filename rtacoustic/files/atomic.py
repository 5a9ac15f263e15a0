"""Atomic file replacement."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

from rtacoustic.errors import InputError


def is_stream(path: Path) -> bool:
    """Return True if `path` is a pipe, device or descriptor, which must be written in place."""
    is_descriptor = str(path).startswith(("/dev/std", "/dev/fd/", "/proc/self/fd/"))
    return is_descriptor or (path.exists() and not path.is_file() and not path.is_dir())


@contextmanager
def replace_atomically(
    path: Path, guard: Callable[[Path], AbstractContextManager[object]] = nullcontext
) -> Iterator[Path]:
    """Yield a hidden temporary sibling of `path`, with its suffix, that replaces it on success.

    `guard` receives the complete temporary file, and its context wraps the rename.
    """
    if is_stream(path):
        yield path
        return
    check_writable(path)
    target_path = path.resolve()
    temporary_path = target_path.with_name(f".{os.urandom(4).hex()}.part{path.suffix}")
    try:
        yield temporary_path
        with temporary_path.open("rb") as file:
            os.fsync(file.fileno())
        with suppress(OSError):  # the target is new, or its file system has no permission bits
            shutil.copymode(target_path, temporary_path)
        with guard(temporary_path):
            temporary_path.replace(target_path)
        sync_directory(target_path.parent)
    finally:
        temporary_path.unlink(missing_ok=True)


def create_directory(directory: Path) -> None:
    """Create `directory` and its missing parents, so that they survive a power failure."""
    missing_directories = [path for path in (directory, *directory.parents) if not path.is_dir()]
    directory.mkdir(parents=True, exist_ok=True)
    for path in missing_directories:
        sync_directory(path.parent)


def sync_directory(directory: Path) -> None:
    """Make the entries of `directory` survive a power failure; fsync of a file does not."""
    with suppress(OSError):  # it may be unreadable, and some file systems reject the call
        descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def check_writable(path: Path) -> None:
    """Raise InputError if `path` cannot be created or replaced."""
    if path.is_dir():
        raise InputError(f"cannot write {path}: it is a directory; specify a file")
    if not path.exists() and not path.parent.is_dir():
        raise InputError(
            f"cannot write {path}: there is no directory {path.parent}; create it first"
        )
    directory = path.resolve().parent
    if (path.is_file() or not path.exists()) and not os.access(directory, os.W_OK):
        raise InputError(f"cannot write {path}: {directory} is read-only; choose another directory")
