"""The entry point that vLLM runs in each of its processes, whether or not kvlift is its connector."""

from kvlift.engines.releases import VLLM
from kvlift.errors import ConfigError

_PLUGIN_NAME = "kvlift"

_missing_hooks: list[str] | None = None
"""The methods that could not be patched. None until vLLM has run `register`."""


def register() -> None:
    """Install the patches. This never raises, since that would also stop an engine that doesn't use kvlift."""
    global _missing_hooks
    if _missing_hooks is None:
        from kvlift.engines.vllm import patches

        _missing_hooks = patches.install()


def require_hooks() -> None:
    """Refuse an engine in which kvlift would not see what is loaded."""
    if _missing_hooks is None:
        raise ConfigError(
            "vLLM did not run kvlift's plugin: install kvlift with pip, "
            f"and add {_PLUGIN_NAME} to VLLM_PLUGINS if that is set"
        )
    if _missing_hooks:
        raise missing_hook(", ".join(_missing_hooks))


def missing_hook(name: str) -> ConfigError:
    """The error for a release of vLLM that lacks something which kvlift relies on."""
    return ConfigError(
        f"vLLM {VLLM.installed()} has no {name}, which kvlift needs: upgrade kvlift, or use vLLM {VLLM.supported}"
    )
