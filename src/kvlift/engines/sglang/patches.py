"""Everything in SGLang that kvlift wraps or replaces, and why.

SGLang shows neither a linker nor a storage backend the model, and tells them of no weight update. So kvlift wraps
the methods that load and update weights. An engine without kvlift gets only the first patch, which then does nothing.

    RuntimeContext.set_server_args           to learn whether kvlift is attached, and only then install the others
    Scheduler.init_model_worker              to name the model that is loaded
    Scheduler.init_memory_pools              to check the model, and keep GPU memory free for the linker
    Scheduler.flush_cache                    to learn that the engine holds no KV of earlier weights any more
    Scheduler.handle_rpc_request             to notice weights that a remote call has changed
    SchedulerFlushWrapper.handle             to notice weights that were changed through shared memory
    SchedulerWeightUpdaterManager's methods  to stop loads and saves during an update, and change keys after it
    UnifiedRadixCache.checkpoint_into_tree   to learn which request a save is for, and when that request ends
    UnifiedRadixCache.match_prefix           with the storage backend: to learn the same for a lookup
    UnifiedRadixCache.insert, .take_events   with the linker and KV events: to tell routers what the store holds
    TokenizerManager._tokenize_one_request   before SGLang 1.0: to name media by their content
    HiCacheController.backup_skip            before SGLang 1.0, with the storage backend: to save MLA on each host
    UnifiedCacheLinkerWrapper                with the linker: replaced by a subclass, see `patch_linker_wrapper`

Each wrapper takes the original method first. The modules that import SGLang are imported only when a patch runs.
"""

import inspect
import sys
from collections.abc import Callable
from functools import cache, partial, wraps
from importlib import import_module
from pathlib import Path
from typing import Any

from kvlift.engines.releases import SGLANG, parse_version
from kvlift.engines.sglang.compatibility import missing_hook, refusing_missing_hooks
from kvlift.engines.sglang.process import this_process

Original = Callable[..., Any]

READS_WEIGHTS = (
    "get_weights_by_name",
    "save_remote_model",
    "save_sharded_model",
    "init_weights_update_group",
    "destroy_weights_update_group",
    "flush_cache_after_weight_update",
    "record_weight_version_after_update",
)
"""The weight updater's public methods that are not wrapped. Any other, even a new one, counts as an update."""
MAY_WRITE_WEIGHTS = ("check_weights", "release_memory_occupation", "resume_memory_occupation")
"""The weight updater's methods that mostly leave the weights as they were."""

# Each is MODULE:CLASS, below `sglang.srt`.
_RUNTIME_CONTEXT = "runtime_context:RuntimeContext"
_SCHEDULER = "managers.scheduler:Scheduler"
_FLUSH_WRAPPER = "managers.scheduler_components.flush_wrapper:SchedulerFlushWrapper"
_WEIGHT_UPDATER = "managers.scheduler_components.weight_updater:SchedulerWeightUpdaterManager"
_MODEL_WORKER = "managers.tp_worker:TpModelWorker"
_TOKENIZER_MANAGER = "managers.tokenizer_manager:TokenizerManager"
_CACHE_CONTROLLER = "managers.cache_controller:HiCacheController"
_RADIX_CACHE = "mem_cache.unified_radix_cache:UnifiedRadixCache"
_LINKER_WRAPPER = "mem_cache.unified_radix_cache:UnifiedCacheLinkerWrapper"


def install() -> None:
    """Raises `ConfigError` if this release of SGLang lacks the method to wrap."""
    _wrap(_RUNTIME_CONTEXT, "set_server_args", _set_server_args)


# In every process.


def _set_server_args(original: Original, context: Any, server_args: Any) -> None:
    original(context, server_args)
    has_linker = _attaches_linker(server_args)
    if not has_linker and not _attaches_storage(server_args):
        return
    SGLANG.check()
    # A process has imported what it runs by now, and need not import the rest.
    if _module_name(_SCHEDULER) in sys.modules:
        _patch_scheduler(has_linker)
    if _module_name(_TOKENIZER_MANAGER) in sys.modules:
        _patch_tokenizer_manager()


def _attaches_linker(server_args: Any) -> bool:
    return "kvlift" in str(getattr(server_args, "unified_cache_external_linker_config", ""))


def _attaches_storage(server_args: Any) -> bool:
    config = str(getattr(server_args, "hicache_storage_backend_extra_config", ""))
    if config.startswith("@") and Path(config[1:]).is_file():
        config = Path(config[1:]).read_text(errors="replace")
    return "kvlift" in config


# In a scheduler.


