"""Prometheus metrics."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from counterview.reports import Answer

LATENCY_BUCKETS_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250)


class ServerMetrics:
    """Label values are served method names, status codes and booleans, and never client-supplied text."""

    def __init__(self, get_in_flight_count: Callable[[], float], get_decoding_count: Callable[[], float]) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        for name, description, get_value in (
            ("requests_in_flight", "Admitted requests that have not finished", get_in_flight_count),
            ("requests_decoding", "Requests that the engine is running", get_decoding_count),
        ):
            Gauge(f"counterview_{name}", description, registry=self.registry).set_function(get_value)
        self.requests = self._add_counter("requests", "Finished chat completion requests", "status")
        self.first_text_latency = self._add_histogram("first_text", "Time from request arrival to the first text")
        self._answer_latency = self._add_histogram("answer", "Time from request arrival to the complete answer")
        self._prompt_tokens = self._add_counter("prompt_tokens", "Prompt tokens of completed answers")
        self._completion_tokens = self._add_counter("completion_tokens", "Generated tokens of completed answers")
        self._answers = self._add_counter("answers", "Answers, by whether the method changed them", "changed")
        self._checks = self._add_counter("checks", "Checks, by whether they passed", "passed")

    def record_answer(self, answer: Answer, elapsed_seconds: float) -> None:
        method = answer.method
        self._answer_latency.labels(method).observe(elapsed_seconds)
        self._prompt_tokens.labels(method).inc(answer.prompt_tokens)
        self._completion_tokens.labels(method).inc(len(answer.token_ids))
        self._answers.labels(method, str(answer.is_changed).lower()).inc()
        for check in answer.checks:
            self._checks.labels(method, str(check.passed).lower()).inc()

    def _add_counter(self, name: str, description: str, *labels: str) -> Counter:
        return Counter(f"counterview_{name}", description, ["method", *labels], registry=self.registry)

    def _add_histogram(self, name: str, description: str) -> Histogram:
        full_name = f"counterview_{name}_seconds"
        return Histogram(full_name, description, ["method"], registry=self.registry, buckets=LATENCY_BUCKETS_SECONDS)
