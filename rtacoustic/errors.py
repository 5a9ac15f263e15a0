"""The user-facing exception type."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib.util import find_spec


class InputError(ValueError):
    """An invalid argument, configuration or input. The message names the value and the remedy."""


def require_extra(module_name: str, extra: str, purpose: str) -> None:
    """Raise InputError unless `module_name`, which `extra` installs for `purpose`, is present."""
    if find_spec(module_name) is None:
        raise InputError(f"{purpose} needs: pip install '.[{extra}]', in a clone")


def suggest_name(name: str, known_names: Iterable[str]) -> str:
    """Return a hint for an unknown `name`: the closest of `known_names`, or else all of them."""
    names = list(known_names)
    close_matches = get_close_matches(name.lower(), names, n=1)
    return (
        f"did you mean '{close_matches[0]}'?"
        if close_matches
        else f"choose from {', '.join(names)}"
    )
