"""Pure functions from a method and a selection to the rounds that will be fused and the checks that will run."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from counterview.agents.selectors.pool import resolve_fusion_config
from counterview.core.answer import Selection
from counterview.core.method import NO_IMAGE, SELECTED, FusionConfig, Method
from counterview.counterfactuals.rounds import RoundSpec, parse_round_specs


@dataclass(frozen=True)
class RoundPlan:
    """A choice's fusion settings, its rounds with round 0 first, and its checks.

    Attributes:
        user_view: The view that a user's selector chose, if the method was fitted with another selector.
    """

    choice: str | None = None
    config: FusionConfig = field(default_factory=FusionConfig)
    specs: tuple[RoundSpec, ...] = (RoundSpec(),)
    checks: tuple[str, ...] = ()
    user_view: str | None = None

    @property
    def view_names(self) -> list[str]:
        return list(dict.fromkeys(spec.view for spec in self.specs if spec.view and spec.view != NO_IMAGE))

    @property
    def variant_names(self) -> list[str]:
        return list(dict.fromkeys(spec.variant for spec in self.specs if spec.variant))

    def drop_all_rounds(self) -> "RoundPlan":
        return RoundPlan(self.choice, checks=self.checks)

    def drop_builtin_rounds(self) -> "RoundPlan":
        """Keep the rounds that a user registered or selected."""
        kept = [spec for spec in self.specs[1:] if spec.is_plugin or (spec.view and spec.view == self.user_view)]
        return replace(self, specs=(self.specs[0], *kept)) if kept else self.drop_all_rounds()


def list_round_plans(method: Method, selection: Selection | None, resolution: int) -> list[RoundPlan]:
    """Return the plans of the choices that can replace the selected one, and last its own.

    Args:
        selection: None if the method has no selector, or if it was skipped. Nothing is fused in the second case.
        resolution: How many pixels the model sees.
    """
    if selection is None:
        return [RoundPlan(checks=method.checks) if method.selector else plan_choice(method, None, None, resolution)]
    selected = selection.choice or selection.augmentation
    replacements = [name for name, choice in method.choices.items() if choice.replaces == selected]
    return [plan_choice(method, name, selection, resolution) for name in (*replacements, selected)]


def plan_choice(method: Method, choice: str | None, selection: Selection | None, resolution: int) -> RoundPlan:
    config, user_view = resolve_fusion_config(method, choice), None
    augmentation = selection.augmentation if selection else None
    if selection and method.fitted_selector not in (None, selection.selector):
        user_view = augmentation
        if all(spec.view != user_view for spec in parse_round_specs(config, augmentation)):
            config = config.model_copy(update={"contrast": (*config.contrast, SELECTED)})
    own_checks = method.choices[choice].checks if choice in method.choices else None
    checks = method.checks if own_checks is None else own_checks
    plan = RoundPlan(choice, config, tuple(parse_round_specs(config, augmentation)), checks, user_view)
    return plan.drop_builtin_rounds() if 0 < config.max_resolution < resolution else plan  # crops would add no detail


def finalize_round_plan(plans: list[RoundPlan], prompts: Mapping[str, object]) -> RoundPlan:
    """Take the first replacement with a support round that applies, or else the last plan. Drop inapplicable rounds.

    Args:
        prompts: Each variant's text, or None if the variant does not apply to the question.
    """

    def applies(spec: RoundSpec) -> bool:
        return spec.variant is None or prompts[spec.variant] is not None

    def has_applicable_support(plan: RoundPlan) -> bool:
        support = [spec for spec in plan.specs[1:] if spec.role == "support"]
        return any(map(applies, [spec for spec in support if not spec.opening] or support))

    plan = next(filter(has_applicable_support, plans[:-1]), plans[-1])
    first, *others = plan.specs
    return replace(plan, specs=(first if applies(first) else replace(first, variant=None), *filter(applies, others)))
