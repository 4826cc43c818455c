"""The figures behind /metrics. Each app has a registry of its own."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from omni_pipelines.apps.server.work_queue import Places, WorkQueue

_SECONDS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)


class Metrics:
    def __init__(self, queue: WorkQueue, worlds: Places) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("omni_requests", "Answered requests.", ["route", "status"], registry=registry)
        self.seconds = Histogram(
            "omni_request_seconds", "Until the end of the reply.", ["route"], buckets=_SECONDS, registry=registry
        )
        self.tokens = Counter("omni_tokens", "Tokens of text, read and written.", ["kind"], registry=registry)
        self.stored_bytes = Gauge("omni_stored_bytes", "Of finished jobs.", registry=registry)
        Gauge("omni_requests_admitted", "Running or waiting.", registry=registry).set_function(lambda: queue.admitted)
        Gauge("omni_calls_running", "Calls of a pipeline.", registry=registry).set_function(lambda: queue.running)
        Gauge("omni_worlds_open", "On websockets.", registry=registry).set_function(lambda: worlds.admitted)
