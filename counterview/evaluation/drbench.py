"""The `drbench` workflow: the questions on which a model follows its prior or is sensitive to wording."""

import base64
import csv
import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path

from counterview.core.errors import CounterviewError
from counterview.core.file_io import open_atomic_path
from counterview.core.method import Method
from counterview.core.query import SamplingParams
from counterview.evaluation.benchmarks.base import Benchmark
from counterview.evaluation.datasets.item import Item
from counterview.evaluation.datasets.loader import Dataset, hash_items
from counterview.evaluation.datasets.table_reader import read_json
from counterview.evaluation.metrics.bootstrap import build_score_report, summarize_scores
from counterview.evaluation.reporting.tables import format_category_table, format_table
from counterview.evaluation.runs.conditions import GREEDY, EvalCondition, build_conditions
from counterview.evaluation.runs.ray_executor import RayConfig
from counterview.evaluation.runs.run_directory import RunDirectory
from counterview.evaluation.runs.runner import EvalRunner
from counterview.evaluation.runs.schemas import RUN_FORMAT, ScoreReport
from counterview.evaluation.scoring.answer_extraction import extract_answer, is_correct
from counterview.pipeline_config import PipelineConfig

IMAGE_PROBES, PROMPT_PROBES = ("black", "heavy-noise-500"), ("focus", "language")
SUBSETS = ("bias", "sensitivity", "bs", "whole")
VALIDATION_STRIDE = 5


def assign_subsets(item: Item, original: str, image_probes: Sequence[str], prompt_probes: Sequence[str]) -> list[str]:
    """Compare the extracted answers of the responses. An unparseable answer is not evidence of bias."""
    label = extract_answer(item, original)
    ignores_image = any(extract_answer(item, response) == label for response in image_probes)
    is_biased = label is not None and not is_correct(item, original) and ignores_image
    is_sensitive = any(extract_answer(item, response) != label for response in prompt_probes)
    return list(compress(SUBSETS, (is_biased, is_sensitive, is_biased or is_sensitive, True)))


def run_drbench(
    datasets: Sequence[Dataset],
    config: PipelineConfig,
    sampling: SamplingParams,
    output_directory: Path,
    ray_config: RayConfig | None = None,
) -> str:
    """Build and save the subsets, score the methods on their test rows, and return the tables."""
    items = _merge_datasets(datasets)
    conditions = build_conditions(config.methods, sampling)
    for name in IMAGE_PROBES + PROMPT_PROBES:
        conditions.append(EvalCondition(f"probe-{name}", Method(round0=name), conditions[0].sampling))
    with RunDirectory(output_directory).acquire_lock() as directory:
        content_hash, names = hash_items(items), [dataset.name for dataset in datasets]
        metadata = {"command": "drbench", "benchmarks": names, "questions": len(items), "content": content_hash}
        runner = EvalRunner(directory, config, items, conditions, metadata)
        runner.generate_answers(ray_config)
        responses = {name: seeds[0] for name, seeds in runner.read_responses().items()}
        image_probes = zip(*[responses.pop(f"probe-{name}") for name in IMAGE_PROBES])
        prompt_probes = zip(*[responses.pop(f"probe-{name}") for name in PROMPT_PROBES])
        subsets = list(map(assign_subsets, items, responses[GREEDY], image_probes, prompt_probes))
        _write_subsets(output_directory / "subsets", items, subsets)

        indices = [index for index, item in enumerate(items) if item.extra["split"] == "test"]
        test_items = [_set_subset_categories(items[index], subsets[index]) for index in indices]
        benchmark = Benchmark()
        tallies = {
            name: [benchmark.tally(test_items, [texts[i] for i in indices])] for name, texts in responses.items()
        }
        methods = summarize_scores(benchmark, test_items, tallies, GREEDY)
        report = build_score_report("drbench", benchmark, test_items, methods)
        directory.write_scores(report, markdown := _format_subset_tables(report))
        rows = {
            items[i].id: {"subsets": subsets[i], "right": is_correct(items[i], responses[GREEDY][i])} for i in indices
        }
        membership = {"format": RUN_FORMAT, "model": config.model, "content": content_hash, "rows": rows}
        directory.write_json("subsets.json", membership)
    return markdown


