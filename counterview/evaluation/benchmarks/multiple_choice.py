"""Generic VLMEvalKit tables and the multiple-choice benchmarks."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile
from string import ascii_uppercase
from typing import Any

from counterview.core.errors import CounterviewError
from counterview.core.query import ONE_WORD_INSTRUCTION
from counterview.evaluation.benchmarks.base import (
    BENCHMARKS,
    Benchmark,
    CountSums,
    compute_ratio,
    get_common_fields,
    register_benchmark,
    split_instruction,
)
from counterview.evaluation.datasets.item import Item
from counterview.evaluation.datasets.source import DatasetSource, parse_list_cell
from counterview.evaluation.datasets.table_reader import Row

SELECT_INSTRUCTION = "\nPlease select the correct answer from the options above."
CHINESE_SELECT_INSTRUCTION = "\n请直接回答选项字母。"
LETTER_INSTRUCTION = "\nAnswer with the option's letter from the given choices directly."
ROTATION_INDEX_STRIDE = 10**6  # MMBench's rotations of one question have indices that differ by multiples of this
BENCHMARK_BY_FILE_KEYWORD = {"chartqa": "chartqa"} | dict.fromkeys(("docvqa", "infovqa", "infographicvqa"), "docvqa")
BENCHMARK_BY_FILE_KEYWORD |= dict.fromkeys(("textvqa", "vqav2", "vizwiz"), "textvqa")


@register_benchmark("vqa")
class Vqa(Benchmark):
    """Any VLMEvalKit TSV, or a table of image, question, answer and optional columns A, B…"""

    has_inline_options = False
    is_chinese: bool | None = None  # None detects the script of each question

    def resolve_for_file(self, file_name: str) -> Benchmark:
        """As in VLMEvalKit, the file name selects a dataset-specific metric."""
        normalized = re.sub(r"[\W_]", "", file_name.lower())
        matches = (BENCHMARKS[name] for keyword, name in BENCHMARK_BY_FILE_KEYWORD.items() if keyword in normalized)
        return next(matches, self) if type(self) is Vqa else self

    def read(self, source: DatasetSource) -> Iterator[Item]:
        return (self.make_item(row, source) for row in source.rows())

    def make_item(self, row: Row, source: DatasetSource) -> Item:
        question, answer = row.need("question", "text"), row.need("answer", "answers", "label")
        fields = get_common_fields(row, source)
        # Option columns are consecutive from A, so an unrelated column `x` is not one.
        letters = takewhile(lambda letter: row.has_column(letter.lower()), ascii_uppercase)
        if options := {letter: text for letter in letters if (text := _get_optional_text(row, letter.lower()))}:
            hint = _get_optional_text(row, "hint")
            lines = [f"Question: {question}", "Options:", *(f"{letter}. {text}" for letter, text in options.items())]
            is_chinese = re.search("[\u4e00-\u9fff]", question) if self.is_chinese is None else self.is_chinese
            fields |= {
                "question": (f"Hint: {hint}\n" if hint else "") + "\n".join(lines),
                "suffix": CHINESE_SELECT_INSTRUCTION if is_chinese else SELECT_INSTRUCTION,
                "extra": {"stem": question, "hint": hint},
            }
            if answer.upper() in set(ascii_uppercase) and row.has_column(answer.lower()):
                options.setdefault(answer.upper(), "")
            return _make_choice_item(row, options, answer, **fields)
        if self.has_inline_options:
            options = _parse_inline_options(question, r"(?:^|[\s,])\(?([A-F])(?:[:.)] |:$)")
            return _make_choice_item(row, options, answer, **fields, **split_instruction(question, SELECT_INSTRUCTION))
        fields |= split_instruction(question, ONE_WORD_INSTRUCTION)
        try:
            answers = tuple(map(str, parse_list_cell(row.get("answer", "answers", "label"))))
        except CounterviewError as error:
            raise row.make_error(error) from None
        if len(labels := {text.strip().lower().rstrip(".") for text in answers}) == 1 and labels <= {"yes", "no"}:
            return Item(**fields, answers=(*labels,), kind="yes-no")
        return Item(**fields, answers=answers, kind="exact")


@register_benchmark("mmstar")
class MmStar(Vqa):
    """MMStar: multiple-choice questions that depend on the image."""

    has_inline_options = True  # in the Hub copy
    hub = ("Lin-Chen/MMStar", "*.parquet")


@register_benchmark("vilp")
class Vilp(Vqa):
    """ViLP: short answers that contradict the language prior."""


@register_benchmark("mmbench")
class MmBench(Vqa):
    """MMBench EN: multiple choice, scored per row and over all rotations of the options."""

    is_chinese: bool | None = False
    fractions = (*Benchmark.fractions, "circular")
    hub = ("lmms-lab-encoder/MMBench", "en/dev-*.parquet")

    def make_item(self, row: Row, source: DatasetSource) -> Item:
        if not (index := row.need("index")).isdecimal():
            raise row.make_error(f"`index` must be a non-negative integer, not {index!r:.40}")
        return replace(super().make_item(row, source), group=str(int(index) % ROTATION_INDEX_STRIDE))

    def metrics(self, sums: CountSums) -> dict[str, Any]:
        return super().metrics(sums) | {"circular": compute_ratio(sums["groups_right"], sums["groups"])}


@register_benchmark("mmbench-cn")
class MmBenchCn(MmBench):
    """MMBench CN."""

    is_chinese = True
    hub = ("lmms-lab-encoder/MMBench", "cn/dev-*.parquet")


@register_benchmark("ccbench")
class CcBench(MmBenchCn):
    """CCBench: questions on Chinese culture, scored like MMBench."""

    hub = ("lmms-lab-encoder/MMBench", "cc/test-*.parquet")


@register_benchmark("mmvp")
class Mmvp(Benchmark):
    """MMVP: pairs of similar images, where both answers must be correct."""

    headline = "pair_accuracy"
    fractions = (*Benchmark.fractions, "pair_accuracy")
    hub = ("lmms-lab-eval/MMVP", "data/*.parquet")

    def read(self, source: DatasetSource) -> Iterator[Item]:
        for position, row in enumerate(source.rows("Questions.csv")):
            index, options_text, pair = row.need("lndex", "index"), row.need("options"), f"pair {position // 2}"
            try:
                images = source.images(row) if row.get("image") else (source.resolve_image_path(f"{index}.jpg"),)
            except CounterviewError as error:
                raise row.make_error(error) from None
            fields = get_common_fields(row, source, images=images, group=pair, extra={"image_key": pair})
            fields["id"] = int(index) if index.isdecimal() else index
            fields |= {"question": f"{row.need('question')} {options_text}", "suffix": LETTER_INSTRUCTION}
            options = _parse_inline_options(options_text, r"\(([a-fA-F])\)")
            yield _make_choice_item(row, options, row.need("correct answer", "answer"), **fields)

    def metrics(self, sums: CountSums) -> dict[str, Any]:
        return super().metrics(sums) | {"pair_accuracy": compute_ratio(sums["groups_right"], sums["groups"])}


def _get_optional_text(row: Row, column: str) -> str:
    """`None`, `NA` and `null` are valid options. Only the Hub's Parquet files encode a missing value, as `nan`."""
    text = row.get_text(column)
    return "" if text == "nan" and row.path.suffix == ".parquet" else text


def _parse_inline_options(text: str, letter_pattern: str) -> dict[str, str]:
    _, *parts = re.split(letter_pattern, text)
    return {letter.upper(): option.strip(" ,\n") for letter, option in zip(parts[::2], parts[1::2])}


def _make_choice_item(row: Row, options: dict[str, str], answer: str, **fields: Any) -> Item:
    letter = answer.strip("(). ").upper()
    if letter not in options:
        letter = next((key for key, text in options.items() if text.lower() == answer.lower()), "")
    if not letter:
        raise row.make_error(f"the answer {answer!r:.40} is not one of the options {', '.join(options)}")
    warning = "" if options[letter] else "the correct option is empty, so only its letter is accepted"
    return Item(**fields, options=options, answers=(letter,), kind="choice", warning=warning)
