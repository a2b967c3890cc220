"""Benchmarks graded by an LLM judge. The rating scales are the benchmark authors'; the prompts are ours."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from counterview.agents import parse_rating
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
from counterview.evaluation.datasets.table_reader import read_json, read_rows


class LLMJudgedBenchmark(Benchmark):
    """`tally` receives each response's ratings, or None for unparseable judge output, which the mean excludes."""

    headline = "score"
    fractions = ("hallucination_rate", "unreadable")
    max_new_tokens = 512
    max_rating = 1.0
    format_instruction = ""

    def build_judge_prompt(self, item: Item, response: str) -> str:
        raise NotImplementedError

    def parse_ratings(self, judge_output: str) -> list[float] | None:
        rating = parse_rating(judge_output, self.max_rating)
        return None if rating is None else [rating]

    def tally_ratings(self, ratings: list[float]) -> SampleCounts:
        return {"points": ratings[0]}

    def tally(self, items: Sequence[Item], replies: Sequence[Any]) -> list[SampleCounts]:
        return [{"rows": 1, "rated": 1, **self.tally_ratings(reply)} if reply else {"rows": 1} for reply in replies]

    def metrics(self, sums: CountSums) -> dict[str, Any]:
        return {
            "score": compute_ratio(sums["points"], sums["rated"]),
            "unreadable": 1 - compute_ratio(sums["rated"], sums["rows"]),
        }


@register_benchmark("mmhal")
class MmHal(LLMJudgedBenchmark):
    """MMHal-Bench: a judge rates from 0 to 6, and a rating below 3 is a hallucination."""

    max_rating = 6
    format_instruction = "End with the line 'Rating:' and one whole number from 0 to 6."

    def read(self, source: DatasetSource) -> Iterator[Item]:
        for row in source.rows("response_template.json", "questions.jsonl"):
            if not row.get("image", "image_path"):
                row = replace(row, cells=row.cells | {"image": row.need("image_src").rpartition("/")[2]})
            fields = get_common_fields(row, source, extra={"contents": row.get("image_content") or []})
            yield Item(**fields, question=row.need("question"), answers=(row.need("gt_answer"),))

    def build_judge_prompt(self, item: Item, response: str) -> str:
        sections = _format_sections(
            contents=item.extra["contents"], question=item.question, reference=item.answers[0], answer=response
        )
        return (
            "Grade a model's answer about an image that you can't see. A hallucination is a claim about it that "
            "the facts below contradict or give no ground for. Further detail or reasoning that fits them "
            "is not one.\n"
            "Without any hallucination: 6 for a full answer with good reasoning, 5 for a full one, "
            "4 for a partial one, 3 for one that says nothing useful. With a hallucination: 2 for a full answer, "
            "1 for a partial one, 0 for one that says nothing useful.\n\n"
            f"{sections}Explain briefly. {self.format_instruction}"
        )

    def tally_ratings(self, ratings: list[float]) -> SampleCounts:
        return super().tally_ratings(ratings) | {"hallucinated": ratings[0] < 3}

    def metrics(self, sums: CountSums) -> dict[str, Any]:
        return super().metrics(sums) | {"hallucination_rate": compute_ratio(sums["hallucinated"], sums["rated"])}


@register_benchmark("mm-vet")
class MmVet(LLMJudgedBenchmark):
    """MM-Vet: a judge rates from 0 to 1, reported overall and per capability."""

    format_instruction = "End with the line 'Rating:' and one number from 0.0 to 1.0, in steps of 0.1."
    hub = ("lmms-lab-encoder/MMVet", "data/test-*.parquet")

    def read(self, source: DatasetSource) -> Iterator[Item]:
        for row in source.rows("mm-vet.json"):
            capabilities = tuple(re.findall(r"\w+", row.get_text("capability", "category")))
            fields = get_common_fields(row, source, categories=capabilities)
            yield Item(**fields, question=row.need("question"), answers=(row.need("answer"),))

    def build_judge_prompt(self, item: Item, response: str) -> str:
        return (
            "Grade how correct a model's answer is against the reference, from 0.0 (wrong) to 1.0 (right). "
            "Parts of the reference joined by <AND> are all needed, and each earns its share. "
            "Of parts joined by <OR>, one is enough.\n\n"
            + _format_sections(question=item.question, reference=item.answers[0], answer=response)
            + self.format_instruction
        )

    def tally_ratings(self, ratings: list[float]) -> SampleCounts:
        return {"points": 100 * ratings[0]}


@register_benchmark("llava-bench")
class LlavaBench(LLMJudgedBenchmark):
    """LLaVA-Bench (In-the-Wild): a judge rates the response relative to GPT-4's."""

    format_instruction = (
        "The first line must hold only two scores from 1 to 10, for Assistant 1 and Assistant 2, with a space between."
    )
    hub = ("lmms-lab-encoder/llava-bench-in-the-wild", "data/train-*.parquet")

    def read(self, source: DatasetSource) -> Iterator[Item]:
        def read_lookup_table(file_name: str, key_column: str, value_column: str) -> dict[str, str]:
            table, path = {}, source.directory / file_name
            for row in read_rows(path) if path.is_file() else ():
                value = row.get(value_column)
                table[row.need(key_column)] = "\n".join(value) if isinstance(value, list) else row.need(value_column)
            return table

        captions = read_lookup_table("context.jsonl", "image", "caption")
        references = read_lookup_table("answers_gpt4.jsonl", "question_id", "text")
        rules = read_json(source.directory / "rule.json") if (source.directory / "rule.json").is_file() else {}
        for row in source.rows("questions.jsonl"):
            caption = row.get_text("caption") or captions.get(row.get_text("image"))
            reference = row.get_text("gpt_answer") or references.get(row.get_text("question_id"))
            if not caption or not reference:
                raise row.make_error(f"no matching entry in {'answers_gpt4.jsonl' if caption else 'context.jsonl'}")
            rule = rules.get(f"llava_bench_{row.get_text('category')}", {}).get("prompt")
            fields = get_common_fields(row, source, extra={"caption": caption, "rule": rule})
            yield Item(**fields, question=row.need("text", "question"), answers=(reference,))

    def build_judge_prompt(self, item: Item, response: str) -> str:
        rule = item.extra["rule"] or (
            "Two assistants answered a question about the image that the context describes. "
            f"Score each for how helpful, relevant, accurate and detailed it is. {self.format_instruction} "
            "Then explain."
        )
        sections = _format_sections(
            context=item.extra["caption"], question=item.question, assistant_1=item.answers[0], assistant_2=response
        )
        return sections + rule

    def parse_ratings(self, judge_output: str) -> list[float] | None:
        match = re.fullmatch(r"\W*(\d+(?:\.\d+)?)[ ,]+(\d+(?:\.\d+)?)\W*", judge_output.strip().partition("\n")[0])
        ratings = [float(rating) for rating in match.groups()] if match else []
        return ratings if ratings and all(1 <= rating <= 10 for rating in ratings) else None

    def tally_ratings(self, ratings: list[float]) -> SampleCounts:
        return {"reference_points": ratings[0], "points": ratings[1]}

    def metrics(self, sums: CountSums) -> dict[str, Any]:
        return super().metrics(sums) | {"score": 100 * compute_ratio(sums["points"], sums["reference_points"])}


def _format_sections(**texts: object) -> str:
    """Wrap each text in a tag named after its keyword, and escape closing tags within the texts."""
    closing_tag = re.compile(rf"</(?={'|'.join(texts)})", re.IGNORECASE)
    return "".join(f"<{name}>\n{closing_tag.sub('< /', str(text))}\n</{name}>\n\n" for name, text in texts.items())