@cache
def _patch_scheduler(has_linker: bool) -> None:
    _wrap(_SCHEDULER, "init_model_worker", _init_model_worker)
    _wrap(_SCHEDULER, "init_memory_pools", partial(_init_memory_pools, has_linker))
    _wrap(_SCHEDULER, "flush_cache", _flush_cache)
    _wrap(_SCHEDULER, "handle_rpc_request", _handle_rpc_request)
    _wrap(_FLUSH_WRAPPER, "handle", _handle_flush_request)
    _patch_weight_updater()
    # This one is not patched, but it is how kvlift finds the models.
    _require_class(_MODEL_WORKER, "weight_update_runners")
    if has_linker:
        patch_linker_wrapper()
        _wrap(_RADIX_CACHE, "checkpoint_into_tree", _checkpoint_with_linker)
    else:
        _wrap(_RADIX_CACHE, "checkpoint_into_tree", _checkpoint_with_storage)
        _wrap(_RADIX_CACHE, "match_prefix", _match_with_storage)


def _patch_weight_updater() -> None:
    updater_class = _require_class(
        _WEIGHT_UPDATER, "_session", "offload_tags", "begin_weight_update", "update_weights_from_disk"
    )
    for name, _ in inspect.getmembers(updater_class, inspect.isfunction):
        if name.startswith("_") or name in READS_WEIGHTS:
            continue
        surely_writes = name not in MAY_WRITE_WEIGHTS
        _wrap(_WEIGHT_UPDATER, name, partial(_update_weights, surely_writes))


def patch_linker_wrapper() -> None:
    """Have SGLang's radix cache drive the linker through `PrefixLinkerWrapper`, which overrides these methods:

    match                   to tell the linker where in a chunk a lookup starts
    finish_loads            to count each prompt's hits and misses, once it has started to compute
    check_prefetch_events   to learn that a step begins
    num_completed_offloads  to learn the same before SGLang 1.0
    _tail_hashes            to spare hashing a long prefix again, page by page
    _lease_agreed_prefix    to spare a second lookup when the ranks agree on a shorter hit
    _offload_node           to save a node together with its ancestors, so that chunks start at the root
    reset, close            with KV events: to announce the store's chunks again, or take them back
    """
    _require_class(_LINKER_WRAPPER, "match", "finish_loads", "_offload_node")
    _require_class(_RADIX_CACHE, "get_prefix_hash_values", "path_device_indices", "_all_reduce_attn_groups")
    with refusing_missing_hooks():
        from kvlift.engines.sglang.linker_wrapper import PrefixLinkerWrapper
    # The radix cache wraps a linker in whatever class has this name in its module.
    radix_cache_module: Any = import_module(_module_name(_RADIX_CACHE))
    radix_cache_module.UnifiedCacheLinkerWrapper = PrefixLinkerWrapper


def _init_model_worker(original: Original, scheduler: Any) -> None:
    """SGLang loads the weights in this method. Their files are listed before it, and hashed while it runs."""
    with refusing_missing_hooks():
        from kvlift.engines.sglang.checks import refuse_unservable_engine
        from kvlift.engines.sglang.identity import ModelFiles

        refuse_unservable_engine()
        files = ModelFiles()
    original(scheduler)
    flush_leaves_encoder_outputs = not hasattr(sys.modules[_module_name(_SCHEDULER)], "clear_mm_embedding_cache")
    with refusing_missing_hooks():
        from kvlift.engines.sglang.loaded_model import SGLangModel

        this_process.model = SGLangModel(scheduler, files, flush_leaves_encoder_outputs)


def _init_memory_pools(has_linker: bool, original: Original, scheduler: Any) -> None:
    """SGLang has built the model, and will now size its pools by the GPU memory that is free."""
    with refusing_missing_hooks():
        from kvlift.engines.sglang.checks import refuse_bidirectional_attention

        runner = scheduler.tp_worker.model_runner
        refuse_bidirectional_attention(runner)
        if has_linker:
            from kvlift.engines.sglang.linker import reserve_gpu_memory_for

            this_process.gpu_reservation = reserve_gpu_memory_for(runner)
    original(scheduler)


def _checkpoint_with_linker(original: Original, cache: Any, req: Any, **kwargs: Any) -> Any:
    """SGLang inserts what a request has computed into the radix tree, and the tree has the linker save it."""
    if cache.linker is None:
        # The linker has been detached.
        return original(cache, req, **kwargs)
    with cache.linker.requests.inserting(req):
        return original(cache, req, **kwargs)


@cache
def patch_kv_events() -> None:
    """Call it once the linker has events to publish."""
    _wrap(_RADIX_CACHE, "insert", _insert)
    _wrap(_RADIX_CACHE, "take_events", _take_events)


