import subprocess
import sys


def test_sigint_during_imports_exits_without_traceback():
    script = (
        "import signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler);"
        "sys.addaudithook(lambda event, args: event == 'import' and args[0] == 'typer'"
        " and signal.raise_signal(signal.SIGINT));"
        "from rtacoustic.cli import main; main()"
    )
    result = subprocess.run([sys.executable, "-c", script, "devices"], capture_output=True)
    assert (result.returncode, result.stderr) == (130, b"")
