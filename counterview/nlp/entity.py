"""`Entity`, and the test for whether a noun can denote one."""

from dataclasses import dataclass

from counterview.nlp import lexicons
from counterview.nlp.morphology import get_indefinite_article, singularize


@dataclass(frozen=True)
class Entity:
    """An object that a text refers to. Its properties render prompt and answer text."""

    name: str  # with modifiers: "man in a red shirt"
    head: str  # the head noun: "man"
    is_plural: bool = False
    is_definite: bool = False  # "the dog" refers to one specific dog, "a dog" to any

    @property
    def copula(self) -> str:
        return "are" if self.is_plural else "is"

    @property
    def indefinite_phrase(self) -> str:
        if self.is_plural or self.head in lexicons.MASS_NOUNS:
            return self.name
        return f"{get_indefinite_article(self.name)} {self.name}"

    @property
    def existence_question(self) -> str:
        return f"{self.copula.title()} there {self.indefinite_phrase} in the image?"

    @property
    def statement(self) -> str:
        return f"There {self.copula} {self.indefinite_phrase} in the image."

    @property
    def negative_statement(self) -> str:
        return f"There {self.copula} no {self.name} in the image."


def is_concrete_noun(noun: str) -> bool:
    """Whether a lowercase noun can denote a visible object, not the image, a region, an attribute or a concept."""
    singular = singularize(noun)
    forms = {noun, singular}
    if not noun[0].isalpha() or forms & lexicons.NON_CONCRETE_NOUNS:
        return False
    return bool(forms & lexicons.ABSTRACT_SUFFIX_EXCEPTIONS) or not singular.endswith(lexicons.ABSTRACT_SUFFIXES)
