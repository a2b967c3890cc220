"""Serializable arguments that build a `Pipeline`, for a run to record and a Ray worker to receive."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from counterview.core import DEFAULT_METHOD, DEFAULT_MODEL
from counterview.core.errors import CounterviewError
from counterview.core.method import Method
from counterview.core.plugins import load_plugin_file
from counterview.core.presets import load_method
from counterview.core.progress import show_status
from counterview.core.remote_model import RemoteModel, reject_url_as_model

if TYPE_CHECKING:
    from counterview.pipeline import Pipeline


@dataclass(frozen=True)
class PipelineConfig:
    """The command line's options. Only `create_pipeline` loads a model, so invalid options fail before that."""

    model: str = DEFAULT_MODEL
    method: str = DEFAULT_METHOD  # comma-separated presets or method files
    selector: str | None = None
    oracle: str | None = None
    base_url: str | None = None
    method_overrides: dict[str, Any] = field(default_factory=dict)
    processor_kwargs: dict[str, Any] = field(default_factory=dict)
    model_kwargs: dict[str, Any] = field(default_factory=dict)
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    plugins: tuple[str, ...] = ()
    device: str | None = None
    dtype: str | None = None
    compile: bool = False
    model_url: str | None = field(default=None, repr=False)
    model_api_key: str | None = field(default=None, repr=False)
    model_concurrency: int | None = None
    model_timeout: float | None = None
    allow_unused_overrides: bool = False  # for a run of an earlier release, whose methods may have read other keys

    def __post_init__(self) -> None:
        if self.selector and self.oracle:
            raise CounterviewError("--selector and --oracle are mutually exclusive")
        reject_url_as_model(self.model)
        if self.remote_model is None and (self.model_concurrency or self.model_timeout):
            raise CounterviewError("--model-concurrency and --model-timeout require --model-url")

    @property
    def remote_model(self) -> RemoteModel | None:
        if self.model_url is None:
            return None
        limits: dict[str, Any] = {"max_concurrency": self.model_concurrency, "timeout": self.model_timeout}
        limits = {key: value for key, value in limits.items() if value is not None}
        return RemoteModel(self.model, self.model_url, self.model_api_key, **limits)

    @cached_property
    def methods(self) -> list[Method]:
        """The methods with `changed` cleared, since an override need affect only one of them."""
        return [method.model_copy(update={"changed": ()}) for method in self._overridden_methods]

    @cached_property
    def _overridden_methods(self) -> list[Method]:
        sources = [self.method] if Path(self.method).is_file() else map(str.strip, self.method.split(","))
        methods = [load_method(source).with_settings(self.method_overrides) for source in dict.fromkeys(sources)]
        if len({method.name for method in methods}) < len(methods):
            raise CounterviewError("two of the methods have the same name; set `name` in their files")
        return methods

    @property
    def llm_client_kwargs(self) -> dict[str, str]:
        return {"base_url": self.base_url} if self.base_url else {}

    def get_single_method(self) -> Method:
        if len(self.methods) > 1:
            raise CounterviewError(f"this command takes one method, but --method names {len(self.methods)}")
        return self.methods[0]

    def load_plugins(self) -> None:
        for plugin in self.plugins:
            load_plugin_file(plugin)

    def validate_methods(self) -> None:
        from counterview.agents import SelectorManager, validate_methods

        methods = self.methods if self.allow_unused_overrides else self._overridden_methods
        validate_methods(*methods, selectors=None if self.oracle else SelectorManager(self.selector))

    def create_pipeline(self) -> "Pipeline":
        with show_status(f"{'Connecting to' if self.model_url else 'Loading'} {self.model}"):
            from counterview.agents import OracleSelector
            from counterview.pipeline import Pipeline

            self.validate_methods()
            return Pipeline(
                self.remote_model or self.model,
                next((method for method in self.methods if method.selector), self.methods[0]),
                OracleSelector(self.oracle, **self.llm_client_kwargs) if self.oracle else self.selector,
                device=self.device,
                dtype=self.dtype,
                processor_kwargs=self.processor_kwargs,
                model_kwargs=self.model_kwargs,
                chat_template_kwargs=self.chat_template_kwargs,
                compile=self.compile,
            )
