"""Creates the backend for what a user passes as `Pipeline`'s model."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from counterview.core.errors import CounterviewError
from counterview.core.remote_model import RemoteModel, reject_url_as_model
from counterview.engine.backend import Backend


@dataclass(frozen=True)
class ModelOptions:
    """The arguments of `Pipeline` that concern its model."""

    processor: Any = None
    device: Any = None
    dtype: Any = None
    processor_kwargs: Mapping[str, Any] = field(default_factory=dict)
    model_kwargs: Mapping[str, Any] = field(default_factory=dict)
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    cache_bytes: int | None = None
    compile: bool = False

    def reject_loading_options(self) -> None:
        if self.device or self.dtype or self.processor_kwargs or self.model_kwargs:
            raise CounterviewError("a loaded model is used as it is: set device, dtype and options when you load it")

    def reject_local_options(self) -> None:
        if names := [name for name, value in vars(self).items() if value and name != "chat_template_kwargs"]:
            raise CounterviewError(f"{', '.join(names)} cannot be set for a served model; configure its server instead")


def create_backend(model: Any, options: ModelOptions, revision: str | None = None) -> Backend:
    """`model` is a Hub name, a directory, a transformers model or a `RemoteModel`."""
    if isinstance(model, RemoteModel):
        from counterview.engine.remote.backend import RemoteBackend

        options.reject_local_options()
        return RemoteBackend(model, options.chat_template_kwargs)
    reject_url_as_model(model)

    from counterview.engine.local_backend import LocalBackend
    from counterview.models.loader import checkpoint
    from counterview.models.vlm import VisionLanguageModel

    processor = options.processor
    if isinstance(model, str | os.PathLike):
        name = os.fspath(model)
        arguments = options.device, options.dtype, options.model_kwargs, options.processor_kwargs
        model, loaded_processor = checkpoint.load_checkpoint(name, *arguments)
        processor, revision = processor or loaded_processor, checkpoint.get_cached_revision(name, options.model_kwargs)
    else:
        options.reject_loading_options()
    if processor is None:
        raise CounterviewError("a loaded model needs its processor: Pipeline(model, processor=processor)")
    vlm = VisionLanguageModel(model, processor, options.cache_bytes, options.compile, options.chat_template_kwargs)
    return LocalBackend(vlm, revision)


def reconfigure_backend(backend: Any, current: ModelOptions, changes: ModelOptions) -> tuple[Backend, ModelOptions]:
    """Return a backend on the same weights, with caches of its own, and the options that it was made with."""
    if isinstance(backend.model, RemoteModel):
        options = replace(
            changes, chat_template_kwargs={**current.chat_template_kwargs, **changes.chat_template_kwargs}
        )
        return create_backend(backend.model, options), options
    changes.reject_loading_options()
    options = replace(
        changes,
        processor=changes.processor or backend.model.prompt_encoder.processor,
        chat_template_kwargs={**current.chat_template_kwargs, **changes.chat_template_kwargs},
        cache_bytes=current.cache_bytes if changes.cache_bytes is None else changes.cache_bytes,
        compile=changes.compile or current.compile,
    )
    return create_backend(backend.model.adapter.model, options, backend.revision), options
