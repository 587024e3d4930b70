"""Every method of vLLM that kvlift wraps, replaces or adds. No other file changes vLLM.

Most are here because no connector hook passes the model, or tells of an update to it.

    In every process, by `install`                  So that
      VllmConfig._resolve_mm_embedding_inputs         kvlift's role doesn't let clients send raw embeddings
      BaseRenderer._process_mm_uuids                  media is keyed by its content, or else by this run
      LLMEngine.__init__                              ranks that can't learn of each other's updates are refused
      WorkerWrapperBase.init_device                   the checkpoint is listed before it is loaded
      EngineCore._set_kv_connector_handshake_metadata a request waits for one empty step after its load, not for two
      EngineCore.collective_rpc, .wake_up,            the weights are fingerprinted again after a possible update
        .reset_prefix_cache
      EngineCore.reset_encoder_cache                  saves resume once the old weights' encoder outputs are gone
      EngineCore.add_lora, .remove_lora               an adapter is keyed by the files that the workers read
      DPEngineCoreProc.run_busy_loop                  ranks that share experts learn of each other's updates
      Scheduler._handle_blocked_waiting_request       a request whose load has failed reserves no blocks
    In a worker that has kvlift
      Worker.kvlift_fingerprint (added)               the scheduler can ask for the weights' fingerprint
      utils.dispatch_cpu_unquantized_gemm             a CPU's weights are hashed before a kernel library takes them
      the LoRA manager's add_adapter                  adapters that bypass the engine core are noticed
    In a scheduler that has kvlift
      the KVCacheManager's reset_prefix_cache         a save under way doesn't make a reset fail
      EngineCoreProc._notify_idle_state_callbacks     with KV events on, an idle engine publishes them too
      a DPEngineCoreProc's execute_dummy_batch        an idle rank reports new weights before others compute with them
    Wherever the connector is imported, before vLLM 0.35
      MultiConnector.get_handshake_metadata,          each child gets its own workers' handshake
        .set_xfer_handshake_metadata_pp_aware

Each wrapper takes the original method first, and passes on all arguments, whatever a later release may add.
In an engine without kvlift, those of `install` call the original and do nothing else.
"""

import functools
import inspect
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from kvlift.engines.vllm import media
from kvlift.engines.vllm.engine_config import has_kvlift, other_connectors, run_name, shares_experts

# Every process of vLLM imports this file early on, so the modules that import vLLM or torch wait until they are used.
if TYPE_CHECKING:
    from kvlift.engines.vllm.block_pool import HeldBlocks
    from kvlift.engines.vllm.messages import MultiHandshakeMetadata
    from kvlift.engines.vllm.scheduler import ConnectorScheduler

Method = Callable[..., Any]

FINGERPRINT_METHOD = "kvlift_fingerprint"
# vLLM makes these calls itself.
_CALLS_THAT_CHANGE_NO_WEIGHTS = ("compute_weight_checksums", "flush_aux_output", "has_incomplete_weight_update")


def install() -> list[str]:
    """Apply the patches that every process needs. Return the names of the methods that this release of vLLM lacks."""
    wrappers_by_class: dict[str, dict[str, Method]] = {
        "vllm.config.vllm:VllmConfig": {"_resolve_mm_embedding_inputs": _resolve_mm_embedding_inputs},
        "vllm.renderers.base:BaseRenderer": {"_process_mm_uuids": _process_mm_uuids},
        "vllm.v1.engine.llm_engine:LLMEngine": {"__init__": _init_offline_engine},
        "vllm.v1.worker.worker_base:WorkerWrapperBase": {"init_device": _init_device},
        "vllm.v1.core.sched.scheduler:Scheduler": {"_handle_blocked_waiting_request": _handle_blocked_waiting_request},
        "vllm.v1.engine.core:EngineCore": {
            "collective_rpc": _collective_rpc,
            "wake_up": _wake_up_or_reset_prefix_cache,
            "reset_prefix_cache": _wake_up_or_reset_prefix_cache,
            "reset_encoder_cache": _reset_encoder_cache,
            "add_lora": _add_lora,
            "remove_lora": _remove_lora,
        },
        "vllm.v1.engine.core:DPEngineCoreProc": {"run_busy_loop": _run_data_parallel_loop},
    }
    missing = []
    for class_path, wrappers in wrappers_by_class.items():
        class_name = class_path.partition(":")[2]
        for method_name, wrapper in wrappers.items():
            try:
                _wrap(pkgutil.resolve_name(class_path), method_name, wrapper)
            except Exception:  # noqa: BLE001 - importing a module of an unknown release may raise anything
                missing.append(f"{class_name}.{method_name}")
    # It is only for speed, and older releases lack it.
    with suppress(Exception):
        engine_core = pkgutil.resolve_name("vllm.v1.engine.core:EngineCore")
        _wrap(engine_core, "_set_kv_connector_handshake_metadata", _set_kv_connector_handshake_metadata)
    return missing


