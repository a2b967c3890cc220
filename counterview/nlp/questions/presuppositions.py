"""Finds the entities that a question presupposes, from its definite noun phrases: "the dog", "his hat"."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from counterview.nlp.entity import Entity
from counterview.nlp.pos_tagger import MAX_PHRASE_TOKENS, TaggedToken
from counterview.nlp.questions.token_stream import FILLER_TAG, TokenStream


def iter_definite_entities(sentence: TokenStream) -> Iterator[Entity]:
    """Yield each definite noun phrase. A possessor and what it possesses are separate entities."""
    tokens = sentence.tokens
    for index in range(sentence.index, len(tokens)):
        previous_words = [token.text for token in tokens[max(0, index - 2) : index]]
        follows_kind_of = previous_words[1:] == ["of"] and previous_words[0] in ("kind", "type", "sort", "breed")
        has_determiner = tokens[index].text in ("the", "this", "that", "his", "her")
        is_definite = has_determiner or (follows_kind_of and _refers_to_depicted_object(tokens[index:]))
        if not is_definite or tokens[index].tag == FILLER_TAG:
            continue
        phrase = tokens[index : index + 2 * MAX_PHRASE_TOKENS]
        while phrase:
            possessive_index = next((i for i, token in enumerate(phrase) if token.tag == "POS"), len(phrase))
            stream = sentence.with_tokens(phrase[:possessive_index])
            entity = stream.consume_entity(connectors="of")
            if entity and not _denotes_answer(previous_words, stream.remaining) and not stream.consume_phrase("of"):
                yield entity
            phrase = phrase[possessive_index + 1 :] if entity and stream.is_exhausted else []


def _refers_to_depicted_object(tokens: Sequence[TaggedToken]) -> bool:
    """True after "What kind of" for "dog is shown", but not for "food is the dog eating"."""
    for token, next_token in pairwise(tokens):
        if token.text in ("is", "are"):
            return next_token.tag == FILLER_TAG or next_token.text in ("shown", "pictured")
    return False


def _denotes_answer(previous_words: list[str], following: Sequence[TaggedToken]) -> bool:
    """The noun denotes the answer in "What is the cure for it?", but not in "What is the dog looking for?"."""
    match previous_words, [token.text for token in following[:1]]:
        case ["what" | "who" | "which", "is" | "are" | "'s"], ["for" | "to" | "behind" | "between" | "that"]:
            return not any(token.tag in ("VBG", "VBN") or token.text.endswith("ing") for token in following)
    return False
