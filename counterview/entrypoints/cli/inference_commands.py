"""The `ask`, `check`, `locate` and `list` commands."""

import json
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from counterview.entrypoints.cli.options import (
    answer_options,
    json_option,
    load_pipeline_config,
    make_pipeline_options,
    make_sampling_options,
    model_options,
    plugin_option,
    pop_answer_options,
    pop_sampling_options,
    report_option,
)
from counterview.entrypoints.cli.schema_option import schema_option

if TYPE_CHECKING:
    from counterview.reports import Answer


@click.command("ask")
@click.argument("images", metavar="IMAGE...", nargs=-1, required=True)
@click.argument("question")
@make_pipeline_options()
@make_sampling_options()
@click.option("--stop", multiple=True, help="A stop string.")
@answer_options
@schema_option
@click.option("--explain", is_flag=True, help="Run every round at every token, to record all scores.")
@json_option
@report_option
def ask_question(
    images: tuple[str, ...], question: str, as_json: bool, report_path: Path | None, **options: Any
) -> None:
    """Answer a question about one or more images."""
    from counterview.core.progress import show_status
    from counterview.core.query import Query
    from counterview.pipeline_config import PipelineConfig

    query_options = pop_sampling_options(options) | pop_answer_options(options)
    query_options |= {key: options.pop(key) for key in ("stop", "explain", "response_format")}
    query_options["skip_selector"] = not as_json  # only the JSON output shows a selection that had no effect
    query_options["explain"] |= report_path is not None
    config = PipelineConfig(**options)
    Query.parse({"image": images, "question": question, "method": config.get_single_method(), **query_options})
    _validate_images(*images)
    config.load_plugins()

    stream = config.create_pipeline().stream(images, question, **query_options)
    with show_status("Answering"):
        first_text = stream.answer.model_dump_json(indent=2) if as_json else next(stream, "")
    for text in chain([first_text], stream, "\n"):
        click.echo(text, nl=False)
    answer = stream.answer
    if not as_json:
        click.secho(_format_summary(answer), err=True, dim=True)
    if report_path:
        report_path.write_text(answer.to_html(), "utf-8")


@click.command("check")
@click.argument("image")
@click.argument("text")
@model_options
@json_option
def check_text(image: str, text: str, as_json: bool, **options: Any) -> None:
    """Print the probability that each claim in TEXT is true of IMAGE. If TEXT is -, read stdin."""
    from counterview.core.query import MAX_CHECKED_CHARACTERS, validate_text

    if text == "-":
        text = click.open_file("-", errors="replace").read(MAX_CHECKED_CHARACTERS + 1)
    validate_text(text)
    _validate_images(image)
    checks = load_pipeline_config(options).create_pipeline().check(image, text)
    if as_json:
        click.echo(json.dumps([check.model_dump(mode="json") for check in checks], indent=2))
    elif not checks:
        click.echo("The text makes no claim about the image that can be checked.", err=True)
    else:
        for check in {(check.claim or check.text).lower(): check for check in checks}.values():
            verdict = "seen" if check.passed else "doubted"
            click.echo(f"{check.probability:4.0%}  {verdict:<7}  {check.kind:<9}  {check.claim or check.text}")


@click.command("locate")
@click.argument("image")
@click.argument("object_name", metavar="OBJECT")
@model_options
@json_option
@report_option
def locate_object(image: str, object_name: str, as_json: bool, report_path: Path | None, **options: Any) -> None:
    """Print the position of OBJECT in IMAGE, and the probability that it is present."""
    _validate_images(image)
    location = load_pipeline_config(options).create_pipeline().locate(image, object_name)
    click.echo(location.model_dump_json(indent=2) if as_json else location)
    if report_path:
        report_path.write_text(location.to_html(), "utf-8")


@click.command("list")
@plugin_option
def list_names(**options: Any) -> None:
    """List methods, augmentations, prompt variants, selectors, scores, rules, checks and benchmarks."""
    from counterview.agents import CHECKS, SELECTORS
    from counterview.augmentations import AUGMENTATIONS, Augmentation
    from counterview.core.presets import get_presets
    from counterview.core.registry import get_docstring_summary
    from counterview.counterfactuals import PROMPT_VARIANTS
    from counterview.decoders import CANDIDATE_RULES, SCORES
    from counterview.evaluation.benchmarks import BENCHMARKS

    def describe_augmentation(augmentation: Augmentation) -> str:
        defeats = augmentation.defeats and f"Defeats: {augmentation.defeats}."
        defaults = [f"[{name}={field.default}]" for name, field in augmentation.parameters.model_fields.items()]
        return " ".join(filter(None, [augmentation.description, defeats, *defaults]))

    load_pipeline_config(options)
    sections = {
        "Methods": {name: method.description for name, method in get_presets().items()},
        "Augmentations": {name: describe_augmentation(AUGMENTATIONS[name]) for name in AUGMENTATIONS},
        "Prompt variants": {name: PROMPT_VARIANTS[name].description for name in PROMPT_VARIANTS},
        "Selectors": {name: get_docstring_summary(SELECTORS[name]) for name in SELECTORS},
        "Scores": {name: SCORES[name].description for name in SCORES},
        "Candidate rules": {name: CANDIDATE_RULES[name].description for name in CANDIDATE_RULES},
        "Checks": {name: CHECKS[name].description for name in CHECKS},
        "Benchmarks": {name: get_docstring_summary(BENCHMARKS[name]) for name in BENCHMARKS},
    }
    for title, descriptions in sections.items():
        click.secho(title, bold=True)
        for name, description in descriptions.items():
            click.echo(f"  {name:<18} {description}".rstrip())


def _format_summary(answer: "Answer") -> str:
    """Return the query's path: the selector's reason, the rounds that ran, the explanation and the confidence."""
    lines = []
    if selection := answer.selection:
        reason = f"“{selection.reason}”" if selection.is_generated else selection.reason
        lines.append(f"selection:  {selection.selector} chose {selection.choice}. {reason}".rstrip())
    lines += [f"{round_.role + ':':<11} {round_.name}. {round_.purpose}" for round_ in answer.rounds[1:] if round_.ran]
    lines += [f"field:      {value:4.0%} {name}".rstrip() for name, value in answer.field_confidence.items()]
    lines += [f"confidence: {answer.confidence:.0%}"] if answer.confidence is not None else []
    return "\n".join([*lines, answer.explanation])


def _validate_images(*images: str) -> None:
    """Decode each image at a small size, so an invalid one fails before the model loads."""
    from counterview.core.image_io import read_image

    for image in images:
        read_image(image, 2**16)


COMMANDS = (ask_question, check_text, locate_object, list_names)
