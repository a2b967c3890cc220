"""Maps text to COCO classes."""

import re
from functools import cache
from importlib.resources import files

from counterview.evaluation.scoring.normalization import singularize_word

_COMMON_SYNONYMS_FILE, _RARE_SYNONYMS_FILE = "coco_words.txt", "coco_rare_words.txt"  # lines of "class, synonym, …"
_PERSON_MODIFIERS = ("baby", "adult", "passenger")  # before another object, these do not denote a person
_COLOR = "red|yellow|green|blue|purple|pink|brown|black|white|gr[ae]y"
_AFTER_NOUN = (
    r"[.,;:!?)]|$|(?:and|or|is|was|sits?|sitting|lies|lying|rests?|on|in|at|with|next|near|beside|that|which)\b"
)
_ORANGE = re.compile(
    rf"(?P<fruit>\borange (?:slice|segment|wedge|peel|hal[fv]|fruit)"
    rf"|(?:^|\b(?:an|the|one|single|whole|half|sliced|peeled|fresh|ripe|large|small) )orange ?(?={_AFTER_NOUN})"
    rf"(?!(?:,|and|or) (?:and )?(?:{_COLOR})\b))|\borange\b"
)
_FALSE_POSITIVES = re.compile(  # class names used as modifiers, and seats that are not chairs
    r"\b(?:train(?= track)|bus(?= stop)|toilet(?= paper)|(?:baby|adult)(?= animal| cub)"
    r"|(?:fe)?male(?= (?!(?:is|are|with|in|on|and|who|\w+ing)\b)[a-z])"
    r"|computer(?= mouse| mice| keyboard| monitor| screen| desk)|(?:car|bicycle|bike|motorcycle|back|front) seats?"
    r"|seat(?= belt| of\b))\b"
)


def extract_coco_classes(text: str) -> list[str]:
    """Return the class of each object mention, in order, excluding other word senses ("an orange jersey")."""
    text = _ORANGE.sub(lambda match: match["fruit"] or "colored", text.lower())
    return _match_synonyms(
        _FALSE_POSITIVES.sub("other", text), _load_synonyms(_COMMON_SYNONYMS_FILE, _RARE_SYNONYMS_FILE)
    )


def extract_common_coco_classes(text: str) -> list[str]:
    """Like `extract_coco_classes`, with only the common synonyms and no word-sense disambiguation."""
    return _match_synonyms(text, _load_synonyms(_COMMON_SYNONYMS_FILE))


def _match_synonyms(text: str, class_by_synonym: dict[str, str]) -> list[str]:
    words = _tokenize_text(text)
    classes, index = [], 0
    while index < len(words):
        word, bigram = words[index], " ".join(words[index : index + 2])
        if bigram in class_by_synonym:
            classes.append(class_by_synonym[bigram])
            index += 1
        elif word in class_by_synonym and not (word in _PERSON_MODIFIERS and bigram.split()[-1] in class_by_synonym):
            classes.append(class_by_synonym[word])
        index += 1
    return classes


def _tokenize_text(text: str) -> list[str]:
    return [singularize_word(word) for word in re.findall(r"[a-z]+|[.,;]", text.lower())]


@cache
def _load_synonyms(*file_names: str) -> dict[str, str]:
    texts = [(files(__package__) / name).read_text("utf-8") for name in file_names]
    rows = [line.split(", ") for text in texts for line in text.splitlines()]
    return {" ".join(_tokenize_text(synonym)): row[0] for row in rows for synonym in row}
