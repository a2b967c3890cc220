"""The grammar of spatial-relation questions. Each production's docstring gives sentences that it accepts."""

from dataclasses import dataclass

from counterview.nlp import lexicons
from counterview.nlp.entity import Entity
from counterview.nlp.questions.existence_grammar import consume_existential
from counterview.nlp.questions.locative_grammar import LocativePhrase, consume_linking_words, parse_locative_phrase
from counterview.nlp.questions.token_stream import TokenStream


@dataclass(frozen=True)
class SpatialQuestion:
    """A yes/no question has one locative phrase, a multiple-choice question several, and an open question none."""

    subject: Entity
    reference: Entity | None = None
    locatives: tuple[LocativePhrase, ...] = ()
    is_comparative: bool = False  # "Which is further left, the subject or the reference?"


def parse_spatial_question(sentence: TokenStream, options: list[TokenStream]) -> SpatialQuestion | None:
    """Return the result of the first production that accepts every token of `sentence`."""
    for production in (
        _parse_predication,
        _parse_region_containment,
        _parse_which_side,
        _parse_where,
        _parse_relationship,
        _parse_which_statement,
        _parse_which_entity,
        _parse_either_entity,
    ):
        if question := production(sentence.copy(), [option.copy() for option in options]):
            return question
    return None


def _parse_predication(stream: TokenStream, options: list[TokenStream]) -> SpatialQuestion | None:
    """Is the cup left of the plate? The cup is on the left. Is it above or below the plate?"""
    reference = _consume_fronted_reference(stream)
    has_quantifier = bool({"any", "some"} & {*stream.remaining_words})
    has_verb = consume_existential(stream) or stream.consume_phrase("is|are")
    has_auxiliary = has_verb or stream.consume_phrase("does|do|can")
    if stream.is_exhausted:
        return None
    first_tag = stream.remaining[0].tag
    is_elliptical = not has_auxiliary and first_tag != "DT"  # "dog on the left?"
    subject = stream.consume_entity()
    if not subject or not (consume_linking_words(stream) or has_verb or is_elliptical):
        return None
    if has_quantifier and stream.remaining_words[:1] == ["left"]:  # "left" means remaining
        return None
    alternatives = stream.split_alternatives()
    if len(alternatives) != 1:
        return _parse_options(subject, reference, alternatives or options)
    locative = parse_locative_phrase(alternatives[0], allow_bare_noun=first_tag not in ("DT", "PRP", "PRP$"))
    if not locative or locative.direction == "on" or not (locative.is_complete or reference):
        return None
    if locative.reference:
        is_deictic = subject.is_definite and not locative.reference.is_definite and locative.word in ("above", "below")
        if reference or is_deictic:  # "Is the animal below a dog?"
            return None
    return SpatialQuestion(subject, reference or locative.reference, (locative,))


def _parse_region_containment(stream: TokenStream, options: list[TokenStream]) -> SpatialQuestion | None:
    """Does the left half contain a cup?"""
    word = stream.consume_phrase("does the") and stream.consume_phrase("left|right|top|bottom|upper|lower")
    has_region = word and stream.consume_phrase(lexicons.REGION_PHRASES)
    subject = has_region and stream.consume_phrase("contain|show|have|include") and stream.consume_entity()
    if not subject or not stream.is_exhausted:
        return None
    return SpatialQuestion(subject, None, (LocativePhrase(lexicons.DIRECTION_BY_WORD[word], word),))


def _parse_which_side(stream: TokenStream, options: list[TokenStream]) -> SpatialQuestion | None:
    """Which side of the plate is the cup on?"""
    stream.consume_phrase("on|in|to|at")
    if not (region := stream.consume_phrase("which|what") and stream.consume_phrase("side|half|part")):
        return None
    reference = stream.consume_entity() if stream.consume_phrase("of") else None
    stream.consume_phrase("is|are|'s|does|do")
    if not (subject := stream.consume_entity()) or (reference and reference.head in lexicons.CONTAINER_NOUNS):
        return None
    consume_linking_words(stream)
    stream.consume_phrase("on|in|at")
    if options := stream.split_alternatives() or options:
        return _parse_options(subject, reference, options)
    left_or_right = (LocativePhrase("left", "left"), LocativePhrase("right", "right"))
    return SpatialQuestion(subject, reference, left_or_right) if region == "side" else None


