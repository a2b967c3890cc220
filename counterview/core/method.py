"""Method schemas. A method is data: a selector, rounds, a score, a candidate rule, hyperparameters and checks."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import ConfigDict, Field, field_serializer, field_validator, model_validator

from counterview.core.confidence_config import ConfidenceConfig
from counterview.core.errors import CounterviewError
from counterview.core.grounding_config import GroundingConfig
from counterview.core.schema import StrictModel

FORMAT = 2
ORIGINAL, SELECTED, NO_IMAGE = RESERVED = ("original", "selected", "no-image")
PLUGINS = "@plugins"  # in `checks`, `support` or `contrast`: every check or prompt variant that a user has registered
HYPERPARAMETERS = ("alpha", "beta", "delta", "gamma", "tau1", "tau2", "lambda", "gate")


class FusionConfig(StrictModel):
    """Which rounds run beside round 0, and how their logits become one score.

    A round is named by its augmentation, its prompt variant, or both joined by `+`.
    """

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    round0: str = Field(default=ORIGINAL, description="Controls replace the unmodified input with another round")
    support: tuple[str, ...] = ()
    opening: tuple[str, ...] = Field(default=(), description="Support rounds that apply only to the first token")
    contrast: tuple[str, ...] = ()
    score: str = "plain"
    candidates: str = "all"
    alpha: float = Field(default=1.0, ge=0, le=1000)
    beta: float = Field(default=0.1, ge=0, le=1)
    delta: float = Field(default=1.0, ge=0, le=1000)
    gamma: float = Field(default=-0.5, lt=0)
    tau1: float = Field(default=1.0, ge=0.001)
    tau2: float = Field(default=1.0, ge=0.001)
    lambda_: float = Field(default=0.02, ge=0, alias="lambda")
    gate: float = Field(default=0.3, gt=0, le=1)
    fuse_tokens: int = Field(default=0, ge=0, description="Fuse only the answer's first n tokens; 0 fuses all")
    max_resolution: int = Field(
        default=0, ge=0, description="Skip the built-in rounds on a model that sees more pixels; 0 is no limit"
    )
    skip_above: float = Field(
        default=1.0, ge=0, le=1, description="Skip them if the short answer's first token is more probable than this"
    )

    def get_explicit_settings(self) -> dict[str, Any]:
        """Return the fusion settings that were set explicitly."""
        return {key: getattr(self, key) for key in self.model_fields_set & FusionConfig.model_fields.keys()}


class ChoiceConfig(FusionConfig):
    """An option for the selector, and the settings that apply when it is chosen. Unset ones come from the method.

    Its name is an augmentation's, or that of a question type, which then needs `augmentation` and `defeats`.
    """

    name: str = ""
    augmentation: str = ""
    description: str = ""
    defeats: str = ""
    examples: tuple[str, ...] = ()
    checks: tuple[str, ...] | None = None
    replaces: str = Field(
        default="", description="Used instead of that choice if one of its own support rounds applies"
    )


class Method(FusionConfig):
    """A complete decoding method. `load_method` builds one from a preset, a TOML file or a mapping."""

    format: int = FORMAT
    name: str = Field(default="custom", min_length=1)
    description: str = ""
    selector: str | None = None
    fitted_selector: str | None = Field(
        default=None, description="The selector that `choices` were fitted with. Another's choice adds a contrast round"
    )
    selector_options: dict[str, Any] = {}
    pool: tuple[str, ...] | None = Field(default=None, min_length=1)
    checks: tuple[str, ...] = Field(default=(), description="Each runs on every completed sentence")
    grounding: GroundingConfig = GroundingConfig()
    confidence: ConfidenceConfig = ConfidenceConfig()
    params: dict[str, dict[str, Any]] = Field(
        default={}, description="Keyword arguments of augmentations, scores and rules"
    )
    choices: dict[str, ChoiceConfig] = {}
    changed: tuple[str, ...] = Field(
        default=(), exclude=True, description="Keys that the user set, which must have an effect"
    )

    @field_validator("format")
    @classmethod
    def _validate_format(cls, version: int) -> int:
        if version != FORMAT:
            raise ValueError(f"this release reads formats up to {FORMAT}, not {version}; upgrade Counterview")
        return version

    @model_validator(mode="after")
    def _validate_selector(self) -> Self:
        parts = [part for name in self.support + self.opening + self.contrast for part in name.split("+")]
        if self.selector is None and (self.choices or SELECTED in parts):
            raise ValueError(f"choices and the {SELECTED!r} view need a selector")
        return self

    @field_serializer("choices")
    def _serialize_explicit_settings(self, choices: dict[str, ChoiceConfig]) -> dict[str, Any]:
        return {name: choice.model_dump(exclude_unset=True) for name, choice in choices.items()}

    def with_settings(self, settings: Mapping[str, Any]) -> Self:
        """Return a copy with some settings changed.

        Args:
            settings: Values by dotted key, such as `beta`, `params.noise.step` or `choices.horizontal-flip.alpha`. A
                key without a dot also applies to every choice.

        Raises:
            CounterviewError: If a key is unknown or a value is invalid.
        """
        data, changed = self.model_dump(exclude_unset=True), list(self.changed)
        for key, value in sorted(settings.items(), key=lambda item: item[0].count(".")):
            *path, last = key.split(".")
            if path and path[0] not in Method.model_fields:  # `noise.step` is short for `params.noise.step`
                path.insert(0, "params")
            table = data
            for part in path:
                table = table.setdefault(part, {})
                if not isinstance(table, dict):
                    raise CounterviewError(f"{key}: {part} is not a table")
            table[last] = value
            changed.append(".".join([*path, last]))
            if not path and key in {*FUSION_KEYS, "checks"} and isinstance(data.get("choices"), dict):
                data["choices"] = {name: _remove_key(key, choice) for name, choice in data["choices"].items()}
        return self.parse(data | {"changed": changed}, f"method {self.name}")


FUSION_KEYS = {field.alias or name for name, field in FusionConfig.model_fields.items()}


def _remove_key(key: str, choice: Any) -> Any:
    return {name: value for name, value in choice.items() if name != key} if isinstance(choice, dict) else choice
