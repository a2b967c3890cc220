"""The choices that a method offers its selector, and the fusion settings of each."""

from counterview.augmentations import AUGMENTATIONS, Augmentation
from counterview.core.errors import CounterviewError
from counterview.core.method import ChoiceConfig, FusionConfig, Method


def get_choice_pool(method: Method) -> tuple[ChoiceConfig, ...]:
    """Return `method.pool`.

    By default, that is every augmentation with `defeats` or `examples`, and the method's question types.
    """
    selectable = (name for name in AUGMENTATIONS if AUGMENTATIONS[name].defeats or AUGMENTATIONS[name].examples)
    declared = (name for name, choice in method.choices.items() if not choice.replaces)
    names = method.pool or dict.fromkeys([*selectable, *declared])
    return tuple(_describe_choice(name, method.choices.get(name, ChoiceConfig())) for name in names)


def resolve_fusion_config(method: Method, choice: str | None) -> FusionConfig:
    """Override the method's settings with the augmentation's `recipe`, and those with the choice's own.

    A method without `choices` ignores recipes, so a plug-in never changes the papers' methods.
    """
    layers: list[FusionConfig | None] = [method]
    if choice and method.choices:
        choice_config = method.choices.get(choice, ChoiceConfig())
        name = choice_config.replaces or choice
        layers += [AUGMENTATIONS[name].recipe if name in AUGMENTATIONS else None, choice_config]
    settings = {key: value for layer in layers if layer for key, value in layer.get_explicit_settings().items()}
    return FusionConfig.model_construct(**settings)


def resolve_all_fusion_configs(method: Method) -> dict[str | None, FusionConfig]:
    """Return the settings of every choice that a query can get."""
    if method.selector is None:
        return {None: resolve_fusion_config(method, None)}
    names = [choice.name for choice in get_choice_pool(method)]
    names += [name for name, choice in method.choices.items() if choice.replaces in names]
    return {name: resolve_fusion_config(method, name) for name in names}


def _describe_choice(name: str, choice: ChoiceConfig) -> ChoiceConfig:
    """Return the fields that a selector sees."""
    augmentation = AUGMENTATIONS[choice.augmentation or name]
    if name != augmentation.name and not choice.defeats:
        raise CounterviewError(f"choice {name!r} is a new question type, so it needs `defeats`")
    return ChoiceConfig(
        name=name,
        augmentation=augmentation.name,
        description=choice.description or augmentation.description,
        defeats=choice.defeats or augmentation.defeats or _describe_topic(augmentation),
        examples=choice.examples or (augmentation.examples if name == augmentation.name else ()),
    )


def _describe_topic(augmentation: Augmentation) -> str:
    return f"what {augmentation.name} changes" if augmentation.examples else "anything in the image"
