"""Each benchmark's reader and scorer, and their registry."""

from counterview.evaluation.benchmarks import chair, llm_judged, mme, multiple_choice, pope, premises, short_answer  # noqa: F401
from counterview.evaluation.benchmarks.base import BENCHMARKS, Benchmark, register_benchmark

__all__ = ["BENCHMARKS", "Benchmark", "register_benchmark"]