def _wrap(owner: object, name: str, wrapper: Method) -> None:
    """Replace a function of a class, a module or an instance by one that calls `wrapper` with the original."""
    original = getattr(owner, name)

    # vLLM reads the signatures of EngineCore's methods to decode their arguments.
    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)


# In the front end.


def _resolve_mm_embedding_inputs(original: Method, vllm_config: Any, *args: Any, **kwargs: Any) -> Any:
    """vLLM lets the clients of any KV consumer send raw embeddings. kvlift has that role, but needs no such thing."""
    if not has_kvlift(vllm_config) or _has_other_consumer(vllm_config):
        return original(vllm_config, *args, **kwargs)
    transfer_config = vllm_config.kv_transfer_config
    vllm_config.kv_transfer_config = None
    try:
        return original(vllm_config, *args, **kwargs)
    finally:
        vllm_config.kv_transfer_config = transfer_config


def _has_other_consumer(vllm_config: Any) -> bool:
    return any(config.get("kv_role") != "kv_producer" for config in other_connectors(vllm_config))


def _process_mm_uuids(original: Method, renderer: Any, *args: Any, **kwargs: Any) -> Any:
    """With its own caches off, vLLM names media by a counter. Left without a name, it hashes their content instead."""
    processed_uuids = original(renderer, *args, **kwargs)
    if not has_kvlift(renderer.config):
        return processed_uuids
    call = inspect.signature(original).bind(renderer, *args, **kwargs)
    client_uuids = call.arguments["mm_uuid_items"]
    # An encoder cache connector finds embeddings by their uuids, which other instances must spell alike.
    if renderer.config.ec_transfer_config:
        return client_uuids
    return media.uuids_with_run(client_uuids, run_name(renderer.config))


def _init_offline_engine(original: Method, engine: Any, *args: Any, **kwargs: Any) -> None:
    """The config doesn't say whether an engine is offline, or whether its core is in this process."""
    vllm_config = kwargs.get("vllm_config") or _first_argument(args, kwargs)
    if has_kvlift(vllm_config) and shares_experts(vllm_config):
        from kvlift.engines.vllm.checks import refuse_unservable_offline_rank

        call = inspect.signature(original).bind(engine, *args, **kwargs)
        refuse_unservable_offline_rank(vllm_config, is_in_process=not call.arguments.get("multiprocess_mode"))
    original(engine, *args, **kwargs)


# In a worker.


