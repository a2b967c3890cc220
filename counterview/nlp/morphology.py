"""Lemmas, grammatical number and articles. Each library loads on first use."""

import os
import threading
from functools import cache, lru_cache
from typing import TYPE_CHECKING

from counterview.nlp import lexicons

if TYPE_CHECKING:
    import inflect

_load_lock = threading.Lock()


@cache
def load_tag_lexicon() -> dict[str, str]:
    """Return each known word's most frequent Penn Treebank tag. The first call takes about 0.3 s."""
    with _load_lock:  # while one thread fills TextBlob's lazy dict, another would read it incomplete
        from textblob.en import lexicon

        return dict(lexicon.items())


def get_lemmas(word: str) -> dict[str, tuple[str, ...]]:
    """Return the lemmas of `word` for each part of speech that it can have: "NOUN", "VERB", "ADJ" or "ADV"."""
    from lemminflect import getAllLemmas

    return getAllLemmas(word)


@lru_cache(4096)
def singularize(noun: str) -> str:
    """Return the singular of a lowercase plural noun, and any other word unchanged.

    inflect assumes that its input is plural ("bus" becomes "bu"), so a dictionary must confirm its result.
    """
    lemmas = get_lemmas(noun).get("NOUN", ())
    if len(lemmas) == 1 or lemmas[:1] == (noun,):
        return lemmas[0]
    tag = load_tag_lexicon().get(noun, "NN")
    if not lemmas and not (noun.isalpha() and tag in ("NN", "NNS")):
        return noun
    singular = _load_inflect_engine().singular_noun(noun) or noun
    if lemmas:
        return singular if singular in lemmas and singular != noun else lemmas[0]  # "leaf", not "leave"
    is_plural = tag == "NNS" or noun.endswith("sses") or load_tag_lexicon().get(singular) == "NN"
    return singular if is_plural else noun


def get_indefinite_article(name: str) -> str:
    """Return "a" or "an", by the pronunciation of the first word of `name`."""
    first_word = name.split()[0]  # given the whole name, inflect would take the "A" of "A frame" for an article
    return _load_inflect_engine().a(first_word).split()[0]


@cache
def _load_inflect_engine() -> "inflect.engine":
    # typeguard's documented switch skips its instrumentation of inflect, which is nearly all of the import time.
    with _load_lock:
        was_unset = "TYPEGUARD_DISABLE" not in os.environ
        os.environ.setdefault("TYPEGUARD_DISABLE", "1")
        try:
            import inflect
        finally:
            if was_unset:
                del os.environ["TYPEGUARD_DISABLE"]
    engine = inflect.engine()
    for word in lexicons.VOWEL_SOUND_EXCEPTIONS:
        engine.defan(word)
    return engine
