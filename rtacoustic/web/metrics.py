"""Each daemon's `status` as Prometheus metrics."""

from collections.abc import Callable, Iterator, Sequence
from typing import get_args

from prometheus_client import generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from rtacoustic.messages.status import ChannelHealth, DaemonState, Status
from rtacoustic.web.feed import DaemonLink

MetricSamples = list[tuple[dict[str, str], float]]


def _make_scalar_samples(value: float | None) -> MetricSamples:
    return [] if value is None else [({}, float(value))]


def _make_store_getter(field: str, scale: float = 1.0) -> Callable[[Status], MetricSamples]:
    return lambda status: _make_scalar_samples(
        scale * getattr(status.store, field) if status.store else None
    )


def _make_state_samples(status: Status) -> MetricSamples:
    return [({"state": state}, state == status.state) for state in get_args(DaemonState)]


def _make_channel_samples(status: Status) -> MetricSamples:
    return [
        ({"channel": str(channel_number), "health": health}, health == actual_health)
        for channel_number, actual_health in enumerate(status.channels, 1)
        for health in get_args(ChannelHealth)
    ]


# A name that ends in _total is a counter, which resets with each stream.
_METRICS: dict[str, tuple[str, Callable[[Status], MetricSamples]]] = {
    "state": ("1 for the daemon's current state.", _make_state_samples),
    "problem": (
        "1 if the daemon reports a problem.",
        lambda status: _make_scalar_samples(bool(status.problem)),
    ),
    "load_ratio": (
        "Fraction of time spent processing.",
        lambda status: _make_scalar_samples(status.load),
    ),
    "stream_seconds_total": ("Stream position.", lambda status: _make_scalar_samples(status.end_s)),
    "lost_seconds_total": ("Audio lost.", lambda status: _make_scalar_samples(status.lost_s)),
    "channel_health": ("1 for each channel's current health.", _make_channel_samples),
    "clock_synced": (
        "1 if the clock is synchronized.",
        lambda status: _make_scalar_samples(status.clock_synced),
    ),
    "store_events_total": ("Events stored.", _make_store_getter("events")),
    "store_dropped_total": ("Failures to store.", _make_store_getter("dropped")),
    "store_bytes": ("The store's size.", _make_store_getter("used_gb", 1e9)),
}


class _StatusCollector(Collector):
    def __init__(self, links: Sequence[DaemonLink]) -> None:
        self._links = links

    def collect(self) -> Iterator[Metric]:
        up_metric = Metric("rtacoustic_up", "1 while the daemon responds.", "gauge")
        for link in self._links:
            up_metric.add_sample(up_metric.name, {"endpoint": link.endpoint}, link.is_up)
        yield up_metric
        # A daemon that is down exports no other metrics, because its last values are stale.
        statuses = [
            (link.endpoint, link.status) for link in self._links if link.is_up and link.status
        ]
        for name, (help_text, get_samples) in _METRICS.items():
            metric_type = "counter" if name.endswith("_total") else "gauge"
            metric = Metric(f"rtacoustic_{name.removesuffix('_total')}", help_text, metric_type)
            for endpoint, status in statuses:
                for labels, value in get_samples(status):
                    labels = {"endpoint": endpoint, "node": status.node} | labels
                    metric.add_sample(f"rtacoustic_{name}", labels, value)
            yield metric


def render_metrics(links: Sequence[DaemonLink]) -> bytes:
    """Return the metrics of `links` in the Prometheus text exposition format."""
    return generate_latest(_StatusCollector(links))
