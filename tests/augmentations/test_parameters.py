"""Validation of keyword parameters whose annotations use names imported only under `TYPE_CHECKING`."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import pytest
import torch
from pydantic import Field

from counterview import CounterviewError, register_augmentation
from counterview.augmentations import AUGMENTATIONS

if sys.version_info < (3, 14):
    pytest.skip("annotations are evaluated eagerly", allow_module_level=True)

if TYPE_CHECKING:
    from numbers import Real

    import numpy as np
    from annotated_types import Gt

type PositiveReal = Annotated[Real, Field(gt=0)]
Nested = float | list["Nested"]


def scale_plain(image, generator, factor: Annotated[Real, Field(gt=0)] = 1):
    return image * factor


def scale_optional(image, generator, factor: Annotated[np.floating, Field(gt=0)] | None = 1):
    return image * factor


def scale_string(image, generator, factor: "Annotated[Real, Field(gt=0)]" = 1):
    return image * factor


def scale_alias(image, generator, factor: PositiveReal = 1):
    return image * factor


def scale_with_other_types(
    image, generator, factor: Annotated[Real, Field(gt=0)] = 1, curve: Callable[[Real], Real] = abs, levels: Nested = 0
):
    return image * curve(factor)


@pytest.mark.parametrize("function", [scale_plain, scale_optional, scale_string, scale_alias, scale_with_other_types])
def test_bound_on_an_undefined_type_is_enforced(function):
    register_augmentation("scale")(function)
    image = torch.ones(3, 2, 2)
    assert torch.equal(AUGMENTATIONS["scale"](image, 0), image)
    assert torch.equal(AUGMENTATIONS["scale"](image, 0, factor=0.5), image / 2)
    with pytest.raises(CounterviewError, match=r"scale: factor: .*greater than 0"):
        AUGMENTATIONS["scale"].validate_params({"factor": -1})
    with pytest.raises(CounterviewError, match=r"scale: .*factor.*text"):
        AUGMENTATIONS["scale"].validate_params({"factor": "text"})


def test_bound_on_undefined_list_items_is_enforced():
    @register_augmentation("weigh")
    def weigh_channels(image, generator, weights: list[Annotated[Real, Field(le=1)]] = ()):
        return image

    assert AUGMENTATIONS["weigh"].validate_params({"weights": [1, 0.5]}) == {"weights": [1, 0.5]}
    with pytest.raises(CounterviewError, match=r"weights\.1: .*less than or equal to 1"):
        AUGMENTATIONS["weigh"].validate_params({"weights": [1, 2]})


def test_undefined_constraint_warns_that_it_is_not_enforced():
    def scale(image, generator, factor: Annotated[float, Gt(0)] = 1):
        return image * factor

    with pytest.warns(UserWarning, match=r"Gt\(0\).*not enforced"):
        register_augmentation("scale")(scale)
