"""The input of the recursive-descent grammars. A grammar accepts a sentence only if it consumes every token."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice, takewhile
from typing import Self

from counterview.nlp import lexicons
from counterview.nlp.entity import Entity, is_concrete_noun
from counterview.nlp.morphology import get_lemmas, load_tag_lexicon
from counterview.nlp.pos_tagger import MAX_PHRASE_TOKENS, TaggedToken

FILLER_TAG = "FILLER"  # replaces the tag of discourse fillers, such as "in the photo", which the grammars skip


@dataclass
class TokenStream:
    text: str  # the whole prompt, which the tokens' offsets index
    tokens: Sequence[TaggedToken]
    antecedent: Entity | None = None  # the entity that a pronoun refers to
    index: int = 0

    @property
    def remaining(self) -> list[TaggedToken]:
        """The unconsumed tokens, without fillers."""
        return [token for token in self.tokens[self.index :] if token.tag != FILLER_TAG]

    @property
    def remaining_words(self) -> list[str]:
        return [token.text for token in self.remaining]

    @property
    def is_exhausted(self) -> bool:
        return not self.remaining

    def copy(self) -> Self:
        """Return a stream at the same index, for lookahead."""
        return replace(self)

    def with_tokens(self, tokens: Sequence[TaggedToken]) -> Self:
        return replace(self, tokens=tokens, index=0)

    def consume_phrase(self, pattern: str) -> str:
        """Consume and return the longest matching alternative of a pattern such as "a|b c"; "" if none matches."""
        non_fillers = (token for token in self.tokens[self.index :] if token.tag != FILLER_TAG)
        lookahead = list(islice(non_fillers, MAX_PHRASE_TOKENS))
        for length in range(len(lookahead), 0, -1):
            phrase = " ".join(token.text for token in lookahead[:length])
            if phrase in _split_pattern(pattern):
                self.index = self.tokens.index(lookahead[length - 1], self.index) + 1
                return phrase
        return ""

    def consume_phrases(self, pattern: str) -> bool:
        """Consume `pattern` as many times as it matches, and return whether it matched."""
        start = self.index
        while self.consume_phrase(pattern):
            pass
        return self.index > start

    def split_alternatives(self) -> list[Self]:
        """Split the unconsumed tokens at "or", commas and slashes."""
        groups: list[list[TaggedToken]] = [[]]
        for token in self.tokens[self.index :]:
            if token.text in ("or", ",", "/"):
                groups.append([])
            else:
                groups[-1].append(token)
        return [stream for stream in map(self.with_tokens, groups) if not stream.is_exhausted]

    def consume_entity(self, connectors: str = "of|in|with|wearing|holding") -> Entity | None:
        """Consume a noun phrase, including a postmodifier after one of `connectors`: "the man in a red shirt"."""
        start = self.index
        if self.antecedent and self.consume_phrase("it|they|them|he|she"):
            return replace(self.antecedent, is_definite=True)
        if self.consume_phrase("anyone|anybody|someone|somebody"):
            return Entity("person", "person")
        has_definite_determiner = bool(self.consume_phrase(lexicons.DEFINITE_DETERMINER_PHRASES))
        is_definite = has_definite_determiner or not self.consume_phrase("a|an|any|some|at least one")
        if not (name := self._consume_name()):
            self.index = start
            return None
        head = name[-1]
        name += self._consume_postmodifier(connectors)
        text = " ".join(self.text[name[0].start : name[-1].end].split())
        return Entity(text, head.text, head.is_plural, is_definite)

    def _consume_postmodifier(self, connectors: str) -> list[TaggedToken]:
        start = self.index
        if connector := self.consume_phrase(connectors):
            has_article = connector != "of" and self.consume_phrase("the|a|an")
            name = self._consume_name()
            is_predicate = connector == "in" and not has_article and len(name) == 1 and self.is_exhausted  # "in sight"
            if name and not is_predicate:
                return name
        self.index = start
        return []

    def _consume_name(self) -> list[TaggedToken]:
        """Consume modifiers, then nouns. A modifier after a noun is a predicate: "Is the bus red?" is about a bus."""
        name: list[TaggedToken] = []
        for token in takewhile(_is_name_token, self.tokens[self.index : self.index + MAX_PHRASE_TOKENS]):
            if name and name[-1].is_noun and not _continues_compound(token):
                break
            name.append(token)
        if not name or name[-1].tag in ("VBG", "VBN", "POS") or name[0].tag == "POS":
            return []
        if not is_concrete_noun(name[-1].text) and [token.text for token in name[-2:]] != ["picture", "frame"]:
            return []
        self.index += len(name)
        return name


@cache
def _split_pattern(pattern: str) -> frozenset[str]:
    return frozenset(pattern.split("|"))


def _is_name_token(token: TaggedToken) -> bool:
    return token.text not in lexicons.NAME_STOP_WORDS and (token.is_noun or token.tag in ("JJ", "VBN", "VBG", "POS"))


def _continues_compound(token: TaggedToken) -> bool:
    """Whether `token` extends the preceding noun. It does not in "Is the man reading?" or "Is the box metal?"."""
    word = token.text
    is_gerund = word.endswith("ing") and "VERB" in get_lemmas(word) and f"{word}s" not in load_tag_lexicon()
    is_predicate = is_gerund or word in lexicons.ACTIVITY_GERUNDS or word in lexicons.MATERIAL_NOUNS
    return token.tag == "POS" or (token.is_noun and not is_predicate)
