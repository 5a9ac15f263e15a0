"""`rtacoustic keygen`."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from rtacoustic.errors import InputError
lazy from rtacoustic.transport.access import create_keys

logger = logging.getLogger(__name__)


def generate_keys(
    name: Annotated[
        Path,
        typer.Argument(
            metavar="NAME", help="Base name of the key files, such as station or keys/laptop."
        ),
    ] = Path("station"),
) -> None:
    """Generate a CURVE key pair for a daemon or a subscriber.

    NAME.key is public. NAME.key_secret stays on the machine that uses it.
    """
    if name.name in ("", ".."):
        raise InputError(f"'{name}' is a directory; add a name, as in {name / 'station'}")
    public_key_path, secret_key_path = create_keys(name.parent, name.name)
    print(public_key_path, secret_key_path, sep="\n")
    logger.info(
        "A daemon's secret key is its publish.secret_key. A subscriber's public key goes in the "
        "daemon's publish.clients directory."
    )
