"""The systemd units, checked with systemd-analyze and run under a real systemd."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from numba.core.caching import UserProvidedCacheLocator

import rtacoustic
from rtacoustic.daemon.unit import TEMPLATE

PACKAGE_DIRECTORY = Path(rtacoustic.__file__).parent
PYTHON_NAME = f"python{sys.version_info.major}.{sys.version_info.minor}"
# uv installs each patch release in a directory, and links the minor version to it.
PATCH_NAME, MINOR_NAME = "cpython-patch", "cpython-minor"
HOME_INSTALL_DIRECTORY = "home/pi/.local/share/uv/python"
CONFIG_TEXT = """
input: {device: array, sample_rate: 16000, channels: [2, 3, 4, 5]}
array: {positions_m: [[-0.032, 0], [0, -0.032], [0.032, 0], [0, 0.032]]}
"""
# The container has no journal, and no boot dependencies to wait for.
DROP_IN = "[Unit]\nDefaultDependencies=no\n[Service]\nStandardError=append:/log\n"


def get_exposure_score(require_program, unit):
    command = [require_program("systemd-analyze"), "security", "--offline=true", str(unit)]
    report = subprocess.run(command, capture_output=True, text=True).stdout
    return float(re.search(r"Overall exposure level for \S+: ([\d.]+)", report)[1])


def test_packaged_unit_is_hardened(require_program):
    assert get_exposure_score(require_program, TEMPLATE) <= 2.5
    assert (
        Path(__file__).parents[2] / "systemd" / TEMPLATE.name
    ).read_text() == TEMPLATE.read_text()


@pytest.mark.parametrize("scope_option", ["--system", "--user"])
def test_generated_unit_is_valid_and_hardened(run_cli, require_program, tmp_path, scope_option):
    config_path, unit = tmp_path / 'my "lab" 100%$.yaml', tmp_path / "lab.service"
    config_path.write_text(
        "store: {directory: my data}\npublish: {endpoint: 'ipc:///run/rtacoustic/a/s'}"
    )
    assert run_cli("service", "-c", config_path, scope_option, "-o", unit).code == 0
    command = [require_program("systemd-analyze"), "verify", "--recursive-errors=no", unit]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert get_exposure_score(require_program, unit) <= 2.5
    assert (tmp_path / "my data").is_dir()
    assert f'ReadWritePaths="-{tmp_path}/my data"' in unit.read_text()
    assert "RuntimeDirectory=rtacoustic/a\n" in unit.read_text()


def test_service_rejects_unknown_user_and_never_overwrites_config(run_cli, daemon_process):
    assert (
        "no user 'nobody-at-all'"
        in run_cli("service", "-c", daemon_process.config_path, "--run-as", "nobody-at-all").err
    )
    assert (
        run_cli("service", "-c", daemon_process.config_path, "-o", daemon_process.config_path).code
        == 2
    )
    assert "positions_m" in daemon_process.config_path.read_text()


class SystemdContainer:
    """A systemd container with this installation in /opt/rtacoustic and a PulseAudio input."""

    def __init__(self, pid):
        self.pid = pid
        self.root = Path(f"/proc/{pid}/root")

    def run_command(self, *command, check=True):
        nsenter_prefix = [
            "nsenter",
            "--all",
            "--target",
            str(self.pid),
            "env",
            "-i",
            "PATH=/usr/bin",
        ]
        result = subprocess.run(
            [*nsenter_prefix, *command], capture_output=True, text=True, timeout=300
        )
        assert not (check and result.returncode), (result.stderr, self.log)
        return result.stdout

    @property
    def log(self):
        return (self.root / "log").read_text()

    def get_unit_property(self, unit, key):
        return self.run_command(
            "systemctl", "show", "--value", "-p", key, unit, check=False
        ).strip()

    def get_status(self, endpoint="tcp://127.0.0.1:5556"):
        command = ("/opt/rtacoustic/bin/rtacoustic", "sub", "--topics", "status", "--count", "1")
        return json.loads(self.run_command(*command, endpoint))

    def copy_kernel_cache(self, cache_directory):
        """Seed the Numba cache. A cold start works too, but takes half a minute."""
        for cache_file in PACKAGE_DIRECTORY.rglob("*.nb[ic]"):
            source = (
                "/opt/source/rtacoustic"
                / cache_file.parents[1].relative_to(PACKAGE_DIRECTORY)
                / "any.py"
            )
            directory = (
                self.root
                / cache_directory
                / UserProvidedCacheLocator.get_suitable_cache_subpath(source)
            )
            directory.mkdir(parents=True, exist_ok=True)
            shutil.copy(cache_file, directory)


def write_uv_environment(seed_directory, environment_directory, install_directory):
    """Write a virtual environment that reaches its interpreter through uv's symlinks."""
    (seed_directory / install_directory).mkdir(parents=True)
    (seed_directory / install_directory / MINOR_NAME).symlink_to(
        f"/{install_directory}/{PATCH_NAME}"
    )
    environment = seed_directory / environment_directory
    site_packages = environment / "lib" / PYTHON_NAME / "site-packages"
    site_packages.mkdir(parents=True)
    (site_packages / "host.pth").write_text("/opt/source\n/opt/libraries\n")
    (environment / "pyvenv.cfg").write_text(f"home = /{install_directory}/{MINOR_NAME}/bin\n")
    (environment / "bin").mkdir(exist_ok=True)
    (environment / "bin/python").symlink_to(f"/{install_directory}/{MINOR_NAME}/bin/{PYTHON_NAME}")


