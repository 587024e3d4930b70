"""kvlift as a cache linker or a storage backend of unmodified SGLang. `docs/sglang.md` is its manual.

`linker.py` and `storage.py` have the two classes that SGLang can load. `patches.py` has all that kvlift changes in it.
"""

from importlib import import_module

from kvlift.engines.releases import SGLANG
from kvlift.engines.sglang.compatibility import refusing_missing_hooks
from kvlift.engines.sglang.launch import LINKER, STORAGE, server_args

__all__ = ["server_args"]

_MODULE_OF_CLASS = {LINKER: "linker", STORAGE: "storage"}


def __getattr__(name: str) -> object:
    # SGLang asks for the classes by name. `kvlift run` passes through here too, and must not import SGLang.
    if name not in _MODULE_OF_CLASS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    SGLANG.check()
    with refusing_missing_hooks():
        module = import_module(f"{__name__}.{_MODULE_OF_CLASS[name]}")
    return getattr(module, name)
