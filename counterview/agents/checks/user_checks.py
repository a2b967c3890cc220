"""The public interface for checks: a plain function from a sentence to its results."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

from PIL import Image

from counterview.agents.checks.registry import CHECKS, CheckInputs, RegisteredCheck
from counterview.agents.checks.text_edits import finish_at_verified_text, replace_span
from counterview.agents.query_context import QueryContext
from counterview.core.answer import Check, ClaimKind
from counterview.core.confidence_config import sigmoid
from counterview.core.errors import CounterviewError, PluginError, wrap_plugin_errors
from counterview.core.query import validate_text
from counterview.core.registry import get_docstring_summary
from counterview.decoders.decoder import generate_text
from counterview.decoders.draft import Draft
from counterview.engine.coroutines import ModelCoroutine, run_in_thread
from counterview.models.types import Prompt


@dataclass(frozen=True)
class CheckRequest:
    """A check's input.

    Attributes:
        text: The sentence to check.
        preceding_text: The part of the answer that has already passed.
        question: The user's question.
    """

    text: str
    preceding_text: str
    question: str
    _context: QueryContext = field(repr=False)

    @property
    def images(self) -> list[Image.Image]:
        """Copies of the query's images."""
        return [image.pixels.copy() for image in self._context.images]

    def ask_yes_no(self, question: str) -> float:
        """Return the model's probability of "yes" against "no" for a question about the images. It is uncalibrated."""
        validate_text(question)
        runtime = self._context.runtime
        prober = runtime.calibration_store.uncalibrated.prober
        return sigmoid(runtime.engine.run(prober.compute_margin(self._context.images, question)))

    def ask(self, question: str, max_new_tokens: int = 32) -> str:
        """Return the model's greedy, unchecked answer to a question about the images."""
        validate_text(question)
        context = self._context
        return context.runtime.engine.run(
            generate_text(context.backend, Prompt(question, context.images), max_new_tokens)
        )


@dataclass(frozen=True)
class CheckResult:
    """A check's verdict on part of a sentence.

    Attributes:
        text: That part. It must occur in `CheckRequest.text`.
        probability: That the images support it.
        passed: By default, whether `probability` is at least 0.5.
        replacement: Text to put in its place if it failed. An empty string deletes it; None keeps and reports it.
        start: Its offset in `CheckRequest.text`. By default, that of its first occurrence.
        kind: What it claims: "object", "attribute", "count", "relation" or "sentence".
    """

    text: str
    probability: float
    passed: bool | None = None
    replacement: str | None = None
    start: int | None = None
    kind: ClaimKind = "object"


type UserCheck = Callable[[CheckRequest], Iterable[CheckResult] | CheckResult | None]


def register_check[F: UserCheck](name: str) -> Callable[[F], F]:
    """Return a decorator that registers `function(request)`, which returns or yields any number of `CheckResult`s.

    The default method calls it on every sentence, before that sentence is streamed. Another method does if its `checks`
    setting names it. It runs in a thread of its own, so it may block.

    Args:
        name: What a method's `checks` setting calls it.

    Raises:
        CounterviewError: If `name` is invalid.
    """
    if not isinstance(name, str):
        raise CounterviewError('give the check a name: @register_check("name")')

    def register(function: F) -> F:
        run = partial(_run_user_check, name, function)
        CHECKS.add(name, RegisteredCheck(run, lambda *_: True, get_docstring_summary(function), is_plugin=True))
        return function

    return register


def _run_user_check(name: str, function: UserCheck, inputs: CheckInputs, draft: Draft) -> ModelCoroutine[Draft]:
    context, decoder, _ = inputs
    sentence = draft.unverified_text.lstrip()
    offset = draft.unverified_end - len(sentence)
    request = CheckRequest(sentence, draft.text[: draft.verified_end], context.query.question, context)
    results = yield from run_in_thread(partial(_call_and_validate, name, function, request, offset))
    draft = draft.copy_with(checks=(*draft.checks, *(check for check, _ in results)))

    replacements = {check.span: text for check, text in results if check.span and not check.passed and text is not None}
    replacements = replacements if context.query.check_mode == "correct" else {}
    previous_start = draft.unverified_end
    for (start, end), replacement in sorted(replacements.items(), reverse=True):
        if end > previous_start:
            raise PluginError(f"check {name!r} returned replacements that overlap")
        remainder = draft.text[offset:start] + replacement + draft.text[end : draft.unverified_end]
        if not remainder.strip():
            return _retract_sentence(context, draft, offset).add_note(name, f"ran {name}, which removed a sentence")
        draft, previous_start = replace_span(decoder, draft, start, end, replacement), start
    if replacements:
        return draft.add_note(name, f"ran {name}, which replaced text")
    return draft.add_note(name, draft.notes.get(name, f"ran {name}")) if results else draft


def _retract_sentence(context: QueryContext, draft: Draft, offset: int) -> Draft:
    """Decode the sentence again with another first token, or end the answer after too many attempts."""
    checks = tuple(c.model_copy(update={"span": None}) if c.span and c.span[0] >= offset else c for c in draft.checks)
    draft = draft.copy_with(checks=checks)
    attempt_count = 1 + sum(span.start >= draft.verified_end for span in draft.retracted_spans)
    if attempt_count >= context.method.grounding.max_repair_attempts:
        return finish_at_verified_text(draft, "stop")
    return draft.truncate_at(offset, suppress_token=True)


def _call_and_validate(
    name: str, function: UserCheck, request: CheckRequest, offset: int
) -> list[tuple[Check, str | None]]:
    """Return each result as a `Check` whose span is in the answer's text, with its replacement."""
    parsed = []
    with wrap_plugin_errors(f"check {name!r}"):
        output = function(request)
        for result in [output] if isinstance(output, CheckResult) else output or ():
            if not isinstance(result, CheckResult):
                raise PluginError(f"check {name!r} returned {type(result).__name__}, not CheckResult")
            start = request.text.find(result.text) if result.start is None else result.start
            if not result.text or start < 0 or not request.text.startswith(result.text, start):
                raise PluginError(f"check {name!r} returned the text {result.text!r:.60}, which is not in the sentence")
            if not 0 <= result.probability <= 1:
                raise PluginError(f"check {name!r} returned the probability {result.probability}, outside 0 to 1")
            if result.replacement is not None:
                validate_text(result.replacement)
            passed = result.probability >= 0.5 if result.passed is None else result.passed
            span = offset + start, offset + start + len(result.text)
            check = Check(text=result.text, span=span, probability=result.probability, passed=passed, kind=result.kind)
            parsed.append((check, result.replacement))
    return parsed
