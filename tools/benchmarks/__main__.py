"""Benchmark rtacoustic against the fastest baselines, single-threaded. Needs the `bench` extra."""

import argparse
import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path

SUITES = ("kernels", "network", "commands", "soundscape", "daemon")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the directory of public recordings")
    parser.add_argument("--only", choices=SUITES, action="append", help="run only this suite")
    arguments = parser.parse_args()
    for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
        os.environ[variable] = "1"
    print("| Case | rtacoustic (ms) | Baseline | Baseline (ms) | Ratio |\n|---|--:|---|--:|--:|")
    for suite in arguments.only or SUITES:
        if suite == "daemon":
            print(flush=True)
            subprocess.run([sys.executable, "-m", "tools.benchmarks.latency"], check=True)
            continue
        run_benchmarks = import_module(f"tools.benchmarks.{suite}").run_benchmarks
        for case, rtacoustic_s, baseline, baseline_s in (
            run_benchmarks() if suite == "network" else run_benchmarks(arguments.data)
        ):
            cells = (
                _format_ms(rtacoustic_s),
                baseline,
                _format_ms(baseline_s),
                f"{baseline_s / rtacoustic_s:.1f}",
            )
            print("|", " | ".join((case, *cells)), "|", flush=True)


def _format_ms(duration_s):
    return f"{duration_s * 1000:,.0f}" if duration_s >= 0.1 else f"{duration_s * 1000:.3g}"


if __name__ == "__main__":
    main()