def compare_models(directory_a: Path, directory_b: Path) -> str:
    """Tabulate the overlap of two models' subsets, and each model's greedy accuracy on both."""
    run_a, run_b = runs = [read_json(directory / "subsets.json") for directory in (directory_a, directory_b)]
    if run_a["content"] != run_b["content"]:
        raise CounterviewError(f"{directory_a} and {directory_b} were built from different questions")
    rows = []
    for subset in SUBSETS:
        ids_a, ids_b = ({key for key, row in run["rows"].items() if subset in row["subsets"]} for run in runs)
        accuracies = [
            f"{100 * sum(run['rows'][key]['right'] for key in ids) / len(ids):.1f}" if ids else "–"
            for ids in (ids_a, ids_b)
            for run in runs
        ]
        rows.append([subset, len(ids_a), len(ids_b), len(ids_a & ids_b), *accuracies])
    header = ["subset", "A's rows", "B's rows", "shared", "A on A's", "B on A's", "A on B's", "B on B's"]
    return f"A is {run_a['model']}, and B is {run_b['model']}.\n\n" + format_table(header, rows)


def _merge_datasets(datasets: Sequence[Dataset]) -> list[Item]:
    items = []
    name_counts = Counter(dataset.name for dataset in datasets)
    for number, dataset in enumerate(datasets, 1):
        name = dataset.name if name_counts[dataset.name] == 1 else f"{dataset.name}-{number}"
        if len(dataset.items) < 2 or any(item.kind == "open" for item in dataset.items):
            raise CounterviewError(f"{name}: DRBench requires two or more questions, all with short reference answers")
        for index, item in enumerate(dataset.items):
            extra = {**item.extra, "dataset": name, "split": "test" if index % VALIDATION_STRIDE else "validation"}
            items.append(replace(item, id=f"{name}/{item.id}", group="", extra=extra))
    return items


def _set_subset_categories(item: Item, subsets: list[str]) -> Item:
    question_type = "multiple choice" if item.kind == "choice" else "other"
    return replace(item, categories=(*subsets, *(f"{subset}, {question_type}" for subset in subsets)))


def _format_subset_tables(report: ScoreReport) -> str:
    """One table for all questions, and one per question type if both types occur."""
    categories = report.methods[GREEDY].categories
    has_both_types = {"whole, multiple choice", "whole, other"} <= categories.keys()
    sections = ["Accuracy on the test rows in %, then the difference from greedy with its 95% interval.\n"]
    for suffix in ("", ", multiple choice", ", other") if has_both_types else ("",):
        columns = [subset + suffix for subset in SUBSETS if subset + suffix in categories]
        sections.append(format_category_table(report, columns))
    return "\n".join(sections)


def _write_subsets(directory: Path, items: Sequence[Item], subsets: Sequence[list[str]]) -> None:
    """Write one VLMEvalKit TSV per dataset, subset and split."""
    items_by_file = defaultdict(list)
    for item, item_subsets in zip(items, subsets):
        for subset in set(item_subsets) - {"whole"}:
            items_by_file[f"{item.extra['dataset']}_{subset}_{item.extra['split']}.tsv"].append(item)
    directory.mkdir(exist_ok=True)
    for file_name, file_items in items_by_file.items():
        with open_atomic_path(directory / file_name) as path, path.open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file, delimiter="\t", lineterminator="\n")
            letters = sorted({letter for item in file_items for letter in item.options})
            writer.writerow(["index", "source_id", "question", "hint", *letters, "answer", "category", "image"])
            for index, item in enumerate(file_items):
                question = item.extra.get("stem") or item.question + ("" if item.options else item.suffix)
                images = [base64.b64encode(image.read_bytes()).decode() for image in item.images]
                cells = [index, item.id, question, item.extra.get("hint"), *map(item.options.get, letters)]
                writer.writerow([*cells, _format_list(item.answers), ", ".join(item.categories), _format_list(images)])


def _format_list(values: Sequence[str]) -> str:
    return values[0] if len(values) == 1 else json.dumps(values)
