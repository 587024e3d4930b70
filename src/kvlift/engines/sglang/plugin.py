"""kvlift's entry point in `sglang.srt.plugins`, and every change that it makes to SGLang's classes.

SGLang shows neither a linker nor a storage backend the model, and tells them of no weight update. So this wraps
the methods that load and update weights. It does so only in a process whose server arguments attach kvlift.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial, wraps
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvlift.engines.releases import SGLANG, numbers
from kvlift.errors import ConfigError

if TYPE_CHECKING:
    from kvlift.engines.sglang.loaded import LoadedModel
    from kvlift.transfer.cuda.reservation import Reservation

SCHEDULER = "managers.scheduler:Scheduler"
UPDATER = "managers.scheduler_components.weight_updater:SchedulerWeightUpdaterManager"
READS_WEIGHTS = (
    *("get_weights_by_name", "save_remote_model", "save_sharded_model"),
    *("init_weights_update_group", "destroy_weights_update_group"),
    *("flush_cache_after_weight_update", "record_weight_version_after_update"),
)
"""Of the updater's public methods. Any other counts as an update."""
MAY_WRITE_WEIGHTS = ("check_weights", "release_memory_occupation", "resume_memory_occupation")
"""These mostly leave the weights as they were."""


@dataclass
class _Process:
    model: "LoadedModel | None" = None
    reservation: "Reservation | None" = None
    failure: ConfigError | None = None


this_process = _Process()


def register() -> None:
    """SGLang calls this in each of its processes, before it has parsed its arguments."""
    try:
        _wrap("runtime_context:RuntimeContext", "set_server_args", _set_server_args)
    except ConfigError as error:
        # SGLang would log it and go on, even in an engine that doesn't use kvlift.
        this_process.failure = error


def loaded_model() -> "LoadedModel":
    if not this_process.model:
        raise this_process.failure or ConfigError(
            "kvlift's plug-in did not see SGLang load the model: pip install kvlift into SGLang's environment, "
            "add kvlift to SGLANG_PLUGINS if that is set, and attach kvlift at start"
        )
    return this_process.model


def release_gpu_memory() -> None:
    if this_process.reservation:
        this_process.reservation.release()


def missing_hook(what: object) -> ConfigError:
    return ConfigError(
        f"kvlift can't attach to SGLang {SGLANG.installed()} ({what}): "
        f"install SGLang {SGLANG.supported}, or a newer kvlift"
    )


@contextmanager
def refusing_what_has_moved() -> Iterator[None]:
    """Around kvlift's start. In an untested release, an attribute that is gone means a hook that is gone."""
    try:
        yield
    except AttributeError as error:
        if not SGLANG.untested():
            raise
        raise missing_hook(error) from None


def _set_server_args(method: Callable[..., None], context: Any, server_args: Any) -> None:
    method(context, server_args)
    if _attaches_linker(server_args) or _attaches_storage(server_args):
        SGLANG.check()
        # A process has imported what it runs by now, and need not import the rest.
        if "sglang.srt.managers.scheduler" in sys.modules:
            _patch_scheduler(_attaches_linker(server_args))
        if "sglang.srt.managers.tokenizer_manager" in sys.modules:
            _patch_tokenizer_manager()


def _attaches_linker(server_args: Any) -> bool:
    return "kvlift" in str(getattr(server_args, "unified_cache_external_linker_config", ""))


def _attaches_storage(server_args: Any) -> bool:
    config = str(getattr(server_args, "hicache_storage_backend_extra_config", ""))
    if config.startswith("@") and Path(config[1:]).is_file():
        config = Path(config[1:]).read_text(errors="replace")
    return "kvlift" in config


@cache
def _patch_scheduler(for_linker: bool) -> None:
    _wrap(SCHEDULER, "init_model_worker", _init_model_worker)
    _wrap(SCHEDULER, "init_memory_pools", partial(_init_memory_pools, for_linker))
    _wrap(SCHEDULER, "flush_cache", _flush_cache)
    _wrap(SCHEDULER, "handle_rpc_request", _check_weights_after)
    _wrap("managers.scheduler_components.flush_wrapper:SchedulerFlushWrapper", "handle", _check_weights_before)
    _find(UPDATER, "_session", "offload_tags", "begin_weight_update", "update_weights_from_disk")
    for name, _ in inspect.getmembers(_find(UPDATER), inspect.isfunction):
        if not name.startswith("_") and name not in READS_WEIGHTS:
            _wrap(UPDATER, name, partial(_update_weights, name not in MAY_WRITE_WEIGHTS))
    _find("managers.tp_worker:TpModelWorker", "weight_update_runners")
    if for_linker:
        patch_linker_wrapper()


