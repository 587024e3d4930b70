"""Lists all that users may rely on, one thing a line: python -m tests.support.surface > tests/support/surface.txt."""

import dataclasses
import inspect
import json
from contextlib import suppress
from importlib import import_module

from typer.main import get_command

from kvlift import metrics
from kvlift.cli import app
from kvlift.config import SETTINGS, Settings
from kvlift.engines import sglang, vllm

MODULES = ("kvlift", "kvlift.sparse", *(f"kvlift.engines.{name}" for name in ("sglang", "transformers", "vllm")))
RESULTS = {"kvlift.cache": ("Loaded", "Loading", "Saved"), "kvlift.stats": ("Stats",)}


def lines():
    names = {module: import_module(module).__all__ for module in MODULES} | RESULTS
    found = [line for module, own in names.items() for name in own for line in _of(module, name)]
    found += _engine_classes()
    found += [f"setting {name} = {getattr(Settings(), name)!r}" for name in SETTINGS]
    for name, metric in (metrics.METRICS | metrics.SPARSE_METRICS).items():
        found.append(f"metric {name} {' '.join([metric.kind, *metric.labels])}")
    for name, command in get_command(app).commands.items():
        found += [f"command {name} {flag}" for own in command.params for flag in (*own.opts, *own.secondary_opts)]
    return sorted(found)


def _engine_classes():
    """The classes that users' launch commands name, as kvlift itself spells them for each engine."""
    connector = vllm.transfer_config()
    linker = sglang.server_args()["unified_cache_external_linker_config"]
    storage = json.loads(sglang.launch.attach(["--enable-hierarchical-cache"], {})[-1])
    for module, name in (
        (connector["kv_connector_module_path"], connector["kv_connector"]),
        (linker["linker_module_path"], linker["linker"]),
        (storage["module_path"], storage["class_name"]),
    ):
        package = import_module(module)
        # Without the engine, a name that the package knows gets as far as importing it. Any other is an AttributeError.
        with suppress(ModuleNotFoundError):
            getattr(package, name)
        yield f"{module}.{name} is loaded by its engine"


def _of(module, name):
    value, path = getattr(import_module(module), name), f"{module}.{name}"
    if not inspect.isclass(value):
        yield from _call(path, value)
    elif issubclass(value, Exception):
        yield f"{path} is a {value.__base__.__name__}"
    else:
        # Users are handed these, and never make one.
        if module not in RESULTS and name not in ("Request", "SparseStats"):
            yield from _call(path, value)
        yield from (
            f"{path}.{own.name}" for own in (dataclasses.fields(value) if dataclasses.is_dataclass(value) else ())
        )
        for member, own in vars(value).items():
            if inspect.isfunction(own) and not member.startswith("_"):
                yield from _call(f"{path}.{member}", own)
            elif member in ("__enter__", "__exit__") or (isinstance(own, property) and not member.startswith("_")):
                yield f"{path}.{member}"


def _call(path, function):
    yield f"{path}()"
    for place, own in enumerate(own for own in inspect.signature(function).parameters.values() if own.name != "self"):
        position = f"{place}: " * (own.kind is own.POSITIONAL_OR_KEYWORD)
        yield f"{path}({position}{own.replace(annotation=own.empty)})"


if __name__ == "__main__":
    print(*lines(), sep="\n")
