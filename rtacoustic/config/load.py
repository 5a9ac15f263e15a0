"""Load YAML into typed sections; each error names the line and the remedy.

Scalars are parsed by their expected type, not by YAML's implicit typing: `node: no` is a string,
`1e-3` is a number and `010` is ten. No tag is ever constructed, so a file cannot run code.
"""

import math
import os
import re
from itertools import pairwise, starmap
from pathlib import Path
from typing import Any

import msgspec
import yaml
from msgspec import inspect as types
from msgspec.structs import replace

from rtacoustic.config.schema import Config
from rtacoustic.config.urls import redact_text
from rtacoustic.errors import InputError, suggest_name

MAX_FILE_BYTES = 256 * 1024
_MAX_VALUE_COUNT = 200_000  # YAML aliases can expand a small file exponentially
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_BOUND_LABELS = {"gt": "above", "ge": "at least", "lt": "below", "le": "at most"}


def load_config(path: str | os.PathLike[str]) -> Config:
    """Read a configuration. Relative paths in it are resolved against the file's directory."""
    config = load_yaml(Path(path), Config)
    if socket_path := config.publish.socket_path:
        endpoint = f"ipc://{(Path(path).parent / socket_path).absolute()}"
        return replace(config, publish=replace(config.publish, endpoint=endpoint))
    return config


