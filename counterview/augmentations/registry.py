"""The augmentation registry, and validation of an augmentation's output."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal

import torch
from torch import Generator, Tensor

from counterview.augmentations.parameters import build_params_model
from counterview.augmentations.rng_isolation import isolate_default_generators
from counterview.core.errors import CounterviewError, PluginError, wrap_plugin_errors
from counterview.core.method import RESERVED, FusionConfig
from counterview.core.registry import Registry, get_docstring_summary
from counterview.core.schema import StrictModel

RANGE_TOLERANCE = 1e-3  # filters overshoot [0, 1] slightly, by less than one 8-bit level


@dataclass(frozen=True, eq=False)  # hashed by identity, so a name that is registered again gets new cache keys
class Augmentation:
    """A registered augmentation. `register_augmentation` documents the fields."""

    name: str
    function: Callable[..., Tensor]
    description: str
    defeats: str | None
    examples: tuple[str, ...]
    full_size: bool
    aimed: bool | Literal["question"]
    recipe: FusionConfig | None
    parameters: type[StrictModel]
    is_plugin: bool

    def validate_params(self, params: Mapping[str, Any]) -> dict[str, Any]:
        """Validate a method's `params`, and return the function's keyword arguments."""
        try:
            return dict(self.parameters.parse(params, f"augmentation {self.name}"))
        except TypeError as error:  # a bound on an untyped parameter cannot be compared with the value
            raise CounterviewError(f"augmentation {self.name}: invalid params {dict(params)}: {error}") from None

    def bind_heatmap(self, heatmap: Tensor | None) -> "Augmentation":
        """Return this augmentation with its heatmap argument, if it has one, bound. None binds a heatmap of ones."""
        if not self.aimed:
            return self
        cells = torch.ones(1, 1) if heatmap is None else heatmap

        def apply_with_heatmap(image: Tensor, generator: Generator, **params: Any) -> Tensor:
            resized = torch.nn.functional.interpolate(cells[None, None], image.shape[1:], mode="bilinear")[0, 0]
            return self.function(image, generator, (resized / resized.max()).to(image), **params)

        return replace(self, function=apply_with_heatmap, aimed=False)

    def __call__(self, image: Tensor, seed: int, **params: Any) -> Tensor:
        """Return the view of `image`, which is (3, H, W) in [0, 1] and is not modified. No lock is held meanwhile."""
        if self.aimed:
            return self.bind_heatmap(None)(image, seed, **params)
        generator = Generator(image.device).manual_seed(seed)
        with (
            wrap_plugin_errors(f"augmentation {self.name!r}"),
            torch.no_grad(),
            isolate_default_generators(seed, image.device) if self.is_plugin else nullcontext(),
        ):
            view = self.function(image.clone(), generator, **self.validate_params(params))
        self._validate_view(view, image)
        return view.to(image).clamp(0, 1)

    def _validate_view(self, view: object, image: Tensor) -> None:
        prefix = f"augmentation {self.name!r} returned"
        if not isinstance(view, Tensor) or not view.is_floating_point():
            raise PluginError(f"{prefix} {getattr(view, 'dtype', type(view).__name__)}, not a float tensor")
        is_valid_crop = self.full_size and view.ndim == 3 and len(view) == 3 and view.numel() > 0
        if view.shape != image.shape and not is_valid_crop:
            raise PluginError(f"{prefix} shape {tuple(view.shape)}, not {tuple(image.shape)}")
        minimum, maximum = view.aminmax()
        if minimum.isnan():
            raise PluginError(f"{prefix} NaN")
        if minimum < -RANGE_TOLERANCE or maximum > 1 + RANGE_TOLERANCE:
            raise PluginError(f"{prefix} values from {minimum:.3g} to {maximum:.3g}, outside the range 0 to 1")


AUGMENTATIONS: Registry[Augmentation] = Registry("augmentation", RESERVED)


def register_augmentation[F: Callable[..., Tensor]](
    name: str,
    *,
    description: str | None = None,
    defeats: str | None = None,
    examples: Sequence[str] = (),
    full_size: bool = False,
    aimed: bool | Literal["question"] = False,
    recipe: Mapping[str, Any] | None = None,
    is_plugin: bool = True,
) -> Callable[[F], F]:
    """Return a decorator that registers `function(image, generator, **params)`, or a Kornia module, as an augmentation.

    `image` is the function's own copy: a float tensor of shape (3, H, W) in [0, 1], on the model's device and at the
    model's input resolution. The function returns a tensor of the same shape and range. If it raises or returns
    anything else, the query fails with a `CounterviewError` that names the augmentation. A method's `params` set its
    keyword parameters, and are validated against their annotations, including `Annotated[float, Field(gt=0)]`.

    Draw random numbers from `generator`, or from torch's default generator without reseeding it: both follow the
    query's seed. A function may be called from several threads at once. A module is copied for each call, and a Kornia
    module is applied with probability 1.

    Args:
        name: The name that methods use for it: letters, digits, `-` and `_`. An existing entry is replaced.
        description: What it does, for selector prompts and `counterview list`. Defaults to the first line of the
            function's docstring.
        defeats: The topic of the questions that it makes unanswerable.
        examples: Such questions. Small models select by these more than by `defeats`. Either argument adds the
            augmentation to selectors' pools.
        full_size: Whether the function takes the image at its original resolution and may return any size.
        aimed: Whether the function takes a third argument: the queried object's heatmap, (H, W) with a maximum of 1.
            With "question", the heatmap is the attention of the whole question, in any language.
        recipe: The rounds and hyperparameters to use when a method with per-choice settings, like `fused`, selects it.
        is_plugin: False marks Counterview's built-in augmentations, which are neither isolated nor omitted from
            baselines. Leave it True.

    Returns:
        A decorator that registers the function or module and returns it unchanged.

    Raises:
        CounterviewError: If `name` is invalid or reserved, or `recipe` is invalid.
    """
    if not isinstance(name, str):
        raise CounterviewError('register_augmentation requires a name: @register_augmentation("name")')

    def register(target: F) -> F:
        function = _wrap_module(target) if isinstance(target, torch.nn.Module) else target
        augmentation = Augmentation(
            name=name,
            function=function,
            description=get_docstring_summary(function) if description is None else description,
            defeats=defeats,
            examples=(examples,) if isinstance(examples, str) else tuple(examples),
            full_size=full_size,
            aimed=aimed,
            recipe=None if recipe is None else FusionConfig.parse(recipe, f"the recipe of {name}"),
            parameters=build_params_model(function),
            is_plugin=is_plugin,
        )
        AUGMENTATIONS.add(name, augmentation)
        return target

    return register


def _wrap_module(module: torch.nn.Module) -> Callable[..., Tensor]:
    snapshot: Any = copy.deepcopy(module)
    for submodule in snapshot.modules():
        if hasattr(submodule, "p_batch"):
            submodule.p = submodule.p_batch = 1.0  # Kornia's default of 0.5 would leave half of the views unchanged

    @cache
    def get_prototype(device: torch.device) -> torch.nn.Module:
        return copy.deepcopy(snapshot).to(device)

    def apply_module(image: Tensor, generator: Generator) -> Tensor:
        # A Kornia module stores each call's sampled parameters on itself, so each call gets a copy. Weights are shared.
        prototype = get_prototype(image.device)
        instance = copy.deepcopy(prototype, memo={id(weight): weight for weight in prototype.parameters()})
        return instance(image[None]).squeeze(0)

    apply_module.__doc__ = f"Applies {type(module).__name__}."
    return apply_module
