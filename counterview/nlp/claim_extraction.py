"""Splits a text into claims: each sentence, and in English its objects, attributes, counts and relations."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, takewhile

from counterview.core.answer import ClaimKind
from counterview.nlp.entity import Entity
from counterview.nlp.mention_extraction import EntityMention, extract_mentions, is_english, mask_non_prose
from counterview.nlp.pos_tagger import MAX_PHRASE_TOKENS, TaggedToken, tag_tokens

MAX_SENTENCE_CHARACTERS = 300  # a longer sentence is split at a comma, a semicolon or a space
MAX_RELATION_TOKENS = 6

_SENTENCE_CHARACTER = r"(?:[^.!?\n。！？]|\.(?=\w))"
_SENTENCE = re.compile(
    rf"[^\W\d_](?:{_SENTENCE_CHARACTER}{{0,{MAX_SENTENCE_CHARACTERS}}}(?:[!?。！？]|\.(?!\w)|$)"
    rf"|.{{0,{MAX_SENTENCE_CHARACTERS}}}[,;，；]|.{{0,{MAX_SENTENCE_CHARACTERS}}}\b|.{{0,{MAX_SENTENCE_CHARACTERS}}})",
    re.MULTILINE,
)


@dataclass(frozen=True)
class Claim:
    """One assertion about an image.

    Attributes:
        start, end: The span of the words that make it: "white" in "a white dog".
        statement: All of it: "white dog".
        entity: The object that it is about. A sentence has none.
        attribute: Of an attribute claim, its adjectives. Of an object claim, the adjective next to its noun.
        is_part: Whether its object is part of another, or worn by it.
    """

    kind: ClaimKind
    start: int
    end: int
    statement: str
    entity: Entity | None = None
    attribute: str = ""
    is_part: bool = False


def extract_sentence_claims(text: str, start: int = 0) -> Iterator[tuple[Claim, list[EntityMention] | None]]:
    """Yield each declarative sentence from `start` on, with its mentions, or with None if it is not English."""
    prose, mentions = mask_non_prose(text), extract_mentions(text, start)
    for match in _SENTENCE.finditer(prose, start):
        sentence = match[0].rstrip()
        if sentence.endswith(("?", "？")):
            continue
        end = match.start() + len(sentence)
        claim = Claim("sentence", match.start(), end, re.sub(r"[*_#]+", "", text[match.start() : end]))
        yield claim, [m for m in mentions if claim.start <= m.start < end] if is_english(sentence) else None


def make_object_claim(text: str, mention: EntityMention) -> Claim:
    adjective = "".join(text[mention.phrase_start : mention.start].lower().split()[-1:])
    return Claim("object", mention.start, mention.end, mention.entity.name, mention.entity, adjective, mention.is_part)


def extract_premise_claims(entity: Entity) -> list[Claim]:
    """Return the claims in a name such as "white dog": the object, then any attribute. Spans are within the name."""
    prefix = "the "
    mention = next((m for m in extract_mentions(prefix + entity.name) if m.entity.head == entity.head), None)
    if mention is None:
        return [Claim("object", 0, len(entity.name), entity.name, entity)]
    start, end, noun = mention.start - len(prefix), mention.end - len(prefix), mention.entity
    claims = [replace(make_object_claim(prefix + entity.name, mention), start=start, end=end)]
    if attribute := entity.name[:start].strip().lower():
        claims.append(Claim("attribute", 0, len(attribute), f"{attribute} {noun.name}", noun, attribute))
    return claims


def extract_detail_claims(text: str, sentence: Claim, mentions: Sequence[EntityMention]) -> list[Claim]:
    """Return what a sentence says of its objects: their attributes and counts, and relations between neighbors."""
    offset = sentence.start
    tokens = [
        TaggedToken(token.text, token.tag, token.start + offset, token.end + offset)
        for token in tag_tokens(text[offset : sentence.end])
    ]
    claims = [claim for mention in mentions for claim in _iter_modifier_claims(text, tokens, mention)]
    for first, second in pairwise(mentions):
        between = [token for token in tokens if first.end <= token.start < second.phrase_start]
        words = [token for token in between if token.tag not in ("DT", "CD", "PRP$")]
        is_linked = any(token.tag.startswith(("IN", "TO", "VB")) for token in words)
        is_single_clause = all(token.text.isalpha() and token.tag not in ("CC", "PRP") for token in words)
        if is_linked and is_single_clause and len(words) <= MAX_RELATION_TOKENS:
            claims.append(Claim("relation", words[0].start, words[-1].end, text[first.start : second.end].lower()))
    return claims


def _iter_modifier_claims(text: str, tokens: Sequence[TaggedToken], mention: EntityMention) -> Iterator[Claim]:
    entity = mention.entity
    preceding = [token for token in tokens if token.end <= mention.phrase_start]
    if preceding and (number := preceding[-1]).tag == "CD":
        yield Claim("count", number.start, number.end, f"{number.text} {entity.name}", entity)
    premodifiers = [token for token in tokens if mention.phrase_start <= token.start < mention.start]
    following = [token for token in tokens if token.start >= mention.end][:MAX_PHRASE_TOKENS]
    is_subject = all(token.tag not in ("IN", "TO") for token in preceding[-2:])
    for words in (premodifiers, _get_predicative_adjectives(following) if is_subject else []):
        if words:
            attribute = text[words[0].start : words[-1].end].lower()
            yield Claim("attribute", words[0].start, words[-1].end, f"{attribute} {entity.name}", entity, attribute)


def _get_predicative_adjectives(tokens: Sequence[TaggedToken]) -> list[TaggedToken]:
    """Return "red and white" of "is red and white.", but nothing of "is next to it"."""
    if not tokens or tokens[0].text not in ("is", "are"):
        return []
    words = list(takewhile(lambda token: token.tag == "JJ" or token.text == "and", tokens[1:]))
    next_tags = [token.tag for token in tokens[len(words) + 1 : len(words) + 2]]
    return words if words and words[-1].tag == "JJ" and next_tags in ([], ["."], [","]) else []
