"""Soak test: run a day of simulated audio through the daemon at maximum speed, monitoring
memory.

Every few minutes of audio, the next fault is injected: a dropout, a device disconnect, an overload,
a dead channel, a NaN channel, a reload, a failed reload, or a subscriber that stalls and is then
killed. The store is enabled, with a quota that it soon reaches. Linux only.
"""

import argparse
import itertools
import logging
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import msgspec
import numpy as np

from rtacoustic.capture.clock import get_monotonic_s
from rtacoustic.capture.ring import RingBuffer
from rtacoustic.capture.source import CaptureSource
from rtacoustic.capture.wakeup_pipe import WakeupPipe
from rtacoustic.config import Config, load_config
from rtacoustic.config.acoustics import Level
from rtacoustic.daemon.loop import Daemon
from rtacoustic.store.event_table import EventFilter, EventTable
from tools.benchmarks.station import RATE_HZ, read_memory_mb, simulate_scene, write_config

BLOCK_LENGTH = RATE_HZ // 4
FAULT_INTERVAL_S = 225  # each of the eight faults occurs twice per hour
MAX_GROWTH_MB = 5
TOPICS = "status,bearing,track,class,event,level"


class FaultyDevice(CaptureSource):
    """Loops a scene on a simulated clock, as fast as the daemon reads, and injects faults."""

    name = "a faulty device"

    def __init__(self, config_path: Path, hours: float) -> None:
        self.daemon: Daemon
        self.lost_s = 0.0
        self.fault_counts: Counter[str] = Counter()
        self.hourly_memory_mb: list[float] = []  # at the end of each hour
        self._config_path, self._hours = config_path, hours
        self._audio = simulate_scene(5, 25)
        self._sample_index = 0
        self._origin_s = get_monotonic_s()
        self._subscriber: subprocess.Popen[bytes] | None = None
        self._schedule = self._run_schedule()
        self._started = False

    def open(self, config: Config, wakeup_pipe: WakeupPipe) -> None:
        self._wakeup_pipe = wakeup_pipe
        self.ring = RingBuffer(RATE_HZ, 4, wakeup_pipe)

    def start_capture(self) -> None:
        self._started = True

    def wait_for_audio(self, timeout_s: float) -> None:
        self._wakeup_pipe.wait(0 if self._started else timeout_s)
        if self._started:
            self.has_ended = next(self._schedule, True) is True

    def close(self) -> None:
        if self._subscriber:
            self._subscriber.kill()
            self._subscriber.wait()

    def _run_schedule(self):
        """Generate audio and faults, yielding to the daemon after each step."""
        faults = (
            *(
                self.inject_dropout,
                self.inject_disconnect,
                self.inject_overload,
                self.inject_dead_channel,
            ),
            *(
                self.inject_nan_channel,
                self.inject_reload,
                self.inject_failed_reload,
                self.inject_stalled_subscriber,
            ),
        )
        self._restart_subscriber()
        for fault_number, fault in enumerate(itertools.cycle(faults), 1):
            yield from self._write_audio(5)
            self.fault_counts[fault.__name__] += 1
            yield from fault()
            yield from self._write_audio(
                fault_number * FAULT_INTERVAL_S - self._sample_index / RATE_HZ
            )
            if fault_number * FAULT_INTERVAL_S % 3600 == 0:
                self.hourly_memory_mb.append(read_memory_mb("self"))
                thread_count, descriptor_count = (
                    len(os.listdir(f"/proc/self/{d}"))  # noqa: PTH208
                    for d in ("task", "fd")
                )
                print(
                    f"{len(self.hourly_memory_mb):4}{self.hourly_memory_mb[-1]:11.1f}"
                    f"{thread_count:9}{descriptor_count:7}",
                    flush=True,
                )
            if fault_number * FAULT_INTERVAL_S >= self._hours * 3600:
                return

    def _write_audio(self, duration_s: float, first_channel_value: float | None = None):
        for _ in range(round(duration_s * RATE_HZ / BLOCK_LENGTH)):
            start = self._sample_index % (len(self._audio) // BLOCK_LENGTH * BLOCK_LENGTH)
            block = self._audio[start : start + BLOCK_LENGTH].copy()
            if first_channel_value is not None:
                block[:, 0] = first_channel_value
            self._sample_index += BLOCK_LENGTH
            self.ring.write(block, self._origin_s + self._sample_index / RATE_HZ)
            yield

    def _skip_audio(self, duration_s: int) -> None:
        self._sample_index += duration_s * RATE_HZ
        self.lost_s += duration_s

    def _restart_subscriber(self) -> None:
        self.close()
        command = [
            sys.executable,
            "-m",
            "rtacoustic",
            "sub",
            self.daemon.endpoint,
            "--topics",
            TOPICS,
        ]
        self._subscriber = subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )

    def inject_dropout(self):
        self._skip_audio(1)
        yield

    def inject_disconnect(self):
        self.ring, self.problem = None, "unplugged"
        yield
        self._skip_audio(20)
        self.ring, self.problem = RingBuffer(RATE_HZ, 4, self._wakeup_pipe), None
        yield

    def inject_overload(self):
        list(self._write_audio(10))
        self.lost_s += 10
        yield

    def inject_dead_channel(self):
        yield from self._write_audio(60, 0.0)

    def inject_nan_channel(self):
        yield from self._write_audio(60, np.nan)

    def inject_reload(self):
        # An unchanged configuration would keep the running pipeline.
        config = load_config(self._config_path)
        level = Level(interval_s=float(np.random.default_rng().uniform(0.9, 1.1)))
        self.daemon.request_reload(lambda: msgspec.structs.replace(config, level=level))
        yield

    def inject_failed_reload(self):
        self.daemon.request_reload(
            partial(load_config, self._config_path.with_name("missing.yaml"))
        )
        yield

    def inject_stalled_subscriber(self):
        self._subscriber.send_signal(signal.SIGSTOP)
        yield from self._write_audio(200)
        self._restart_subscriber()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hours", type=int, default=24)
    hours = parser.parse_args().hours
    logging.getLogger("rtacoustic").setLevel(logging.CRITICAL)
    with tempfile.TemporaryDirectory() as name:
        sections = {
            "publish": {"endpoint": "tcp://127.0.0.1:*"},
            "store": {"directory": "store", "max_gb": 0.05},
        }
        # Train in a separate process: memory freed after training would mask a leak.
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            config_path = pool.submit(write_config, Path(name), **sections).result()
        device, start_cpu_s = FaultyDevice(config_path, hours), time.process_time()
        print("hour  memory MB  threads  files")
        with Daemon(load_config(config_path), device) as device.daemon:
            status = device.daemon.run()
        with closing(EventTable(Path(name, "store"))) as table:
            events = table.select_events(EventFilter())
    growth_mb, cpu_s = (
        max(device.hourly_memory_mb) - device.hourly_memory_mb[0],
        time.process_time() - start_cpu_s,
    )
    used_mb, dropped_count = status.store.used_gb * 1000, status.store.dropped
    print("faults:", ", ".join(f"{count} {name}" for name, count in device.fault_counts.items()))
    print(f"lost {status.lost_s:.1f} s, of which {device.lost_s:.1f} s were injected")
    print(f"stored {len(events)} events in {used_mb:.0f} MB; dropped {dropped_count}")
    print(f"{status.end_s / 3600:.2f} hours of audio took {cpu_s:.0f} s of CPU")
    print(f"memory grew by at most {growth_mb:.1f} MB after the first hour")
    sys.exit(growth_mb >= MAX_GROWTH_MB)


if __name__ == "__main__":
    main()
