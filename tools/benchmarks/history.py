"""Time the history page's requests over HTTP, on a store of synthetic events over one year."""

import argparse
import resource
import statistics
import tempfile
import time
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import numpy as np

from rtacoustic.messages.scene import Event
from rtacoustic.store.event_table import EventTable
from rtacoustic.web.server import serve_live_view

START_TIME, DURATION_S = datetime(2026, 1, 1, tzinfo=UTC), 365 * 86400
QUERIES = (
    "",
    "label=class3&min_confidence=0.8",
    "label=absent",
    "review=unreviewed&from_deg=340&to_deg=200&node=node1",
    f"since_s={START_TIME.timestamp() + 1e7}&until_s={START_TIME.timestamp() + 2e7}",
)


def fill_store(directory: Path, event_count: int) -> None:
    rng = np.random.default_rng(0)
    with closing(EventTable(directory, create=True)) as table:
        for event_ids in np.array_split(np.arange(event_count), 100):
            events = [
                Event(
                    **{"id": event_id, "phase": "end", "start_s": 0, "end_s": 1, "peak_db": -20},
                    **{"label": f"class{event_id % 20}", "node": f"node{event_id % 3}"},
                    confidence=rng.random(),
                    azimuth_deg=360 * rng.random(),
                    time=START_TIME + timedelta(seconds=DURATION_S * event_id / event_count),
                )
                for event_id in event_ids.tolist()
            ]
            table.save_events(events)


def time_requests(url: str, query: str) -> tuple[float, float]:
    """Return the wall and CPU seconds for a page of events and its counts."""
    opener = build_opener(ProxyHandler({}))
    start_s, start_cpu_s = time.perf_counter(), time.process_time()
    for route in ("events", "summary"):
        with opener.open(f"{url}api/stores/0/{route}?{query}") as response:
            response.read()
    return time.perf_counter() - start_s, time.process_time() - start_cpu_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=1_000_000)
    with tempfile.TemporaryDirectory() as directory:
        fill_store(Path(directory), parser.parse_args().events)
        with serve_live_view([], store_directory=Path(directory)) as url:
            print("indexing: {:.1f} s, CPU {:.1f} s".format(*time_requests(url, "")))
            for query in QUERIES:
                runs = [time_requests(url, query) for _ in range(5)]
                wall_ms, cpu_ms = (1e3 * statistics.median(s) for s in zip(*runs, strict=True))
                print(f"{query or 'no filter'}: {wall_ms:.0f} ms, CPU {cpu_ms:.0f} ms")
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MiB")


if __name__ == "__main__":
    main()
