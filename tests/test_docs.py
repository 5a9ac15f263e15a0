"""Checks that the reference covers all keys, fields and commands, and that links resolve."""

import pkgutil
import re
from pathlib import Path

import pytest
from msgspec import inspect

import rtacoustic.cli
from rtacoustic.messages.codec import MESSAGE_TYPES

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]


def extract_inline_code_words(page):
    text = re.sub(r"```.*?```", "", (ROOT / "docs/reference" / page).read_text(), flags=re.S)
    return {word for code in re.findall(r"`([^`]+)`", text) for word in re.findall(r"[\w-]+", code)}


def iter_field_names(field_type):
    for member_type in getattr(field_type, "types", [field_type]):
        for field in getattr(member_type, "fields", ()):
            yield field.encode_name
            yield from iter_field_names(field.type)


def test_reference_documents_every_config_key_and_preset():
    presets = {path.stem for path in (ROOT / "configs").iterdir()}
    assert {
        *iter_field_names(inspect.type_info(rtacoustic.Config)),
        *presets,
    } <= extract_inline_code_words("configuration.md")


def test_reference_documents_every_message_field():
    fields = {
        key
        for record in MESSAGE_TYPES.values()
        for key in iter_field_names(inspect.type_info(record))
    }
    assert {*fields, *MESSAGE_TYPES} <= extract_inline_code_words("messages.md")


def test_reference_documents_every_command():
    names = {module.name for module in pkgutil.iter_modules(rtacoustic.cli.__path__)}
    assert {name for name in names if name[0] != "_"} <= extract_inline_code_words("commands.md")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), flags=re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
