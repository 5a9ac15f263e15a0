"""Exclusive inter-process file locks."""

import fcntl
from pathlib import Path
from typing import BinaryIO

from rtacoustic.errors import InputError


def acquire_lock(path: Path, conflict_message: str) -> BinaryIO:
    """Lock `path` until the returned file is closed or the process exits.

    Raises InputError with `conflict_message` if the lock is already held.
    """
    try:
        file = path.open("ab")
    except OSError as error:
        raise InputError(f"cannot write in {path.parent}: {error.strerror}") from None
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise InputError(conflict_message) from None
    return file