def patch_linker_wrapper() -> None:
    """SGLang's radix cache wraps a linker in the class that has this name in its module."""
    _find("mem_cache.unified_radix_cache:UnifiedCacheLinkerWrapper", "match", "finish_loads", "_offload_node")
    _find("mem_cache.unified_radix_cache:UnifiedRadixCache", "get_prefix_hash_values", "path_device_indices")
    module: Any = import_module("sglang.srt.mem_cache.unified_radix_cache")
    module.UnifiedCacheLinkerWrapper = import_ours("tree").FromTheRoot


@cache
def _patch_tokenizer_manager() -> None:
    if numbers(SGLANG.installed() or "") < (1, 0):
        _wrap("managers.tokenizer_manager:TokenizerManager", "_tokenize_one_request", _ignore_clients_media_hashes)


def _init_model_worker(method: Callable[..., None], scheduler: Any) -> None:
    with refusing_what_has_moved():
        import_ours("checks").refuse_unservable_engine()
        files = import_ours("identity").ModelFiles()
    method(scheduler)
    flush_leaves_encoder_outputs = not hasattr(sys.modules["sglang.srt.managers.scheduler"], "clear_mm_embedding_cache")
    with refusing_what_has_moved():
        this_process.model = import_ours("loaded").LoadedModel(scheduler, files, flush_leaves_encoder_outputs)


def _init_memory_pools(for_linker: bool, method: Callable[..., None], scheduler: Any) -> None:
    """SGLang has built the model, and will now size its pools by the GPU memory that is free."""
    with refusing_what_has_moved():
        runner = scheduler.tp_worker.model_runner
        import_ours("checks").refuse_attention_both_ways(runner)
        if for_linker:
            this_process.reservation = import_ours("linker").reserve_gpu_memory_for(runner)
    method(scheduler)


def _update_weights(
    surely_writes: bool, method: Callable[..., Any], updater: Any, *arguments: Any, **named: Any
) -> Any:
    model = loaded_model()
    model.begin_update(surely_writes)
    reply = method(updater, *arguments, **named)
    # In a session a trainer may write at any time, by RDMA. Weights that were released can't be read at all.
    if updater._session is None and "weights" not in updater.offload_tags:
        model.check_weights()
    return reply


def _check_weights_before(method: Callable[..., Any], *arguments: Any) -> Any:
    """A trainer that shares the weights' memory calls nothing but /flush_cache."""
    if not (model := loaded_model()).epoch.is_updating:
        model.check_weights()
    return method(*arguments)


def _check_weights_after(method: Callable[..., Any], *arguments: Any) -> Any:
    reply = method(*arguments)
    if not (model := loaded_model()).epoch.is_updating:
        model.check_weights()
    return reply


def _flush_cache(method: Callable[..., bool], *arguments: Any, **named: Any) -> bool:
    if (has_flushed := method(*arguments, **named)) and this_process.model:
        this_process.model.epoch.note_flush()
    return has_flushed


def _ignore_clients_media_hashes(method: Callable[..., Any], manager: Any, request: Any) -> Any:
    """Before 1.0, SGLang takes a client's word for which image it has sent. Without one, it hashes the image."""
    if getattr(request, "mm_hashes", None):
        request.mm_hashes = None
    return method(manager, request)


def import_ours(name: str) -> Any:
    """One of the modules beside this one, which import SGLang's."""
    try:
        return import_module(f"{__package__}.{name}")
    except ImportError as error:
        if not (error.name or "").startswith("sglang."):
            raise
        raise missing_hook(str(error).partition(" (")[0]) from None


def _find(path: str, *attributes: str) -> type:
    """The class at MODULE:CLASS below `sglang.srt`, which must have these attributes."""
    module, _, name = path.partition(":")
    try:
        owner: type = getattr(import_module(f"sglang.srt.{module}"), name)
    except (ImportError, AttributeError):
        raise missing_hook(f"it has no {module}.{name}") from None
    for attribute in attributes:
        if not hasattr(owner, attribute):
            raise missing_hook(f"it has no {name}.{attribute}")
    return owner


def _wrap(path: str, name: str, around: Callable[..., Any]) -> None:
    """From now on the method calls `around`, with the original method and then the call's own arguments."""
    owner = _find(path, name)
    method = getattr(owner, name)

    @wraps(method)
    def wrapped(*arguments: object, **named: object) -> object:
        return around(method, *arguments, **named)

    setattr(owner, name, wrapped)
