"""What is measured of one model at one tiling. Field aliases are the JSON keys of format 1."""

from typing import Literal, Self

from pydantic import ConfigDict, Field, model_validator

from counterview.core.schema import StrictModel

FORMAT = 1


class CalibrationAccuracy(StrictModel):
    """Accuracy on the synthetic images, of the model's own answers and of the check's."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    baseline: float = Field(default=0.5, ge=0, le=1, alias="own")
    checked: float = Field(default=0.5, ge=0, le=1)

    @property
    def gain(self) -> float:
        return self.checked - self.baseline


class ModelCalibration(StrictModel):
    """The default describes a model whose probes carry no information.

    Attributes:
        model: The checkpoint's name, for a person who reads the file.
        absent_margin: The presence probe's median margin for an absent object.
        present_margin: Its median margin for a large object.
        visibility_margins: The same two medians for the visibility probe.
        head_weights: A weight per attention head and probe token, on log-attention. The sum covers the object's extent.
        localization_heads: Indices into `head_weights` of the heads that point at the object best on their own.
    """

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    format: Literal[1] = 1
    model: str = ""
    absent_margin: float = Field(default=0.0, alias="absent")
    present_margin: float = Field(default=0.0, alias="plain")
    visibility_margins: tuple[float, float] = Field(default=(0.0, 0.0), alias="clear")
    head_weights: tuple[float, ...] = Field(default=(), alias="extent")
    localization_heads: tuple[int, ...] = Field(default=(), alias="pointers")
    presence: CalibrationAccuracy = CalibrationAccuracy()
    position: CalibrationAccuracy = CalibrationAccuracy()

    @model_validator(mode="after")
    def _validate_heads(self) -> Self:
        are_in_range = all(0 <= index < len(self.head_weights) for index in self.localization_heads)
        if bool(self.head_weights) != bool(self.localization_heads) or not are_in_range:
            raise ValueError("localization_heads must be indices into head_weights")
        return self
