"""The methods of vLLM that kvlift wraps, because no connector hook passes the model or tells of an update.

Each wrapper takes the original method first. In an engine without kvlift, it calls that and does nothing else.
It passes on all arguments, whatever a later release may add.
"""

import functools
import inspect
import pkgutil
from collections.abc import Callable
from typing import Any

from kvlift.engines.vllm import media
from kvlift.engines.vllm.attachment import other_connectors, own_config, schedulers_of, this_run

Original = Callable[..., Any]

FINGERPRINT_METHOD = "kvlift_fingerprint"
# vLLM makes these calls itself.
_CALLS_THAT_CHANGE_NO_WEIGHTS = ("compute_weight_checksums", "flush_aux_output", "has_incomplete_weight_update")

_CONFIG = "vllm.config.vllm:VllmConfig"
_CORE = "vllm.v1.engine.core:EngineCore"
_WORKER = "vllm.v1.worker.worker_base:WorkerWrapperBase"
_RENDERER = "vllm.renderers.base:BaseRenderer"


def install() -> list[str]:
    """Returns the names of the methods that this release of vLLM lacks."""
    wrappers: dict[tuple[str, str], Original] = {
        (_CONFIG, "_resolve_mm_embedding_inputs"): _resolve_mm_embedding_inputs,
        (_RENDERER, "_process_mm_uuids"): _process_mm_uuids,
        (_WORKER, "init_device"): _init_device,
        (_CORE, "collective_rpc"): _collective_rpc,
        (_CORE, "wake_up"): _doubt_weights,
        (_CORE, "reset_prefix_cache"): _doubt_weights,
        (_CORE, "reset_encoder_cache"): _reset_encoder_cache,
        (_CORE, "add_lora"): _add_lora,
        (_CORE, "remove_lora"): _remove_lora,
    }
    missing = []
    for (owner, method), wrapper in wrappers.items():
        try:
            wrap(pkgutil.resolve_name(owner), method, wrapper)
        except Exception:  # noqa: BLE001 - importing a module of an unknown release may raise anything
            missing.append(f"{owner.partition(':')[2]}.{method}")
    return missing


def wrap(owner: object, name: str, wrapper: Original) -> None:
    """Replace a function of a class, a module or an instance."""
    original = getattr(owner, name)

    # vLLM reads the signatures of EngineCore's methods to decode their arguments.
    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)


# In the front end.


def _resolve_mm_embedding_inputs(original: Original, config: Any, *args: Any, **kwargs: Any) -> Any:
    """vLLM lets the clients of any KV consumer send raw embeddings. kvlift has that role, but needs no such thing."""
    if own_config(config) is None or any(own.get("kv_role") != "kv_producer" for own in other_connectors(config)):
        return original(config, *args, **kwargs)
    transfer, config.kv_transfer_config = config.kv_transfer_config, None
    try:
        return original(config, *args, **kwargs)
    finally:
        config.kv_transfer_config = transfer


def _process_mm_uuids(original: Original, renderer: Any, *args: Any, **kwargs: Any) -> Any:
    """With its own caches off, vLLM names media by a counter. With no name given, it hashes their content."""
    processed = original(renderer, *args, **kwargs)
    if own_config(renderer.config) is None:
        return processed
    uuids = inspect.signature(original).bind(renderer, *args, **kwargs).arguments["mm_uuid_items"]
    # An encoder cache connector finds embeddings by their uuids, which other instances must spell alike.
    return uuids if renderer.config.ec_transfer_config else media.with_run(uuids, this_run(renderer.config))


# In a worker.


def _init_device(original: Original, wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    """The last call before the model is loaded."""
    result = original(wrapper, *args, **kwargs)
    if own_config(wrapper.vllm_config) is not None:
        from kvlift.engines.vllm.loaded_model import LoadedModel

        model = LoadedModel.start_watching(wrapper.worker, wrapper.vllm_config)
        setattr(wrapper.worker, FINGERPRINT_METHOD, model.fingerprint)
    return result


# In the engine core.


def _collective_rpc(original: Original, core: Any, *args: Any, **kwargs: Any) -> Any:
    """It carries `reload_weights`, `update_weights`, `apply_model` and trainers' own methods."""
    for scheduler in schedulers_of(core):
        if _first_argument(args, kwargs) not in _CALLS_THAT_CHANGE_NO_WEIGHTS:
            scheduler.weights.doubt(core.model_executor)
            scheduler.adapters.note_call()
    return original(core, *args, **kwargs)


def _doubt_weights(original: Original, core: Any, *args: Any, **kwargs: Any) -> Any:
    """A trainer that writes the weights through shared memory makes no call but a reset or a wake-up."""
    for scheduler in schedulers_of(core):
        scheduler.weights.doubt(core.model_executor)
    return original(core, *args, **kwargs)


def _reset_encoder_cache(original: Original, core: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(core, *args, **kwargs)
    for scheduler in schedulers_of(core):
        scheduler.weights.note_encoder_cache_reset()
    return result


def _add_lora(original: Original, core: Any, *args: Any, **kwargs: Any) -> Any:
    for scheduler in schedulers_of(core):
        scheduler.adapters.before_load(_first_argument(args, kwargs))
    try:
        return original(core, *args, **kwargs)
    except Exception:
        for scheduler in schedulers_of(core):
            scheduler.adapters.lose_track(_first_argument(args, kwargs).lora_int_id)
        raise


def _remove_lora(original: Original, core: Any, *args: Any, **kwargs: Any) -> Any:
    removed = original(core, *args, **kwargs)
    for scheduler in schedulers_of(core):
        scheduler.adapters.note_removal(_first_argument(args, kwargs))
    return removed


def _first_argument(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return [*args, *kwargs.values()][0]
