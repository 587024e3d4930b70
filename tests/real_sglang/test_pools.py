"""SGLang's real pools under its real radix tree, with no model: what goes out must come back byte for byte."""

import ctypes
import os
import time
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.mem_cache import memory_pool as pools
from sglang.srt.mem_cache import unified_radix_cache
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig, PoolHitPolicy, PoolName, PoolTransfer
from sglang.srt.mem_cache.hybrid_cache.hybrid_pool_assembler import build_kv_host_pool
from sglang.srt.mem_cache.pool_host import common
from sglang.srt.mem_cache.pool_host.dsa import DSAIndexerPoolHost
from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost
from sglang.srt.mem_cache.unified_cache.components import ComponentType
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from sglang.srt.runtime_context import get_context, get_parallel

from kvlift import ConfigError, LayoutError
from kvlift.engines.naming.model_name import ModelName
from kvlift.engines.releases import SGLANG
from kvlift.engines.sglang import KVLiftLinker, KVLiftStorage, patches
from kvlift.engines.sglang.epoch import KeyEpoch
from kvlift.engines.sglang.process import this_process
from tests.real_sglang.client import report
from tests.real_sglang.pools import (
    COMMON,
    IS_OLDEST,
    LENGTH,
    SIZE,
    Tree,
    head_first,
    hybrid,
    link,
    mha,
    mla,
    parameters,
    recurrent_requests,
    sparse,
    strided,
    windowed,
)
from tests.support.faulty_tier import failing
from tests.support.real_engines import tokens
from tests.support.waiting import eventually


@pytest.fixture
def cleanup(monkeypatch):
    monkeypatch.setenv("SGLANG_RUN_ID", f"sglang-run-{time.time()}-{os.getpid()}")
    monkeypatch.setattr(common, "_cuda_host_register", lambda *_: None)
    arguments = {"device": "cpu", "hicache_storage_backend": "dynamic", "hicache_ratio": 2, "hicache_size": 0}
    arguments["served_model_name"] = "test"
    ranks = dict.fromkeys(("tp_rank", "attn_tp_rank", "pp_rank", "dp_rank"), 0)
    # What kvlift does to this process must not be inherited by the servers that later tests fork.
    monkeypatch.setattr(unified_radix_cache, "UnifiedCacheLinkerWrapper", unified_radix_cache.UnifiedCacheLinkerWrapper)
    patches.patch_linker_wrapper()
    model = SimpleNamespace(
        name=ModelName("test", None, {}, False), former_name=None, epoch=KeyEpoch(), head_replicas=1
    )
    monkeypatch.setattr(this_process, "model", model)
    with ExitStack() as stack:
        stack.enter_context(get_context().override_server_args(**arguments, _mamba_cache_chunk_size=64))
        stack.enter_context(get_parallel().override(**ranks))
        yield stack


CASES = {
    "MHA, pages of 1": lambda: parameters(mha(1)),
    "MHA": lambda: parameters(mha(16)),
    "MHA, pages of 128": lambda: parameters(mha(128)),
    "MHA, fp8": lambda: parameters(mha(16, dtype=torch.float8_e4m3fn)),
    "MHA, heads first": lambda: parameters(head_first(16)),
    "MHA, strided rows": lambda: parameters(strided(16)),
    "MHA, two drafts": lambda: parameters(mha(16), (mha(16, 1), mha(16, 1))),
    "unequal K and V": lambda: parameters(mha(16, v_head_dim=32)),
    "unequal K and V, a draft": lambda: parameters(mha(1, v_head_dim=32), (mha(1, 1, v_head_dim=32),)),
    "MLA": lambda: parameters(mla(64)),
    "MLA, a draft": lambda: parameters(mla(1), (mla(1, 1),)),
    "MLA, a larger draft with heads": lambda: parameters(mla(16), sidecars=(mha(16, 2, size=2 * SIZE),)),
    "indexer": lambda: parameters(sparse(64)),
    "indexer, shared by layers": lambda: parameters(sparse(64, skip_topk_layers=[False, True, False])),
    "indexer, fp8, a draft": lambda: parameters(
        sparse(64, **(fp8 := {"dtype": torch.float8_e4m3fn, "kv_cache_dim": 260})), (sparse(64, 1, **fp8),)
    ),
    "window": lambda: parameters(windowed(16)),
    "window, pages of 1": lambda: parameters(windowed(1)),
    "window, a draft": lambda: parameters(windowed(16), (mha(16, 1),)),
    "Mamba": lambda: parameters(hybrid(16)),
    "Mamba, pages of 1": lambda: parameters(hybrid(1)),
    "Mamba and MLA, a draft": lambda: parameters(
        hybrid(64, use_mla=True, kv_lora_rank=128, qk_rope_head_dim=64), (mla(64, 1),)
    ),
}
if not IS_OLDEST:
    CASES["indexer, KV shared by layers"] = lambda: parameters(sparse(64, skip_kv_layers=[False, True, False]))


