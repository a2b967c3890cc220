"""The `batch`, `eval`, `summary`, `drbench`, `tune`, `calibrate` and `agreement` commands."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from counterview.core.errors import CounterviewError
from counterview.entrypoints.cli.options import (
    answer_options,
    json_option,
    load_pipeline_config,
    make_pipeline_options,
    make_sampling_options,
    pop_answer_options,
    pop_sampling_options,
    ray_options,
)
from counterview.entrypoints.cli.schema_option import schema_option

if TYPE_CHECKING:
    from counterview.evaluation.runs.ray_executor import RayConfig

PATH = click.Path(path_type=Path)
OUTPUT_HELP = "The run directory. The same command resumes."
images_option = click.option(
    "--images", "image_directory", type=PATH, metavar="DIR", help="The image directory.  [default: next to the file]"
)
limit_option = click.option("--limit", type=click.IntRange(1), metavar="N", help="Use only the first N questions.")
output_option = click.option("--out", "output_directory", type=PATH, required=True, metavar="DIR", help=OUTPUT_HELP)


@click.command("eval")
@click.argument("benchmark")
@click.argument("path")
@images_option
@output_option
@make_pipeline_options(allow_multiple=True)
@make_sampling_options(max_new_tokens=None)
@click.option("--seeds", type=click.IntRange(1), default=1, metavar="N", help="Run N seeds, starting at --seed.")
@limit_option
@click.option("--part", "split", type=click.Choice(["validation", "test"]), help="Use only this split, as in `tune`.")
@click.option(
    "--instruction/--no-instruction",
    "add_instruction",
    default=True,
    show_default=True,
    help="Append the benchmark's format instruction, such as 'Answer the question using a single word or phrase.'",
)
@click.option("--controls", is_flag=True, help="Add plain-sampled, candidates-only, no-image and yes-bias.")
@click.option("--baseline", default="plain", show_default=True, metavar="NAME", help="Compare with this method.")
@click.option("--judge", metavar="PROVIDER:MODEL", help="The LLM that grades a judged benchmark.")
@click.option(
    "--timing",
    type=click.IntRange(0),
    default=24,
    metavar="N",
    show_default=True,
    help="Time each method separately on N questions. Skipped with --workers.",
)
@ray_options
def evaluate_methods(
    benchmark: str,
    path: str,
    output_directory: Path,
    seeds: int,
    controls: bool,
    baseline: str,
    judge: str | None,
    timing: int,
    **options: Any,
) -> None:
    """Compare methods with greedy decoding, or with each other. PATH is the benchmark's file or directory, or `hub`."""
    sampling_options, ray_config = pop_sampling_options(options), _pop_ray_config(options)
    dataset_options = {key: options.pop(key) for key in ("image_directory", "split", "limit", "add_instruction")}
    config = load_pipeline_config(options)

    from counterview.core.query import SamplingParams
    from counterview.evaluation.datasets.loader import load_dataset
    from counterview.evaluation.evaluate import run_evaluation
    from counterview.evaluation.runs.conditions import build_conditions

    dataset = load_dataset(benchmark, path, **dataset_options)
    sampling = SamplingParams.parse({"max_new_tokens": dataset.benchmark.max_new_tokens} | sampling_options)
    markdown = run_evaluation(
        dataset,
        config,
        build_conditions(config.methods, sampling, seeds, controls),
        output_directory,
        baseline=baseline,
        add_yes_bias=controls,
        judge_name=judge,
        timing_question_count=0 if ray_config else timing,
        ray_config=ray_config,
    )
    if markdown:
        click.echo(markdown, nl=False)
    else:
        click.echo(f"The answers are in {output_directory}. Rerun with --judge PROVIDER:MODEL to grade them.", err=True)


