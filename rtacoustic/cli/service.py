"""`rtacoustic service`."""

import logging
import os
import re
from typing import Annotated

import typer

from rtacoustic.cli._options import ConfigOption, OutputOption
from rtacoustic.errors import InputError
lazy from rtacoustic.config import load_config
lazy from rtacoustic.daemon.unit import (
    check_installation_access,
    get_user_account,
    list_writable_directories,
    render_unit,
)
lazy from rtacoustic.files.atomic import replace_atomically
lazy from rtacoustic.files.output_names import check_output_path

logger = logging.getLogger(__name__)


def write_systemd_unit(
    config_path: ConfigOption,
    user: Annotated[
        bool,
        typer.Option("--user/--system", help="A user unit can capture through PipeWire."),
    ] = False,
    run_as: Annotated[
        str | None, typer.Option(metavar="USER", help="Account for a system unit. Default: yours.")
    ] = None,
    output: OutputOption = None,
) -> None:
    """Write a systemd unit for this installation and configuration.

    Also creates the daemon's output directories, the only ones that the unit makes writable.
    """
    if user and run_as:
        raise InputError("a user unit runs as its own user; omit --run-as or --user")
    config, owner = load_config(config_path), get_user_account(run_as)
    if not user:
        check_installation_access(owner)
    instance_name = re.sub(r"[^A-Za-z0-9_]+", "-", config_path.stem).strip("-") or "main"
    text = render_unit(
        config, config_path.absolute(), instance_name, None if user else owner.pw_name
    )
    if output:
        check_output_path(output, "unit", [config_path])
    for directory in list_writable_directories(config):
        if not directory.exists():
            directory.mkdir(parents=True)
            if os.getuid() == 0:
                os.chown(directory, owner.pw_uid, owner.pw_gid)
    if output:
        with replace_atomically(output) as temporary_path:
            temporary_path.write_text(text)
    else:
        print(text, end="")
    unit_name = output.name if output else f"rtacoustic-{instance_name}.service"
    unit_directory = "~/.config/systemd/user" if user else "/etc/systemd/system"
    systemctl_command = "systemctl --user" if user else "sudo systemctl"
    logger.info(
        "Install as %s/%s, then run: %s enable --now %s",
        unit_directory,
        unit_name,
        systemctl_command,
        unit_name,
    )
