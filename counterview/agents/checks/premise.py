"""The `premise` check, for the objects that a question presupposes."""

from dataclasses import replace

from counterview.agents.checks.closed_ended import replace_answer
from counterview.agents.checks.registry import CheckInputs, register_builtin_check
from counterview.agents.query_context import QueryContext
from counterview.core.answer import Check
from counterview.decoders.draft import Draft
from counterview.engine.coroutines import ModelCoroutine, gather_results
from counterview.grounding.answer_reading import read_yes_or_no
from counterview.grounding.claim_verification import ClaimVerifier
from counterview.models.types import Prompt
from counterview.nlp.claim_extraction import extract_premise_claims
from counterview.nlp.entity import Entity


def _has_presuppositions(context: QueryContext, draft: Draft) -> bool:
    return not draft.verified_end and len(context.images) == 1 and bool(context.parsed_question.presuppositions)


@register_builtin_check("premise", _has_presuppositions)
def check_premises(inputs: CheckInputs, draft: Draft) -> ModelCoroutine[Draft]:
    """Probes each object that the question presupposes, with its attributes, and says so if one is refuted."""
    context, decoder, _ = inputs
    grounder = yield from context.get_grounder()
    if not grounder.detects_visibility:
        return draft
    parsed = context.parsed_question
    if parsed.may_be_general_knowledge and not (yield from _depends_on_image(context, draft.unverified_text)):
        return draft
    verifier = ClaimVerifier(grounder, context.images, requery_log_odds=grounder.config.premise_log_odds)
    candidates = parsed.presuppositions[: grounder.config.max_premises]
    are_concrete = yield from grounder.nouns.classify_concreteness([entity.head for entity in candidates])
    entities = [entity for entity, is_concrete in zip(candidates, are_concrete) if is_concrete]
    results = [pair for pairs in (yield from gather_results(_verify(verifier, e) for e in entities)) for pair in pairs]
    checks = (*draft.checks, *(check for _, check in results))
    draft = draft.copy_with(checks=checks, check_rounds=(*draft.check_rounds, *verifier.rounds))

    # A question that lists the object's positions, or that asks to read its label, shows that the user sees it.
    is_about_text = parsed.kind == "other" and not parsed.may_be_general_knowledge
    is_seen = is_about_text or (bool(parsed.answer_options) and not parsed.is_open_ended)
    if is_seen or not (failed := [(entity, check) for entity, check in results if not check.passed]):
        return draft
    absent, check = min(failed, key=lambda pair: pair[1].probability)
    doubtful_draft = draft.copy_with(confidence=check.probability)
    doubtful_draft = doubtful_draft.add_note("premise", f"doubted the {absent.name}, but kept the model's answer")
    if not verifier.can_remove(check):
        return doubtful_draft

    def denies_entity(reply: str) -> ModelCoroutine[bool]:
        return (yield from read_yes_or_no(grounder, absent.existence_question, reply)) is False

    template = f"No {absent.name}" if parsed.requests_short_answer else absent.negative_statement
    if denial := (
        yield from replace_answer(context, decoder, draft, template, absent.negative_statement, denies_entity)
    ):
        return denial.copy_with(confidence=1 - check.probability).add_note(
            "premise", f"found no {absent.name}, and said so"
        )
    return doubtful_draft


def _depends_on_image(context: QueryContext, text: str) -> ModelCoroutine[bool]:
    """Whether the model took its answer from the image. It gives general knowledge as readily without one."""
    if not context.backend.has_full_logits:  # scoring a text would take two requests per token
        return False
    pairs = [(Prompt(context.query.question, images), f" {text.strip()}") for images in (tuple(context.images), ())]
    conditional, prior = yield from context.backend.compute_token_logprobs(pairs)
    return sum(conditional) - sum(prior) > context.method.grounding.min_answer_pmi * len(prior)


def _verify(verifier: ClaimVerifier, entity: Entity) -> ModelCoroutine[list[tuple[Entity, Check]]]:
    """Check the object, and its attribute if it is present. Return each check with what its failure denies."""
    results = []
    for claim in extract_premise_claims(entity):
        [probability] = yield from verifier.estimate_claims([claim])
        check = verifier.make_check(entity.name, claim, probability).model_copy(update={"span": None})
        is_proper_name = claim.kind == "object" and check.text.istitle()
        results.append((replace(entity, name=check.text if is_proper_name else claim.statement), check))
        if not check.passed:
            break
    return results