def load_yaml[T](path: Path, struct_type: type[T]) -> T:
    """Read a YAML file as the msgspec struct `struct_type`."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise InputError(f"{path} is over {MAX_FILE_BYTES // 1024} KiB; is it the right file?")
        root = yaml.compose(_normalize_whitespace(content), Loader=yaml.SafeLoader)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        mark = error.context_mark or error.problem_mark
        problem = error.problem or ""
        if "'\\t'" in problem:
            problem = "tabs and spaces are mixed; indent with spaces"
        raise InputError(
            f"{path}, line {mark.line + 1 if mark else 1}: not valid YAML: {problem}"
        ) from None
    except yaml.YAMLError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply; is it the right file?") from None
    empty_mapping = yaml.MappingNode("", [])
    value: T = _NodeConverter(path).convert_node(
        empty_mapping if root is None or _is_null(root) else root, types.type_info(struct_type), ""
    )
    return value


def _normalize_whitespace(content: bytes) -> bytes:
    """Replace tabs and no-break spaces (common in pasted text) with the spaces YAML requires.

    Tabs are kept if the indentation mixes tabs and spaces, because the nesting is then ambiguous.
    """
    separator_pattern = rb"(?:^|(?<=[:,\-\]]))(?: |\xc2\xa0)+"
    content = re.sub(
        separator_pattern, lambda match: match[0].replace(b"\xc2\xa0", b" "), content, flags=re.M
    )
    indent_characters = set(b"".join(re.findall(rb"^([ \t]+)[^#\s]", content, flags=re.M)))
    return content if len(indent_characters) > 1 else content.replace(b"\t", b"  ")


def _is_null(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and node.tag.endswith(":null")


class _NodeConverter:
    """Converts YAML nodes to values of msgspec types, with validation."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._value_count = 0

    def _make_error(self, node: yaml.Node, key: str, problem: str) -> InputError:
        line = f", line {node.start_mark.line + 1}" if node.start_mark else ""
        return InputError(f"{self._path}{line}: {key + ': ' if key else ''}{problem}")

    def convert_node(self, node: yaml.Node, target_type: types.Type, key: str) -> Any:
        """Convert `node` to `target_type`; `key` is its dotted path, for error messages."""
        self._value_count += 1
        if self._value_count > _MAX_VALUE_COUNT:
            raise self._make_error(node, key, "too many values; is it the right file?")
        if isinstance(target_type, types.Metadata):
            target_type = target_type.type
        member_types = (
            target_type.types if isinstance(target_type, types.UnionType) else (target_type,)
        )
        if _is_null(node) and types.NoneType() in member_types:
            return None
        matching_types = [
            member_type
            for member_type in member_types
            if _get_node_class(member_type) is type(node)
        ]
        if not matching_types:
            expected = " or ".join(
                _describe_type(member_type)
                for member_type in member_types
                if member_type != types.NoneType()
            )
            actual = (
                f", not {redact_text(node.value)[:60]!r}"
                if isinstance(node, yaml.ScalarNode)
                else ""
            )
            raise self._make_error(node, key, f"expected {expected}{actual}")
        if isinstance(node, yaml.MappingNode):
            return self._convert_mapping(node, matching_types[0], key)
        if isinstance(node, yaml.SequenceNode):
            return self._convert_sequence(node, matching_types[0], key)
        for member_type in matching_types:
            try:
                return self._convert_scalar(node.value.strip(), member_type)
            except ValueError, KeyError, RuntimeError:
                continue
        expected = " or ".join(_describe_type(member_type) for member_type in matching_types)
        raise self._make_error(
            node, key, f"expected {expected}, not {redact_text(node.value)[:60]!r}"
        )

    def _convert_mapping(self, node: yaml.MappingNode, target_type: types.Type, key: str) -> Any:
        if isinstance(target_type, types.DictType):
            return {
                self.convert_node(name, target_type.key_type, key): self.convert_node(
                    item, target_type.value_type, key
                )
                for name, item in node.value
            }
        assert isinstance(target_type, types.StructType)
        fields = {field.encode_name: field for field in target_type.fields}
        seen_keys, values = set(), {}
        for name_node, item in node.value:
            name = self.convert_node(name_node, types.StrType(), key).lower()
            if name not in fields:
                raise self._make_error(
                    name_node, key, _describe_unknown_key(redact_text(name), target_type)
                )
            if name in seen_keys:
                raise self._make_error(name_node, key, f"'{name}' is given twice; keep one")
            seen_keys.add(name)
            if not _is_null(item):
                field = fields[name]
                values[field.name] = self.convert_node(
                    item, field.type, f"{key}.{name}".lstrip(".")
                )
        for name, field in fields.items():
            if field.required and field.name not in values:
                raise self._make_error(node, key, f"'{name}' is missing; add it")
        try:
            return target_type.cls(**values)
        except ValueError as error:
            raise self._make_error(node, key, str(error)) from None

    def _convert_sequence(self, node: yaml.SequenceNode, target_type: types.Type, key: str) -> Any:
        item_count = len(node.value)
        if isinstance(target_type, types.TupleType):
            has_valid_length, item_types = (
                item_count == len(target_type.item_types),
                target_type.item_types,
            )
        else:
            assert isinstance(target_type, types.CollectionType)
            has_valid_length = (
                (target_type.min_length or 0)
                <= item_count
                <= (target_type.max_length or item_count)
            )
            item_types = (target_type.item_type,) * item_count
        if not has_valid_length:
            raise self._make_error(
                node, key, f"expected {_describe_type(target_type)}, not {item_count}"
            )
        for (left, right), item_type in zip(pairwise(node.value), item_types, strict=False):
            if isinstance(item_type, types.FloatType) and _is_decimal_comma(left, right, node):
                number = f"{left.value},{right.value}"
                raise self._make_error(
                    node,
                    key,
                    f"'{number}' is ambiguous; use a decimal point, or a space after the comma",
                )
        items = [self.convert_node(n, t, key) for n, t in zip(node.value, item_types, strict=True)]
        return items if isinstance(target_type, types.ListType) else tuple(items)

    def _convert_scalar(self, text: str, target_type: types.Type) -> Any:
        if isinstance(target_type, types.IntType | types.FloatType):
            return _parse_number(text, target_type)
        if isinstance(target_type, types.BoolType):
            return _BOOLEANS[text.lower()]
        if isinstance(target_type, types.LiteralType):
            return {str(value): value for value in target_type.values}[text.lower()]
        if not text or not text.isprintable():
            raise ValueError(text)
        if isinstance(target_type, types.CustomType) and target_type.cls is Path:
            # Accept the Windows path separator.
            return (self._path.parent / Path(text.replace("\\", "/")).expanduser()).absolute()
        return msgspec.convert(text, str)


