"""`rtacoustic init`."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from rtacoustic.cli._options import OutputOption
from rtacoustic.errors import InputError, suggest_name
lazy from rtacoustic.files.atomic import replace_atomically

_PRESET_PATHS = {
    path.stem: path for path in sorted(Path(__file__).parents[1].glob("presets/*.yaml"))
}


def init_config(
    preset: Annotated[str, typer.Argument(metavar="PRESET", help=", ".join(_PRESET_PATHS) + ".")],
    output: OutputOption = None,
) -> None:
    """Write a commented configuration file from a preset."""
    if preset.lower() not in _PRESET_PATHS:
        raise InputError(f"unknown preset '{preset}'; {suggest_name(preset, _PRESET_PATHS)}")
    text = _PRESET_PATHS[preset.lower()].read_text(encoding="utf-8")
    if output is None:
        print(text, end="")
        return
    if output.is_file() and output.read_bytes() not in (b"", text.encode()):
        raise InputError(f"{output} exists; delete it or choose another name")
    with replace_atomically(output) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")
    logging.getLogger(__name__).info("Wrote %s. Next: rtacoustic check -c %s", output, output)
