"""Finishes a structured answer: validates it, corrects refuted booleans, and withholds doubtful fields."""

import json
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from operator import getitem
from typing import Any

from counterview.agents.field_confidence import FieldEstimate, estimate_fields
from counterview.agents.query_context import QueryContext
from counterview.core.json_leaves import JsonLeaf, list_json_leaves
from counterview.core.query import SamplingParams
from counterview.core.response_schema import IncompleteAnswerError, ResponseSchema
from counterview.decoders.decoder import FusionDecoder
from counterview.decoders.draft import Draft
from counterview.engine.coroutines import ModelCoroutine, run_in_thread
from counterview.reports import Answer

MAX_NOTED_FIELDS = 5


def can_edit_fields(context: QueryContext) -> bool:
    """Whether the JSON may change after decoding, so that it cannot be streamed."""
    return bool(context.query.min_confidence) or _can_correct_fields(context)


def verify_fields(context: QueryContext, decoder: FusionDecoder, draft: Draft) -> ModelCoroutine[Draft]:
    """Return a finished draft with its fields' confidences and edits. An incomplete one is returned unchanged."""
    schema = context.query.response_format
    assert schema
    if draft.finish_reason == "length":
        return draft
    document = schema.parse_json(draft.text)
    estimates = yield from estimate_fields(context, draft, list_json_leaves(draft.text))
    # Each edit validates the whole document, which for a large one would delay other queries on the engine's thread.
    edit_fields = partial(_edit_fields, context, schema, document, estimates)
    confidences, corrected_names, withheld_names = yield from run_in_thread(edit_fields)
    if corrected_names or withheld_names:
        draft = _replace_text(decoder, draft, json.dumps(document, ensure_ascii=False))
    outcomes = [f"scored {len(confidences)} field{'s' * (len(confidences) != 1)}"]
    for verb, names in (("corrected", corrected_names), ("withheld", withheld_names)):
        if names:
            outcomes.append(f"{verb} {', '.join(names) if len(names) <= MAX_NOTED_FIELDS else len(names)}")
    joint_confidence = math.prod(value for name, value in confidences.items() if name not in withheld_names)
    draft = draft.copy_with(field_confidence=confidences, confidence=joint_confidence)
    return draft.add_note("fields", " and ".join(outcomes))


def parse_answer(context: QueryContext, answer: Answer) -> ModelCoroutine[Any]:
    """Return the value of `answer.parsed`. A pydantic model's validators are user code, so they get a thread."""
    schema = context.query.response_format
    assert schema
    if answer.finish_reason == "length":
        error = IncompleteAnswerError(
            f"the JSON is incomplete after {len(answer.token_ids):,} tokens; increase max_new_tokens, "
            f"or bound the schema with maxItems and maxLength: {answer.text!r:.200}"
        )
        error.answer = answer
        raise error
    if schema.model_class:
        return (yield from run_in_thread(partial(schema.parse_model, answer.text)))
    return json.loads(answer.text)


def _edit_fields(
    context: QueryContext, schema: ResponseSchema, document: Any, estimates: Sequence[FieldEstimate]
) -> tuple[dict[str, float], list[str], list[str]]:
    """Edit `document` in place. Return the confidences, and the names of the corrected and the withheld leaves."""
    confidences, corrected_names, withheld_names = {}, [], []
    for leaf, confidence, is_correctable in estimates:
        is_refuted = is_correctable and confidence < 0.5 and _can_correct_fields(context)
        if is_refuted and _replace_leaf(schema, document, leaf, not leaf.value):
            confidence = 1 - confidence
            corrected_names.append(leaf.name)
        is_doubtful = confidence < context.query.min_confidence and leaf.value is not None
        if is_doubtful and (_replace_leaf(schema, document, leaf, None) or _remove_leaf(schema, document, leaf)):
            withheld_names.append(leaf.name)
        confidences[leaf.name] = confidence
    return confidences, corrected_names, withheld_names


def _can_correct_fields(context: QueryContext) -> bool:
    has_probes = bool(context.images) and context.method.confidence.enabled
    return has_probes and bool(context.method.checks) and context.query.check_mode == "correct"


def _replace_leaf(schema: ResponseSchema, document: Any, leaf: JsonLeaf, value: Any) -> bool:
    """Set the leaf in place if the document stays valid, and return whether it did."""
    if not leaf.path:
        return False
    parent, key = reduce(getitem, leaf.path[:-1], document), leaf.path[-1]
    previous_value, parent[key] = parent[key], value
    if violation := schema.find_violation(document):
        parent[key] = previous_value
    return not violation


def _remove_leaf(schema: ResponseSchema, document: Any, leaf: JsonLeaf) -> bool:
    """Remove the leaf's key in place if the document stays valid, and return whether it did."""
    if not leaf.path or isinstance(leaf.path[-1], int):
        return False
    parent = reduce(getitem, leaf.path[:-1], document)
    previous_entries = dict(parent)
    del parent[leaf.path[-1]]
    if violation := schema.find_violation(document):
        parent.clear()
        parent.update(previous_entries)
    return not violation


def _replace_text(decoder: FusionDecoder, draft: Draft, text: str) -> Draft:
    """The edited JSON may be longer than the original, so the token limit does not apply to it."""
    decoder = replace(decoder, grammar=None, sampling=SamplingParams(max_new_tokens=2 * len(text.encode()) + 2))
    draft = decoder.append_final_text(draft.copy_with(verified_end=0).truncate_at(0), text)
    return draft.copy_with(text=text, verified_end=len(text), finish_reason="stop")
