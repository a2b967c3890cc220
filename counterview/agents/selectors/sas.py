"""Self-Augmentation Selection (SAS): the paper's form, and two for small models.

Small models cannot follow the paper's prompt. But they assign a question a higher likelihood after examples of its own
type than after others, which ranks the options.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import zip_longest

import numpy as np
from numpy.typing import NDArray

from counterview.agents.selectors.base import BuiltinSelector, Request, register_selector
from counterview.agents.selectors.sas_prompt import append_question, build_instructions, shorten_question
from counterview.core.answer import Selection
from counterview.core.method import ChoiceConfig
from counterview.decoders.decoder import generate_text
from counterview.engine.coroutines import ModelCoroutine, gather_results
from counterview.models.types import Prompt

MAX_SCORED_CHARACTERS = 200  # of a long question
MAX_REASON_TOKENS = 20
MAX_PAPER_REASON_TOKENS = 48
REASON_STOPS = ("\n", "Choice:")

_REASON_PREFIX = "The answer depends on"
_FEW_SHOT_REASONS = "".join(
    f"Question: {question}\nReason: {_REASON_PREFIX} {reason}.\n\n"
    for question, reason in [
        ("Is the mug left of the jar?", "which is on the left and which is on the right"),
        ("What color is the van?", "the color of the van"),
        ("How many ducks are there?", "how many ducks are present"),
        ("What does the poster say?", "the small text on the poster"),
        ("Is the fan above the desk?", "which is above and which is below"),
        ("Describe this photo.", "the whole scene"),
        ("Is there a goat in the image?", "whether a goat is present"),
        ("Is the coat pink?", "the color of the coat"),
        ("Where is this place?", "the whole scene and its setting"),
        ("Is the rug made of wool?", "the fine texture of the rug"),
        ("What is under the box?", "what is below the box"),
        ("Who is on the right?", "the right side of the image"),
    ]
)


@register_selector("sas-paper")
class SASPaperSelector(BuiltinSelector):
    """The Self-Aug paper's prompt. The options `reasoning` and `examples` give its four forms."""

    question_only = True

    def __init__(self, reasoning: bool = True, examples: bool = True) -> None:
        self.reasoning, self.examples = reasoning, examples

    def select(self, request: Request) -> ModelCoroutine[Selection]:
        backend, instructions = request.backend, build_instructions(request.options, self.reasoning, self.examples)
        prompt, reason = Prompt(append_question(instructions, request.question), shared_prefix=instructions), ""
        if self.reasoning:
            reason_prompt = replace(prompt, assistant_prefix="Reason:")
            reason = yield from generate_text(backend, reason_prompt, MAX_PAPER_REASON_TOKENS, REASON_STOPS)
        prompt = replace(prompt, assistant_prefix=f"Reason: {reason}\nChoice:" if self.reasoning else "Choice:")
        logprobs = yield from backend.compute_token_logprobs([(prompt, f" {name}") for name in request.names])
        # Lists compare lexicographically, so this is greedy decoding constrained to the options' names.
        return Selection(augmentation=request.names[logprobs.index(max(logprobs))], reason=reason, is_generated=True)


@register_selector("sas")
class SASReasoningSelector(BuiltinSelector):
    """The model writes a reason. Each option is scored by the likelihood of the question and of that reason."""

    question_only = True

    def __init__(self, reason_weight: float = 0.25) -> None:
        self.reason_weight = reason_weight

    def select(self, request: Request) -> ModelCoroutine[Selection]:
        task = "Say what the answer to each question about an image depends on."
        reply = f"{_FEW_SHOT_REASONS}Question: {shorten_question(request.question)}\nReason: {_REASON_PREFIX}"
        prompt = Prompt(task, assistant_prefix=reply, shared_prefix=_FEW_SHOT_REASONS)
        reason = yield from generate_text(request.backend, prompt, MAX_REASON_TOKENS, REASON_STOPS)
        question_scores, reason_scores = yield from gather_results(
            [
                _score_question(request),
                _score_text(request, reason, lambda option: _build_option_prompt(option, "Each answer depends on")),
            ]
        )
        best = np.argmax(question_scores + self.reason_weight * reason_scores)
        return Selection(augmentation=request.names[best], reason=f"{_REASON_PREFIX} {reason}", is_generated=True)


@register_selector("sas-rank")
class SASLikelihoodSelector(BuiltinSelector):
    """Chooses the option whose examples make the question most likely. It writes no reason."""

    question_only = True

    def select(self, request: Request) -> ModelCoroutine[str]:
        return request.names[np.argmax((yield from _score_question(request)))]


def _score_question(request: Request) -> ModelCoroutine[NDArray[np.float64]]:
    """Sum two scores whose errors differ: an option's own list is biased by shared nouns, and the mixed list is not."""
    question, examples = (
        shorten_question(request.question, MAX_SCORED_CHARACTERS),
        _interleave_examples(request.options),
    )

    def build_mixed_prompt(option: ChoiceConfig) -> Prompt:
        return Prompt(
            "List questions about an image.", assistant_prefix=examples + _format_label(option), shared_prefix=examples
        )

    separate_scores, mixed_scores = yield from gather_results(
        [
            _score_text(request, question, lambda option: _build_option_prompt(option, _format_label(option))),
            _score_text(request, question, build_mixed_prompt),
        ]
    )
    return separate_scores + mixed_scores


def _score_text(
    request: Request, text: str, build_prompt: Callable[[ChoiceConfig], Prompt]
) -> ModelCoroutine[NDArray[np.float64]]:
    """Return the text's log-likelihood after each option's prompt."""
    pairs = [(build_prompt(option), f" {text}") for option in request.options]
    return np.array([sum(row) for row in (yield from request.backend.compute_token_logprobs(pairs))])


def _format_label(option: ChoiceConfig) -> str:
    return f"Question about {option.defeats}:"


def _format_examples(option: ChoiceConfig) -> list[str]:
    return [f"{_format_label(option)} {example}\n" for example in option.examples]


def _build_option_prompt(option: ChoiceConfig, cue: str) -> Prompt:
    reply = "".join(_format_examples(option)) + cue
    return Prompt(f"List questions about {option.defeats} in an image.", assistant_prefix=reply, shared_prefix=reply)


def _interleave_examples(options: tuple[ChoiceConfig, ...]) -> str:
    """List every example under its label. The order rotates, so that no label predicts the next."""
    rows = zip_longest(*map(_format_examples, options))
    return "".join(line or "" for i, row in enumerate(rows) for line in row[i % len(row) :] + row[: i % len(row)])
