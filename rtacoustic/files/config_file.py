"""Serialization of a configuration to YAML."""

import logging
import os
from pathlib import Path

import yaml
from msgspec import NODEFAULT, Struct, structs

from rtacoustic.config import Config
from rtacoustic.config.urls import REDACTION_MARK, redact_url
from rtacoustic.files.atomic import replace_atomically

logger = logging.getLogger(__name__)


def save_config(config: Config, path: Path, comment: str = "") -> None:
    """Write the keys that differ from their defaults, with paths relative to the new file.

    `input.url` is redacted, because the new file may be shared or have wider permissions.
    """
    if (url := config.input.url) and (redacted_url := redact_url(url)) != url:
        config = structs.replace(config, input=structs.replace(config.input, url=redacted_url))
        if redacted_url.endswith(REDACTION_MARK):
            logger.warning("input.url is redacted in %s; copy it in from the original", path)
    content = _convert_to_builtins(config, path.resolve().parent)
    text = yaml.safe_dump(content, sort_keys=False, default_flow_style=None, allow_unicode=True)
    header = "".join(f"# {line}\n" for line in comment.splitlines())
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text(header + text, encoding="utf-8")


def _convert_to_builtins(value: object, base_directory: Path) -> object:
    """Convert `value` to built-in types, omitting defaults and making paths relative."""
    if isinstance(value, Struct):
        non_default_fields = {}
        for field in structs.fields(value):
            default = (
                field.default if field.default_factory is NODEFAULT else field.default_factory()
            )
            if (item := getattr(value, field.name)) != default:
                non_default_fields[field.encode_name] = _convert_to_builtins(item, base_directory)
        return non_default_fields
    if isinstance(value, tuple | list):
        return [_convert_to_builtins(item, base_directory) for item in value]
    return os.path.relpath(value.resolve(), base_directory) if isinstance(value, Path) else value
