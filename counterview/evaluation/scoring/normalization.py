"""Answer normalization."""

import re

_NUMBER_WORDS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen twenty"
)
DIGITS_BY_WORD = {word: str(value) for value, word in enumerate(_NUMBER_WORDS.split())}
ARTICLES = ("a", "an", "the")
_IRREGULAR_PLURALS = (
    "men:man women:woman children:child people:person mice:mouse feet:foot teeth:tooth geese:goose knives:knife "
    "calves:calf leaves:leaf buses:bus wolves:wolf shelves:shelf tomatoes:tomato potatoes:potato oxen:ox skis:ski "
    "taxis:taxi cookies:cookie movies:movie collies:collie"
)
_SINGULAR_BY_PLURAL = dict(pair.split(":") for pair in _IRREGULAR_PLURALS.split())


def normalize_answer(text: str) -> str:
    """Lowercase, singularize, convert number words to digits, and remove articles and punctuation."""
    text = re.sub(r"(?<![\w.])\.(?=\d)", "0.", text.lower())  # .5 becomes 0.5
    text = re.sub(r"(?<=\d),(?=\d{3})", "", text)  # thousands separators
    tokens = re.findall(r"(?:(?<!\w)-)?\d+(?:\.\d+)?|[^\W\d_]+(?:[+#]+(?!\w))?", text) or re.findall(r"[^\s.]", text)
    tokens = [token for token in tokens if token not in ARTICLES] or tokens
    tokens = [token.rstrip("0").rstrip(".") if "." in token else token for token in tokens]
    return " ".join(DIGITS_BY_WORD.get(token) or singularize_word(token) for token in tokens)


def singularize_word(word: str) -> str:
    """Apply fixed rules. Dataset hashes depend on the result, so it must not vary with a library's version."""
    if word in _SINGULAR_BY_PLURAL:
        return _SINGULAR_BY_PLURAL[word]
    if len(word) > 4 and word.endswith("ies"):
        return word[:-3] + "y"
    if word.endswith(("ches", "shes", "sses", "xes")):
        return word[:-2]
    return word[:-1] if len(word) > 2 and word.endswith("s") and not word.endswith(("ss", "us", "is", "yes")) else word
