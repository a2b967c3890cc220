"""Counterfactual decoding for vision-language models. Exports are imported on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from counterview.agents import CheckRequest as CheckRequest
    from counterview.agents import CheckResult as CheckResult
    from counterview.agents import OracleSelector as OracleSelector
    from counterview.agents import Request as Request
    from counterview.agents import Selector as Selector
    from counterview.agents import register_check as register_check
    from counterview.agents import register_selector as register_selector
    from counterview.augmentations import register_augmentation as register_augmentation
    from counterview.core.answer import Check as Check
    from counterview.core.answer import Selection as Selection
    from counterview.core.errors import CounterviewError as CounterviewError
    from counterview.core.method import Method as Method
    from counterview.core.presets import load_method as load_method
    from counterview.core.remote_model import RemoteModel as RemoteModel
    from counterview.counterfactuals import register_prompt_variant as register_prompt_variant
    from counterview.decoders import Logits as Logits
    from counterview.decoders import register_candidate_rule as register_candidate_rule
    from counterview.decoders import register_score as register_score
    from counterview.evaluation.benchmarks import Benchmark as Benchmark
    from counterview.evaluation.benchmarks import register_benchmark as register_benchmark
    from counterview.evaluation.datasets.item import Item as Item
    from counterview.pipeline import Pipeline as Pipeline
    from counterview.reports import Answer as Answer
    from counterview.reports.location import Location as Location

_MODULES = {
    "Answer": "reports",
    "Benchmark": "evaluation.benchmarks",
    "Check": "core.answer",
    "CheckRequest": "agents",
    "CheckResult": "agents",
    "CounterviewError": "core.errors",
    "Item": "evaluation.datasets.item",
    "Location": "reports.location",
    "Logits": "decoders",
    "Method": "core.method",
    "OracleSelector": "agents",
    "Pipeline": "pipeline",
    "RemoteModel": "core.remote_model",
    "Request": "agents",
    "Selection": "core.answer",
    "Selector": "agents",
    "load_method": "core.presets",
    "register_augmentation": "augmentations",
    "register_benchmark": "evaluation.benchmarks",
    "register_candidate_rule": "decoders",
    "register_check": "agents",
    "register_prompt_variant": "counterfactuals",
    "register_score": "decoders",
    "register_selector": "agents",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
