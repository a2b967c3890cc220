"""Options that several commands share."""

import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from counterview.core import DEFAULT_METHOD, DEFAULT_MODEL
from counterview.core.errors import CounterviewError
from counterview.core.remote_model import API_KEY_VARIABLE

if TYPE_CHECKING:
    from counterview.pipeline_config import PipelineConfig

type Decorator = Callable[[Any], Any]


def _parse_key_values(context: click.Context, parameter: click.Parameter, arguments: tuple[str, ...]) -> dict[str, Any]:
    """Parse each value as TOML, and fall back to a string."""
    values = {}
    for argument in arguments:
        key, separator, text = argument.partition("=")
        if not separator or not key.strip():
            raise click.BadParameter(f"{argument!r} is not KEY=VALUE")
        try:  # TOML booleans are lowercase, so Python's `False` would become a truthy string
            values[key.strip()] = tomllib.loads(f"v = {text.lower() if text in ('True', 'False') else text}")["v"]
        except tomllib.TOMLDecodeError:
            values[key.strip()] = text
    return values


def _validate_report_path(context: click.Context, parameter: click.Parameter, path: Path | None) -> Path | None:
    if path and not path.parent.is_dir():
        raise CounterviewError(f"--report {path}: the directory {path.parent} does not exist")
    if path and path.suffix.lower() not in (".html", ".htm"):  # so a misplaced argument cannot overwrite an image
        raise CounterviewError(f"--report {path}: the file name must end in .html")
    return path


def _make_key_value_option(*names: str, help: str) -> Decorator:
    return click.option(*names, multiple=True, metavar="KEY=VALUE", callback=_parse_key_values, help=help)


def _combine_options(*options: Decorator) -> Decorator:
    def add_options(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return add_options


json_option = click.option("--json", "as_json", is_flag=True, help="Print the full result as JSON.")
report_option = click.option(
    "--report",
    "report_path",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE.html",
    callback=_validate_report_path,
    help="Write an HTML report.",
)
plugin_option = click.option("--plugin", "plugins", multiple=True, metavar="FILE.py", help="Load this plugin file.")
ray_options = _combine_options(
    click.option("--workers", type=click.IntRange(1), metavar="N", help="Use N Ray workers, each with its own model."),
    click.option("--address", metavar="HOST:PORT", help="A running Ray cluster.  [default: start a local one]"),
)
answer_options = _combine_options(
    click.option("--system", help="A system prompt."),
    click.option("--min-confidence", type=float, help="Abstain if the confidence is below this."),
    click.option(
        "--check-mode",
        type=click.Choice(["correct", "flag"]),
        help="`flag` keeps the model's text and only reports.  [default: correct]",
    ),
)
model_options = _combine_options(
    click.option(
        "--model", default=DEFAULT_MODEL, show_default=True, help="A Hub name, a local directory or a served name."
    ),
    click.option("--model-url", metavar="URL", help="An OpenAI-compatible server that runs --model."),
    click.option("--model-api-key", envvar=API_KEY_VARIABLE, show_envvar=True, help="That server's bearer token."),
    click.option("--model-concurrency", type=click.IntRange(1), metavar="N", help="Requests in flight.  [default: 8]"),
    click.option("--model-timeout", type=float, metavar="SECONDS", help="Per request.  [default: 300]"),
    _make_key_value_option(
        "--processor", "processor_kwargs", help="A processor option, such as do_image_splitting=false."
    ),
    _make_key_value_option(
        "--load", "model_kwargs", help="A loading option, such as device_map=auto or trust_remote_code=true."
    ),
    click.option("--device", help="cpu, cuda, cuda:1…  [default: a GPU if there is one]"),
    click.option(
        "--dtype", type=click.Choice(["float32", "bfloat16", "float16"]), help="[default: the device's fastest]"
    ),
)


def make_pipeline_options(default_method: str = DEFAULT_METHOD, allow_multiple: bool = False) -> Decorator:
    """Return the options that are fields of `PipelineConfig`."""
    return _combine_options(
        model_options,
        click.option(
            "--method",
            default=default_method,
            show_default=True,
            metavar="NAME|FILE,…" if allow_multiple else "NAME|FILE",
            help="A preset (see `list`) or a TOML file.",
        ),
        click.option("--selector", metavar="NAME", help="Override the method's selector."),
        click.option("--oracle", metavar="PROVIDER:MODEL", help="Select with this LLM. It never receives the image."),
        click.option("--base-url", metavar="URL", help="An OpenAI-compatible server for the oracle or the judge."),
        _make_key_value_option(
            "--set", "method_overrides", help="A method setting, such as beta=0.3 or noise.step=300."
        ),
        _make_key_value_option(
            "--template", "chat_template_kwargs", help="A chat template option, such as enable_thinking=true."
        ),
        plugin_option,
        click.option("--compile", is_flag=True, help="Compile the decoding step, for long runs on a GPU."),
    )


def make_sampling_options(max_new_tokens: int | None = 256) -> Decorator:
    return _combine_options(
        click.option("--max-new-tokens", type=int, default=max_new_tokens, show_default=True),
        click.option("--temperature", type=float, default=0.0, help="0, the default, is greedy."),
        click.option("--top-k", type=int),
        click.option("--top-p", type=float),
        click.option("--seed", type=int, default=0),
    )


def pop_sampling_options(options: dict[str, Any]) -> dict[str, Any]:
    """Remove the sampling options from `options`, and return those that are not None."""
    values = {key: options.pop(key) for key in ("max_new_tokens", "temperature", "top_k", "top_p", "seed")}
    return {key: value for key, value in values.items() if value is not None}


def pop_answer_options(options: dict[str, Any]) -> dict[str, Any]:
    """Remove the options of `answer_options`, and return those that were given."""
    values = {key: options.pop(key) for key in ("system", "min_confidence", "check_mode")}
    return {key: value for key, value in values.items() if value is not None}


def load_pipeline_config(options: dict[str, Any]) -> "PipelineConfig":
    """Build the config from a command's remaining options, and load its plugins."""
    from counterview.pipeline_config import PipelineConfig

    config = PipelineConfig(**options)
    config.load_plugins()
    return config
