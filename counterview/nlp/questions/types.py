"""The parser's output types."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from counterview.nlp.entity import Entity

QuestionType = Literal["presence", "position", "count", "description", "question", "other"]
OPPOSITE_DIRECTIONS = {"left": "right", "right": "left", "upper": "lower", "lower": "upper"}


@dataclass(frozen=True)
class AnswerOption:
    """One allowed answer, rendered as a word or option letter (`short_form`) and as a sentence."""

    short_form: str
    sentence: str


@dataclass(frozen=True)
class ParsedQuestion:
    """The result of `parse_question`.

    Attributes:
        kind: "question" is any question about the image that has no more specific type. "other" means not parsed.
        subject: The subject of a presence, position or count question.
        reference: The reference object of a position question. None means that positions are relative to the image.
        claimed_direction: The direction in which a yes/no position question claims the subject to be.
        answer_options: The answer for each label that the question allows. Presence labels are "present" and "absent".
            Position labels are "left", "right", "upper", "lower", "on" (the reference object), and "absent" if
            absence implies the answer no.
        is_open_ended: Whether a correct answer may name no direction, as for "Where is the cup?".
        is_comparative: Whether the answer is an entity, as for "Which is further left, the cup or the plate?".
        presuppositions: The entities whose presence the question presupposes.
        may_be_general_knowledge: Whether those entities may be named without being in the image, as "the Nile" is.
        requests_short_answer: Whether the prompt requests a single word or an option letter.
        refers_to_specific_images: Whether the question refers to specific images among several. If so, `kind` is
            "other".
        span: The character span of the parsed sentence.
        is_statement: Whether that sentence is a statement, which another sentence asks to verify.
    """

    kind: QuestionType = "other"
    subject: Entity | None = None
    reference: Entity | None = None
    claimed_direction: str | None = None
    answer_options: Mapping[str, AnswerOption] = field(default_factory=dict)
    is_open_ended: bool = False
    is_comparative: bool = False
    presuppositions: tuple[Entity, ...] = ()
    may_be_general_knowledge: bool = False
    requests_short_answer: bool = False
    refers_to_specific_images: bool = False
    span: tuple[int, int] = (0, 0)
    is_statement: bool = False

    @property
    def expects_free_text(self) -> bool:
        """Whether the answer will be free text about the image's content."""
        return self.kind in ("description", "question")

    def render_answer(self, label: str) -> str:
        """Return the answer for `label` in the requested format."""
        return (
            self.answer_options[label].short_form if self.requests_short_answer else self.answer_options[label].sentence
        )
