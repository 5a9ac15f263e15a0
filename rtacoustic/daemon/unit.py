"""Rendering of the packaged systemd unit for this installation and one configuration."""

import os
import pwd
import stat
import sys
from collections.abc import Iterable, Iterator
from importlib.resources import files
from pathlib import Path

from rtacoustic.config import Config
from rtacoustic.errors import InputError

TEMPLATE = files("rtacoustic.daemon") / "rtacoustic@.service"

_HOME_DIRECTORIES = ("/home", "/root", "/run/user")
_TEMPORARY_DIRECTORIES = ("/tmp", "/var/tmp")
_RUNTIME_DIRECTORY = Path("/run/rtacoustic")


def get_user_account(name: str | None) -> pwd.struct_passwd:
    """Return the account of user `name`; by default the invoking user, also under sudo."""
    name = name or os.environ.get("SUDO_USER")
    try:
        return pwd.getpwnam(name) if name else pwd.getpwuid(os.getuid())
    except KeyError:
        raise InputError(f"there is no user '{name}'; give --run-as an existing one") from None


def check_installation_access(account: pwd.struct_passwd) -> None:
    """Raise InputError if a system unit that runs as `account` cannot execute this installation.

    The unit has no capabilities, so the permission bits apply to root too. A path with an ACL
    is assumed to be accessible.
    """
    group_ids = os.getgrouplist(account.pw_name, account.pw_gid)
    for code_path in _list_code_paths():
        for path in _walk_path(code_path):
            status = path.lstat()
            if status.st_uid == account.pw_uid:
                execute_bit = stat.S_IXUSR
            elif status.st_gid in group_ids:
                execute_bit = stat.S_IXGRP
            else:
                execute_bit = stat.S_IXOTH
            if not status.st_mode & execute_bit and not _has_access_control_list(path):
                raise InputError(
                    f"user '{account.pw_name}' cannot run {code_path}: no execute permission on "
                    f"{path} ({stat.filemode(status.st_mode)}); give --run-as its owner, or "
                    "install Python and rtacoustic under /opt (with uv, set UV_PYTHON_INSTALL_DIR)"
                )


def list_writable_directories(config: Config) -> list[Path]:
    """Return the directories that the daemon writes to, except those that systemd creates."""
    directories = [config.store.directory] if config.store else []
    if (socket_directory := _get_socket_directory(config)) and not socket_directory.is_relative_to(
        _RUNTIME_DIRECTORY
    ):
        directories.append(socket_directory)
    return directories


def render_unit(config: Config, config_path: Path, name: str, user: str | None) -> str:
    """Render a system unit that runs as `user`, or a user unit if `user` is None."""
    writable_paths, socket_directory = (
        list_writable_directories(config),
        _get_socket_directory(config),
    )
    key_paths = (config.publish.secret_key, config.publish.clients)
    stream_paths = (config.input.sdp, config.input.ca_file)
    code_paths = _list_code_paths()
    symlinks = [path for start in code_paths for path in _walk_path(start) if path.is_symlink()]
    # Whole directories, so that a replaced file is visible at the next reload.
    readable_paths = [
        *(path for path in code_paths if path.is_dir()),
        *(
            path.parent
            for path in (config_path, *config.referenced_paths, *key_paths, *stream_paths)
            if path
        ),
    ]
    runtime_directory = (
        socket_directory.relative_to("/run")
        if socket_directory and socket_directory not in writable_paths
        else None
    )
    # A user's sound server has its socket in %t, and its clients require write access there.
    read_write_paths = [
        *(_quote_word(f"-{directory}") for directory in writable_paths),
        *([] if user else ["%t"]),
    ]
    run_arguments = f"-m rtacoustic run -c {_quote_word(str(config_path)).replace('$', '$$')}"
    overrides: dict[str, list[str]] = {
        "ExecStart": [f"ExecStart={_quote_word(sys.executable)} {run_arguments}"],
        "DynamicUser": [f"User={user}"] if user else [],
        "StateDirectory": [f"ReadWritePaths={' '.join(read_write_paths)}"]
        if read_write_paths
        else [],
        "RuntimeDirectory": [
            f"RuntimeDirectory={_quote_word(str(runtime_directory))}",
            # The configuration chooses the directory, so it can hold other daemons' sockets.
            "RuntimeDirectoryPreserve=yes",
        ]
        if runtime_directory
        else [],
    }
    required_paths = [*readable_paths, *writable_paths, *symlinks]
    if _filter_paths_under(required_paths, _HOME_DIRECTORIES) or not user:
        overrides["ProtectHome"] = ["ProtectHome=read-only"]
    overrides["PrivateTmp"] = [
        "PrivateTmp=yes",
        *(
            f"BindReadOnlyPaths={_quote_word(str(p))}"
            for p in _filter_paths_under(readable_paths, _TEMPORARY_DIRECTORIES)
            if p not in writable_paths
        ),
        *(
            f"BindPaths={_quote_word(str(directory))}"
            for directory in _filter_paths_under(writable_paths, _TEMPORARY_DIRECTORIES)
        ),
    ]
    if not user:
        overrides |= {"SupplementaryGroups": [], "WantedBy": ["WantedBy=default.target"]}
        overrides["Wants"] = []
        overrides["After"] = ["After=pipewire.service pulseaudio.service"]
    template = TEMPLATE.read_text()
    lines = template[template.index("[Unit]") :].replace("%i", name).splitlines()
    return "".join(
        f"{output_line}\n"
        for line in lines
        for output_line in overrides.get(line.split("=")[0], [line])
    )


def _list_code_paths() -> list[Path]:
    """Return the interpreter and the directories that it imports the daemon from."""
    return [*map(Path, (sys.executable, sys.prefix, sys.base_prefix)), Path(__file__).parents[1]]


def _walk_path(path: Path) -> Iterator[Path]:
    """Yield each directory, symlink and file that the kernel visits to resolve `path`."""
    for prefix in (*reversed(path.parents), path):
        component = prefix.parent.resolve() / prefix.name
        yield component
        if component.is_symlink():
            yield from _walk_path(component.parent / component.readlink())


def _has_access_control_list(path: Path) -> bool:
    try:
        return "system.posix_acl_access" in os.listxattr(path, follow_symlinks=False)
    except OSError:  # the file system has no extended attributes
        return False


def _get_socket_directory(config: Config) -> Path | None:
    socket_path = config.publish.socket_path
    return socket_path.parent if socket_path else None


def _filter_paths_under(paths: Iterable[Path], roots: Iterable[str]) -> list[Path]:
    """Return those of `paths`, as given and with symlinks resolved, that are under `roots`."""
    path_variants = {variant for path in paths for variant in (path, path.resolve())}
    return sorted(path for path in path_variants if any(map(path.is_relative_to, roots)))


def _quote_word(text: str) -> str:
    """Escape and quote `text` as one word of a unit file."""
    if not text.isprintable():
        raise InputError(f"a unit file cannot contain the unprintable path {text!r}; rename it")
    escaped = text.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%")
    return f'"{escaped}"' if any(character in text for character in " \\\"';:") else escaped