def _init_device(original: Method, worker_wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    """This is the last call before the model is loaded."""
    result = original(worker_wrapper, *args, **kwargs)
    if has_kvlift(worker_wrapper.vllm_config):
        from kvlift.engines.vllm.loaded_model import VllmLoadedModel

        worker = worker_wrapper.worker
        model = VllmLoadedModel.start_watching(worker, worker_wrapper.vllm_config)
        setattr(worker, FINGERPRINT_METHOD, model.fingerprint)
        if worker.device.type == "cpu":
            _wrap_cpu_gemm_dispatch()
    return result


@functools.cache
def _wrap_cpu_gemm_dispatch() -> None:
    """On a CPU, vLLM hands each linear layer's weight to a kernel library, and keeps no tensor to fingerprint."""
    from vllm.model_executor.layers import utils

    from kvlift.engines.vllm.modules import remember_weight_digest

    def dispatch(original: Method, layer: Any, remove_weight: bool) -> None:
        if remove_weight:
            remember_weight_digest(layer)
        original(layer, remove_weight)

    # In a release without this function, such layers count as hidden weights.
    if hasattr(utils, "dispatch_cpu_unquantized_gemm"):
        _wrap(utils, "dispatch_cpu_unquantized_gemm", dispatch)


def wrap_add_adapter(lora_manager: Any, before_load: Callable[[Any], None]) -> None:
    """Show each `LoRARequest` to `before_load`. A trainer's call into a worker may load one behind the core's back."""

    def add_adapter(original: Method, lora_request: Any) -> Any:
        before_load(lora_request)
        return original(lora_request)

    _wrap(lora_manager, "add_adapter", add_adapter)


# In the engine core, which has the scheduler.


def _set_kv_connector_handshake_metadata(original: Method, core: Any, *args: Any, **kwargs: Any) -> None:
    """With async scheduling, an idle vLLM runs a second empty step before it reads that the first has started a load.

    From 0.36 it has a switch against that, which it sets only for pipeline stages, and never beside data parallelism.
    The core's `__init__` can't be wrapped for this, since a spawned process loads its plugins only within that.
    """
    original(core, *args, **kwargs)
    if any(_schedulers_of(core)) and not shares_experts(core.vllm_config):
        core.scheduler.skip_idle_steps = True


def _run_data_parallel_loop(original: Method, core: Any, *args: Any, **kwargs: Any) -> Any:
    """Only ranks that share experts have this loop."""
    parallel = core.vllm_config.parallel_config
    # Scaling replaces the store between the ranks. Behind one front end they all get each call, and need none.
    if not parallel.enable_elastic_ep or parallel.data_parallel_external_lb:
        for scheduler in _schedulers_of(core):
            scheduler.join_expert_ranks(core)
            _wrap(core, "execute_dummy_batch", functools.partial(_execute_dummy_batch, scheduler))
    return original(core, *args, **kwargs)


def _execute_dummy_batch(scheduler: "ConnectorScheduler", original: Method, *args: Any, **kwargs: Any) -> Any:
    """A rank without requests has no step of kvlift's, but its experts compute for the other ranks."""
    scheduler.check_weights()
    return original(*args, **kwargs)


def _handle_blocked_waiting_request(original: Method, scheduler: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    """After a failed load, vLLM frees the request's blocks, but goes on reserving room for its whole prompt.

    Loads must leave that room free, the request's own second try included. In a tight pool none would ever start.
    The request also stays ahead of those that hold blocks, so that none of them could run while it doesn't fit.
    """
    was_loading = request.status.name == "WAITING_FOR_REMOTE_KVS"
    may_proceed = original(scheduler, request, *args, **kwargs)
    has_failed = was_loading and may_proceed and not request.num_computed_tokens
    if not (has_failed and has_kvlift(scheduler.vllm_config)):
        return may_proceed
    scheduler._inflight_prefills.discard(request)
    # In later releases, the reservations of loads have a table of their own.
    if hasattr(scheduler, "_unreserve_parked"):
        scheduler._unreserve_parked(request)
    # vLLM then skips the request for this step, and queues it among those without blocks.
    return False


def _collective_rpc(original: Method, core: Any, *args: Any, **kwargs: Any) -> Any:
    """This call carries `reload_weights`, `update_weights`, `apply_model` and the methods of trainers."""
    for scheduler in _schedulers_of(core):
        method = _first_argument(args, kwargs)
        if method not in _CALLS_THAT_CHANGE_NO_WEIGHTS:
            scheduler.weights.note_possible_update(core.model_executor)
            scheduler.adapters.note_call_into_workers()
    return original(core, *args, **kwargs)


def _wake_up_or_reset_prefix_cache(original: Method, core: Any, *args: Any, **kwargs: Any) -> Any:
    """A trainer that writes the weights through shared memory makes no call but a reset or a wake-up."""
    for scheduler in _schedulers_of(core):
        scheduler.weights.note_possible_update(core.model_executor)
    return original(core, *args, **kwargs)


def _reset_encoder_cache(original: Method, core: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(core, *args, **kwargs)
    for scheduler in _schedulers_of(core):
        scheduler.weights.note_encoder_cache_reset()
    return result


def _add_lora(original: Method, core: Any, *args: Any, **kwargs: Any) -> Any:
    for scheduler in _schedulers_of(core):
        lora_request = _first_argument(args, kwargs)
        scheduler.adapters.before_load(lora_request)
    try:
        return original(core, *args, **kwargs)
    except Exception:
        for scheduler in _schedulers_of(core):
            lora_request = _first_argument(args, kwargs)
            scheduler.adapters.mark_unknown(lora_request.lora_int_id)
        raise


def _remove_lora(original: Method, core: Any, *args: Any, **kwargs: Any) -> Any:
    was_removed = original(core, *args, **kwargs)
    for scheduler in _schedulers_of(core):
        lora_id = _first_argument(args, kwargs)
        scheduler.adapters.note_removal(lora_id)
    return was_removed


def wrap_prefix_cache_reset(kv_cache_manager: Any, held_blocks: "HeldBlocks", on_reset: Callable[[], None]) -> None:
    """vLLM refuses to empty its prefix cache while any block is in use, and asks no connector first.

    A save that happens to be under way must not make that fail, for the caller may be about to serve new weights.
    """

    def reset_prefix_cache(original: Method, *args: Any, **kwargs: Any) -> Any:
        with held_blocks.suspended():
            was_reset = original(*args, **kwargs)
        if was_reset:
            on_reset()
        return was_reset

    _wrap(kv_cache_manager, "reset_prefix_cache", reset_prefix_cache)


@functools.cache
def wrap_idle_loop() -> None:
    """An engine core calls this method whenever it is about to wait for input."""
    from vllm.v1.engine.core import EngineCoreProc

    def notify_idle_state_callbacks(original: Method, core: Any) -> None:
        original(core)
        for scheduler in _schedulers_of(core):
            if scheduler.events:
                scheduler.events.publish_while_idle(core)

    # In a release without this method, events wait for the next step.
    if hasattr(EngineCoreProc, "_notify_idle_state_callbacks"):
        _wrap(EngineCoreProc, "_notify_idle_state_callbacks", notify_idle_state_callbacks)


def _schedulers_of(core: Any) -> Iterator["ConnectorScheduler"]:
    """kvlift's half in an `EngineCore`'s scheduler. There is none without kvlift, or before the handshake."""
    vllm_scheduler = getattr(core, "scheduler", None)
    unvisited = [getattr(vllm_scheduler, "connector", None)]
    while unvisited:
        connector = unvisited.pop()
        # These are the children of a MultiConnector.
        unvisited += getattr(connector, "_connectors", [])
        scheduler = getattr(connector, "kvlift_scheduler", None)
        if scheduler:
            yield scheduler


def _first_argument(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return [*args, *kwargs.values()][0]


# In a MultiConnector.


def replace_multi_connector_handshake() -> None:
    """Before 0.35 it carries one child's handshake and gives that to all, which neither kvlift nor NIXL can read."""
    from vllm.distributed.kv_transfer.kv_connector.v1 import multi_connector

    if not hasattr(multi_connector, "MultiKVConnectorHandshakeMetadata"):
        multi_connector.MultiConnector.get_handshake_metadata = _get_handshake_metadata
        multi_connector.MultiConnector.set_xfer_handshake_metadata_pp_aware = _set_handshake_metadata


def _get_handshake_metadata(connector: Any) -> "MultiHandshakeMetadata":
    from kvlift.engines.vllm.messages import MultiHandshakeMetadata

    return MultiHandshakeMetadata([child.get_handshake_metadata() for child in connector._connectors])


def _set_handshake_metadata(connector: Any, metadata_by_rank: dict[Any, "MultiHandshakeMetadata"]) -> None:
    for index, child in enumerate(connector._connectors):
        child_metadata = {}
        for rank, metadata in metadata_by_rank.items():
            if metadata.by_child[index] is not None:
                child_metadata[rank] = metadata.by_child[index]
        if child_metadata:
            child.set_xfer_handshake_metadata_pp_aware(child_metadata)
