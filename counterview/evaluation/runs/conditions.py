"""Experimental conditions: each is one method with one seed, applied to every item of a run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from counterview.agents import CHECKS, get_choice_pool
from counterview.augmentations import AUGMENTATIONS
from counterview.core.errors import CounterviewError
from counterview.core.method import NO_IMAGE, ORIGINAL, PLUGINS, FusionConfig, Method
from counterview.core.presets import get_presets
from counterview.core.query import SamplingParams
from counterview.counterfactuals import PROMPT_VARIANTS
from counterview.evaluation.datasets.item import Item
from counterview.evaluation.runs.schemas import AnswerKey, ConditionSpec, dump_condition_spec

GREEDY, SAMPLED, CANDIDATES_ONLY, YES_BIAS = "plain", "plain-sampled", "candidates-only", "yes-bias"


@dataclass(frozen=True)
class EvalCondition:
    name: str
    method: Method
    sampling: SamplingParams = field(default_factory=SamplingParams)
    is_check_only: bool = False  # check each item's text against its images instead of answering it
    options: Mapping[str, Any] = field(default_factory=dict)  # further keywords of `ask`

    def get_answer_key(self, item: Item) -> AnswerKey:
        return item.id, self.name, self.sampling.seed

    def build_query(self, item: Item, image_contents: Mapping[Path, bytes] | None = None) -> dict[str, Any]:
        """`image_contents` replaces the paths on a worker that does not share the driver's file system."""
        images = [(image_contents or {}).get(path, path) for path in item.images]
        query = dict(self.sampling, image=images, question=item.question, suffix=item.suffix, method=self.method)
        return query | dict(self.options)

    def dump_spec(self) -> ConditionSpec:
        """Return the entry for `run.json`. Its `pool` is resolved, so it includes registered plugins."""
        pool = [choice.name for choice in get_choice_pool(self.method)] if self.method.selector else None
        return (
            dump_condition_spec(self.method, self.sampling)
            | {"pool": pool}
            | ({"options": dict(self.options)} if self.options else {})
        )


def build_conditions(
    methods: Sequence[Method], sampling: SamplingParams, seed_count: int = 1, add_controls: bool = False
) -> list[EvalCondition]:
    """Return the greedy baseline, then the methods, then the controls."""
    greedy = sampling.model_copy(update={"temperature": 0.0, "top_k": None, "top_p": None})
    sampled = sampling.model_copy(update={"temperature": sampling.temperature or 1.0})
    settings = {GREEDY: (Method(name=GREEDY), greedy)}
    if add_controls or sampling.temperature:
        settings[SAMPLED] = Method(name=GREEDY), sampled
    for method in methods:
        if not _is_baseline(method):
            settings |= {variant.name: (variant, sampling) for variant in _split_plugin_variant(method)}
    if add_controls:
        settings[CANDIDATES_ONLY] = Method(candidates="apc"), sampled
        settings[NO_IMAGE] = Method(round0=NO_IMAGE), greedy
    return [
        EvalCondition(name, method, params.model_copy(update={"seed": sampling.seed + offset}))
        for name, (method, params) in settings.items()
        for offset in range(seed_count)
    ]


def _split_plugin_variant(method: Method) -> list[Method]:
    """A preset runs without plug-ins. If any would take part in it, that variant is a second method."""
    if method.name not in get_presets():
        return [method]
    pool = get_choice_pool(method) if method.selector and not method.pool else ()
    plugin_choices = [choice.name for choice in pool if AUGMENTATIONS[choice.augmentation].is_plugin]
    variants = [name for name in PROMPT_VARIANTS if PROMPT_VARIANTS[name].is_plugin and PROMPT_VARIANTS[name].role]
    plugin_names = [*plugin_choices, *(variants if PLUGINS in method.support else ())]
    plugin_names += [name for name in CHECKS if CHECKS[name].is_plugin and PLUGINS in method.checks]
    if not plugin_names:
        return [method]
    builtin_choices = tuple(choice.name for choice in pool if choice.name not in plugin_choices)
    builtin = method.model_copy(update={"pool": builtin_choices}) if plugin_choices else method
    choices = {name: _remove_plugins_marker(choice) for name, choice in method.choices.items()}
    return [
        _remove_plugins_marker(builtin).model_copy(update={"choices": choices}),
        method.model_copy(update={"name": "+".join([method.name, *plugin_names])}),
    ]


def _remove_plugins_marker[C: FusionConfig](config: C) -> C:
    lists = {key: value for key, value in config if isinstance(value, tuple) and PLUGINS in value}
    return config.model_copy(update={key: tuple(n for n in names if n != PLUGINS) for key, names in lists.items()})


def _is_baseline(method: Method) -> bool:
    """Whether `method` is the greedy baseline. Raises if another method has a baseline's or a control's name."""
    effective_settings = method.score, method.candidates, method.round0, method.selector, method.checks
    if method.name == GREEDY and effective_settings == ("plain", "all", ORIGINAL, None, ()):
        return True
    if method.name in (GREEDY, SAMPLED, CANDIDATES_ONLY, NO_IMAGE, YES_BIAS):
        raise CounterviewError(f"{method.name!r} is reserved for a baseline; give the method another `name`")
    return False
