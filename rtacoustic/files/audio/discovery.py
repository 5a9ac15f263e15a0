"""Discovery of the audio files in directories."""

import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from rtacoustic.config.urls import URL_AS_PATH_REGEX
from rtacoustic.errors import InputError

AUDIO_SUFFIXES = frozenset(
    {".wav", ".wave", ".bwf", ".rf64", ".w64", ".flac", ".aif", ".aiff", ".aifc", ".caf", ".au"}
    | {".ogg", ".oga", ".opus", ".mp3", ".mp2", ".m4a", ".aac", ".ac3", ".wma", ".amr", ".mka"}
    | {".wv", ".ape", ".tta"}
    | {".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".mts"}
)
_SYSTEM_DIRECTORIES = ("lost+found", "System Volume Information", "$RECYCLE.BIN", "__MACOSX")

logger = logging.getLogger(__name__)


def format_path(path: str | Path) -> str:
    """Return `path` as serializable text, with non-UTF-8 bytes escaped."""
    return os.fsencode(path).decode(errors="backslashreplace")


def find_audio_files(
    paths: Iterable[Path], on_error: Callable[[str], None] | None = None, log_skipped: bool = True
) -> list[Path]:
    """Return `paths` with each directory expanded recursively to audio files, in natural order.

    If `on_error` is given, it receives the error for an unreadable directory and the search
    continues. `log_skipped` logs the number of other files, by extension.
    """
    audio_paths: list[Path] = []
    skipped_counts: Counter[str] = Counter()
    for path in paths:
        if not path.exists():
            if re.match(URL_AS_PATH_REGEX, str(path)):
                raise InputError("a URL is not a file; download it, or set input.url and use `run`")
            raise InputError(f"there is no file or directory {path}")
        if not path.is_dir():
            audio_paths.append(path)
            continue
        files = list(_iter_files(path, frozenset(), on_error))
        suffixes = [file.suffix.lower() for file in files]
        counts = Counter(suffix for suffix in suffixes if suffix not in AUDIO_SUFFIXES)
        if counts.total() == len(files):
            details = f"; it has {_format_counts(counts)}" if files else ""
            raise InputError(f"{path} contains no audio files (such as .wav or .flac){details}")
        audio_paths += (file for file in files if file.suffix.lower() in AUDIO_SUFFIXES)
        skipped_counts += counts
    if skipped_counts and log_skipped:
        logger.warning(
            "skipped %d file(s) by extension: %s",
            *(skipped_counts.total(), _format_counts(skipped_counts)),
        )
    return audio_paths


def _format_counts(counts: Counter[str]) -> str:
    return ", ".join(
        f"{count} {format_path(suffix) or 'without an extension'}"
        for suffix, count in counts.most_common()
    )


def _iter_files(
    directory: Path, ancestors: frozenset[Path], on_error: Callable[[str], None] | None
) -> Iterator[Path]:
    # A directory that is its own ancestor is a symlink cycle.
    if (resolved := directory.resolve()) in ancestors or directory.name in _SYSTEM_DIRECTORIES:
        return
    try:
        entries = sorted(directory.iterdir(), key=_make_natural_sort_key)
    except OSError as error:
        if on_error is None:
            raise InputError(f"cannot read {directory}: {error.strerror}") from None
        on_error(f"cannot read {directory}: {error.strerror}")
        return
    for entry in entries:
        if entry.name.startswith("."):  # such as macOS AppleDouble ._name.wav, which is not audio
            continue
        if entry.is_dir():
            yield from _iter_files(entry, ancestors | {resolved}, on_error)
        else:
            yield entry


def _make_natural_sort_key(path: Path) -> tuple[str, str]:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name.lower()), path.name
