"""kvlift as a KV connector of unmodified vLLM. `docs/vllm.md` is its manual."""

from kvlift.engines.releases import VLLM
from kvlift.engines.vllm.launch import transfer_config
from kvlift.engines.vllm.plugin import missing_hook

__all__ = ["transfer_config"]


def __getattr__(name: str) -> object:
    # vLLM asks for the class by name. `kvlift run` passes through here too, and must not import vLLM.
    if name != "KVLiftConnector":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    VLLM.check()
    try:
        from kvlift.engines.vllm.connector import KVLiftConnector
    except ImportError as error:
        if not error.name or not error.name.startswith("vllm."):
            raise
        # The message ends with the module's path in brackets.
        message = error.msg.partition(" (")[0]
        raise missing_hook(f"module or name that could be imported ({message})") from None
    return KVLiftConnector
