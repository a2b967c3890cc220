"""Extracts a label from a response. None means unparseable, which is scored as incorrect and reported."""

import re
from collections.abc import Mapping

from counterview.core.query import ONE_WORD_INSTRUCTION
from counterview.evaluation.datasets.item import Item
from counterview.evaluation.scoring.normalization import normalize_answer
from counterview.evaluation.scoring.sentence_matching import ABSTENTION, infer_yes_no, match_answer


def strip_reasoning(text: str) -> str:
    """Remove a leading `<think>` block, which older records include. An unterminated block leaves no answer."""
    return text.rpartition("</think>")[2].partition("<think>")[0].strip() if "think>" in text else text


def extract_answer(item: Item, response: str) -> str | None:
    """A short answer may appear in a sentence, unless the item's instruction asks for one word."""
    response = strip_reasoning(response)
    if item.kind == "yes-no":
        return extract_yes_no(response, item.question)
    if item.kind == "choice":
        return extract_choice(response, item.options, item.extra.get("stem") or item.question)
    normalized, references = normalize_answer(response), [normalize_answer(answer) for answer in item.answers]
    if normalized in references or item.suffix == ONE_WORD_INSTRUCTION:
        return normalized or None
    return match_answer(response, item.question + item.suffix, references) or normalized or None


def is_correct(item: Item, response: str) -> bool:
    references = map(normalize_answer, item.answers) if item.kind == "exact" else item.answers
    return extract_answer(item, response) in references


def extract_yes_no(response: str, question: str = "") -> str | None:
    """An explicit yes or no takes precedence. A statement such as "There is a dog" is compared with `question`."""
    text = re.sub(r"\bno doubt\b|[*`]", "", strip_reasoning(response).lower()).strip()
    if re.match(r"\W*(yes|no)\W+((or|and)\W+)?(?!\1)(yes|no)\W*$", text):  # both labels
        return None
    if leading_label := re.match(r"\W*(yes|no)\s*([,.!;:\n]|$)", text):
        return leading_label[1]
    if chinese_label := re.match(r"(?:(是的?)|否|不是|没有)([，。！,.]|$)", text):
        return "yes" if chinese_label[1] else "no"
    labels = set(re.findall(r"\byes\b|\bno\b(?! [a-z])", text))
    if labels or ABSTENTION.search(text.partition(". ")[0]):
        return labels.pop() if len(labels) == 1 else None
    return "no" if text.startswith("no ") else infer_yes_no(text, question)


def extract_choice(response: str, options: Mapping[str, str], question: str = "") -> str | None:
    """Return the option letter, trying an explicit letter, an option's text, an isolated letter, then a sentence."""
    text = re.sub(r"[*`]", "", strip_reasoning(response)).strip()
    letter, normalized = f"([{''.join(options)}])", normalize_answer(text)
    explicit_match = (
        re.fullmatch(rf"\W*{letter}\W*", text, re.IGNORECASE)
        or re.search(
            rf"(?i:answer|答案)(?:\s+is|是|为)?\s*[:：]?\s*(?i:option\s+)?"
            rf"(?:\((?i:{letter})\)|(?!A +(?!because)[a-z]){letter}(?![A-Za-z])|(?i:{letter})\W*$)",
            text,
        )
        or re.match(rf"\(?{letter}[).:：。、](?!\w\.)", text, re.IGNORECASE)
    )
    if explicit_match:
        return next(filter(None, explicit_match.groups())).upper()
    text_matches = {key for key, option in options.items() if normalized and normalize_answer(option) == normalized}
    isolated_letters = re.findall(rf"(?<![A-Za-z0-9])(?!A +(?!or |and |is )[a-z]){letter}(?![A-Za-z0-9'])", text)
    if matches := text_matches or set(isolated_letters):
        return matches.pop() if len(matches) == 1 else None
    letter_by_text = {normalize_answer(option): key for key, option in options.items() if normalize_answer(option)}
    return letter_by_text.get(match_answer(text, question, list(letter_by_text), are_options=True) or "")
