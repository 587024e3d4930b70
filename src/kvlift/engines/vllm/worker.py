"""The connector's half in a worker."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vllm.distributed import get_tensor_model_parallel_rank

from kvlift.cache.rank import Progress, Rank
from kvlift.config import Settings
from kvlift.engines.vllm.identity import engine_name, model_name, origin, ranks_on_host
from kvlift.engines.vllm.messages import Handshake, Reports
from kvlift.engines.vllm.pages import shares_of
from kvlift.planner import Lane, Orders


class Worker:
    def __init__(self, config: Any, kv_cache_config: Any, lanes: Mapping[int, Lane], settings: Settings) -> None:
        self._config, self._kv_cache_config, self._lanes, self._settings = config, kv_cache_config, lanes, settings
        self.caches: Mapping[str, Any] = {}
        self.rank: Rank | None = None
        self._orders = Orders([], None)
        self._fence: object = None
        self._ended: dict[int, bool] = {}

    def handshake(self) -> Handshake:
        """Also where the rank starts. Earlier, its buffers would be in the pool that sleep mode throws away."""
        if self.rank is None:
            config, tp_rank = self._config, get_tensor_model_parallel_rank()
            model = model_name(config)
            shares = shares_of(config, self._kv_cache_config, self._lanes, self.caches, model, tp_rank)
            self.rank = Rank(
                shares,
                self._settings,
                engine_name(config),
                config.model_config.model,
                origin(config, model),
                ranks_on_host(config),
            )
        return Handshake(self.rank.introduce(), Path("/proc/sys/kernel/random/boot_id").read_text())

    def begin_step(self, orders: Orders) -> None:
        self._orders = orders
        # Jobs are enqueued after the forward pass, which can't wait, but they run beside it.
        if self.rank and any(orders):
            self._fence = self.rank.fence()

    def start_jobs(self) -> None:
        (loads, save), self._orders = self._orders, Orders([], None)
        if not self.rank:
            return
        # vLLM leaves this above 1 only for ranks that share experts. They step together, so none is ever idle.
        alone = self._config.parallel_config.data_parallel_size == 1
        for load in loads:
            self.rank.load(load._replace(eager=load.eager and alone), self._fence)
        if save:
            self.rank.save(save, self._fence)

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
