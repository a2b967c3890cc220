"""The inputs and registries of scores and candidate rules, and `LogitsFusion`, which applies one of each."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from counterview.core.errors import CounterviewError, PluginError, make_unknown_name_error, wrap_plugin_errors
from counterview.core.method import HYPERPARAMETERS, FusionConfig
from counterview.core.registry import Registry, get_docstring_summary, get_parameters


@dataclass
class Logits:
    """The rounds' float32 logits at one decoding step.

    Attributes:
        support: (rounds, ..., vocabulary). Round 0, the unmodified input, comes first.
        contrast: (rounds, ..., vocabulary), or empty.
        since_image: The number of prompt tokens after the image, plus this token's 1-based position.
        text_tokens: The number of prompt tokens that are not image tokens.
        summary: Round 0's entropy and peak probability, if the tensors hold only part of the vocabulary.
        prompt_tokens: The number of tokens in round 0's prompt.
        allowed: (vocabulary,). The tokens that a grammar allows, if there is one. `support` is very low for the others.
    """

    support: Tensor
    contrast: Tensor = field(default_factory=lambda: torch.empty(0))
    since_image: int | Tensor = 1
    text_tokens: int | Tensor = 0
    summary: Tensor | None = None
    prompt_tokens: int = 0
    allowed: Tensor | None = None

    @property
    def z(self) -> Tensor:
        """Round 0's logits."""
        return self.support[0]

    @cached_property
    def c(self) -> Tensor:
        """The mean of the contrast rounds' logits. Without contrast rounds it equals `z`, so `z - c` is zero."""
        return self.contrast.mean(0) if len(self.contrast) else self.z

    @property
    def entropy(self) -> Tensor:
        """Round 0's entropy in bits: (..., 1)."""
        if self.summary is not None:
            return self.summary[..., :1]
        return torch.special.entr(self.z.softmax(-1)).sum(-1, keepdim=True) / math.log(2)

    @property
    def peak(self) -> Tensor:
        """The probability of round 0's best token: (..., 1)."""
        return self.z.softmax(-1).amax(-1, keepdim=True) if self.summary is None else self.summary[..., 1:]


class CandidateSet(NamedTuple):
    mask: Tensor
    threshold: Tensor | None  # the minimum logit, if the rule returned one


@dataclass(frozen=True)
class RegisteredLogitsFunction:
    """A score or a candidate rule."""

    title: str
    function: Callable[..., Tensor]
    is_plugin: bool
    only_where: Callable[..., Any] | None = None
    reads_support: bool = False

    @property
    def description(self) -> str:
        return get_docstring_summary(self.function)

    @cached_property
    def defaults(self) -> dict[str, Any]:
        """The default of each keyword parameter. The parameter `lambda_` takes the hyperparameter `lambda`."""
        return {name: parameter.default for name, parameter in list(get_parameters(self.function).items())[1:]}

    def resolve_arguments(self, config: FusionConfig, params: Mapping[str, Any]) -> dict[str, Any]:
        """Take each keyword from `params`, else from the hyperparameter of that name, else from its default."""
        for key in params.keys() - self.defaults.keys():
            raise make_unknown_name_error(f"parameter of {self.title}", key, self.defaults or ["(it has none)"])
        arguments = {}
        for key, default in self.defaults.items():
            is_required = default is inspect.Parameter.empty
            uses_config = key.rstrip("_") in HYPERPARAMETERS and (key in config.model_fields_set or is_required)
            arguments[key] = params.get(key, getattr(config, key) if uses_config else default)
            if arguments[key] is inspect.Parameter.empty:
                raise CounterviewError(f"{self.title} needs a default for {key}")
        return arguments


SCORES: Registry[RegisteredLogitsFunction] = Registry("score")
CANDIDATE_RULES: Registry[RegisteredLogitsFunction] = Registry("candidate rule")