def write_root_files(seed_directory):
    files = {
        "etc/passwd": (
            "root:x:0:0::/root:/bin/sh\npi:x:1000:1000::/home/pi:/bin/sh\n"
            "guest:x:1001:1001::/:/bin/sh\n"
        ),
        "etc/group": "root:x:0:\naudio:x:29:\npi:x:1000:\n",
        "etc/ld.so.conf": f"/usr/lib/{sysconfig.get_config_var('MULTIARCH')}\n",
        "etc/asound.conf": 'pcm.array { type pulse; server "unix:/srv/s"; device "mic.monitor" }\n',
        "etc/rtacoustic/lab.yaml": CONFIG_TEXT + "store: {directory: /var/lib/rtacoustic/lab}",
        'home/pi/my "lab" 100%$.yaml': CONFIG_TEXT + "store: {directory: /tmp/my data}",
        "units/idle.target": "[Unit]\nDefaultDependencies=no\n",
        f"units/{TEMPLATE.name}": TEMPLATE.read_text(),
        "units/service.d/test.conf": DROP_IN,
        "units/modprobe@.service": "[Service]\nType=oneshot\nExecStart=/bin/touch /run/loaded-%i\n",
        "opt/rtacoustic/bin/rtacoustic": (
            "#!/opt/rtacoustic/bin/python\nfrom rtacoustic.cli import main\nmain()\n"
        ),
        "log": "",
    }
    for name, text in files.items():
        (seed_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (seed_directory / name).write_text(text)
    (seed_directory / "opt/rtacoustic/bin/rtacoustic").chmod(0o755)
    write_uv_environment(seed_directory, "opt/rtacoustic", "opt/python")
    write_uv_environment(seed_directory, "opt/from-home", HOME_INSTALL_DIRECTORY)
    os.chown(seed_directory / "home/pi", 1000, 1000)
    (seed_directory / "home/pi").chmod(0o700)


@pytest.fixture
def container(require_program, pulse_server, tmp_path, wait_until):
    require_program("systemctl"), require_program("nsenter")
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    hierarchy = next((Path(mount[1]) for mount in mounts if mount[2] == "cgroup2"), None)
    if os.getuid() or hierarchy is None or not os.access(hierarchy, os.W_OK):
        pytest.skip("running systemd needs root and a writable cgroup2")
    own_cgroup = re.search(r"^0::/(.*)", Path("/proc/self/cgroup").read_text(), re.MULTILINE)[1]
    cgroup = hierarchy / own_cgroup / f"rtacoustic-test-{os.getpid()}"
    write_root_files(tmp_path / "seed")
    (tmp_path / "root").mkdir()
    pulse_server.start_server()
    os.chown(pulse_server.directory, 0, 29)  # like a sound card, only for the audio group
    pulse_server.directory.chmod(0o750)
    cgroup.mkdir()
    process = subprocess.Popen(
        [
            *("sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', cgroup),
            *("setpriv", "--pdeathsig", "KILL", "unshare", "-pmnuiC", "--fork", "--kill-child"),
            *("sh", Path(__file__).with_name("boot.sh"), tmp_path / "seed", tmp_path / "root"),
            f"{sys.base_prefix}:/opt/python/{PATCH_NAME}",
            f"{sys.base_prefix}:/{HOME_INSTALL_DIRECTORY}/{PATCH_NAME}",
            f"{sysconfig.get_path('purelib')}:/opt/libraries",
            f"{PACKAGE_DIRECTORY}:/opt/source/rtacoustic",
            f"{pulse_server.directory}:/srv",
        ],
        stdin=subprocess.DEVNULL,
    )

    def get_booted_container():
        assert process.poll() is None, "systemd did not start"
        child_pid = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().strip()
        if child_pid and Path(f"/proc/{child_pid}/root/opt/libraries").exists():
            container = SystemdContainer(child_pid)
            return (
                container.get_unit_property("idle.target", "ActiveState") == "active" and container
            )

    try:
        yield wait_until(get_booted_container)
    finally:
        process.kill()
        process.wait()
        wait_until(lambda: "populated 0" in (cgroup / "cgroup.events").read_text())
        for directory, _, _ in os.walk(cgroup, topdown=False):
            Path(directory).rmdir()


def test_systemd_starts_reloads_restarts_and_stops_packaged_unit(container, wait_until):
    unit = "rtacoustic@lab"
    container.copy_kernel_cache("var/cache/private/rtacoustic/lab/numba")
    (container.root / "var/cache/private").chmod(0o700)
    (container.root / "units/service.d/quick.conf").write_text(
        "[Service]\nWatchdogSec=4\nRestartSec=0"
    )
    container.run_command("systemctl", "start", unit)
    assert (container.root / "run/loaded-snd").exists()
    assert "modprobe@snd.service" in container.get_unit_property(unit, "After").split()
    assert container.get_unit_property(unit, "RuntimeDirectory") == "rtacoustic/lab"
    first_status = container.get_status()
    assert (first_status["state"], first_status["device"]) == ("running", "array")
    assert first_status["clock_synced"] is not None
    assert first_status["store"]["problem"] is None
    assert (container.root / "var/lib/private/rtacoustic/lab/events.db").exists()

    container.run_command("systemctl", "reload", unit)
    wait_until(lambda: "reloaded" in container.log)
    assert container.get_unit_property(unit, "NRestarts") == "0"

    container.run_command("systemctl", "kill", "--signal=STOP", unit)
    wait_until(lambda: container.get_unit_property(unit, "NRestarts") == "1")
    wait_until(lambda: container.get_unit_property(unit, "ActiveState") == "active")
    assert container.get_status()["stream"] != first_status["stream"]

    container.run_command("systemctl", "stop", unit)
    assert (
        container.get_unit_property(unit, "Result"),
        container.get_unit_property(unit, "ActiveState"),
    ) == (
        "success",
        "inactive",
    )
    assert "Traceback" not in container.log


def test_systemd_runs_generated_unit(container):
    container.copy_kernel_cache("var/cache/rtacoustic/my-lab-100/numba")
    container.run_command(
        *("/opt/rtacoustic/bin/rtacoustic", "service", "-c", '/home/pi/my "lab" 100%$.yaml'),
        *("--run-as", "pi", "-o", "/units/mine.service"),
    )
    container.run_command("systemctl", "start", "mine")
    assert container.get_status()["state"] == "running"
    assert (container.root / "tmp/my data/events.db").stat().st_uid == 1000


def test_units_run_interpreter_in_home_and_keep_each_others_sockets(container):
    for name in ("north", "south"):
        container.copy_kernel_cache(f"var/cache/rtacoustic/{name}/numba")
        (container.root / f"etc/rtacoustic/{name}.yaml").write_text(
            CONFIG_TEXT + f"publish: {{endpoint: 'ipc:///run/rtacoustic/{name}.socket'}}"
        )
        container.run_command(
            *("/opt/from-home/bin/python", "-m", "rtacoustic", "service", "--run-as", "pi"),
            *("-c", f"/etc/rtacoustic/{name}.yaml", "-o", f"/units/{name}.service"),
        )
    container.run_command("systemctl", "start", "north", "south")
    container.run_command("systemctl", "stop", "north")
    assert (container.root / "run/rtacoustic/south.socket").is_socket()
    assert container.get_status("ipc:///run/rtacoustic/south.socket")["state"] == "running"


@pytest.mark.parametrize("user", ["guest", "root"])
def test_service_rejects_user_who_cannot_reach_interpreter(container, user):
    output = container.run_command(
        *("sh", "-c", '"$@" 2>&1; echo "exit $?"', "sh", "/opt/from-home/bin/python", "-m"),
        *("rtacoustic", "service", "--run-as", user, "-c", "/etc/rtacoustic/lab.yaml"),
    )
    assert f"user '{user}' cannot run /opt/from-home/bin/python" in output
    assert "/home/pi (drwx------)" in output
    assert output.endswith("exit 2\n")


def test_unit_exposes_home_only_if_interpreter_symlink_passes_through_it(container):
    python = "/opt/rtacoustic/bin/python"
    command = (python, "-m", "rtacoustic", "service", "--run-as", "pi")
    command += ("-c", "/etc/rtacoustic/lab.yaml")
    assert "ProtectHome=yes\n" in container.run_command(*command)
    container.run_command("mv", python, "/home/pi/python")
    container.run_command("ln", "-s", "/home/pi/python", python)
    assert "ProtectHome=read-only\n" in container.run_command(*command)