@click.command("summary")
@click.argument("directories", nargs=-1, required=True, type=PATH)
def summarize_runs(directories: tuple[Path, ...]) -> None:
    """Combine the runs of several benchmarks in one table, with Self-Aug's Avg. Δ."""
    from counterview.evaluation.reporting.tables import format_summary
    from counterview.evaluation.runs.run_directory import RunDirectory

    reports = [RunDirectory(directory).read_scores() for directory in directories]
    for directory, report in zip(directories, reports):
        if report.lower_is_better is None:
            raise CounterviewError(f"{directory} is not a run of `counterview eval`")
    click.echo(format_summary(reports), nl=False)


@click.command("drbench")
@click.argument("pairs", nargs=-1, metavar="[BENCHMARK PATH]...")
@images_option
@click.option("--out", "output_directory", type=PATH, metavar="DIR", help=OUTPUT_HELP)
@click.option("--compare", nargs=2, type=PATH, metavar="DIR DIR", help="Compare two models' finished runs instead.")
@make_pipeline_options("tie,vcd-sci,m3id-sci,sci3,sci5,sci7", allow_multiple=True)
@make_sampling_options(max_new_tokens=32)
@limit_option
@ray_options
def build_drbench(
    pairs: tuple[str, ...],
    image_directory: Path | None,
    output_directory: Path | None,
    compare: tuple[Path, Path] | None,
    limit: int | None,
    **options: Any,
) -> None:
    """Build a model's Bias, Sensitivity and BS subsets, and score methods on them."""
    if not compare and (not pairs or len(pairs) % 2 or output_directory is None):
        raise CounterviewError("pass one or more BENCHMARK PATH pairs and --out, or pass --compare")
    sampling_options, ray_config = pop_sampling_options(options), _pop_ray_config(options)
    config = load_pipeline_config(options)

    from counterview.core.query import SamplingParams
    from counterview.evaluation.datasets.loader import load_dataset
    from counterview.evaluation.drbench import compare_models, run_drbench

    if compare:
        click.echo(compare_models(*compare), nl=False)
    elif output_directory:
        datasets = [load_dataset(*pair, image_directory, limit=limit) for pair in zip(pairs[::2], pairs[1::2])]
        sampling = SamplingParams.parse(sampling_options)
        click.echo(run_drbench(datasets, config, sampling, output_directory, ray_config), nl=False)


@click.command("tune")
@click.argument("benchmark")
@click.argument("path")
@images_option
@output_option
@make_pipeline_options()
@limit_option
@click.option("--trials", type=click.IntRange(1), default=1000, show_default=True, help="Trials per fusion config.")
@click.option("--max-new-tokens", type=int, help="For the test split.  [default: the benchmark's]")
@click.option("--guard", multiple=True, metavar="CATEGORY", help="Match greedy's accuracy on these categories, pooled.")
def tune_hyperparameters(
    benchmark: str, path: str, output_directory: Path, trials: int, guard: tuple[str, ...], **options: Any
) -> None:
    """Fit a method's hyperparameters on the validation split, and report on the test split."""
    dataset_options = {key: options.pop(key) for key in ("image_directory", "limit")}
    max_new_tokens = options.pop("max_new_tokens")
    config = load_pipeline_config(options)

    from counterview.core.query import SamplingParams
    from counterview.evaluation.datasets.loader import load_dataset
    from counterview.evaluation.tuning.search import tune_method

    dataset = load_dataset(benchmark, path, **dataset_options)
    sampling = SamplingParams.parse({"max_new_tokens": max_new_tokens or dataset.benchmark.max_new_tokens})
    click.echo(tune_method(dataset, config, output_directory, sampling, trials, guard), nl=False)
    click.echo(f"Use it with --method {output_directory / 'method.toml'}", err=True)


