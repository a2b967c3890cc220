"""Output schemas of a query."""

from typing import Any, Literal

from PIL import Image
from pydantic import (
    AliasChoices,
    BaseModel,
    Field,
    SerializationInfo,
    SerializerFunctionWrapHandler,
    field_serializer,
)

from counterview.core.lazy_image import LazyImage

LAZY_IMAGES_ALIAS = AliasChoices("lazy_images", "pictures")  # checkpoints of release 0.3 store the second name

ClaimKind = Literal["object", "attribute", "count", "relation", "sentence"]


class Selection(BaseModel):
    """A selector's output.

    Attributes:
        augmentation: The chosen augmentation.
        reason: Why it was chosen.
        selector: The selector's name.
        choice: The method's name for the choice. It differs from `augmentation` for a method-defined question type.
        pool: The choices that were offered.
        is_generated: Whether a language model wrote `reason`.
    """

    augmentation: str
    reason: str = ""
    selector: str = ""
    choice: str = ""
    pool: list[str] = []
    is_generated: bool = False


class Round(BaseModel):
    """One (image, prompt) input to the model. The model's own processor reproduces it from `prompt` and `image`."""

    name: str
    role: Literal["support", "contrast", "check"]
    prompt: str
    purpose: str = Field(default="", description="One line on what the round tests")
    parts: tuple[str | None, ...] = Field(default=(), description="Set if text precedes an image; None is an image")
    ran: bool = Field(default=True, description="False if the round was skipped because no token was contested")
    lazy_images: list[LazyImage] = Field(default=[], repr=False, validation_alias=LAZY_IMAGES_ALIAS)
    box: tuple[float, float, float, float] | None = Field(
        default=None, description="Where a check localized the object: normalized left, top, right and bottom"
    )

    @property
    def images(self) -> list[Image.Image]:
        return [image.pixels.copy() for image in self.lazy_images]

    @property
    def image(self) -> Image.Image | list[Image.Image] | None:
        """The round's image: a list if the query has several, and None if the round has none."""
        return self.images[0] if len(self.lazy_images) == 1 else self.images or None


class TokenCandidate(BaseModel):
    """A token in the candidate set. A score is None if the rounds that it needs did not run."""

    token_id: int
    token: str
    logit: float
    support: float | None = None
    contrast: float | None = None
    score: float | None = None


class Step(BaseModel):
    """One decoding step."""

    token_id: int
    token: str
    end: int = Field(default=0, description="The token's end offset in the answer's text")
    candidates: list[TokenCandidate] = Field(description="The best candidates by fused score; empty for a forced token")
    candidate_count: int
    threshold: float | None = Field(description="The minimum logit of a candidate; None if there is no cutoff")
    changed: bool = Field(description="Whether the best fused token differs from round 0's")
    model_logprob: float | None = Field(default=None, description="Under round 0 alone; None for a forced token")
    logprob: float | None = Field(default=None, description="Set with `logprobs`, unless the token was forced")
    top_logprobs: list[tuple[str, float]] = []
    top_token_ids: list[int] = Field(default=[], description="The token id of each entry in `top_logprobs`")


class Check(BaseModel):
    """The result of verifying one claim against the image."""

    text: str = Field(description="The words that make the claim, such as `white`")
    span: tuple[int, int] | None = Field(description="Start and end offsets in the text; None if it is not in the text")
    probability: float = Field(description="The probability that the image supports it")
    passed: bool
    kind: ClaimKind = "object"
    claim: str = Field(default="", description="The whole claim, such as `white dog`, if `text` is only part of it")


class RetractedSpan(BaseModel):
    """Generated text that failed a check and was removed."""

    start: int = Field(description="The offset in the answer's text at which it was removed")
    text: str


class AnswerData(BaseModel):
    """The fields of an `Answer`, which adds HTML rendering."""

    text: str
    before: str | None = Field(default=None, description="With `explain`: the model's answer without the method")
    reasoning: str | None = Field(default=None, description="A thinking model's reasoning")
    token_ids: list[int]
    finish_reason: Literal["stop", "length"]
    explanation: str = Field(default="", description="One sentence on what ran and what it changed")
    kind: str = Field(default="", description="The question's type")
    augmentation: str | None = Field(default=None, description="The selector's choice, if it was applied")
    confidence: float | None = Field(default=None, description="The probability that the answer is correct")
    parsed: Any = Field(default=None, description="With `response_format`: its pydantic model, or the plain JSON value")
    field_confidence: dict[str, float] = Field(
        default={}, description="The probability that each leaf of `parsed` is correct, by dotted path"
    )
    short_answer: str | None = Field(
        default=None, description="The model's reply when asked for one word, if the confidence rests on it"
    )
    is_exact: bool = Field(
        default=True, description="False if a server did not return a candidate's logit, so that fusion used a bound"
    )
    checks: list[Check] = []
    struck: list[RetractedSpan] = []
    selection: Selection | None
    rounds: list[Round]
    steps: list[Step] = Field(repr=False)
    question: str
    method: str
    prompt_tokens: int
    settings: dict[str, Any] = Field(repr=False, description="The fusion and sampling settings that applied")

    @field_serializer("rounds", mode="wrap")
    def _exclude_pixels_from_json(
        self, rounds: list[Round], serialize: SerializerFunctionWrapHandler, info: SerializationInfo
    ) -> Any:
        if info.mode_is_json():
            return [round_.model_dump(exclude={"lazy_images"}) for round_ in rounds]
        return serialize(rounds)

    @property
    def is_changed(self) -> bool:
        """Whether the method overrode the model at any token."""
        return bool(self.struck) or any(step.changed for step in self.steps)

    def get_findings(self) -> dict[str, Any]:
        """Return the explanation, confidence and checks as JSON-compatible data."""
        names = {"explanation", "kind", "augmentation", "confidence", "is_exact", "checks"}
        return self.model_dump(mode="json", include=names | ({"field_confidence"} if self.field_confidence else set()))

    def __str__(self) -> str:
        return self.text
