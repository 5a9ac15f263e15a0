import json
import re
import subprocess
import sys
from urllib.request import ProxyHandler, build_opener


def test_demo_classifies_and_localizes_sources(run_cli):
    result = run_cli("demo", "--speed", 20)
    assert result.code == 0
    for kind in ("speech", "drone", "siren", "claps"):
        assert re.search(rf"s  {kind} .* {kind} .* cm", result.out)
    accuracy_line, error_line = result.out.splitlines()[-2:]
    assert int(re.match(r"Accuracy: (\d+)%", accuracy_line)[1]) >= 90
    assert float(re.match(r"Position error: median ([\d.]+) cm", error_line)[1]) < 3


def test_demo_rejects_zero_speed(run_cli):
    result = run_cli("demo", "--speed", 0)
    assert (result.code, result.out) == (2, "")
    assert "--speed 0" in result.err


def test_demo_web_serves_page_until_terminated():
    command = [sys.executable, "-m", "rtacoustic", "demo", "--web", "--speed", "20"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().removeprefix("Live view: ").strip()
            assert url.startswith("http://127.0.0.1:")
            assert any(line.startswith("Position error: median") for line in process.stdout)
            with build_opener(ProxyHandler({})).open(url, timeout=60) as response:
                assert b"<html" in response.read().lower()
            events_url = f"{url}api/stores/0/events?label=siren"
            with build_opener(ProxyHandler({})).open(events_url, timeout=60) as response:
                assert json.load(response)["events"][-1]["clip"]
            process.terminate()
            assert process.wait(60) == 0
        finally:
            process.kill()