@pytest.mark.each_release
@pytest.mark.parametrize("packing", ["off", "on"])
@pytest.mark.parametrize("case", CASES)
def test_a_prefix_comes_back_into_other_pages_and_touches_no_more(cleanup, case, packing):
    tree, prompt = Tree(CASES[case](), cleanup, packing=packing), tokens(LENGTH)
    tree.start_afresh()
    sources, saved = tree.save(prompt), tree.copy()
    tree.start_afresh()
    expected = tree.copy()
    request, hit = tree.look_up(prompt + tokens(128, seed=1))
    assert hit == LENGTH
    for name, targets in tree.load(request, hit).items():
        for found, wanted, original in zip(tree.buffers[name], expected[name], saved[name], strict=True):
            wanted[targets] = original[sources[name][-len(targets) :]]
            assert torch.equal(found.contiguous().view(torch.uint8), wanted.contiguous().view(torch.uint8))
    eventually(lambda: not report()["leases"])


def test_pages_of_one_token_pack_and_take_one_key_a_chunk(cleanup):
    tree = Tree(parameters(mha(1)), cleanup, packing="on")
    tree.start_afresh()
    tree.save(tokens(LENGTH + 63))
    stored = report()
    assert stored["chunks"] == LENGTH // 64
    assert stored["kv_bytes"] > 1.3 * stored["stored_bytes"]


@pytest.mark.parametrize(("pool", "page", "advised"), [(windowed, 1, True), (windowed, 16, False), (mha, 1, False)])
def test_the_start_up_line_advises_larger_pages_where_they_are_the_chunks(cleanup, caplog, pool, page, advised):
    with caplog.at_level("INFO", "kvlift"):
        Tree(parameters(pool(page)), cleanup)
    assert "of host memory holds" in caplog.text
    assert ("use --page-size 16 or more" in caplog.text) == advised


@pytest.mark.each_release
def test_a_recurrent_hit_ends_at_a_state(cleanup):
    tree, prompt = Tree(parameters(hybrid(16)), cleanup), tokens(LENGTH)
    for length in (64, 192):
        tree.start_afresh()
        tree.save(prompt[:length])
    tree.start_afresh()
    assert [tree.look_up(prompt[:length])[1] for length in (48, 64, 176, 192, 256)] == [0, 64, 64, 192, 192]
    requests = tree.params.req_to_token_pool
    if IS_OLDEST:
        assert requests.layer_transfer_counter is tree.linker.layer_done_counter