@click.command("calibrate")
@click.argument("path")
@images_option
@output_option
@click.option("--benchmark", default="vqa", show_default=True, help="The file's format.")
@click.option(
    "--target-accuracy",
    type=click.FloatRange(0, 1, min_open=True),
    default=0.9,
    show_default=True,
    help="Find the min_confidence at which this fraction of the remaining answers is correct.",
)
@make_pipeline_options()
@make_sampling_options(max_new_tokens=32)
@click.option("--system", help="The system prompt that your application uses.")
@limit_option
@ray_options
def calibrate_confidence(
    path: str, benchmark: str, output_directory: Path, target_accuracy: float, system: str | None, **options: Any
) -> None:
    """Fit the confidence on a table of `image`, `question` and `answer`, and write the fitted method."""
    sampling_options, ray_config = pop_sampling_options(options), _pop_ray_config(options)
    dataset_options = {key: options.pop(key) for key in ("image_directory", "limit")}
    config = load_pipeline_config(options)

    from counterview.core.query import SamplingParams
    from counterview.evaluation.confidence_calibration import run_calibration
    from counterview.evaluation.datasets.loader import load_dataset
    from counterview.evaluation.runs.conditions import EvalCondition

    dataset = load_dataset(benchmark, path, add_instruction=False, **dataset_options)
    method, sampling = config.get_single_method(), SamplingParams.parse(sampling_options)
    condition = EvalCondition(method.name, method, sampling, options={"system": system} if system else {})
    click.echo(run_calibration(dataset, config, condition, target_accuracy, output_directory, ray_config), nl=False)


@click.command("agreement")
@click.argument("file", type=PATH)
@click.option(
    "--against",
    metavar="NAME",
    help="A second selector, or `labels`: the file's `augmentation` column.  [default: the oracle, else labels]",
)
@images_option
@make_pipeline_options()
@json_option
def measure_agreement(
    file: Path, against: str | None, image_directory: Path | None, as_json: bool, **options: Any
) -> None:
    """Compare two selectors on a file of questions. With --oracle, also rate the first selector's reasons."""
    oracle_name = options.pop("oracle")
    config = load_pipeline_config(options)

    from counterview.evaluation.datasets.source import DatasetSource
    from counterview.evaluation.selector_agreement import compare_selectors, format_agreement

    result = compare_selectors(DatasetSource(file, image_directory), config, against, oracle_name)
    click.echo(json.dumps(result, indent=2) if as_json else format_agreement(result).rstrip())


@click.command("batch")
@click.argument("file", type=PATH)
@click.option(
    "--out", "output_path", type=PATH, required=True, metavar="FILE", help="A .csv, .tsv, .jsonl or .parquet."
)
@click.option("--question", help="Ask this of every row, or of every image if FILE is a directory.")
@click.option("--check", metavar="COLUMN", help="Check the claims in this column, instead of answering.")
@images_option
@make_pipeline_options()
@make_sampling_options()
@answer_options
@schema_option
@ray_options
def answer_table(
    file: Path, output_path: Path, question: str | None, check: str | None, image_directory: Path | None, **options: Any
) -> int:
    """Answer a table of `image` and `question`. Exits with 1 if any row failed."""
    sampling_options, ray_config = pop_sampling_options(options), _pop_ray_config(options)
    query_options = pop_answer_options(options)
    if (schema := options.pop("response_format")) is not None:
        query_options["response_format"] = schema
    config = load_pipeline_config(options)

    from counterview.core.query import SamplingParams
    from counterview.evaluation.batch_inference import run_batch
    from counterview.evaluation.datasets.source import DatasetSource

    source, sampling = DatasetSource(file, image_directory), SamplingParams.parse(sampling_options)
    row_count, failure_count = run_batch(
        source, question, config, sampling, output_path, ray_config, check, query_options
    )
    failure_note = f"; {failure_count:,} failed (see the error column)" if failure_count else ""
    click.echo(f"Wrote {row_count:,} rows to {output_path}{failure_note}.", err=True)
    return int(failure_count > 0)


def _pop_ray_config(options: dict[str, Any]) -> "RayConfig | None":
    worker_count, address = options.pop("workers"), options.pop("address")
    if worker_count is None and address is None:
        return None
    from counterview.evaluation.runs.ray_executor import RayConfig

    return RayConfig(worker_count or 1, address)


COMMANDS = (
    answer_table,
    evaluate_methods,
    summarize_runs,
    build_drbench,
    tune_hyperparameters,
    calibrate_confidence,
    measure_agreement,
)
