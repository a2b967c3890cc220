"""Deletes one conjunct from a coordinated noun phrase: "a cup, a fork, and a plate" becomes "a cup and a plate"."""

from collections.abc import Sequence

from counterview.nlp.pos_tagger import TaggedToken, iter_noun_chunks, tag_tokens

Span = tuple[int, int]

_SEPARATORS = (",", "and", "or", ", and", ", or")
_DETERMINER_TAGS = ("DT", "PRP$", "CD")


def remove_conjunct(sentence: str, position: int) -> str | None:
    """Delete the conjunct that contains the character at `position`. Return None if that could be ungrammatical."""
    tokens = tag_tokens(sentence)
    coordinations = _find_coordinations(tokens, sentence)
    spans = next((spans for spans in coordinations if spans[0][0] <= position < spans[-1][1]), None)
    if spans is None:
        return None
    (start, first_end), (last_start, end) = spans[0], spans[-1]
    preceding = [token for token in tokens if token.end <= start]
    next_tags = [token.tag for token in tokens if token.start >= end][:3]
    conjunction = sentence[spans[-2][1] : last_start].replace(",", "").strip()
    if not conjunction or not _is_editable_coordination(preceding, next_tags):
        return None
    remaining = [sentence[left:right] for left, right in spans if not left <= position < right]
    if len(remaining) == len(spans) or (position >= last_start and next_tags[:1] == ["IN"]):
        return None
    if position < first_end and not _can_replace_first(remaining[0], sentence[start:first_end], preceding[-1]):
        return None
    if len(remaining) < 3:
        return sentence[:start] + f" {conjunction} ".join(remaining) + sentence[end:]
    return f"{sentence[:start]}{', '.join(remaining[:-1])}, {conjunction} {remaining[-1]}{sentence[end:]}"


def _find_coordinations(tokens: Sequence[TaggedToken], sentence: str) -> list[list[Span]]:
    """Find sequences of noun phrases, with determiners, separated only by commas and a final "and" or "or"."""
    index_by_start = {token.start: index for index, token in enumerate(tokens)}
    coordinations: list[list[Span]] = []
    can_extend = False
    for chunk in iter_noun_chunks(tokens, sentence):
        index = index_by_start[chunk.start]
        while index and tokens[index - 1].tag in _DETERMINER_TAGS:
            index -= 1
        start = tokens[index].start
        spans = coordinations[-1] if coordinations else []
        separator = sentence[spans[-1][1] : start].strip() if spans else ""
        if separator == "of":
            spans[-1] = spans[-1][0], chunk.end
        elif can_extend and separator in _SEPARATORS:
            spans.append((start, chunk.end))
            can_extend = separator == ","
        else:
            coordinations.append([(start, chunk.end)])
            can_extend = True
    return [spans for spans in coordinations if len(spans) > 1]


def _is_editable_coordination(preceding: Sequence[TaggedToken], next_tags: list[str]) -> bool:
    """It must be an unquantified object that ends its clause, since a following verb would have to agree with it."""
    is_quantified = any(token.tag == "CD" or token.text in ("both", "between", "either") for token in preceding)
    is_object = any(token.tag.startswith("VB") for token in preceding) and preceding[-1].tag not in (",", "CC")
    ends_clause = next_tags[:1] in ([], ["."], ["IN"]) or next_tags[:2] == [",", "VBG"]
    return is_object and not is_quantified and (ends_clause or next_tags == [",", "CC", "PRP"])


def _can_replace_first(second_conjunct: str, first_conjunct: str, previous_token: TaggedToken) -> bool:
    """False if the conjuncts may share words ("a fork and knife"), or a verb agrees only with the first."""
    first, second = tag_tokens(first_conjunct), tag_tokens(second_conjunct)
    lacks_article = second[0].tag not in _DETERMINER_TAGS and second[-1].tag == "NN"
    shares_article = lacks_article and first[0].tag in _DETERMINER_TAGS
    breaks_agreement = previous_token.text in ("is", "are") and first[-1].tag != second[-1].tag
    return not (shares_article or breaks_agreement or " of " in first_conjunct or previous_token.tag in ("POS", "JJ"))