def test_ranks_that_agree_on_a_shorter_hit_load_it_with_no_second_lookup(cleanup):
    tree, prompt = Tree(parameters(mha(16)), cleanup), tokens(LENGTH)
    tree.start_afresh()
    sources, saved = tree.save(prompt)["kv"], tree.copy()["kv"]
    tree.start_afresh()

    def with_a_rank_that_has_half(mask, _):
        # One flag for each length in pages, and then how far the longest hit falls short.
        if mask.ndim:
            mask[LENGTH // 32 + 1 : -1] = 0

    tree.cache._all_reduce_attn_groups = with_a_rank_that_has_half
    request, hit = tree.look_up(prompt + tokens(128, seed=1))
    assert (hit, tree.linker._worker.metrics.total("lookups")) == (LENGTH // 2, 1)
    targets = tree.load(request, hit)["kv"]
    for found, original in zip(tree.buffers["kv"], saved, strict=True):
        assert torch.equal(found[targets], original[sources[: len(targets)]])


def test_a_decode_host_that_skips_its_prompt_saves_the_rest_in_the_right_chunks(cleanup):
    tree, prompt = Tree(parameters(mha(16)), cleanup), tokens(LENGTH)
    tree.start_afresh()
    with tree.cache.linker.skip_offload_prefix(80):
        sources, saved = tree.save(prompt)["kv"], tree.copy()["kv"]
    tree.start_afresh()
    targets = tree.load(tree.look_up([*prompt, 1])[0], LENGTH)["kv"]
    for found, original in zip(tree.buffers["kv"], saved, strict=True):
        assert torch.equal(found[targets], original[sources])


def test_a_second_window_is_refused(cleanup):
    params = parameters(windowed(16))
    components = {*params.tree_components, ComponentType.of("window_512")}
    with pytest.raises(LayoutError, match="the pool window_512"):
        KVLiftLinker(None, params, components=components, extra_config={})


def test_what_an_untested_release_has_moved_is_named_in_one_line(cleanup, monkeypatch):
    monkeypatch.setattr(SGLANG, "installed", lambda: "9.0.0")
    monkeypatch.delattr(CacheInitParams, "swa_retain_window")
    with pytest.raises(ConfigError, match=r"SGLang 9.0.0 \(.*'swa_retain_window'\): install SGLang 0.5.23 to"):
        link(parameters(mha(16)))


def test_the_prefetch_mode_is_refused(cleanup):
    params = parameters(mha(16))
    cleanup.callback((linker := link(params)).close)
    linker.load_mode = "prefetch"
    with pytest.raises(ValueError, match="does not support load_mode='prefetch'"):
        unified_radix_cache.UnifiedCacheLinkerWrapper(UnifiedRadixCache(params), linker)


def test_a_drafts_layers_follow_the_targets_and_arrive_with_its_last(cleanup):
    params = parameters(mha(16), (draft := mha(16, 1),))
    (shard,) = Tree(params, cleanup).linker._worker.shards
    assert shard.group._layer_ids == (0, 1, 2, 2)
    assert shard.group._tensors[-1][0].data_ptr() == draft.k_buffer[0].data_ptr()


@pytest.mark.parametrize(
    ("params", "message"),
    [
        (lambda: parameters(mha(16), (mha(32, 1),)), r"\(33, 32, 2, 64\) on cpu, .* \(65, 16, 2, 64\)"),
        (lambda: parameters(mha(16), (mha(16, 1, size=512),)), r"\(33, 16, 2, 64\) on cpu, .* \(65, 16, 2, 64\)"),
        (lambda: parameters(mha(16), (windowed(16),)), "the draft's pages"),
        (
            lambda: parameters(pools.NoOpMHATokenToKVPool(SIZE, 16, head_num=2, head_dim=64, layer_num=1, **COMMON)),
            "NoOp",
        ),
        (lambda: replace(parameters(windowed(16)), swa_gates_prefix_match=False), "outside its radix tree"),
        (lambda: replace(parameters(mha(16)), pp_size=2), "pipeline or context"),
    ],
)
def test_what_cant_be_served_is_refused_in_one_line(cleanup, params, message):
    with pytest.raises((ConfigError, LayoutError), match=message) as refusal:
        link(params())
    assert "\n" not in str(refusal.value)


def test_a_bad_setting_is_named(cleanup):
    with pytest.raises(ConfigError, match="'host_szie' from SGLang's linker config: did you mean host_size"):
        link(parameters(mha(16)), host_szie="1GB")


def host_pools(kind, layout):
    """By name: a pool, and its memory."""
    with get_context().config_bag("memory").override(hicache_mem_layout=layout):
        device = {"MHA": mha(16), "unequal": mha(16, v_head_dim=32), "MLA": mla(16), "indexer": sparse(64)}.get(kind)
        kv = build_kv_host_pool(kv_pool=device or mha(16), page_size=(device or mha(16)).page_size)
        found = {PoolName.KV: (kv, [kv.k_buffer, kv.v_buffer] if hasattr(kv, "v_head_dim") else [kv.kv_buffer])}
        if kind == "indexer":
            own = DSAIndexerPoolHost(
                device.get_device_pool_infos()[1].buffer_info, layer_mapping={0: 0, 1: 1, 2: 2},
                target_device_layer_num=3, num_host_pages=kv.page_num, transfer_page_size=kv.page_size, layout=layout,
                buffer_device="cpu", dtype=device.store_dtype,
            )  # fmt: skip
            found[PoolName.INDEXER] = own, [own.index_k_with_scale_buffer]
        if kind == "window":
            own = build_kv_host_pool(kv_pool=mha(16, 2), page_size=16)
            found[PoolName.SWA] = own, [own.kv_buffer]
        if kind == "Mamba":
            (info,) = recurrent_requests().mamba_pool.get_device_pool_infos()
            own = MambaPoolHost(info.buffer_info, 2, 0, device_capacity=16, layout=layout)
            found[PoolName.MAMBA] = own, [own.temporal_buffer, *own.conv_buffer]
    return found


def contents(pool, slots):
    """The bytes that SGLang says these slots' pages are made of."""
    return [*map(ctypes.string_at, *pool.get_page_buffer_meta(slots))]


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        *(("MHA", layout) for layout in ("layer_first", "page_first", "page_first_direct", "page_head")),
        *(("MLA", layout) for layout in ("layer_first", "page_first", "page_first_direct")),
        *((kind, "page_first") for kind in ("unequal", "indexer", "window", "Mamba")),
    ],
)
def test_host_pools_come_back_through_the_storage_backend(cleanup, kind, layout):
    extra = {"interface_v1": 1, "kvlift": {"host_size": "32MB"}}
    storage = KVLiftStorage(HiCacheStorageConfig(0, 1, 0, 1, 0, 1, False, False, False, "", extra_config=extra), {})
    cleanup.callback(storage.close)
    hosts, keys = host_pools(kind, layout), [f"{page:064x}" for page in range(8)]
    storage.register_mem_pool_host(hosts[PoolName.KV][0])
    storage.on_host_pools_registered()
    for name, (pool, _) in hosts.items():
        storage.register_mem_host_pool_v2(pool, name)

    def afresh():
        """The first six pages, or the last of those that a hit needs, at random places among random bytes."""
        transfers = []
        for name, (pool, memory) in hosts.items():
            for own in memory:
                own.view(torch.uint8).random_()
            count, size = {PoolName.SWA: 2, PoolName.MAMBA: 1}.get(name, 6), pool.page_size
            slots = (size * torch.randperm(pool.size // size)[:count, None] + torch.arange(size)).flatten()
            policy = PoolHitPolicy.ALL_PAGES if count == 6 else PoolHitPolicy.TRAILING_PAGES
            transfers.append(PoolTransfer(name, slots, keys=keys[6 - count : 6], hit_policy=policy))
        return transfers

    kv, *sides = transfers = afresh()
    saved = [contents(hosts[own.name][0], own.host_indices) for own in transfers]
    assert storage.batch_exists(keys) == 0
    assert storage.batch_set_v1(kv.keys, kv.host_indices) == [True] * 6
    assert storage.batch_exists(keys) == 6
    assert storage.batch_exists_v2(keys, sides).kv_hit_pages == (0 if sides else 6)
    assert storage.batch_set_v2(sides) == {own.name: [True] * len(own.keys) for own in sides}
    lengths = [6] if kind in ("window", "Mamba") else [*range(1, 7)]
    assert storage.batch_exists_v2(keys, sides).restorable_prefix_pages == lengths

    kv, *sides = transfers = afresh()
    assert storage.batch_get_v1(kv.keys, kv.host_indices) == [True] * 6
    assert storage.batch_get_v2(sides) == {own.name: [True] * len(own.keys) for own in sides}
    assert [contents(hosts[own.name][0], own.host_indices) for own in transfers] == saved
    assert storage.batch_get_v1(keys[2:], kv.host_indices) == [True] * 4 + [False] * 2
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(storage._worker._mover, "load", failing)
        assert storage.batch_get_v1(kv.keys, kv.host_indices) == [False] * 6
    storage.clear()
    assert storage.batch_exists(keys) == 0
