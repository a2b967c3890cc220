"""Parses the round names of a fusion config, such as "noise+focus"."""

from dataclasses import dataclass, replace

from counterview.augmentations import AUGMENTATIONS
from counterview.core.errors import CounterviewError, make_unknown_name_error
from counterview.core.method import NO_IMAGE, ORIGINAL, PLUGINS, SELECTED, FusionConfig
from counterview.counterfactuals.registry import PROMPT_VARIANTS, Role

_ROLE_PURPOSES = {
    "support": "A correct answer should hold here too, so a token gains from a high score.",
    "contrast": "This tests what the model says without the evidence, so a token loses from a high score.",
}


@dataclass(frozen=True)
class RoundSpec:
    role: Role = "support"
    view: str | None = None  # the augmentation's name; None is the original image
    variant: str | None = None  # the prompt variant's name; None is the original question
    opening: bool = False  # whether the round is fused only at the first generated token

    @property
    def name(self) -> str:
        return "+".join(filter(None, [self.view, self.variant])) or ORIGINAL

    @property
    def is_plugin(self) -> bool:
        """Whether a user registered the view or the variant."""
        return any(
            name in registry and registry[name].is_plugin
            for name, registry in ((self.view or "", AUGMENTATIONS), (self.variant or "", PROMPT_VARIANTS))
        )

    @property
    def purpose(self) -> str:
        """What the round changes, and how it counts."""
        changes = [AUGMENTATIONS[self.view].description] if self.view and self.view != NO_IMAGE else []
        changes += ["Leaves out the image."] if self.view == NO_IMAGE else []
        changes += [PROMPT_VARIANTS[self.variant].description] if self.variant else []
        if self.name == ORIGINAL:
            return "The unmodified image and question."
        return " ".join(filter(None, [*changes, _ROLE_PURPOSES[self.role]]))


def parse_round_specs(config: FusionConfig, selected: str | None = None) -> list[RoundSpec]:
    """Return round 0, the other support rounds, then the contrast rounds. `selected` is the selector's choice."""
    return [
        _parse_round_name(config.round0, "support", selected),
        *(_parse_round_name(name, "support", selected) for name in _expand_plugins(config.support, "support")),
        *(replace(_parse_round_name(name, "support", selected), opening=True) for name in config.opening),
        *(_parse_round_name(name, "contrast", selected) for name in _expand_plugins(config.contrast, "contrast")),
    ]


def _expand_plugins(names: tuple[str, ...], role: Role) -> list[str]:
    """Replace `PLUGINS` with the users' variants of that role. Round 0 already is the original support round."""
    variants = [PROMPT_VARIANTS[name] for name in PROMPT_VARIANTS if PLUGINS in names and name not in names]
    plugin_names = [variant.name for variant in variants if variant.is_plugin and variant.role == role]
    return [name for name in names if name != PLUGINS and (name, role) != (ORIGINAL, "support")] + plugin_names


def _parse_round_name(name: str, role: Role, selected: str | None) -> RoundSpec:
    views, variants = [], []
    for part in map(str.strip, name.split("+")):
        if part in AUGMENTATIONS and part in PROMPT_VARIANTS:
            raise CounterviewError(f"{part!r} names both an augmentation and a prompt variant; rename one")
        if part in PROMPT_VARIANTS:
            variants.append(part)
        elif part in AUGMENTATIONS or part in (SELECTED, NO_IMAGE):
            views.append(selected if part == SELECTED else part)
        elif part != ORIGINAL:
            known_names = [*AUGMENTATIONS, SELECTED, NO_IMAGE, *PROMPT_VARIANTS]
            raise make_unknown_name_error("augmentation or prompt variant", part, known_names)
    if len(views) > 1 or len(variants) > 1:
        raise CounterviewError(f"round {name!r} may combine at most one augmentation and one prompt variant")
    return RoundSpec(role, next(iter(views), None), next(iter(variants), None))
