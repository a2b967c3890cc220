"""Tokenization, part-of-speech tagging and noun chunking, in time linear in the text.

Each token starts with its most frequent Penn Treebank tag in TextBlob's lexicon. Contextual rules then retag it, to
another part of speech that LemmInflect's dictionary allows.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from counterview.nlp import lexicons
from counterview.nlp.morphology import get_lemmas, load_tag_lexicon, singularize

MAX_PHRASE_TOKENS = 8

_TOKEN_PATTERN = re.compile(r"(?i)n['’]t\b|(?<=\w)['’](?:s|re|m|ve|ll|d)\b|(?:(?!n['’]t\b)\w|(?<=\w)-(?=\w))+|\S")
_DETERMINER_TAGS = ("DT", "PRP$", "POS", "CD")
_MODIFIER_TAGS = ("JJ", "JJR", "JJS", "VBN", "VBG")


@dataclass(frozen=True)
class TaggedToken:
    """A word or punctuation mark. `text` is lowercase with ASCII apostrophes; `start` and `end` count characters."""

    text: str
    tag: str
    start: int
    end: int

    @property
    def is_noun(self) -> bool:
        return self.tag.startswith("NN")

    @property
    def is_plural(self) -> bool:
        return self.tag in ("NNS", "NNPS")


@dataclass(frozen=True)
class NounChunk:
    """A noun with its premodifiers and without its determiner: "brown horse" in "the brown horse"."""

    text: str
    tokens: tuple[TaggedToken, ...]
    determiner: str = ""  # such as "the", "no", "two" or "his"; "'s" after a possessor, which is a separate chunk

    @property
    def head(self) -> TaggedToken:
        return self.tokens[-1]

    @property
    def start(self) -> int:
        return self.tokens[0].start

    @property
    def end(self) -> int:
        return self.head.end

    @property
    def is_plural(self) -> bool:
        return self.head.is_plural


def tag_tokens(text: str) -> list[TaggedToken]:
    matches = list(_TOKEN_PATTERN.finditer(text))
    spellings = [lexicons.SPELLING_NORMALIZATIONS.get(match[0], match[0].replace("’", "'")) for match in matches]
    words = [spelling.lower() for spelling in spellings]
    tags = [_get_initial_tag(spelling) for spelling in spellings]
    _retag_false_nouns(words, tags)
    _retag_ambiguous_words(words, tags)
    return [TaggedToken(word, tag, *match.span()) for word, tag, match in zip(words, tags, matches)]


def extract_noun_chunks(text: str) -> list[NounChunk]:
    return list(iter_noun_chunks(tag_tokens(text), text))


def iter_noun_chunks(tokens: Sequence[TaggedToken], text: str) -> Iterator[NounChunk]:
    """Yield the noun chunks in `tokens`, which are consecutive tokens of `text`."""
    for head_index, head in enumerate(tokens):
        if not head.is_noun or (head_index + 1 < len(tokens) and tokens[head_index + 1].is_noun):
            continue
        start, min_start = head_index, max(0, head_index + 1 - MAX_PHRASE_TOKENS)
        while start > min_start and tokens[start - 1].is_noun:
            start -= 1
        while start > min_start and _is_premodifier(tokens, start - 1):
            start -= 1
        determiner = tokens[start - 1].text if start and tokens[start - 1].tag in _DETERMINER_TAGS else ""
        yield NounChunk(text[tokens[start].start : head.end], tuple(tokens[start : head_index + 1]), determiner)


def _is_premodifier(tokens: Sequence[TaggedToken], index: int) -> bool:
    """The participle is one in "a parked car", but not in "a man riding horses"."""
    tag = tokens[index].tag
    previous_tag = tokens[index - 1].tag if index else ""
    if tokens[index].text in ("and", ","):
        return previous_tag == "JJ" == tokens[index + 1].tag
    return tag.startswith("JJ") or (tag in _MODIFIER_TAGS and previous_tag in (*_DETERMINER_TAGS, "JJ"))


def _get_initial_tag(spelling: str) -> str:
    lexicon, word = load_tag_lexicon(), spelling.lower()
    from textblob.en import parser

    if len(spelling) == 1 and not spelling.isalnum():
        tag = lexicon.get(spelling, "SYM")
        return tag if tag in ".,:()" else "SYM"
    tag = lexicon.get(word) or lexicon.get(spelling) or parser.find_tags([word])[0][1]
    if tag == "NNS" and word.endswith(("i", "o", "ss")):  # "broccoli"
        return "NN"
    if tag == "NN" and word.endswith("s") and singularize(word) != word:  # "scarves"
        return "NNS"
    return "NN" if tag == "FW" else tag.partition("|")[0]


def _retag_false_nouns(words: list[str], tags: list[str]) -> None:
    """Retag words that are usually nouns but are adjectives or verbs in this context, from right to left."""
    for index in reversed(range(1, len(words) - 1)):
        if tags[index] != "NN":
            continue
        word, previous_tag, next_tags = words[index], tags[index - 1], tags[index + 1 : index + 3]
        lemmas = get_lemmas(word)
        if "ADJ" in lemmas and previous_tag in ("DT", ",") and next_tags in ([",", "JJ"], ["JJ", "NN"]):
            tags[index] = "JJ"  # "a round, white cake"
        elif "VERB" in lemmas and previous_tag.startswith("NN"):
            if word.endswith("ing") and next_tags[0] in ("DT", "PRP$"):
                tags[index] = "VBG"  # "a woman reading a book"
        elif "VERB" in lemmas and previous_tag == "TO":
            governing_verbs = get_lemmas(words[index - 2]).get("VERB", ())
            if lexicons.TO_INFINITIVE_VERBS.intersection(governing_verbs):
                tags[index] = "VB"  # "helps to vent smoke"


def _retag_ambiguous_words(words: list[str], tags: list[str]) -> None:
    """Disambiguate words that have several parts of speech, from left to right."""
    last_verb = determiner = ""  # of the current sentence, and of the current noun phrase
    for index, word in enumerate(words):
        tag = tags[index] = _disambiguate_tag(words, tags, index, last_verb, determiner)
        if tag.startswith(("VB", "MD", ".")):
            last_verb = word
        if not tag.startswith(("NN", "JJ")):
            determiner = word if tag in _DETERMINER_TAGS else ""


def _disambiguate_tag(words: list[str], tags: list[str], index: int, last_verb: str, determiner: str) -> str:
    word, tag = words[index], tags[index]
    previous_word, previous_tag = (words[index - 1], tags[index - 1]) if index else ("", "")
    next_tags = tags[index + 1 : index + MAX_PHRASE_TOKENS]
    next_tag = next_tags[0] if next_tags else ""
    follows_article = previous_word in ("the", "a", "an")
    in_noun_phrase = follows_article or previous_word in ("any", "no", "another", "every")
    in_noun_phrase |= previous_tag in ("PRP$", "POS", "JJ")
    # "Does the dog drink?"
    is_main_verb = last_verb in lexicons.INFINITIVE_AUXILIARIES and not {"VB", "VBP"} & {*next_tags[:2]}

    if word == "'s":
        return "POS" if previous_tag.startswith("NN") and next_tag not in ("IN", "TO", "DT") else "VBZ"
    if word == "that" and previous_tag.startswith("NN") and next_tag in ("VBZ", "VBP", "VB", "MD"):
        return "WDT"
    if tag in ("VB", "VBP", "VBZ", "MD") and word not in ("is", "are", "has", "have", "do", "does", "be"):
        has_other_verb = last_verb == "are" or next_tag in ("MD", "VBP") or (not determiner and next_tag == ".")
        is_compound = previous_tag == "NN" and (
            (tag in ("VB", "VBP") and not is_main_verb)  # "teddy bear"
            or (tag == "VBZ" and has_other_verb)  # "train tracks"
        )
        is_heading = previous_tag in ("SYM", ":") and next_tag in ("SYM", ":")  # "**Sink:**"
        is_noun_position = is_compound or is_heading or previous_tag in ("IN", "CD")
        is_noun_can = previous_tag == "NN" and word == "can" and next_tag not in ("VB", "RB", "PRP")  # "trash can"
        if in_noun_phrase or is_noun_can or (is_noun_position and "NOUN" in get_lemmas(word)):
            return "NNS" if tag == "VBZ" else "NN"
    elif tag == "VBD" and follows_article:  # "a rose", "a stuffed bear"
        return "VBN" if word.endswith("ed") else "NN"
    elif tag in ("JJ", "VBG") and in_noun_phrase and determiner and not _precedes_noun(next_tags):  # "a white remote"
        return tag if next_tag == "JJ" or (previous_tag, tag) == ("JJ", "VBG") else "NN"
    elif tag == "NNS" and previous_tag in ("NN", "PRP", "WDT") and "VERB" in get_lemmas(word):  # "a man rides"
        has_object = next_tag in ("DT", "PRP$", "CD") or (next_tag == "JJ" and _precedes_noun(next_tags))
        if determiner in ("a", "an") or previous_tag != "NN" or has_object:
            return "VBZ"
    elif tag == "NN" and "VERB" in get_lemmas(word) and not in_noun_phrase:  # "trees line the street", "can you spot"
        has_object = previous_tag == "NNS" and next_tag in ("DT", "PRP$")
        if previous_tag in ("MD", "PRP") or has_object or (is_main_verb and previous_tag.startswith("NN")):
            return "VB"
    elif tag == "JJR" and previous_tag == "NN" and word in get_lemmas(word).get("NOUN", ()):  # "hair drier"
        return "NN"
    return tag


def _precedes_noun(next_tags: list[str]) -> bool:
    """Whether the tags after a modifier reach a noun, as in "red, white and blue flag" or "brown bear"."""
    for previous_tag, tag in zip(["JJ", *next_tags], next_tags):
        if tag.startswith("NN") or tag in ("VB", "VBP"):
            return previous_tag in _MODIFIER_TAGS
        is_postmodifier = tag == "VBG" and previous_tag == "JJ" and next_tags[1:2] != ["NN"]
        if is_postmodifier or tag not in (*_MODIFIER_TAGS, ",", "CC"):
            return False
    return False
