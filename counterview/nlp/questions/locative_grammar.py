"""The grammar of locative phrases, such as "on the left" or "under the table"."""

from dataclasses import dataclass, replace

from counterview.nlp import lexicons
from counterview.nlp.entity import Entity
from counterview.nlp.morphology import load_tag_lexicon
from counterview.nlp.questions.token_stream import TokenStream


@dataclass(frozen=True)
class LocativePhrase:
    direction: str  # "left", "right", "upper", "lower" or "on"
    word: str  # the question's word for the direction
    reference: Entity | None = None
    is_complete: bool = True  # a bare "left" or "above" is valid only as one of several options


def consume_linking_words(stream: TokenStream) -> bool:
    """Consume the words between a subject and its locative phrase, and return whether there were any."""
    start = stream.index
    while not stream.copy().consume_phrase(lexicons.COMPARATIVE_PHRASES):
        if not stream.consume_phrase(lexicons.LINKING_PHRASES):
            break
    return stream.index > start


def parse_locative_phrase(stream: TokenStream, allow_bare_noun: bool = False) -> LocativePhrase | None:
    """Parse all remaining tokens. Unless `allow_bare_noun`, a reference needs an article: not "under control"."""
    lookahead = stream.copy()
    if lookahead.consume_phrase("over|up|down|off") and lookahead.consume_phrase(lexicons.LOCATIVE_PREPOSITION_PHRASES):
        stream.consume_phrase("over|up|down|off")
    if word := stream.consume_phrase(lexicons.VERTICAL_PREPOSITION_PHRASES):
        locative = LocativePhrase(lexicons.DIRECTION_BY_WORD[word], word, is_complete=False)
        return _parse_reference(stream, locative, allow_bare_noun)
    if phrase := stream.consume_phrase(lexicons.COMPARATIVE_PHRASES):
        word = next(word for word in phrase.split() if word in lexicons.DIRECTION_BY_WORD)
        locative = LocativePhrase(lexicons.DIRECTION_BY_WORD[word], word, is_complete=phrase in ("high up", "low down"))
        is_valid = stream.consume_phrase(lexicons.REFERENCE_MARKER_PHRASES) or stream.is_exhausted
        return _parse_reference(stream, locative, allow_bare_noun) if is_valid else None
    return _parse_region_phrase(stream, allow_bare_noun)


def _parse_region_phrase(stream: TokenStream, allow_bare_noun: bool) -> LocativePhrase | None:
    """Parse "at the top", "on the left side of the cup" or "on top of the table"."""
    start = stream.index
    preposition = stream.consume_phrase(lexicons.LOCATIVE_PREPOSITION_PHRASES)
    determiner = stream.consume_phrase("the|its")
    if stream.consume_phrase(lexicons.IMAGE_PHRASES):
        stream.consume_phrase("'s")
    stream.consume_phrase("far")
    word = stream.consume_phrase("left|right|left-hand|right-hand|top|bottom|upper|lower").removesuffix("-hand")
    if preposition == "on" and (not word or (word == "top" and not determiner)):
        stream.index = start
        stream.consume_phrase("on|on top|on top of")
        return _parse_reference(stream, LocativePhrase("on", "on", is_complete=False), allow_bare_noun)
    if not word or determiner == "its":
        return None
    region = stream.consume_phrase(lexicons.REGION_PHRASES)
    # "Is the lid on right?", "Is the man in the right?"
    means_correct = word == "right" and not region and (preposition == "in" or not (determiner or allow_bare_noun))
    locative = LocativePhrase(lexicons.DIRECTION_BY_WORD[word], word, None, bool(preposition) and not means_correct)
    if stream.is_exhausted or stream.consume_phrase(lexicons.REFERENCE_MARKER_PHRASES):
        return _parse_reference(stream, locative, allow_bare_noun)
    if word not in ("left", "right") or region not in ("", "side", "hand side") or not stream.consume_phrase("of"):
        return None
    relative = _parse_reference(stream, replace(locative, is_complete=False), allow_bare_noun)
    is_inside = region and relative and relative.reference and relative.reference.head in lexicons.CONTAINER_NOUNS
    return None if is_inside else relative


def _parse_reference(stream: TokenStream, locative: LocativePhrase, allow_bare_noun: bool) -> LocativePhrase | None:
    """Parse the remaining tokens, if any, as the reference object of `locative`."""
    if stream.is_exhausted:
        return locative
    has_valid_start = allow_bare_noun or stream.remaining[0].tag in ("DT", "PRP", "PRP$")
    reference = stream.consume_entity(connectors="of|in|with")
    stream.consume_phrase("is|are")
    if not (reference and stream.is_exhausted and has_valid_start) or _ends_with_predicate(reference):
        return None
    return replace(locative, reference=reference, is_complete=True)


def _ends_with_predicate(entity: Entity) -> bool:
    """Detect a misparse such as "orange clean" in "Is the plate left of the orange clean?"."""
    return entity.name.lower().startswith(("orange ", "remote ")) and load_tag_lexicon().get(entity.head) == "JJ"
