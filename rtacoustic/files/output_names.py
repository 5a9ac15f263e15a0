"""Validation of output paths, and protection of the files that are already there."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from rtacoustic.errors import InputError
from rtacoustic.files.atomic import check_writable, is_stream
lazy from rtacoustic.files.audio import AUDIO_SUFFIXES

OutputKind = Literal["model", "configuration", "table", "picture", "report", "unit"]

_IMAGE_SUFFIXES = (".png", ".svg", ".pdf", ".jpg", ".jpeg")
# By suffix: an existing file may be overwritten only by an output of the same kind.
_PROTECTED_KINDS = {
    ".safetensors": "model",
    **dict.fromkeys((".yaml", ".yml"), "configuration"),
    **dict.fromkeys((".csv", ".tsv", ".txt", ".jsonl", ".geojson"), "table"),
    **dict.fromkeys((".key", ".key_secret"), "key"),
    ".db": "database",
}


def check_output_path(
    path: Path, kind: OutputKind, input_paths: Iterable[Path | None] = ()
) -> None:
    """Raise InputError if `path` is unwritable, is in `input_paths`, or is not of this `kind`."""
    check_writable(path)
    if path.exists() and any(
        input_path and input_path.exists() and path.samefile(input_path)
        for input_path in input_paths
    ):
        raise InputError(f"{path} is also an input; choose another output file")
    suffix = path.suffix.lower()
    if kind == "picture" and suffix not in _IMAGE_SUFFIXES:
        raise InputError(f"cannot tell the format of {path}; end its name in .png, .svg or .pdf")
    if suffix in AUDIO_SUFFIXES:
        raise InputError(f"{path} looks like a recording; choose another name for the {kind}")
    if path.is_file() and _PROTECTED_KINDS.get(suffix, kind) != kind:
        raise InputError(
            f"{path} looks like a {_PROTECTED_KINDS[suffix]}; choose another name for the {kind}"
        )


@dataclass(frozen=True)
class OverwriteGuard:
    """Lets `command` replace the table at `path` only if it is its own unedited output.

    Label formats have no field for a checksum, so each output's SHA-256 is kept in the user's cache
    directory. Without that record the file counts as edited.
    """

    path: Path
    command: str
    overwrite: bool = False

    def check_replaceable(self) -> None:
        """Raise InputError if replacing `path` could destroy a user's edits."""
        path = self.path
        if self.overwrite or is_stream(path) or not path.is_file() or not path.stat().st_size:
            return
        with suppress(OSError):
            if self._get_record_path().read_bytes() == _compute_digest(path):
                return
        raise InputError(
            f"{path} exists and is not an unedited output of `{self.command}`, so it may contain "
            "your corrections; choose another output file, or replace it with --overwrite"
        )

    @contextmanager
    def guard_replacement(self, new_path: Path) -> Iterator[None]:
        """Wrap the rename of the complete `new_path` to `path`: check again, then record it."""
        digest = _compute_digest(new_path)
        self.check_replaceable()  # the user may have saved `path` since the command started
        yield
        with suppress(OSError):  # the next run then asks for --overwrite
            record_path = self._get_record_path()
            record_path.parent.mkdir(parents=True, exist_ok=True)
            record_path.write_bytes(digest)

    def _get_record_path(self) -> Path:
        cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        path_digest = hashlib.sha256(os.fsencode(self.path.resolve())).hexdigest()
        return cache_directory / "rtacoustic" / "outputs" / f"{self.command}-{path_digest}"


def _compute_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
