"""One benchmark question."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from counterview.core.seeds import derive_seed

Split = Literal["validation", "test"]


@dataclass(frozen=True, slots=True)
class Item:
    """One benchmark question.

    Args:
        id: Unique within the dataset.
        images: Paths of the question's images.
        question: The prompt, without `suffix`.
        answers: Reference answers, any of which is correct. For `kind="choice"`, option letters.
        kind: Selects the answer extraction.
        suffix: The answer-format instruction, appended to every prompt.
        options: Option texts by letter.
        categories: Each category is also scored separately.
        group: Shared by questions that score together, such as a pair or the rotations of one question.
        extra: Benchmark-specific data. `extra["image_key"]` overrides `image_key`.
        location: The file and row, for error messages.
        is_suffix_from_file: Whether the dataset's question included `suffix`.
        warning: A defect in the row, reported with the scores.
    """

    id: str | int
    images: tuple[Path, ...]
    question: str
    answers: tuple[str, ...] = ()
    kind: Literal["yes-no", "choice", "exact", "open"] = "open"
    suffix: str = ""
    options: Mapping[str, str] = field(default_factory=dict)
    categories: tuple[str, ...] = ()
    group: str = ""
    extra: Mapping[str, Any] = field(default_factory=dict)
    location: str = ""
    is_suffix_from_file: bool = False
    warning: str = ""

    def remove_added_instruction(self) -> "Item":
        """Return a copy whose question is exactly the dataset's."""
        return replace(self, question=self.question + (self.suffix if self.is_suffix_from_file else ""), suffix="")

    @property
    def image_key(self) -> str:
        """The unit of bootstrap resampling and of the validation/test split."""
        return self.extra.get("image_key") or "|".join(image.name for image in self.images)

    @property
    def split(self) -> Split:
        """Assigned by a hash of `image_key`, with half of the images in each split."""
        return "test" if derive_seed("part", self.image_key) % 2 else "validation"
