"""The pydantic base class for user-supplied settings."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from counterview.core.errors import CounterviewError


class StrictModel(BaseModel):
    """An immutable model that rejects unknown fields, so that a misspelled setting is never ignored."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def parse(cls, data: Any, where: str = "") -> Self:
        """Validate `data`, and raise the first error as a one-line `CounterviewError` with the given prefix."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            details = error.errors()[0]
            field_path = ".".join(map(str, details["loc"]))
            message = details["msg"].removeprefix("Value error, ")
            if details["type"] == "extra_forbidden":
                field_names = ", ".join(field.alias or name for name, field in cls.model_fields.items())
                message = "unknown setting" + (f"; choose from: {field_names}" if len(details["loc"]) == 1 else "")
            elif field_path and details["type"] not in ("missing", "value_error"):
                message += f", not {details['input']!r:.60}"
            raise CounterviewError(": ".join(filter(None, [where, field_path, message]))) from None
