"""Probes: yes/no questions to the model about an image whose prefix is cached."""

from collections.abc import Sequence
from functools import cached_property

from torch import Tensor

from counterview.core.answer import Round
from counterview.core.lazy_image import LazyImage
from counterview.engine.backend import Backend, NormalizedBox
from counterview.engine.coroutines import ModelCoroutine
from counterview.models.types import AttentionRequest, ImageAttention, Prompt
from counterview.nlp.entity import Entity
from counterview.nlp.morphology import load_tag_lexicon

YES_OR_NO_INSTRUCTION = " Please answer yes or no."
PROBE_POSITION_COUNT = 3  # the tokens whose attention `compute_attention` reads
ALTERNATIVE_CANDIDATE_COUNT = 8
MAX_ALTERNATIVES = 2

_ATTRIBUTE_TAGS = ("JJ", "JJR", "VBD", "VBN", "VBG", "NN")
_FEW_SHOT_READINGS = "".join(
    f"Question: {question}\nReply: {reply}\nSo the answer is: {label}\n\n"
    for question, reply, label in [
        ("Is there a dog?", "I can't find a dog anywhere.", "no"),
        ("Is there a lamp?", "Next to the bed is a lamp, but no clock.", "yes"),
        ("Is there a boat?", "It shows a lake without any boat.", "no"),
        ("Is the car on the left?", "The car is on the left, not on the right.", "yes"),
        ("Is there a bird?", "All I see is a tree.", "no"),
        ("Is there a hat?", "There's a hat on the hook.", "yes"),
    ]
)


class VisualProber:
    """Measures a probe's *margin*: the logit of "yes" minus the logit of "no"."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def compute_margin(self, images: Sequence[LazyImage], question: str) -> ModelCoroutine[float]:
        """Return the margin of any yes/no question."""
        return (yield from self.compute_prompt_margin(Prompt(question + YES_OR_NO_INSTRUCTION, tuple(images))))

    def compute_visibility_margin(self, images: Sequence[LazyImage], entity: Entity) -> ModelCoroutine[float]:
        return (yield from self.compute_prompt_margin(Prompt(format_visibility_probe(entity.name), tuple(images))))

    def compute_claim_margin(self, images: Sequence[LazyImage], claim: str) -> ModelCoroutine[float]:
        """Return the margin of a sentence or a phrase, in any language."""
        return (yield from self.compute_prompt_margin(Prompt(format_claim_probe(claim), tuple(images))))

    def compute_attribute_margin(
        self, images: Sequence[LazyImage], entity: Entity, attribute: str
    ) -> ModelCoroutine[float]:
        question = f"Answer yes or no. {entity.copula.title()} the {entity.name} {attribute}?"
        return (yield from self.compute_prompt_margin(Prompt(question, tuple(images))))

    def propose_alternatives(self, entity: Entity, attribute: str) -> ModelCoroutine[list[str]]:
        """Return attributes that exclude `attribute`: the model's continuations of "Is the light green or"."""
        if not self.backend.has_full_logits:  # each would take two more requests per image
            return []
        prefix = f"{entity.copula.title()} the {entity.name} {attribute} or"
        [logits] = yield from self.backend.compute_next_logits([Prompt("Ask a question.", assistant_prefix=prefix)])
        tokens = logits.topk(ALTERNATIVE_CANDIDATE_COUNT).indices.tolist()
        words = [self.backend.get_token_text(token).strip() for token in tokens]
        modifiers = [w for w in words if load_tag_lexicon().get(w) in _ATTRIBUTE_TAGS and w.lower() not in attribute]
        return modifiers[:MAX_ALTERNATIVES]

    def compute_reading_margin(self, question: str, reply: str) -> ModelCoroutine[float]:
        """Return how strongly a reply means "yes", as the model reads it without the image.

        Two scores are added, because small models err differently on them: a few-shot margin, and the log-likelihood
        ratio of the reply after "Yes." and after "No.".
        """
        reading = f"{_FEW_SHOT_READINGS}Question: {question}\nReply: {reply}\nSo the answer is:"
        prompt = Prompt(
            "Say whether each reply means yes or no.", assistant_prefix=reading, shared_prefix=_FEW_SHOT_READINGS
        )
        margin = yield from self.compute_prompt_margin(prompt)
        if not self.backend.has_full_logits:  # the ratio would take two requests per word
            return margin
        pairs = [(Prompt(question, assistant_prefix=opening), f" {reply}") for opening in ("Yes.", "No.")]
        after_yes, after_no = yield from self.backend.compute_token_logprobs(pairs)
        return margin + sum(after_yes) - sum(after_no)

    def compute_prompt_margin(self, prompt: Prompt) -> ModelCoroutine[float]:
        [logits] = yield from self.backend.compute_next_logits([prompt])
        return self.get_margin(logits)

    def compute_attention(self, image: LazyImage, entity: Entity) -> ModelCoroutine[ImageAttention | None]:
        """Return the attention of the presence probe's last name token, the next token and the question mark."""
        question = entity.existence_question
        name_end = question.rindex(" in the image")
        prompt = Prompt(question + YES_OR_NO_INSTRUCTION, (image,))
        request = AttentionRequest(prompt, (name_end - 1, name_end + 1, len(question) - 1))
        return (yield from self.backend.compute_attention(request))

    def get_margin(self, logits: Tensor) -> float:
        yes_tokens, no_tokens = self._answer_tokens
        yes_logit, no_logit = logits[yes_tokens].logsumexp(0), logits[no_tokens].logsumexp(0)
        if not self.backend.has_full_logits:  # an unlisted word counts as the last listed token, which bounds it
            bound = logits[logits > logits.min()].min()
            yes_logit, no_logit = yes_logit.maximum(bound), no_logit.maximum(bound)
        return float(yes_logit - no_logit)

    @cached_property
    def _answer_tokens(self) -> tuple[list[int], list[int]]:
        """The first token of each spelling of "yes" and of "no". One that starts both, such as a space, is left out."""
        yes_tokens, no_tokens = (
            {
                self.backend.encode_continuation("Answer:", space + spelling)[0]
                for space in ("", " ")
                for spelling in word
            }
            for word in (("yes", "Yes"), ("no", "No"))
        )
        return sorted(yes_tokens - no_tokens), sorted(no_tokens - yes_tokens)


def format_visibility_probe(name: str) -> str:
    """It suits any noun, and all nouns share its start."""
    return f"Answer yes or no. Can you clearly see any {name}?"


def format_claim_probe(claim: str) -> str:
    return f'Answer yes or no. Does this image show "{" ".join(claim.split()).rstrip(".")}"?'


def make_probe_round(
    name: str, image: LazyImage, question: str, purpose: str, box: NormalizedBox | None = None
) -> Round:
    """Record a probe for an answer's `rounds`."""
    return Round(name=name, role="check", prompt=question, purpose=purpose, lazy_images=[image], box=box)
