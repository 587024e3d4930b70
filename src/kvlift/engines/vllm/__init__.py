"""kvlift as a KV connector of unmodified vLLM. `docs/vllm.md` is its manual."""

from kvlift.engines.vllm.launch import transfer_config
from kvlift.engines.vllm.releases import check_release

__all__ = ["transfer_config"]


def __getattr__(name: str) -> object:
    # vLLM asks for the class by name. `kvlift run` passes through here too, and must not import vLLM.
    if name != "KVLiftConnector":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    check_release()
    from kvlift.engines.vllm.connector import KVLiftConnector

    return KVLiftConnector
