"""Timing helpers for the benchmarks."""

import time

REPEAT_COUNT = 5


def measure_cpu_time_s(function, repeat_count=REPEAT_COUNT):
    """Return the minimum CPU time per call after one warm-up call. Short calls are looped."""
    start_s = time.process_time()
    function()
    warm_up_s = time.process_time() - start_s
    call_count = max(1, min(1000, int(0.02 / max(warm_up_s, 1e-6))))
    times_s = []
    for _ in range(repeat_count if warm_up_s < 1 else 1):
        start_s = time.process_time()
        for _ in range(call_count):
            function()
        times_s.append((time.process_time() - start_s) / call_count)
    return min(times_s)


def compare_with_baselines(case, function, baselines):
    """Return (case, seconds of `function`, name of the fastest baseline, its seconds)."""
    times_s = {name: measure_cpu_time_s(baseline) for name, baseline in baselines.items()}
    fastest = min(times_s, key=times_s.get)
    return case, measure_cpu_time_s(function), fastest, times_s[fastest]
