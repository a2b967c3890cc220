"""The `counterview` command. Each subcommand imports its dependencies on use, so help and usage errors are fast."""

import atexit
import gc
import os
import sys
from functools import partial

import click

from counterview.core.errors import CounterviewError
from counterview.entrypoints.cli import evaluation_commands, inference_commands, serve_command

STDERR_DESCRIPTOR = 2
EXIT_USER_ERROR, EXIT_INTERRUPTED, EXIT_BROKEN_PIPE = 2, 130, 141


@click.group(
    commands=[*inference_commands.COMMANDS, *evaluation_commands.COMMANDS, serve_command.run_server],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(package_name="counterview")
@click.pass_context
def cli(context: click.Context) -> None:
    """Make a vision-language model hallucinate less, with no training."""
    if context.invoked_subcommand in ("ask", "check", "locate"):
        # These exit after one answer, and garbage collection over torch's and transformers' objects takes seconds.
        context.call_on_close(partial(gc.set_threshold, *gc.get_threshold()))
        gc.set_threshold(100_000)
        atexit.register(_skip_final_collection)


def _skip_final_collection() -> None:
    gc.freeze()
    _redirect_to_devnull(STDERR_DESCRIPTOR)  # Triton would report each uncollected object as a leak


def _redirect_to_devnull(descriptor: int) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


def main() -> None:
    try:
        exit_code = cli.main(prog_name="counterview", standalone_mode=False)
        sys.stdout.flush()
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        exit_code = EXIT_USER_ERROR
    except (CounterviewError, click.ClickException) as error:
        message = error.format_message() if isinstance(error, click.ClickException) else str(error)
        click.echo(f"counterview: {' '.join(message.split())}", err=True)
        exit_code = EXIT_USER_ERROR
    except (click.Abort, KeyboardInterrupt):
        exit_code = EXIT_INTERRUPTED
    except BrokenPipeError:
        _redirect_to_devnull(sys.stdout.fileno())  # otherwise the flush at exit raises again
        exit_code = EXIT_BROKEN_PIPE
    except OSError as error:
        click.echo(f"counterview: {error}", err=True)
        exit_code = EXIT_USER_ERROR
    sys.exit(exit_code or 0)
