"""Prometheus metrics. In the library's multiprocess mode, they are summed over the server's processes."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from prometheus_client import CollectorRegistry, Gauge, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector

METRICS_DIRECTORY_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
LATENCY_BUCKETS_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)


class ServiceMetrics:
    """The metrics of one application."""

    def __init__(self, count_entries: Callable[[], int]) -> None:
        self._count_entries, self._directory = count_entries, os.environ.get(METRICS_DIRECTORY_VARIABLE)
        self._registry = CollectorRegistry()
        self._registry.register(self)
        if self._directory:
            MultiProcessCollector(self._registry)  # type: ignore[no-untyped-call]
        own_registry = None if self._directory else self._registry
        self.latency_histogram = Histogram(
            "qbli_request_seconds",
            "Request latency",
            ("route", "status"),
            buckets=LATENCY_BUCKETS_SECONDS,
            registry=own_registry,
        )
        self.request_gauge = Gauge(
            "qbli_requests_admitted",
            "Requests uploading, queued or running",
            registry=own_registry,
            multiprocess_mode="livesum",
        )

    def render_text(self) -> bytes:
        """Return every metric in the Prometheus text format."""
        return generate_latest(self._registry)

    def collect(self) -> Iterable[Metric]:
        """Implement the library's collector protocol for the entry count and the process metrics."""
        yield GaugeMetricFamily("qbli_entries", "Entries in the collection", self._count_entries())
        totals: dict[str, Metric] = {}
        for pid in self._list_pids():
            for metric in ProcessCollector(pid=lambda pid=pid: pid, registry=None).collect():  # type: ignore[misc]
                if (total := totals.setdefault(metric.name, metric)) is not metric:
                    combine = min if metric.name == "process_start_time_seconds" else sum
                    value = combine([total.samples[0].value, metric.samples[0].value])
                    total.samples[0] = total.samples[0]._replace(value=value)
        yield from totals.values()

    def _list_pids(self) -> list[str]:
        if not self._directory:
            return ["self"]
        return [path.stem.rpartition("_")[2] for path in Path(self._directory).glob("gauge_livesum_*.db")]