def _parse_where(stream: TokenStream, options: list[TokenStream]) -> SpatialQuestion | None:
    """Where is the cup in relation to the plate?"""
    reference = _consume_fronted_reference(stream)
    asks_what = stream.consume_phrase("what is the|what 's the|whats the")
    asks_position = asks_what and stream.consume_phrase("position of|location of")
    asks_how = stream.consume_phrase("how") and {"positioned", "placed"} & {*stream.remaining_words}
    if not (asks_position or asks_how or stream.consume_phrase("where|wheres|whereabouts|where about|where abouts")):
        return None
    stream.consume_phrase("is|are|'s|does|do|can i find|can i see|can you see|do you see")
    if not (subject := stream.consume_entity()):
        return None
    consume_linking_words(stream)
    if stream.consume_phrase(lexicons.REFERENCE_MARKER_PHRASES) and not (reference := stream.consume_entity()):
        return None
    if options := stream.split_alternatives() or options:
        return _parse_options(subject, reference, options)
    return None if asks_how and not reference else SpatialQuestion(subject, reference)


def _parse_relationship(stream: TokenStream, options: list[TokenStream]) -> SpatialQuestion | None:
    """What is the spatial relationship between the cup and the plate?"""
    if not all(map(stream.consume_phrase, ("what is the|what 's the", "spatial", "relation|relationship"))):
        return None
    if not (entities := _consume_entity_pair(stream)) or not stream.is_exhausted:
        return None
    return _parse_options(*entities, options) if options else SpatialQuestion(*entities)


def _parse_which_statement(stream: TokenStream, options: list[TokenStream]) -> SpatialQuestion | None:
    """Which is true? A. The cup is left of the plate. B. The cup is right of the plate."""
    stream.consume_phrases("which|of these|of the following|one|statement|statements|caption|option|is")
    if not (options and stream.consume_phrase("true|correct|accurate") and stream.is_exhausted):
        return None
    subject = options[0].copy().consume_entity()
    return _parse_options(subject, None, options) if subject else None


def _parse_which_entity(stream: TokenStream, options: list[TokenStream]) -> SpatialQuestion | None:
    """Which is further left, the cup or the plate?"""
    entities = list(_consume_entity_pair(stream) or ())
    stream.consume_phrase(",")
    if not stream.consume_phrase("which|what|who|whats"):
        return None
    stream.consume_phrase("one|object|thing|item|animal|of these|of them|of the two|of these two|of the following")
    consume_linking_words(stream)
    adjacent_words = [token.text for token in stream.tokens[stream.index - 1 : stream.index + 1]]
    means_correct = adjacent_words in (["is", "right"], ["'s", "right"])  # "Who is right?"
    if means_correct or not (alternatives := stream.split_alternatives()):
        return None
    for option in alternatives[1:] or options:
        if not (entity := option.consume_entity()) or not option.is_exhausted:
            return None
        entities.append(entity)
    return _parse_comparison(alternatives[0], *entities) if len(entities) == 2 else None


def _parse_either_entity(stream: TokenStream, options: list[TokenStream]) -> SpatialQuestion | None:
    """Is the cup or the plate further left?"""
    first = stream.consume_phrase("is|are") and stream.consume_entity()
    second = first and stream.consume_phrase("or") and stream.consume_entity()
    consume_linking_words(stream)
    return _parse_comparison(stream, first, second) if first and second and first.is_definite else None


def _consume_fronted_reference(stream: TokenStream) -> Entity | None:
    """Consume an opening such as "Relative to the plate,"."""
    reference = stream.consume_entity() if stream.consume_phrase(lexicons.REFERENCE_MARKER_PHRASES) else None
    stream.consume_phrase(",")
    return reference


def _consume_entity_pair(stream: TokenStream) -> tuple[Entity, Entity] | None:
    first = stream.consume_phrase("between|of|out of") and stream.consume_entity()
    second = first and stream.consume_phrase("and") and stream.consume_entity()
    return (first, second) if first and second else None


def _parse_comparison(stream: TokenStream, first: Entity, second: Entity) -> SpatialQuestion | None:
    locative = parse_locative_phrase(stream)
    if not locative or locative.reference or locative.direction == "on":
        return None
    return SpatialQuestion(first, second, (locative,), is_comparative=True)


def _parse_options(subject: Entity, reference: Entity | None, options: list[TokenStream]) -> SpatialQuestion | None:
    """Require a distinct direction in each option, and at most one reference object in all."""
    locatives = []
    for option in options:
        lookahead = option.copy()
        if (option_subject := lookahead.consume_entity()) and option_subject.name == subject.name:
            option.index = lookahead.index
        option.consume_phrase("it")
        consume_linking_words(option)
        if not (locative := parse_locative_phrase(option, allow_bare_noun=True)):
            return None
        locatives.append(locative)
    candidates = [*(locative.reference for locative in locatives), reference]
    references = {entity.head: entity for entity in candidates if entity}
    directions = {locative.direction for locative in locatives}
    if len(directions) < max(2, len(locatives)) or len(references) > 1 or ("on" in directions and not references):
        return None
    return SpatialQuestion(subject, next(iter(references.values()), None), tuple(locatives))
