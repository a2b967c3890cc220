"""The `serve` command."""

import socket
from pathlib import Path
from typing import Any

import click

from counterview.core.errors import CounterviewError, require_extra
from counterview.entrypoints.cli.options import load_pipeline_config, make_pipeline_options


@click.command("serve")
@make_pipeline_options(allow_multiple=True)
@click.option("--host", default="127.0.0.1", show_default=True, help="A non-loopback address requires an API key.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True)
@click.option("--api-key", envvar="COUNTERVIEW_API_KEY", show_envvar=True, help="Require this bearer token.")
@click.option(
    "--image-host", "image_hosts", multiple=True, metavar="HOST[:PORT]", help="Allow image URLs on this host."
)
@click.option("--max-queue", type=click.IntRange(1), default=64, show_default=True, help="Max requests in flight.")
@click.option("--max-tokens", type=click.IntRange(1), default=1024, show_default=True, help="Max tokens per answer.")
def run_server(host: str, port: int, api_key: str | None, **options: Any) -> None:
    """Serve every preset, and any method files given, over OpenAI's API. A request's `model` names the method."""
    with require_extra("serve"):
        import prometheus_client  # noqa: F401
        import uvicorn

        from counterview.entrypoints.server.auth import is_loopback
    from counterview.core.presets import get_presets
    from counterview.core.threads import run_in_temporary_thread
    from counterview.entrypoints.server.config import ServerConfig

    if not api_key and not is_loopback(host):
        raise CounterviewError(f"--host {host} requires --api-key or COUNTERVIEW_API_KEY")
    limits = {key: options.pop(key) for key in ("image_hosts", "max_queue", "max_tokens")}
    server_config, pipeline_config = ServerConfig(api_key or None, **limits), load_pipeline_config(options)
    methods = {method.name: method for method in pipeline_config.methods}
    methods |= {name: preset for name, preset in get_presets().items() if name not in methods}
    is_ipv6 = ":" in host
    with socket.create_server((host, port), family=socket.AF_INET6 if is_ipv6 else socket.AF_INET) as listener:
        from counterview.entrypoints.server.app import create_app

        model_path = Path(pipeline_config.model)
        is_directory = model_path.exists() and not pipeline_config.model_url
        model_name = model_path.resolve().name if is_directory else pipeline_config.model
        app = create_app(run_in_temporary_thread(pipeline_config.create_pipeline), model_name, methods, server_config)
        click.echo(f"Serving on http://{f'[{host}]' if is_ipv6 else host}:{listener.getsockname()[1]}", err=True)
        uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])
