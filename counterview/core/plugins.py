"""Imports plug-in modules, whose decorators populate the registries."""

import sys
from functools import cache
from importlib.metadata import entry_points
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

from counterview.core.errors import CounterviewError, wrap_plugin_errors
from counterview.core.seeds import derive_seed


@cache
def load_installed_plugins() -> None:
    """Import every `counterview.plugins` entry point, once."""
    for entry_point in entry_points(group="counterview.plugins"):
        with wrap_plugin_errors(f"plug-in {entry_point.name!r}"):
            entry_point.load()


def load_plugin_file(path: str | Path) -> None:
    """Execute a Python file as a module, with its directory on `sys.path`."""
    path = Path(path)
    module_name = f"counterview_plugin_{derive_seed(str(path.resolve())):x}"
    spec = spec_from_file_location(module_name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise CounterviewError(f"plug-in {path}: no such Python file")
    if (directory := str(path.resolve().parent)) not in sys.path:
        sys.path.append(directory)  # last, so that a sibling module cannot shadow an installed package
    sys.modules[module_name] = module = module_from_spec(spec)
    with wrap_plugin_errors(f"plug-in {path}"):
        spec.loader.exec_module(module)


def read_plugin_sources(path: str | Path) -> dict[str, bytes]:
    """Return the source of a loaded plug-in file and of each module imported from its directory, by relative path."""
    path = Path(path)
    directory, sources = path.resolve().parent, {path.name: path.read_bytes()}
    for name, module in list(sys.modules.items()):
        module_file = vars(module).get("__file__") if module else None  # getattr would trigger lazy modules
        if name.partition(".")[0] == "counterview" or not str(module_file).startswith(str(directory)):
            continue
        stem = name.replace(".", "/")
        for relative_path in (f"{stem}.py", f"{stem}/__init__.py"):
            if str(directory / relative_path) == module_file:
                sources[relative_path] = (directory / relative_path).read_bytes()
    return sources
