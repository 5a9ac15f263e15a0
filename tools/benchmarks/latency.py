"""Measure the real-time daemon on Linux: latency, CPU usage, memory and start-up time.

Latency is the time from the arrival of a window's last sample until a subscriber in another process
has decoded the message. By default the daemon replays a simulated scene without silence (4
channels, 16 kHz). With --config it captures from that configuration's device, and latency includes
the wait for the block that contains that sample: at most a quarter of input.buffer_s.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

import rtacoustic
from rtacoustic.files.audio import write_audio
from tools.benchmarks.station import RATE_HZ, read_memory_mb, simulate_scene, write_config

PROGRAM = [sys.executable, "-m", "rtacoustic"]


def read_cpu_time_s(pid: int) -> float:
    """Return the user plus system CPU time of all threads of process `pid`."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def measure_sub_startup_s(endpoint: str) -> float:
    """Return the start-up time of `sub`, which exits at once with a zero timeout."""
    started_s = time.monotonic()
    subprocess.run([*PROGRAM, "sub", endpoint, "--timeout-s", "0"], capture_output=True)
    return time.monotonic() - started_s


def measure_daemon(
    arguments: list[str], endpoint: str, topics: list[str], duration_s: float
) -> None:
    """Start the daemon, subscribe for `duration_s`, and print latency and resource usage."""
    latencies_ms = defaultdict(list)
    with rtacoustic.subscribe(endpoint, [*topics, "status"], timeout_s=60) as subscription:
        started_s = time.monotonic()
        daemon = subprocess.Popen([*PROGRAM, *arguments])
        try:
            status = next(m for m in subscription if m.topic == "status" and m.state == "running")
            ready_s, started_s, cpu_before_s = (
                time.monotonic() - started_s,
                time.monotonic(),
                read_cpu_time_s(daemon.pid),
            )
            for message in subscription:
                received_s = time.time()
                if message.topic == "status":
                    status = message
                else:
                    window_end_s = message.time.timestamp() + message.end_s - message.start_s
                    latencies_ms[message.topic].append(1000 * (received_s - window_end_s))
                if time.monotonic() - started_s > duration_s:
                    break
            cpu_fraction = (read_cpu_time_s(daemon.pid) - cpu_before_s) / (
                time.monotonic() - started_s
            )
            peak_mb = read_memory_mb(daemon.pid, "VmHWM")
        finally:
            daemon.terminate()
            daemon.wait()
    print(f"{'topic':10}{'messages':>9}{'median ms':>11}{'99% ms':>9}{'max ms':>10}")
    for topic, values in sorted(latencies_ms.items()):
        median_ms, p99_ms, max_ms = np.percentile(values, [50, 99, 100])
        print(f"{topic:10}{len(values):9}{median_ms:11.1f}{p99_ms:9.1f}{max_ms:10.1f}")
    print(
        f"CPU {cpu_fraction:.2%} of a core; peak memory {peak_mb:.0f} MB; "
        f"lost {status.lost_s:.3f} s"
    )
    print(
        f"daemon running after {ready_s:.2f} s; "
        f"sub ready after {measure_sub_startup_s(endpoint):.2f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--topics", default="bearing,track,class")
    parser.add_argument("--config", type=Path, help="use this configuration's real device")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        config_path, arguments = options.config, ["run"]
        if config_path is None:
            config_path = write_config(Path(name), publish={"endpoint": "tcp://127.0.0.1:5599"})
            write_audio(Path(name, "scene.wav"), simulate_scene(10, 0), RATE_HZ, "PCM_16")
            arguments = ["replay", f"{name}/scene.wav"]
            # One pass at maximum speed populates the JIT cache.
            subprocess.run([*PROGRAM, *arguments, "-c", config_path, "--speed", "inf"], check=True)
            arguments.append("--loop")
        endpoint = rtacoustic.load_config(config_path).publish.endpoint
        measure_daemon(
            [*arguments, "-c", str(config_path)],
            endpoint,
            options.topics.split(","),
            options.seconds,
        )


if __name__ == "__main__":
    main()
