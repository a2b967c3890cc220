"""Grades responses with an LLM judge. Each judgment is logged on arrival, so no request is repeated."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from xxhash import xxh3_128_hexdigest

from counterview.agents import LLMClient, ResponseParseError
from counterview.core.progress import show_progress
from counterview.evaluation.benchmarks.llm_judged import LLMJudgedBenchmark
from counterview.evaluation.datasets.item import Item
from counterview.evaluation.runs.jsonl_log import JsonlLog
from counterview.evaluation.runs.schemas import JudgmentRecord

MAX_CONCURRENT_REQUESTS = 4


def judge_responses(
    judge: LLMClient, benchmark: LLMJudgedBenchmark, responses: Sequence[tuple[Item, str]], log_path: Path
) -> list[list[float] | None]:
    """Return each response's ratings, or None if the judge's output is unparseable. Equal prompts are sent once."""
    log = JsonlLog(log_path, JudgmentRecord)
    prompts = [benchmark.build_judge_prompt(item, response) for item, response in responses]
    hashes = [xxh3_128_hexdigest(prompt.encode()) for prompt in prompts]
    ratings_by_hash = {record.brief: record.ratings for record in log if record.judge == judge.name}
    pending = {
        prompt_hash: prompt for prompt_hash, prompt in zip(hashes, prompts) if prompt_hash not in ratings_by_hash
    }

    def request_ratings(prompt: str) -> list[float] | None:
        try:
            return judge.request_parsed(prompt, benchmark.parse_ratings, benchmark.format_instruction)
        except ResponseParseError:
            return None

    with show_progress("Judging", len(pending)) as advance, ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS) as executor:
        for prompt_hash, ratings in zip(pending, executor.map(request_ratings, pending.values())):
            log.append([JudgmentRecord(judge=judge.name, brief=prompt_hash, ratings=ratings)])
            ratings_by_hash[prompt_hash] = ratings
            advance(1)
    return [ratings_by_hash[prompt_hash] for prompt_hash in hashes]
