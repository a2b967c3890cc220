"""The grammar of existence and counting questions."""

from dataclasses import replace

from PIL import ImageColor

from counterview.nlp import lexicons
from counterview.nlp.entity import Entity
from counterview.nlp.morphology import get_lemmas
from counterview.nlp.questions.token_stream import FILLER_TAG, TokenStream


def consume_existential(stream: TokenStream) -> bool:
    """Consume an opening such as "Is there" or "Does the photo show", and return whether there was one."""
    start = stream.index
    stream.consume_phrase("does|has")
    subject_pattern = lexicons.IMAGE_PHRASES if stream.antecedent else f"{lexicons.IMAGE_PHRASES}|it"
    if not (stream.consume_phrase(subject_pattern) and stream.consume_phrase(f"{lexicons.CONTAINMENT_PHRASES}|got")):
        stream.index = start
        stream.consume_phrase(lexicons.EXISTENTIAL_PHRASES)
    return stream.index > start


def parse_existence_question(sentence: TokenStream) -> Entity | None:
    stream = sentence.copy()
    is_existential = consume_existential(stream)
    has_verb = is_existential or bool(stream.consume_phrase("is|are|does|do|can"))
    omits_articles = all(token.tag != "DT" for token in stream.remaining)
    if not (entity := stream.consume_entity()):
        return None
    if has_verb and entity.is_definite and (colors := stream.remaining_words) and _is_color(colors):
        return replace(entity, name=f"{colors[0]} {entity.name}", is_definite=False)  # "Is the light green?"
    following = stream.tokens[stream.index :]
    mentions_image = any(token.tag == FILLER_TAG and token.text in lexicons.IMAGE_NOUNS for token in following)
    if entity.name.lower().endswith(entity.head):  # with a postmodifier it asks where: "Is the dog in the car here?"
        is_existential |= (mentions_image and (has_verb or omits_articles)) or sentence.remaining[0].text == "any"
    stream.consume_phrases("is|are|be|to be")
    is_existential |= stream.consume_phrases(lexicons.VISIBILITY_PHRASES)
    stream.consume_phrase("in it|in there|in view|in sight")
    return entity if is_existential and stream.is_exhausted else None


def _is_color(words: list[str]) -> bool:
    return len(words) == 1 and words[0] in ImageColor.colormap and "ADJ" in get_lemmas(words[0])


def parse_count_question(sentence: TokenStream) -> Entity | None:
    stream = sentence.copy()
    stream.consume_phrase("what is the|what 's the|whats the")
    if not stream.consume_phrase("how many|count|count the number of|number of|total number of"):
        return None
    entity = stream.consume_entity()
    stream.consume_phrases(
        f"{lexicons.VISIBILITY_PHRASES}|{lexicons.IMAGE_PHRASES}|{lexicons.CONTAINMENT_PHRASES}"
        "|are|is|there|can|do|does|you|be|see|count|in total|altogether"
    )
    return replace(entity, is_definite=False) if entity and stream.is_exhausted else None
