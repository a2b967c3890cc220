"""Builds the pydantic model that validates an augmentation's keyword parameters, from its signature.

An annotation may use types that are imported only under `TYPE_CHECKING`. Those become `Any`, and keep their bounds.
"""

import inspect
import sys
import warnings
from collections.abc import Callable
from functools import partial
from types import UnionType
from typing import Annotated, Any, ForwardRef, Literal, TypeAliasType, Union, get_args, get_origin

from pydantic import ConfigDict, Field, create_model

from counterview.core.registry import get_parameters
from counterview.core.schema import StrictModel


class _AugmentationParams(StrictModel):
    model_config = ConfigDict(arbitrary_types_allowed=True)


class _PlaceholderMeta(type):
    def __getattr__(cls, name: str) -> type:
        if name.startswith("_"):
            raise AttributeError(name)
        return cls

    def __getitem__(cls, arguments: object) -> type:
        return cls


class _Placeholder(metaclass=_PlaceholderMeta):
    """The value of an undefined name, and of its attributes and subscripts: `np.floating`, `NDArray[float]`."""


def build_params_model(function: Callable[..., Any]) -> type[StrictModel]:
    """Return a model with a field for each parameter, after the image and the generator, that has a default."""
    owner = inspect.unwrap(function.func if isinstance(function, partial) else function)
    fields: dict[str, Any] = {
        name: (_resolve_annotation(parameter.annotation, owner), parameter.default)
        for name, parameter in list(get_parameters(function).items())[2:]
        if parameter.default is not parameter.empty
    }
    return create_model("Parameters", __base__=_AugmentationParams, **fields)


def _resolve_annotation(annotation: Any, owner: object, ancestors: tuple[Any, ...] = ()) -> Any:
    """`ancestors` are the enclosing annotations, which a recursive type repeats."""
    if annotation in (inspect.Parameter.empty, _Placeholder, *ancestors):
        return Any
    resolve = partial(_resolve_annotation, owner=owner, ancestors=(*ancestors, annotation))
    if isinstance(annotation, str | ForwardRef):
        return resolve(_evaluate_reference(annotation, owner))
    if isinstance(annotation, list):  # the parameters of a Callable
        return [resolve(item) for item in annotation]
    if sys.version_info >= (3, 14) and isinstance(annotation, TypeAliasType):
        from annotationlib import Format, call_evaluate_function

        return resolve(call_evaluate_function(annotation.evaluate_value, Format.FORWARDREF), owner=annotation)
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        base, *metadata = arguments
        metadata = [_evaluate_reference(item, owner) if isinstance(item, ForwardRef) else item for item in metadata]
        return Annotated[resolve(base), *metadata]
    resolved = arguments if origin is Literal else tuple(map(resolve, arguments))
    return annotation if resolved == arguments else (Union if origin is UnionType else origin)[resolved]


def _evaluate_reference(reference: str | ForwardRef, owner: object) -> Any:
    if sys.version_info < (3, 14):
        return Any
    namespace = getattr(owner, "__globals__", None) or getattr(inspect.getmodule(owner), "__dict__", {})
    substitutes: dict[str, Any] = {}
    while True:
        try:
            forward_reference = ForwardRef(reference) if isinstance(reference, str) else reference
            return forward_reference.evaluate(globals=namespace, locals=substitutes)
        except Exception as error:
            name = error.name if isinstance(error, NameError) else None
            if name is None or name in substitutes:
                warnings.warn(f"the annotation {reference!r} is not enforced: {error}", stacklevel=2)
                return Any
            substitutes[name] = {"Annotated": Annotated, "Field": Field}.get(name, _Placeholder)
