"""kvlift as a KV connector of unmodified vLLM. `docs/vllm.md` is its manual."""

from kvlift.engines.releases import VLLM
from kvlift.engines.vllm.launch import transfer_config

__all__ = ["transfer_config"]


def __getattr__(name: str) -> object:
    # vLLM asks for the class by name. `kvlift run` passes through here too, and must not import vLLM.
    if name != "KVLiftConnector":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    VLLM.check()
    from kvlift.engines.vllm.connector import KVLiftConnector

    return KVLiftConnector
