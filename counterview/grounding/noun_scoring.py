"""Scores nouns from next-token distributions. One forward pass rates every noun at once, by its first token."""

from collections.abc import Hashable, Sequence

import torch
from cachetools import LRUCache
from torch import Tensor

from counterview.core.lazy_image import LazyImage
from counterview.engine.backend import Backend
from counterview.engine.coroutines import ModelCoroutine
from counterview.models.types import Prompt
from counterview.nlp.entity import is_concrete_noun, singularize

type Contexts = tuple[tuple[str, str], ...]  # each is a request, and the start of a reply whose next word is a noun

CONCRETE_CONTEXTS: Contexts = (
    ("Name things that you can touch.", "hammer, pillow, doctor, river, onion, rabbit, ladder,"),
    ("Name things.", "goats, farmers, bricks, coins, ropes, lemons,"),
    ("What is in the room?", "Next to the"),
    ("What is in the room?", "He is standing next to a"),
    ("What is in the room?", "I can see two"),
)
ABSTRACT_CONTEXTS: Contexts = (
    ("Name abstract nouns.", "idea, reason, method, quality, style, manner, aspect,"),
    ("Name abstract nouns.", "ways, factors, efforts, qualities, aspects, moments,"),
    ("Explain it.", "This explains its overall"),
    ("Explain it.", "It is a matter of"),
    ("Explain it.", "It has a certain"),
    ("Explain it.", "They differ in their"),
)
LISTING_CONTEXTS: Contexts = (
    ("List the objects in the image.", ""),
    ("List the objects in the image.", "I can see a"),
    ("Describe this image in detail.", "The image shows a"),
)
MAX_CACHED_DISTRIBUTIONS = 64
NEUTRAL_PMI = 1.0  # the default `pmi_weights` map it to log-odds of zero


class NounScorer:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._logprobs: LRUCache[Hashable, Tensor] = LRUCache(MAX_CACHED_DISTRIBUTIONS)

    def classify_concreteness(self, nouns: Sequence[str]) -> ModelCoroutine[list[bool]]:
        """Return whether each noun is more probable where an object is expected than where an abstract noun is."""
        if not nouns or not self._backend.has_full_logits:
            return [is_concrete_noun(noun.lower()) for noun in nouns]
        concrete = yield from self._compute_mean_logprobs(CONCRETE_CONTEXTS)
        abstract = yield from self._compute_mean_logprobs(ABSTRACT_CONTEXTS)
        return [bool(concrete[token] > abstract[token]) for token in map(self._get_first_token, nouns)]

    def compute_image_pmi(self, images: Sequence[LazyImage], noun: str) -> ModelCoroutine[float]:
        """Return a noun's pointwise mutual information with the images, in nats, where the model lists objects."""
        if not self._backend.has_full_logits:
            return NEUTRAL_PMI
        conditional = yield from self._compute_mean_logprobs(LISTING_CONTEXTS, tuple(images))
        prior = yield from self._compute_mean_logprobs(LISTING_CONTEXTS)
        tokens = sorted({self._get_first_token(form) for form in (noun, singularize(noun))})
        return float(conditional[tokens].logsumexp(0) - prior[tokens].logsumexp(0))

    def _compute_mean_logprobs(self, contexts: Contexts, images: tuple[LazyImage, ...] = ()) -> ModelCoroutine[Tensor]:
        key = (contexts, *(image.digest for image in images))
        if (logprobs := self._logprobs.get(key)) is None:
            prompts = [Prompt(text, images, assistant_prefix=reply) for text, reply in contexts]
            rows = yield from self._backend.compute_next_logits(prompts)
            self._logprobs[key] = logprobs = torch.stack(rows).log_softmax(1).mean(0)
        return logprobs

    def _get_first_token(self, noun: str) -> int:
        tokens = self._backend.encode_continuation("a", f" {noun}")
        return next(token for token in tokens if self._backend.get_token_text(token).strip())
