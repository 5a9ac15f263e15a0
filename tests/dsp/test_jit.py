import os
import subprocess
import sys

PROGRAM_SOURCE = """
from rtacoustic.dsp.jit import kernel

@kernel
def double(x):
    return 2 * x

print(double(21), double.stats.cache_hits.total())
"""
FULL_DISK_PRELUDE = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))"


def test_kernel_runs_with_unwritable_full_or_truncated_cache(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM_SOURCE)

    def run_program(prelude="pass"):
        command = [sys.executable, "-B", "-c", f"{prelude}; import program"]
        env = os.environ | {"NUMBA_CACHE_DIR": "", "XDG_CACHE_HOME": str(tmp_path / "program.py")}
        return subprocess.check_output(command, cwd=tmp_path, env=env, text=True).strip()

    cache_directory = tmp_path / "__pycache__"
    cache_directory.touch()  # a file at this path prevents creating the directory
    assert run_program() == "42 0"
    cache_directory.unlink()
    assert run_program(FULL_DISK_PRELUDE) == "42 0"
    assert run_program() == "42 0"
    for path in cache_directory.glob("*.nb?"):
        path.write_bytes(b"")
    assert [run_program(), run_program()] == ["42 0", "42 1"]


def test_changed_callee_in_sibling_subpackage_invalidates_cache(tmp_path):
    for name in ("caller", "callee"):
        (tmp_path / "root/package" / name).mkdir(parents=True)
    (tmp_path / "root/package/caller/program.py").write_text(
        "from root.package.callee.factor import factor\n"
        + PROGRAM_SOURCE.replace("2 * x", "factor() * x")
    )
    results = []
    for factor in (2, 3):
        (tmp_path / "root/package/callee/factor.py").write_text(
            f"from rtacoustic.dsp.jit import kernel\n@kernel\ndef factor(): return {factor}"
        )
        command = [sys.executable, "-B", "-c", "import root.package.caller.program"]
        results.append(subprocess.check_output(command, cwd=tmp_path, text=True).split()[0])
    assert results == ["42", "63"]
