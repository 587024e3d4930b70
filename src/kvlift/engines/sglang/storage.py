"""The class that SGLang loads to put the store below its own host tier. It calls from three threads of its own."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from sglang.srt.mem_cache.hicache_storage import HiCacheStorage, PoolHitPolicy, PoolName, PoolTransferResult
from sglang.srt.runtime_context import get_parallel

from kvlift.core.context import RequestContext
from kvlift.core.groups import GroupShard, KVGroupSpec
from kvlift.core.keys import MAX_KEYS
from kvlift.core.match import MatchResult, match_prefix, valid_hit_lengths
from kvlift.core.prefix import PrefixKeys
from kvlift.engines.naming.replicas import ReplicaRole, replica_role
from kvlift.engines.releases import SGLANG, parse_version
from kvlift.engines.sglang.checks import checked_settings
from kvlift.engines.sglang.compatibility import refusing_missing_hooks
from kvlift.engines.sglang.host_pools import ParallelRank, capture_host_pool, holds_kv_heads, is_replicated
from kvlift.engines.sglang.hosts import attention_ranks_on_host, num_stages_on_host
from kvlift.engines.sglang.options import option
from kvlift.engines.sglang.page_hashes import digests_of, pages_of
from kvlift.engines.sglang.patches import patch_backup_skip
from kvlift.engines.sglang.process import this_process
from kvlift.engines.sglang.requests import SGLangRequest
from kvlift.engines.sglang.runtime import SGLangRuntime
from kvlift.engines.sglang.storage_contexts import StorageContexts
from kvlift.errors import ConfigError
from kvlift.metrics.requests import RequestCounter
from kvlift.worker.batches import KeyedBatch
from kvlift.worker.shards import DeviceShard


class KVLiftStorage(HiCacheStorage):
    """A chunk is one page here, since SGLang doesn't tell a storage backend where in a prefix its pages are."""

    @refusing_missing_hooks()
    def __init__(self, config: Any, _: object = None) -> None:
        extra_config = config.extra_config or {}
        if not extra_config.get("interface_v1"):
            raise ConfigError('kvlift needs "interface_v1": 1 in --hicache-storage-backend-extra-config')
        if option("hicache_storage_backend") != "dynamic":
            raise ConfigError("kvlift can't know the weights of a running engine: attach it at start")
        self._settings = checked_settings(extra_config.get("kvlift", {}), "SGLang's storage config")
        self._config = config
        self._model = this_process.require_model()
        self._epoch = self._model.epoch
        self._counts_tokens = config.tp_rank == 0 and config.pp_rank == 0
        self._ranks_on_host = attention_ranks_on_host()
        # With MLA, SGLang has only the first rank save, whose store the other hosts don't see.
        self.requires_rank_local_backup = 0 < self._ranks_on_host.start == get_parallel().attn_tp_rank
        if self.requires_rank_local_backup and not hasattr(HiCacheStorage, "requires_rank_local_backup"):
            patch_backup_skip()
        # Holding the pools is what keeps the captured addresses valid.
        self._pools: dict[Any, Any] = {}
        self._shards: dict[Any, DeviceShard] = {}
        self._runtime: SGLangRuntime | None = None
        self._contexts = StorageContexts(option("page_size"), self._ignore_hints)
        if _all_calls_have_requests():
            this_process.storage_contexts = self._contexts

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        self._pools[PoolName.KV] = mem_pool_host

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: Any) -> None:
        self._pools.setdefault(host_pool_name, host_pool)
        # A draft's pools come late.
        if self._runtime:
            self.on_host_pools_registered()

    @refusing_missing_hooks()
    def on_host_pools_registered(self) -> None:
        model = self._model
        num_parts = []
        for name, pool in self._pools.items():
            rank, role = self._rank_for(pool)
            shard = capture_host_pool(str(name), pool, model.name.current, rank, model.former_name, role.saves)
            self._shards[name] = shard
            num_parts.append(role.num_parts_on_host * num_stages_on_host() * rank.cp_size)
        # The new runtime connects before the earlier one leaves, or the store would exit with its last client.
        earlier_runtime = self._runtime
        self._runtime = SGLangRuntime([*self._shards.values()], self._settings, num_parts, model)
        self._worker = self._runtime.worker
        self._request_counter = RequestCounter(self._worker.metrics, self._settings.log_requests)
        if earlier_runtime:
            earlier_runtime.close()

    def batch_exists(self, keys: list[str], extra_info: object = None) -> int:
        return int(self.batch_exists_v2(keys, None, extra_info).kv_hit_pages)

    def batch_exists_v2(self, keys: list[str], pool_transfers: Any = None, extra_info: object = None) -> Any:
        shards = self._lookup_shards(pool_transfers or ())
        digests = digests_of(keys[: MAX_KEYS // len(shards)], self._epoch.load_salt())
        prefix = PrefixKeys([*shards.values()], digests)
        match = self._worker.lookup(prefix, len(digests), self._contexts.for_read(extra_info), spin=False)
        self._count_lookup(len(keys), match)
        if not match.tier_flags:
            return PoolTransferResult.empty()
        hits_by_pool = {name: _hit_of_one_pool(match, index) for index, name in enumerate(shards)}
        pools_with_hits = {name: num_pages for name, num_pages in hits_by_pool.items() if num_pages}
        return PoolTransferResult(match.num_chunks, pools_with_hits, valid_hit_lengths(prefix, match.tier_flags))

    def batch_get_v1(self, keys: list[str], host_indices: torch.Tensor, extra_info: object = None) -> list[bool]:
        return self._load(PoolName.KV, keys, host_indices, self._contexts.for_read(extra_info))

    def batch_set_v1(self, keys: list[str], host_indices: torch.Tensor, extra_info: object = None) -> list[bool]:
        return self._save(PoolName.KV, keys, host_indices)

    def batch_get_v2(self, transfers: Sequence[Any], extra_info: object = None) -> dict[Any, list[bool]]:
        context = self._contexts.for_read(extra_info)
        return {pool.name: self._load(pool.name, pool.keys, pool.host_indices, context) for pool in transfers}

    def batch_set_v2(self, transfers: Sequence[Any], extra_info: object = None) -> dict[Any, list[bool]]:
        return {pool.name: self._save(pool.name, pool.keys, pool.host_indices) for pool in transfers}

    def clear(self) -> None:
        """Other engines may share the chunks, so this one only stops using them."""
        self._epoch.reset()

    def close(self) -> None:
        runtime = self._runtime
        self._runtime = None
        if runtime:
            runtime.close()

    def _refuse_copying_interface(self, *_: object, **__: object) -> NoReturn:
        raise NotImplementedError("kvlift has only the zero-copy interface")

    get = set = exists = batch_get = batch_set = _refuse_copying_interface

    def _rank_for(self, pool: Any) -> tuple[ParallelRank, ReplicaRole]:
        """Ranks that have the same data in a pool all count as the first, so that each host stores it only once."""
        config = self._config
        parallel = get_parallel()
        rank = ParallelRank(
            config.tp_rank, config.tp_size, config.pp_rank, config.pp_size, config.attn_cp_rank, config.attn_cp_size
        )
        if config.is_mla_model and is_replicated(pool):
            role = replica_role(parallel.attn_tp_rank, parallel.attn_tp_size, self._ranks_on_host)
            return rank._replace(tp_rank=0, tp_size=1), role
        num_replicas = self._model.head_replicas if holds_kv_heads(pool) else 1
        role = replica_role(parallel.attn_tp_rank, num_replicas, self._ranks_on_host)
        if num_replicas > 1:
            rank = rank._replace(tp_rank=role.first_replica)
        return rank, role

    def _lookup_shards(self, pool_transfers: Sequence[Any]) -> dict[Any, GroupShard]:
        """By pool, the KV pool first. SGLang says with each lookup how many trailing pages a window needs."""
        page_size = self._shards[PoolName.KV].format.tokens
        lookback_tokens: dict[Any, int | None] = {PoolName.KV: None}
        for transfer in pool_transfers:
            lookback_tokens[transfer.name] = None
            if transfer.hit_policy == PoolHitPolicy.TRAILING_PAGES:
                num_trailing_pages = max(1, len(transfer.keys or ()))
                lookback_tokens[transfer.name] = num_trailing_pages * page_size
        return {
            name: GroupShard(group_id=0, spec=KVGroupSpec(page_size, page_size, tokens), space=self._shards[name].space)
            for name, tokens in lookback_tokens.items()
        }

    def _ignore_hints(self, request: SGLangRequest) -> None:
        """SGLang saves a request's pages when it likes, so a hint could not be applied after them."""
        if self._counts_tokens:
            for (action, _), num_hints in request.hints.outcomes.items():
                self._worker.metrics.record("hints", num_hints, action, "ignored")

    def _count_lookup(self, num_pages: int, match: MatchResult) -> None:
        """SGLang asks about the pages that its own tiers lack, and doesn't say for which request."""
        if self._counts_tokens:
            num_tokens = num_pages * match.prefix.chunk_tokens
            self._request_counter.count(
                "prefetch",
                num_tokens=num_tokens,
                max_hit_tokens=num_tokens,
                cached_tokens=match.num_tokens,
                tokens_by_tier=match.tokens_by_tier(),
                miss_reason=match.miss_reason,
            )

    def _load(
        self, pool_name: Any, page_hashes: list[str] | None, slots: torch.Tensor | None, context: RequestContext
    ) -> list[bool]:
        """Return for each page whether it was loaded."""
        if not page_hashes or slots is None:
            return [False] * len(page_hashes or ())
        shard = self._shards[pool_name]
        prefix = PrefixKeys([shard], digests_of(page_hashes, self._epoch.load_salt()))
        target = shard.batch(pages_of(slots, shard.group.block_size), min(len(page_hashes), MAX_KEYS))
        loaded = self._worker.load(prefix, [target], context, fence=None).result()
        num_loaded = loaded.tokens // prefix.chunk_tokens
        if num_loaded < len(page_hashes):
            self._worker.metrics.record("failed_loads", 1)
        if pool_name == PoolName.KV and self._counts_tokens:
            for tier, num_tokens in loaded.by_tier.items():
                self._worker.metrics.record("loaded_tokens", num_tokens, tier)
        return [page < num_loaded for page in range(len(page_hashes))]

    def _save(self, pool_name: Any, page_hashes: list[str] | None, slots: torch.Tensor | None) -> list[bool]:
        """Return one answer for each page. They are all true if every page is stored, and otherwise all false."""
        if not page_hashes or slots is None:
            return [False] * len(page_hashes or ())
        shard = self._shards[pool_name]
        if not shard.saves:
            # Another rank on this host has the same pages, and saves them.
            return [True] * len(page_hashes)
        salt = self._epoch.save_salt()
        if salt is None:
            self._worker.metrics.record("dropped_chunks", len(page_hashes), "reset")
            return [False] * len(page_hashes)
        keys = [shard.space + digest for digest in digests_of(page_hashes, salt)]
        batch = KeyedBatch(shard.batch(pages_of(slots, shard.group.block_size), len(keys)), keys)
        context = self._contexts.for_save(page_hashes[-1])
        is_stored = self._worker.save_chunks([batch], context, fence=None, blocking=True).result()
        return [is_stored] * len(keys)


def _all_calls_have_requests() -> bool:
    """Whether both lookups and saves can be traced to requests. If only one kind could, their tenants would differ."""
    reads_name_requests = parse_version(SGLANG.installed() or "") >= (1, 0, 1)
    # A decode server and the buffer mode read and write on paths of their own. A prefill server shares their chunks.
    is_disaggregated = option("disaggregation_mode") != "null"
    return reads_name_requests and not is_disaggregated and option("hicache_host_memory_mode") != "buffer_only"


def _hit_of_one_pool(match: MatchResult, index: int) -> int:
    """The pages that the KV pool and this one could restore together, whatever the others have."""
    shards = match.prefix.shards
    tier_flags = bytearray(2 * len(match.tier_flags) // len(shards))
    tier_flags[0::2] = match.tier_flags[0 :: len(shards)]
    tier_flags[1::2] = match.tier_flags[index :: len(shards)]
    return match_prefix(PrefixKeys([shards[0], shards[index]], ()), tier_flags).num_chunks
