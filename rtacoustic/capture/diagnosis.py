"""Diagnosis of a sound card that PortAudio does not list.

PortAudio omits a card that it cannot open, so a busy or inaccessible card appears absent. It is
still listed in /proc/asound.
"""

import os
import re
from pathlib import Path

PERMISSION_HINT = "add this user to the 'audio' group and log in again"
BUSY_HINT = (
    "stop that program, or capture through its sound server with input.device: pipewire (or pulse)"
)


def diagnose_unlisted_card(name: str | None, root: Path = Path("/")) -> str | None:
    """Return why the card matching `name` (any card for None) cannot be opened.

    Returns None if no matching card is busy or inaccessible.
    """
    for card_index, card_name in _list_cards(root / "proc/asound/cards"):
        if name and not _matches_card(name, card_index, card_name):
            continue
        for device_node in sorted((root / "dev/snd").glob(f"pcmC{card_index}D*c")):
            if not os.access(device_node, os.R_OK | os.W_OK):
                return f"no permission to open '{card_name}' ({device_node}); {PERMISSION_HINT}"
        for status_path in sorted(
            (root / f"proc/asound/card{card_index}").glob("pcm*c/sub*/status")
        ):
            if owner_match := re.search(r"owner_pid\s*:\s*(\d+)", _read_text_or_empty(status_path)):
                program = (
                    _read_text_or_empty(root / f"proc/{owner_match[1]}/comm").strip()
                    or "another program"
                )
                return (
                    f"'{card_name}' is busy: {program} (process {owner_match[1]}) has it open; "
                    f"{BUSY_HINT}"
                )
    return None


def _list_cards(cards_path: Path) -> list[tuple[str, str]]:
    """Parse (index, name) from lines like ` 1 [Array   ]: USB-Audio - ReSpeaker 4 Mic Array`."""
    return re.findall(
        r"^\s*(\d+) \[.*?\]: .*? - (.*?)\s*$", _read_text_or_empty(cards_path), re.MULTILINE
    )


def _matches_card(name: str, card_index: str, card_name: str) -> bool:
    """Match `name`, a substring of PortAudio's `CARD_NAME: DEVICE (hw:CARD_INDEX,0)`."""
    name, card_name = name.casefold(), card_name.casefold()
    return (
        name in card_name or card_name in name or re.search(rf"hw:{card_index}\b", name) is not None
    )


def _read_text_or_empty(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
