"""What /metrics reports."""

from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from samebits.tasks.generator import Generator

_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)
_GAUGES = {
    "running": "Replies that hold pages of the cache",
    "waiting": "Replies that wait for their turn or for memory",
    "pages_in_use": "Pages of the cache that running replies hold",
    "pages_allocated": "Pages of the cache that take memory",
}
_COUNTERS = {
    "steps": "Runs of the model",
    "evictions": "Replies that gave their pages to older ones",
    "guessed": "Speculated tokens",
    "accepted": "Speculated tokens that were right",
}


class _Engines(Collector):
    def __init__(self, generators: Mapping[str, Generator]) -> None:
        self._generators = generators

    def collect(self) -> Iterator[Metric]:
        counts = {name: each._engine.counts() for name, each in self._generators.items()}
        for key, text in (_GAUGES | _COUNTERS).items():
            kind = GaugeMetricFamily if key in _GAUGES else CounterMetricFamily
            family = kind(f"samebits_{key}", text, labels=["model"])
            for name, own in counts.items():
                family.add_metric([name], own[key])
            yield family


class Metrics:
    def __init__(self) -> None:
        self.registry = own = CollectorRegistry()
        ProcessCollector(registry=own)
        self.requests = Counter("samebits_requests", "Requests", ["route", "status"], registry=own)
        self.tokens = Counter(
            "samebits_tokens", "Tokens: prompt, cached or written", ["model", "kind"], registry=own
        )
        self.request_seconds = Histogram(
            "samebits_request_seconds", "Whole requests", ["route"], registry=own, buckets=_SECONDS
        )
        self.first_token_seconds = Histogram(
            "samebits_first_token_seconds",
            "Until a reply's first token",
            ["model"],
            registry=own,
            buckets=_SECONDS,
        )

    def watch(self, generators: Mapping[str, Generator]) -> None:
        self.registry.register(_Engines(generators))