def register_score[F: Callable[..., Tensor]](
    name: str, *, only_where: Callable[..., Any] | None = None, is_plugin: bool = True
) -> Callable[[F], F]:
    """Return a decorator that registers `function(logits, **parameters)`, which returns a score for every token.

    Args:
        name: What a method's `score` setting calls it.
        only_where: `only_where(logits, **parameters)` may return False, from round 0 alone, to say that the score
            leaves this step's ranking unchanged. The other rounds are then skipped.
        is_plugin: False only for built-in scores, which run on the model's device and on the engine's thread.

    Raises:
        CounterviewError: If `name` is invalid.
    """

    def register(function: F) -> F:
        SCORES.add(name, RegisteredLogitsFunction(f"score {name!r}", function, is_plugin, only_where))
        return function

    return register


def register_candidate_rule[F: Callable[..., Tensor]](
    name: str, *, reads_support: bool = False, is_plugin: bool = True
) -> Callable[[F], F]:
    """Return a decorator that registers `function(logits, **parameters)`, which returns a mask or a minimum logit.

    A rule never sees the contrast rounds, so they can be skipped while it leaves a single candidate.

    Args:
        name: What a method's `candidates` setting calls it.
        reads_support: Whether it gets all support rounds. By default it gets only round 0.
        is_plugin: False only for built-in rules, which run on the model's device and on the engine's thread.

    Raises:
        CounterviewError: If `name` is invalid.
    """

    def register(function: F) -> F:
        title = f"candidate rule {name!r}"
        CANDIDATE_RULES.add(name, RegisteredLogitsFunction(title, function, is_plugin, reads_support=reads_support))
        return function

    return register


class LogitsFusion:
    """A score and a candidate rule with their arguments.

    Outputs are validated only on the host, to avoid a GPU sync.
    """

    def __init__(self, config: FusionConfig, params: Mapping[str, Mapping[str, Any]] | None = None) -> None:
        self.config = config
        self._score, self._rule = SCORES[config.score], CANDIDATE_RULES[config.candidates]
        self._score_arguments = self._score.resolve_arguments(config, (params or {}).get(config.score, {}))
        self._rule_arguments = self._rule.resolve_arguments(config, (params or {}).get(config.candidates, {}))
        self.reads_support = self._rule.reads_support
        self.has_plugin = self._score.is_plugin or self._rule.is_plugin

    @property
    def hyperparameters(self) -> dict[str, Any]:
        """The values that the score and the rule read."""
        return {key.rstrip("_"): value for key, value in (self._score_arguments | self._rule_arguments).items()}

    def select_candidates(self, logits: Logits) -> CandidateSet:
        support = logits.support if self.reads_support else logits.support[:1]
        with wrap_plugin_errors(self._rule.title):
            visible_logits = replace(logits, support=support, contrast=torch.empty(0))
            output = self._rule.function(visible_logits, **self._rule_arguments)
            is_mask = output.dtype == torch.bool
            mask = output.expand_as(logits.z) if is_mask else support.amax(0) >= output
        if logits.allowed is not None:
            mask = mask & logits.allowed
        if mask.is_cpu and not mask.any(-1).all():
            raise PluginError(f"{self._rule.title} left no candidate")
        return CandidateSet(mask, None if is_mask else output)

    def is_contested(self, logits: Logits, mask: Tensor) -> Tensor:
        """Return whether the score could rank the candidates differently from round 0."""
        with wrap_plugin_errors(self._score.title):
            only_where = self._score.only_where
            is_active = True if only_where is None else only_where(logits, **self._score_arguments)
            return (mask.sum() > 1) & torch.as_tensor(is_active).bool().reshape(())

    def compute_scores(self, logits: Logits, mask: Tensor) -> Tensor:
        """Return the fused scores, with -inf outside the candidate set."""
        with wrap_plugin_errors(self._score.title):
            scores = self._score.function(logits, **self._score_arguments)
            if scores.shape != mask.shape:
                raise PluginError(f"{self._score.title} returned shape {tuple(scores.shape)}, not {tuple(mask.shape)}")
            scores = scores.masked_fill(~mask, -math.inf)
        if scores.is_cpu and not scores.amax(-1).isfinite().all():
            raise PluginError(f"{self._score.title} returned NaN or no finite score")
        return scores
