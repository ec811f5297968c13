"""What `/metrics` tells Prometheus. No label comes from a request, so their number is bounded."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tasks.inference.serving.following import Follower

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 500)
_BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64)


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.requests = Counter(
            "tessera_requests",
            "Requests that have ended. Status 499 is a client that left.",
            ["route", "status"],
            registry=self.registry,
        )
        self.request_seconds = Histogram(
            "tessera_request_seconds",
            "The time from a request to its reply, for those with status 200.",
            ["route"],
            buckets=_SECONDS,
            registry=self.registry,
        )
        self.batch_images = Histogram(
            "tessera_batch_images",
            "The images in each batch. Its sum counts all that the model has worked on.",
            buckets=_BATCH_SIZES,
            registry=self.registry,
        )
        self.in_progress = Gauge(
            "tessera_requests_in_progress",
            "Requests that hold a place in the queue, or are being drawn.",
            registry=self.registry,
        )


class FollowerCollector(Collector):
    """Reports which version is served, and how loading has gone."""

    def __init__(self, follower: Follower) -> None:
        self._follower = follower

    def collect(self) -> Iterator[Metric]:
        follower = self._follower
        info = GaugeMetricFamily("tessera_model_info", "The live version.", labels=["model"])
        if model := follower.model:
            info.add_metric([model.uri], 1)
        yield info
        yield GaugeMetricFamily(
            "tessera_model_stale",
            "1 while the registry is away, or the version that the alias names does not load.",
            bool(follower.problems),
        )
        loads = CounterMetricFamily("tessera_model_loads", "Attempts to load.", labels=["result"])
        loads.add_metric(["ok"], follower.num_loads)
        loads.add_metric(["failed"], follower.num_failed_loads)
        yield loads
