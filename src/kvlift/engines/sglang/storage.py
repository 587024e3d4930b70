"""The class that SGLang loads to put the store below its own host tier. It calls from three threads of its own."""

import time
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Any, NoReturn

import torch
from sglang.srt.mem_cache.hicache_storage import HiCacheStorage, PoolHitPolicy, PoolName, PoolTransferResult

from kvlift.cache.claims import Claim, restorable
from kvlift.cache.shares import Share
from kvlift.cache.solo import Restoring, save_now
from kvlift.cache.streaming import STALL_SECONDS
from kvlift.engines.sglang.bridge import digests, pages_of
from kvlift.engines.sglang.checks import checked_settings
from kvlift.engines.sglang.host_pools import is_replicated, share_of
from kvlift.engines.sglang.options import option
from kvlift.engines.sglang.plugin import loaded_model, refusing_what_has_moved
from kvlift.engines.sglang.tenant import Tenant
from kvlift.errors import ConfigError
from kvlift.planner import Rule
from kvlift.planner.outcomes import Outcomes
from kvlift.store.client import StoreDown
from kvlift.store.protocol import FLAGS, MAX_KEYS, Probe, Promise
from kvlift.transfer.mover import Read

_WHOLE = Rule(1, 1, None)


class KVLiftStorage(HiCacheStorage):
    @refusing_what_has_moved()
    def __init__(self, config: Any, _: object = None) -> None:
        extra = config.extra_config or {}
        if not extra.get("interface_v1"):
            raise ConfigError('kvlift needs "interface_v1": 1 in --hicache-storage-backend-extra-config')
        if option("hicache_storage_backend") != "dynamic":
            raise ConfigError("kvlift can't know the weights of a running engine: attach it at start")
        self._settings = checked_settings(extra.get("kvlift", {}), "SGLang's storage config")
        self._config, self._model = config, loaded_model()
        self._epoch = self._model.epoch
        # Holding the pools is what keeps the captured addresses valid.
        self._pools: dict[Any, Any] = {}
        self._shares: dict[Any, Share] = {}
        self._tenant: Tenant | None = None

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        self._pools[PoolName.KV] = mem_pool_host

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: Any) -> None:
        self._pools.setdefault(host_pool_name, host_pool)
        # A draft's pools come late.
        if self._tenant:
            self.on_host_pools_registered()

    @refusing_what_has_moved()
    def on_host_pools_registered(self) -> None:
        config, copies = self._config, []
        for name, pool in self._pools.items():
            rank, ranks = (0, 1) if config.is_mla_model and is_replicated(pool) else (config.tp_rank, config.tp_size)
            shard = [rank, ranks, config.pp_rank, config.pp_size, config.attn_cp_rank, config.attn_cp_size]
            self._shares[name] = share_of(str(name), pool, self._model.name.current, shard, self._model.former_name)
            copies.append(ranks * config.pp_size)
        # The new one first, or the store would exit with its last client.
        earlier, self._tenant = self._tenant, Tenant([*self._shares.values()], self._settings, copies, self._model)
        self._crew = self._tenant.crew
        self._outcomes = Outcomes(self._crew.metrics, self._settings.log_requests)
        if earlier:
            earlier.close()

    def batch_exists(self, keys: list[str], extra_info: object = None) -> int:
        return int(self.batch_exists_v2(keys).kv_hit_pages)

    def batch_exists_v2(self, keys: list[str], pool_transfers: Any = None, extra_info: object = None) -> Any:
        rules = {PoolName.KV: _WHOLE}
        for pool in pool_transfers or ():
            trailing = pool.hit_policy == PoolHitPolicy.TRAILING_PAGES
            rules[pool.name] = _WHOLE._replace(reach=max(1, len(pool.keys or ()))) if trailing else _WHOLE
        pages = digests(keys[: MAX_KEYS // len(rules)], self._epoch.load_salt())
        names = [self._shares[name].space + page for page in pages for name in rules]
        self._crew.metrics.record("lookups", 1)
        with suppress(StoreDown), self._crew.link.use() as attached:
            flags = attached.store.ask(Probe(names), bytes, spin=False)
            stored = [flags[number :: len(rules)] for number in range(len(rules))]
            lengths = restorable([*rules.values()], stored)
            hit = max(lengths, default=0)
            needed = (page * len(rules) + n for n, rule in enumerate(rules.values()) for page in rule.needed(hit))
            attached.store.tell(Promise([names[at] for at in sorted(needed)]))
            each = zip(rules.items(), stored, strict=True)
            alone = {name: max(restorable([_WHOLE, rule], [stored[0], own]), default=0) for (name, rule), own in each}
            partly = any(flags[hit * len(rules) :][: len(rules)])
            self._count(len(keys), stored[0][:hit], "incomplete" if partly else "absent")
            return PoolTransferResult(hit, {name: pages for name, pages in alone.items() if pages}, lengths)
        self._count(len(keys), b"", "store_down")
        return PoolTransferResult.empty()

    def batch_get_v1(self, keys: list[str], host_indices: torch.Tensor, extra_info: object = None) -> list[bool]:
        return self._get(PoolName.KV, keys, host_indices)

    def batch_set_v1(self, keys: list[str], host_indices: torch.Tensor, extra_info: object = None) -> list[bool]:
        return self._set(PoolName.KV, keys, host_indices)

    def batch_get_v2(self, transfers: Sequence[Any], extra_info: object = None) -> dict[Any, list[bool]]:
        return {pool.name: self._get(pool.name, pool.keys, pool.host_indices) for pool in transfers}

    def batch_set_v2(self, transfers: Sequence[Any], extra_info: object = None) -> dict[Any, list[bool]]:
        return {pool.name: self._set(pool.name, pool.keys, pool.host_indices) for pool in transfers}

    def clear(self) -> None:
        """Other engines may share the chunks, so this one only stops using them."""
        self._epoch.reset()

    def close(self) -> None:
        tenant, self._tenant = self._tenant, None
        if tenant:
            tenant.close()

    def _copying(self, *_: object, **__: object) -> NoReturn:
        raise NotImplementedError("kvlift has only the zero-copy interface")

    get = set = exists = batch_get = batch_set = _copying

    def _count(self, pages: int, hit: bytes, why: str) -> None:
        """SGLang asks about the pages that its own tiers lack, and doesn't say for which request."""
        if not (self._config.tp_rank or self._config.pp_rank):
            size = self._shares[PoolName.KV].format.tokens
            tiers = {tier: size * hit.count(flag) for tier, flag in FLAGS.items()}
            self._outcomes.count("prefetch", size * pages, size * pages, size * len(hit), tiers, why)

    def _get(self, name: Any, keys: list[str] | None, slots: torch.Tensor | None) -> list[bool]:
        if not keys or slots is None:
            return [False] * len(keys or ())
        share, pages, done = self._shares[name], digests(keys, self._epoch.load_salt()), 0
        blocks, rule = pages_of(slots, share.group.block_size), Rule(share.format.tokens, share.format.tokens, None)
        # In parts, if host memory can't take it all at once.
        while done < len(pages):
            tiers: dict[bytes, str] = {}
            with closing(Claim(self._crew, [share], [rule], pages[done:])) as claim:
                if not (hit := len(claim.take(tiers, time.monotonic() + STALL_SECONDS, self._config.tp_size))):
                    self._crew.metrics.record("failed_loads", 1)
                    break
                read = Read(share.batch(blocks[done:], hit), claim.chunks(0, hit), range(len(share.format.segments)))
                if not Restoring(self._crew, [claim], [read], None).finish():
                    break
            if name == PoolName.KV and not (self._config.tp_rank or self._config.pp_rank):
                for tier, tokens in claim.tokens(hit, tiers).items():
                    self._crew.metrics.record("loaded_tokens", tokens, tier)
            done += hit
        return [page < done for page in range(len(pages))]

    def _set(self, name: Any, keys: list[str] | None, slots: torch.Tensor | None) -> list[bool]:
        if not keys or slots is None:
            return [False] * len(keys or ())
        share = self._shares[name]
        if (salt := self._epoch.save_salt()) is None:
            self._crew.metrics.record("dropped_chunks", len(keys), "reset")
            return [False] * len(keys)
        run = share.run_at(digests(keys, salt), pages_of(slots, share.group.block_size))
        return [save_now(self._crew, [run], None)] * len(keys)