def _is_decimal_comma(left: yaml.Node, right: yaml.Node, parent: yaml.SequenceNode) -> bool:
    """Return True if the comma between two list items is probably a decimal comma.

    YAML parses [0,032, 0] as three numbers; the space after only the other comma indicates two.
    """

    def are_adjacent(first: yaml.Node, second: yaml.Node) -> bool:
        return bool(second.start_mark.index - first.end_mark.index == 1)

    if not (isinstance(left, yaml.ScalarNode) and isinstance(right, yaml.ScalarNode)):
        return False
    if not (
        are_adjacent(left, right) and re.fullmatch(r"[+-]?\d+,\d+", f"{left.value},{right.value}")
    ):
        return False
    if not right.value.strip("0"):  # a zero fractional part, as in [1,0, 0], is implausible
        return False
    has_leading_zero = len(right.value) > 1 and right.value[0] == "0"
    return has_leading_zero or not all(starmap(are_adjacent, pairwise(parent.value)))


def _parse_number(text: str, target_type: types.IntType | types.FloatType) -> float:
    value = float(text.replace("\N{MINUS SIGN}", "-"))
    is_integer_type = isinstance(target_type, types.IntType)
    if (
        not math.isfinite(value)
        or (is_integer_type and not value.is_integer())
        or (target_type.gt is not None and value <= target_type.gt)
        or (target_type.ge is not None and value < target_type.ge)
        or (target_type.lt is not None and value >= target_type.lt)
        or (target_type.le is not None and value > target_type.le)
    ):
        raise ValueError(text)
    return int(value) if is_integer_type else value


def _get_node_class(target_type: types.Type) -> type[yaml.Node] | None:
    if isinstance(target_type, types.StructType | types.DictType):
        return yaml.MappingNode
    if isinstance(target_type, types.CollectionType | types.TupleType):
        return yaml.SequenceNode
    return None if isinstance(target_type, types.NoneType) else yaml.ScalarNode


def _describe_type(target_type: types.Type) -> str:
    """Describe `target_type` for an error message."""
    if isinstance(target_type, types.IntType | types.FloatType):
        noun = (
            "a whole number" if isinstance(target_type, types.IntType) else "a number such as 0.5"
        )
        bounds = [(label, getattr(target_type, name)) for name, label in _BOUND_LABELS.items()]
        limits = " and ".join(
            f"{label} {limit:.10g}" for label, limit in bounds if limit is not None
        )
        return f"{noun} ({limits})" if limits else noun
    if isinstance(target_type, types.LiteralType):
        return "one of " + ", ".join(map(str, target_type.values))
    if isinstance(target_type, types.TupleType):
        return f"a list of {len(target_type.item_types)} values"
    if isinstance(target_type, types.CollectionType):
        min_length, max_length = target_type.min_length, target_type.max_length
        if max_length is None:
            return (
                f"a list of {min_length} or more values" if min_length else "a list such as [1, 2]"
            )
        if min_length == max_length:
            return f"a list of {max_length} values"
        return f"a list of {min_length or 0} to {max_length} values"
    if isinstance(target_type, types.StructType):
        return "keys such as " + ", ".join(
            f"'{field.encode_name}:'" for field in target_type.fields[:3]
        )
    return "true or false" if isinstance(target_type, types.BoolType) else "text"


def _describe_unknown_key(name: str, struct_type: types.StructType) -> str:
    for section in struct_type.fields:
        section_type = section.type
        if isinstance(section_type, types.StructType) and name in {
            f.encode_name for f in section_type.fields
        }:
            return f"unknown key '{name}' here; indent it under '{section.encode_name}:'"
    return (
        f"unknown key '{name}'; {suggest_name(name, [f.encode_name for f in struct_type.fields])}"
    )
