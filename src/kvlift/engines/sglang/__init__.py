"""kvlift as a cache linker or a storage backend of unmodified SGLang. `docs/sglang.md` is its manual."""

from kvlift.engines.releases import SGLANG
from kvlift.engines.sglang.launch import LINKER, STORAGE, server_args
from kvlift.engines.sglang.plugin import import_ours

__all__ = ["server_args"]

_MODULES = {LINKER: "linker", STORAGE: "storage"}


def __getattr__(name: str) -> object:
    # SGLang asks for the classes by name. `kvlift run` passes through here too, and must not import SGLang.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    SGLANG.check()
    return getattr(import_ours(_MODULES[name]), name)
