"""The connector's half in a worker."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vllm.distributed import get_tensor_model_parallel_rank

from kvlift.cache.rank import Progress, Rank
from kvlift.config import Settings
from kvlift.engines.vllm.adapters import list_adapter
from kvlift.engines.vllm.attachment import engine_name, ranks_on_host
from kvlift.engines.vllm.identity import name_model
from kvlift.engines.vllm.loaded_model import LoadedModel
from kvlift.engines.vllm.messages import Handshake, Reports, Step
from kvlift.engines.vllm.pages import shares_of
from kvlift.engines.vllm.plugin import missing_hook
from kvlift.planner import Lane, Orders

_NO_JOBS = Step(Orders([], None), [])


class Worker:
    def __init__(self, config: Any, kv_cache_config: Any, lanes: Mapping[int, Lane], settings: Settings) -> None:
        self._config, self._kv_cache_config, self._lanes, self._settings = config, kv_cache_config, lanes, settings
        self.caches: Mapping[str, Any] = {}
        self.rank: Rank | None = None
        self._handshake: Handshake | None = None
        self._step = _NO_JOBS
        self._fence: object = None
        self._ended: dict[int, bool] = {}

    def handshake(self) -> Handshake:
        """Also where the rank starts. Earlier, its buffers would be in the pool that sleep mode throws away."""
        # vLLM asks again on waking.
        self._handshake = self._handshake or self._start_rank()
        return self._handshake

    def begin_step(self, step: Step) -> None:
        self._step = step
        # Jobs are enqueued after the forward pass, which can't wait, but they run beside it.
        if self.rank and any(step.orders):
            self._fence = self.rank.fence()

    def start_jobs(self) -> None:
        step, self._step = self._step, _NO_JOBS
        loads, save = step.orders
        if not self.rank:
            return
        # vLLM leaves this above 1 only for ranks that share experts. They step together, so none is ever idle.
        alone = self._config.parallel_config.data_parallel_size == 1
        for load in loads:
            self.rank.load(load._replace(eager=load.eager and alone), self._fence)
        if not save:
            return
        # The adapters were loaded for earlier steps, so files that are still the same are those that were read.
        if all(list_adapter(path) == listing for path, listing in step.adapter_files):
            self.rank.save(save, self._fence)
        else:
            self._ended[save.id] = False

    def progress(self) -> Progress:
        """vLLM asks this before it reads the counters, so jobs end here: the last one's report ends the stepping."""
        if not self.rank:
            return Progress(set(), set())
        progress = self.rank.progress()
        self._ended |= self.rank.take_ended()
        return progress

    def take_reports(self) -> Reports | None:
        ended, self._ended = self._ended, {}
        return Reports([*ended.items()]) if ended else None

    def _start_rank(self) -> Handshake:
        config, loaded = self._config, LoadedModel.current
        if not loaded:
            raise missing_hook("call of WorkerWrapperBase.init_device")
        loaded.finish_loading()
        fingerprint = loaded.fingerprint()
        model = name_model(config, loaded, fingerprint.is_whole)
        tp_rank = get_tensor_model_parallel_rank()
        shares = shares_of(config, self._kv_cache_config, self._lanes, self.caches, model, tp_rank)
        path = config.model_config.model
        self.rank = Rank(shares, self._settings, engine_name(config), path, model.origin, ranks_on_host(config))
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return Handshake(self.rank.introduce(), boot, fingerprint, model.by_files, loaded.other_connectors)