def _insert(original: Original, cache: Any, params: Any) -> Any:
    result = original(cache, params)
    if cache.linker is not None:
        cache.linker.on_insert(params.key, result.last_device_node)
    return result


def _take_events(original: Original, cache: Any) -> Any:
    # The tree's own come first: a flush's AllBlocksCleared would wipe what we announce again.
    events = original(cache)
    if cache.linker is None:
        return events
    return [*events, *cache.linker.take_events()]


def _checkpoint_with_storage(original: Original, cache: Any, req: Any, **kwargs: Any) -> Any:
    reply = original(cache, req, **kwargs)
    if this_process.storage_contexts:
        this_process.storage_contexts.note_insert(cache, req)
    return reply


def _match_with_storage(original: Original, cache: Any, params: Any) -> Any:
    """A request is matched against the radix tree before the storage backend is asked for the rest."""
    if this_process.storage_contexts and params.req is not None:
        this_process.storage_contexts.note_match(params.req)
    return original(cache, params)


@cache
def patch_backup_skip() -> None:
    """Have SGLang heed a storage backend's `requires_rank_local_backup`, as later releases do by themselves."""
    controller_class: Any = _require_class(_CACHE_CONTROLLER, "backup_skip")
    original = controller_class.backup_skip.fget
    controller_class.backup_skip = property(partial(_backup_skip, original))


def _backup_skip(original: Original, controller: Any) -> Any:
    return original(controller) and not getattr(controller.storage_backend, "requires_rank_local_backup", False)


def _flush_cache(original: Original, *args: Any, **kwargs: Any) -> Any:
    """Saves stop when the weights change while the engine holds KV. A flush that succeeds lets them go on."""
    has_flushed = original(*args, **kwargs)
    if has_flushed and this_process.model:
        this_process.model.epoch.note_flush()
    return has_flushed


def _handle_rpc_request(original: Original, *args: Any) -> Any:
    """A client can call any method of the scheduler by name, and that may write the weights."""
    reply = original(*args)
    _check_weights_unless_updating()
    return reply


def _handle_flush_request(original: Original, *args: Any) -> Any:
    """A trainer that shares the weights' memory calls nothing but /flush_cache."""
    _check_weights_unless_updating()
    return original(*args)


def _check_weights_unless_updating() -> None:
    model = this_process.require_model()
    if not model.epoch.is_updating:
        model.check_weights()


def _update_weights(surely_writes: bool, original: Original, updater: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps each of the weight updater's methods that may write. An update can span several of their calls."""
    model = this_process.require_model()
    model.begin_update(surely_writes)
    reply = original(updater, *args, **kwargs)
    # In a session a trainer may write at any time, by RDMA. Weights that were released can't be read at all.
    if updater._session is None and "weights" not in updater.offload_tags:
        model.check_weights()
    return reply


# In the front end.


@cache
def _patch_tokenizer_manager() -> None:
    if parse_version(SGLANG.installed() or "") < (1, 0):
        _wrap(_TOKENIZER_MANAGER, "_tokenize_one_request", _tokenize_one_request)


def _tokenize_one_request(original: Original, manager: Any, request: Any) -> Any:
    """Before 1.0, SGLang takes a client's word for which image it has sent. Without that word, it hashes the image."""
    if getattr(request, "mm_hashes", None):
        request.mm_hashes = None
    return original(manager, request)


# Finding and wrapping.


def _module_name(class_path: str) -> str:
    module_path, _, _ = class_path.partition(":")
    return f"sglang.srt.{module_path}"


def _require_class(class_path: str, *attributes: str) -> type:
    """Return one of SGLang's classes. Raises `ConfigError` unless it exists and has these attributes."""
    module_path, _, class_name = class_path.partition(":")
    try:
        sglang_class: type = getattr(import_module(_module_name(class_path)), class_name)
    except (ImportError, AttributeError):
        raise missing_hook(f"it has no {module_path}.{class_name}") from None
    for attribute in attributes:
        if not hasattr(sglang_class, attribute):
            raise missing_hook(f"it has no {class_name}.{attribute}")
    return sglang_class


def _wrap(class_path: str, method_name: str, wrapper: Callable[..., Any]) -> None:
    """From now on the method calls `wrapper`, with the original method and then the call's own arguments."""
    sglang_class = _require_class(class_path, method_name)
    original = getattr(sglang_class, method_name)

    @wraps(original)
    def wrapped(*args: object, **kwargs: object) -> object:
        return wrapper(original, *args, **kwargs)

    setattr(sglang_class, method_name, wrapped)
