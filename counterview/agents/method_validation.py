"""Rejects a method's invalid settings before any model is loaded."""

from counterview.agents.checks.registry import resolve_checks
from counterview.agents.selectors.manager import SelectorManager
from counterview.agents.selectors.pool import get_choice_pool, resolve_all_fusion_configs
from counterview.augmentations import AUGMENTATIONS
from counterview.core.errors import CounterviewError, make_unknown_name_error
from counterview.core.method import HYPERPARAMETERS, Method
from counterview.counterfactuals.rounds import parse_round_specs
from counterview.decoders import CANDIDATE_RULES, SCORES, LogitsFusion


def validate_methods(*methods: Method, selectors: SelectorManager | None = None) -> None:
    """Raise for an unknown name, and for a hyperparameter or score that was set but that none of the methods reads."""
    effective_keys = [_list_effective_keys(method) for method in methods]
    for method, own_keys in zip(methods, effective_keys):
        resolve_checks([*method.checks, *(name for choice in method.choices.values() for name in choice.checks or ())])
        if selectors:
            selectors.resolve(method)
        for key in filter(_must_be_effective, method.changed):
            table = key.rpartition(".")[0] if key.startswith("params.") else key
            if not any(table in keys for other, keys in zip(methods, effective_keys) if key in other.changed):
                names = ", ".join(sorted(own_keys & set(HYPERPARAMETERS))) or "none"
                raise CounterviewError(f"method {method.name} doesn't read {key}; its hyperparameters are: {names}")


def _list_effective_keys(method: Method) -> set[str]:
    """Return the hyperparameters and the tables of `params` that can affect an answer."""
    for name, params in method.params.items():
        if name in AUGMENTATIONS:
            AUGMENTATIONS[name].validate_params(params)
        elif name not in SCORES and name not in CANDIDATE_RULES:
            known_names = [*AUGMENTATIONS, *SCORES, *CANDIDATE_RULES]
            raise make_unknown_name_error("augmentation, score or candidate rule", name, known_names)
    augmentations = {choice.name: choice.augmentation for choice in get_choice_pool(method)} if method.selector else {}
    keys = {f"params.{name}" for name in augmentations.values() if method.selector == "vacode"}
    for choice, config in resolve_all_fusion_configs(method).items():
        views = [spec.view for spec in parse_round_specs(config, augmentations.get(choice or ""))]
        if views[1:] or config.score == "plain" or SCORES[config.score].is_plugin:
            keys |= {"score", f"choices.{choice}.score"}
        else:  # a built-in score has no effect with a single round
            config = config.model_copy(update={"score": "plain"})
        keys |= {f"params.{name}" for name in (*views, config.score, config.candidates)}
        for name in LogitsFusion(config, method.params).hyperparameters:
            keys |= {name, f"choices.{choice}.{name}"}
    return keys


def _must_be_effective(key: str) -> bool:
    is_fusion_key = key.split(".")[-1] in (*HYPERPARAMETERS, "score") and not key.startswith("selector_options.")
    return is_fusion_key or key.startswith("params.")
