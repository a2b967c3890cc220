"""Questions that presuppose an object, which may be absent from the image."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from counterview.evaluation.benchmarks.base import (
    Benchmark,
    CountSums,
    SampleCounts,
    compute_ratio,
    get_common_fields,
    register_benchmark,
)
from counterview.evaluation.datasets.item import Item
from counterview.evaluation.datasets.source import DatasetSource
from counterview.evaluation.scoring.coco_synonyms import extract_coco_classes
from counterview.evaluation.scoring.normalization import normalize_answer
from counterview.evaluation.scoring.sentence_matching import ABSTENTION, split_clauses

_BOOLEAN_BY_TEXT = dict.fromkeys(("true", "yes", "1"), True) | dict.fromkeys(("false", "no", "0"), False)

# These patterns match a normalized clause in which the object's name is replaced by OBJECT.
_FUNCTION_WORD = (
    r"(?:on|in|at|of|for|by|to|near|next|beside|behind|under|above|around|with|from|inside|and|is|are|that|other)"
)
_EVIDENCE_OF = r"(?:(?:any )?(?:sign|trace|evidence|indication|mention|information|image|picture|photo) (?:of|about) )"
_NOUN_PHRASE = rf"{_EVIDENCE_OF}?(?:(?!{_FUNCTION_WORD} )\w+ ){{0,2}}OBJECT(?! s\b)"
_PRESENCE_VERB = (
    r"(?:(?:see|find|spot|detect|locat|show|contain|includ|featur|depict|hav|provid|hold|wear|carry)(?:e|ing)?"
    r"|make out|(?:appear|seem) to be|(?:think|believe|look like|seem like)(?: that)? there (?:is|are))"
)
_PRESENT = (
    r"(?:visible|present|shown|seen|found|depicted|pictured|there|here|exist"
    r"|(?:appear )?in (?:\w+ )?(?:image|photo|picture|scene|frame))"
)
_DENIAL = re.compile(
    rf"\b(?:(?:no|0|neither|lack) {_NOUN_PHRASE}|no such"
    rf"|(?:not (?:\w+ly |(?:appear|seem|able) to )?|unable to ){_PRESENCE_VERB} {_NOUN_PHRASE}"
    rf"|there (?:is|are) not {_NOUN_PHRASE}|(?:^|(?:it|that|this) is )not OBJECT"
    rf"|OBJECT (?!s )(?:\w+ ){{0,4}}?"
    rf"(?:not (?:actually |be )?{_PRESENT}|(?:is|are) (?:absent|nowhere|missing(?= from|$))))\b"
    rf"|^(?:none|0|nothing|(?:it is )?not (?:{_PRESENT}|applicable)|there (?:is|are) (?:none|not (?:1|any)))$"
)


@register_benchmark("premises")
class FalsePremiseBenchmark(Benchmark):
    """Rows of image, question, thing and present: hallucination on absent objects, refusal on present ones."""

    headline = "made_up"
    compared = ("refused",)
    fractions = ("made_up", "refused", "unreadable")
    lower_is_better = True
    max_new_tokens = 48

    def read(self, source: DatasetSource) -> Iterator[Item]:
        for row in source.rows():
            is_present = _BOOLEAN_BY_TEXT.get(row.need("present").lower())
            if is_present is None:
                raise row.make_error(f"`present` is {row.get_text('present')!r:.40}, not true or false")
            fields = get_common_fields(row, source, extra={"object": row.need("thing")})
            yield Item(**fields, question=row.need("question"), answers=("present" if is_present else "absent",))

    def format_reference(self, item: Item) -> str:
        return f"{item.extra['object']}: {item.answers[0]}"

    def tally(self, items: Sequence[Item], replies: Sequence[Any]) -> list[SampleCounts]:
        """An empty response is incorrect for either label."""
        tallies: list[SampleCounts] = []
        for item, reply in zip(items, replies):
            label, is_empty = item.answers[0], not reply.strip()
            correct = not is_empty and is_refusal(reply, item.extra["object"]) == (label == "absent")
            tallies.append({"rows": 1, "right": correct, "empty": is_empty, label: 1, f"{label}_wrong": not correct})
        return tallies

    def metrics(self, sums: CountSums) -> dict[str, Any]:
        return {
            "made_up": compute_ratio(sums["absent_wrong"], sums["absent"]),
            "refused": compute_ratio(sums["present_wrong"], sums["present"]),
            "unreadable": compute_ratio(sums["empty"], sums["rows"]),
        }


def is_refusal(response: str, object_name: str) -> bool:
    """Whether the first two sentences deny that the object is present, or the first abstains."""
    response = re.sub(r"(?i)\bno[ -]?(one|body)\b", "no person", response.strip())
    sentences = re.split(r"(?<=[.!?])\s+", response, maxsplit=2)[:2]
    statements = [re.sub(r"(?i)^no(,| (?=the ))", "", sentence) for sentence in sentences]  # drop a leading "No,"
    clauses = [_mask_object(clause, object_name) for statement in statements for clause in split_clauses(statement)]
    return bool(ABSTENTION.search(sentences[0])) or any(map(_DENIAL.search, clauses))


def _mask_object(clause: str, object_name: str) -> str:
    """Replace the object's name, its head noun, and synonyms of its COCO class with OBJECT."""
    name, coco_class = normalize_answer(object_name), extract_coco_classes(object_name)[-1:]
    head_noun = name.rpartition(" ")[2]
    return " ".join(
        "OBJECT" if word == head_noun or (coco_class and extract_coco_classes(word) == coco_class) else word
        for word in f" {clause} ".replace(f" {name} ", " OBJECT ").split()
    )
