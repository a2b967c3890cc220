"""Rule-based intent classification: whether a prompt is about the image, and what it requests."""

from collections.abc import Sequence
from itertools import pairwise

from counterview.nlp import lexicons
from counterview.nlp.entity import Entity
from counterview.nlp.morphology import get_lemmas, load_tag_lexicon, singularize
from counterview.nlp.pos_tagger import TaggedToken
from counterview.nlp.questions.presuppositions import iter_definite_entities
from counterview.nlp.questions.token_stream import TokenStream


def is_english(tokens: Sequence[TaggedToken]) -> bool:
    lexicon = load_tag_lexicon()
    words = [token.text for token in tokens if token.text.isalpha()]
    unknown = [word for word in words if word not in lexicon and word.title() not in lexicon]
    return all(word.isascii() for word in unknown) and (len(unknown) < 2 or 2 * len(unknown) < len(words))


def requests_unrelated_task(tokens: Sequence[TaggedToken]) -> bool:
    """Whether the prompt requests fiction, advice, a data format, another language or a third party's viewpoint."""
    words = [token.text for token in tokens]
    for previous_word, word in pairwise(["", *words]):
        requests_language = previous_word in ("in", "into") and word in lexicons.LANGUAGE_NAMES
        if requests_language or {word, singularize(word)} & lexicons.UNRELATED_TASK_WORDS:
            return True
    return any(
        possessor not in ("viewer", "camera") and clitic == "'s" and noun in lexicons.VIEWPOINT_NOUNS
        for possessor, clitic, noun in zip(words, words[1:], words[2:])
    )


def refers_to_specific_images(tokens: Sequence[TaggedToken]) -> bool:
    """Match "the second photo", "image 2", "both pictures" and "the image on the left"."""
    words = ["", *(token.text for token in tokens), ""]
    for index, word in enumerate(words[1:-1], 1):
        if singularize(word) not in lexicons.IMAGE_NOUNS - {"frame"}:
            continue
        previous_word, next_words = words[index - 1], words[index + 1 : index + 4]
        is_selected = previous_word in lexicons.IMAGE_SELECTOR_WORDS or next_words[0].isdigit()
        is_plural = word not in lexicons.IMAGE_NOUNS and previous_word in ("the", "these", "two", "all")
        is_located = next_words[:2] in (["on", "the"], ["at", "the"]) and next_words[2] in lexicons.IMAGE_SELECTOR_WORDS
        if is_selected or is_plural or (is_located and "or" not in words):
            return True
    return False


def changes_question_semantics(context: Sequence[TaggedToken]) -> bool:
    """Whether the text around a closed-ended question transforms the image, excludes objects or recodes the answer."""
    forms = {form for token in context for form in (token.text, *get_lemmas(token.text).get("VERB", ()))}
    return any(token.text.isdigit() for token in context) or bool(forms & lexicons.SEMANTICS_CHANGING_WORDS)


def requests_description(sentence: TokenStream) -> bool:
    words = set(sentence.remaining_words)
    if words & (lexicons.OCR_WORDS - {"word", "words"}) and not words & {"alt", "alt-text"}:
        return False
    if words & lexicons.DESCRIPTION_WORDS:
        is_polite_request = bool(words & {"would", "could", "i"}) and "if" not in words
        return is_polite_request or not _is_generic(sentence)
    if words & {"sentence", "sentences", "paragraph"} and "about" in words:
        return bool(words & lexicons.IMAGE_NOUNS)
    if words & {"objects", "things", "items"} and sentence.remaining[0].text in ("what", "which"):
        mentions_image = any(token.text == "see" or token.text in lexicons.IMAGE_NOUNS for token in sentence.tokens)
        return mentions_image and not any(iter_definite_entities(sentence))
    stream = sentence.copy()
    if stream.consume_phrase("list|identify|name|explain|analyze|analyse|about|what you see|everything"):
        return is_about_image(sentence)
    opening = stream.consume_phrase(
        "what am i looking at|walk me through|what is|what 's|whats|what do you see|what can you see|what does"
    )
    stream.consume_phrases("everything|in|this|the|going on|happening|shown|show|" + "|".join(lexicons.IMAGE_NOUNS))
    return bool(opening) and stream.is_exhausted


def is_about_image(sentence: TokenStream) -> bool:
    """Whether `sentence` asks about visible content, not written text, a hypothetical or general knowledge."""
    words = {token.text for token in sentence.tokens}
    if asks_to_read_text(sentence) or _is_generic(sentence):
        return False
    return _has_deixis(sentence) or "many" in words or any(iter_definite_entities(sentence))


def asks_to_read_text(sentence: TokenStream) -> bool:
    return any(token.text in lexicons.OCR_WORDS for token in sentence.tokens)


def extract_presuppositions(sentence: TokenStream) -> tuple[Entity, ...]:
    """Return the entities that an open-ended question presupposes, if it is about the image."""
    words, first = sentence.remaining_words, sentence.remaining[0]
    is_open_ended = (
        first.text in lexicons.WH_WORDS | lexicons.DESCRIPTION_WORDS | {"about"}
        or first.tag in ("IN", "TO")
        or ("description", "of") in pairwise(words)
    )
    if not is_open_ended or {*words} & lexicons.PRESUPPOSITION_BLOCKERS or _is_hypothetical(sentence):
        return ()
    entities = dict.fromkeys(iter_definite_entities(sentence))
    return tuple(entity for entity in entities if entity.name.lower() not in lexicons.NON_PRESUPPOSED_NOUNS)


def has_proper_name(sentence: TokenStream) -> bool:
    tokens = sentence.remaining[1:]
    return any(len(token.text) > 2 and sentence.text[token.start : token.end].istitle() for token in tokens)


def _has_deixis(sentence: TokenStream) -> bool:
    return any(token.text in lexicons.DEICTIC_WORDS or token.text in lexicons.IMAGE_NOUNS for token in sentence.tokens)


def may_be_general_knowledge(sentence: TokenStream) -> bool:
    """Whether `sentence` has a name or a superlative and does not point at the image: "How long is the Nile?"."""
    has_unique_referent = has_proper_name(sentence) or any(token.tag == "JJS" for token in sentence.remaining)
    return has_unique_referent and not _has_deixis(sentence)


def _is_generic(sentence: TokenStream) -> bool:
    return _is_hypothetical(sentence) or may_be_general_knowledge(sentence)


def _is_hypothetical(sentence: TokenStream) -> bool:
    """Whether `sentence` is about a possibility, the past or a mechanism."""
    tokens, words = sentence.remaining, sentence.remaining_words
    asks_who_did = words[:1] == ["who"] and any(token.tag in ("VBD", "VBN") for token in tokens[1:2])
    is_past = asks_who_did or {"did", "was", "were"} & {*words}
    asks_how = {*pairwise(words)} & {("how", "do"), ("how", "does"), ("how", "to")} and "look" not in words
    return bool({*words} & lexicons.GENERIC_QUESTION_WORDS or is_past or asks_how)
