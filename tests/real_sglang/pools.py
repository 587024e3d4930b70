"""SGLang's real pools of each kind, and its real radix tree over them, with no model."""

import time
from array import array

import pytest
import torch
from sglang.srt.configs.mamba_utils import Mamba2CacheParams, Mamba2StateShape
from sglang.srt.managers.schedule_batch import Req
from sglang.srt.mem_cache import memory_pool as pools
from sglang.srt.mem_cache.allocator import PagedTokenToKVPoolAllocator, TokenToKVPoolAllocator
from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator
from sglang.srt.mem_cache.base_prefix_cache import InitLoadBackParams, InsertParams, MatchPrefixParams
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.mem_cache.unified_cache.components import ComponentType
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from sglang.srt.sampling.sampling_params import SamplingParams

from kvlift.engines.releases import SGLANG
from kvlift.engines.sglang import KVLiftLinker
from tests.support.waiting import eventually

IS_OLDEST = SGLANG.installed() == SGLANG.oldest
SIZE, LENGTH, WINDOW = 1024, 256, 70
COMMON = {"dtype": torch.bfloat16, "device": "cpu", "enable_memory_saver": False}


def mha(page, layers=3, size=SIZE, **options):
    return pools.MHATokenToKVPool(size, page, layer_num=layers, **COMMON | {"head_num": 2, "head_dim": 64} | options)


def strided(page):
    pool = mha(page)
    fused = torch.zeros(SIZE + page, 3, 2, 2, 72, dtype=torch.bfloat16)[..., :64]
    pool.k_buffer, pool.v_buffer = ([*half.unbind(1)] for half in fused.unbind(2))
    return pool


def head_first(page):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SGLANG_USE_HND_KVCACHE", "1")
        return mha(page)


def mla(page, layers=3):
    return pools.MLATokenToKVPool(SIZE, page, kv_lora_rank=128, qk_rope_head_dim=64, layer_num=layers, **COMMON)


def sparse(page, layers=3, **options):
    sizes = {"kv_lora_rank": 128, "qk_rope_head_dim": 64, "index_head_dim": 128, "kv_cache_dim": 192}
    return pools.DSATokenToKVPool(SIZE, page, layer_num=layers, **COMMON | sizes | options)


def windowed(page):
    return SWAKVPool(
        SIZE, SIZE // 2, page, head_num=2, head_dim=64, swa_head_num=1, swa_head_dim=128,
        swa_attention_layer_ids=[0, 2], full_attention_layer_ids=[1], **COMMON,
    )  # fmt: skip


def recurrent_requests():
    shape = Mamba2StateShape.create(
        tp_world_size=1, intermediate_size=128, n_groups=1, num_heads=4, head_dim=32, state_size=16, conv_kernel=4
    )
    row_width = {"max_context_len" if IS_OLDEST else "row_width": SIZE}
    return pools.HybridReqToTokenPool(
        size=4, mamba_size=16, mamba_spec_state_size=4, **row_width, device="cpu", enable_memory_saver=False,
        cache_params=Mamba2CacheParams(shape=shape, layers=[0, 2]), mamba_layer_ids=[0, 2],
        enable_mamba_extra_buffer=True,
    )  # fmt: skip


def hybrid(page, **options):
    return pools.HybridLinearKVPool(
        SIZE, page_size=page, head_num=2, head_dim=64, full_attention_layer_ids=[1, 3], mamba_pool=None,
        **COMMON | options,
    )  # fmt: skip


def tree_of(components):
    """What `CacheInitParams` is told of the tree's components."""
    if IS_OLDEST:
        return {"tree_components": tuple(components)}
    from sglang.srt.mem_cache.kv.plan import TREE_STATE, TREE_TOKEN, TREE_WINDOW, TreeSlot

    slots = {
        "FULL": {"family": TREE_TOKEN},
        "SWA": {"family": TREE_WINDOW, "window": WINDOW},
        "MAMBA": {"family": TREE_STATE, "checkpoint_interval": 64},
    }
    return {"tree_slots": tuple(TreeSlot(component=own.name, **slots[own.name]) for own in components)}


def parameters(pool, drafts=(), sidecars=()):
    page, components = pool.page_size, [ComponentType.FULL]
    requests = pools.ReqToTokenPool(4, SIZE, "cpu", False)
    if isinstance(pool, SWAKVPool):
        allocator = SWATokenToKVPoolAllocator(SIZE, SIZE // 2, page, pool.dtype, "cpu", pool, False)
        components.append(ComponentType.SWA)
        if not IS_OLDEST:
            from sglang.srt.mem_cache.static_kv_storage import kv_storage_of

            kv_storage_of(requests, allocator).bind_window_retention(WINDOW, None)
    elif page == 1:
        allocator = TokenToKVPoolAllocator(SIZE, pool.dtype, "cpu", pool, False)
    else:
        allocator = PagedTokenToKVPoolAllocator(SIZE, page, pool.dtype, "cpu", pool, False)
    if isinstance(pool, pools.HybridLinearKVPool):
        requests = recurrent_requests()
        components.append(ComponentType.MAMBA)
        allocator.state = getattr(requests, "state", None)
    return CacheInitParams(
        False, requests, allocator, page, **tree_of(components), enable_mamba_extra_buffer=True,
        sliding_window_size=WINDOW if ComponentType.SWA in components else None,
        mtp_draft_device_pools=drafts, sidecar_draft_device_pools=sidecars,
    )  # fmt: skip


def link(params, **settings):
    components, settings = set(params.tree_components), {"host_size": "32MB"} | settings
    return KVLiftLinker(None, params, components=components, extra_config=settings)


def pages_in(pool):
    """Each buffer of an attention pool, as bytes by page."""
    buffers = getattr(pool, "kv_buffer", None) or pool.k_buffer + pool.v_buffer
    by_page = [own if own.ndim == 4 else own.unflatten(0, (-1, pool.page_size)) for own in buffers if len(own)]
    return by_page + [own for own in getattr(pool, "index_k_with_scale_buffer", ()) if len(own)]


class Tree:
    def __init__(self, params, cleanup, **settings):
        self.params, self.page = params, params.page_size
        self.cache, self.linker = UnifiedRadixCache(params), link(params, **settings)
        self.cache.init_cache_linker(self.linker)
        cleanup.callback(self.linker.close)
        self.allocator = allocator = params.token_to_kv_pool_allocator
        pool = allocator.get_kvcache()
        full = getattr(pool, "full_kv_pool", pool), *params.mtp_draft_device_pools, *params.sidecar_draft_device_pools
        self.buffers = {"kv": [own for each in full for own in pages_in(each)]}
        self.allocators = {"kv": getattr(allocator, "full_attn_allocator", allocator)}
        if ComponentType.SWA in params.tree_components:
            self.buffers["swa"], self.allocators["swa"] = pages_in(pool.swa_kv_pool), allocator.swa_attn_allocator
        if ComponentType.MAMBA in params.tree_components:
            state = params.req_to_token_pool.mamba_pool.mamba_cache
            self.buffers["mamba"] = [*state.temporal, *state.conv[0]]
            self.allocators["mamba"] = params.req_to_token_pool.mamba_allocator

    def start_afresh(self):
        """Empty the tree, shuffle the free lists, and fill the pools with new values."""
        self.cache.reset()
        for name, allocator in self.allocators.items():
            allocator.clear()
            free = "free_slots" if name == "mamba" else "free_pages"
            setattr(allocator, free, getattr(allocator, free)[torch.randperm(len(getattr(allocator, free)))])
            for buffer in self.buffers[name]:
                buffer.normal_() if buffer.is_floating_point() else buffer.random_()

    def save(self, prompt):
        """Insert a prompt, and return its pages in each pool."""
        slots = {name: own.alloc(1 if name == "mamba" else len(prompt)) for name, own in self.allocators.items()}
        if "swa" in slots:
            self.allocator.set_full_to_swa_mapping(slots["kv"], slots["swa"])
        key = RadixKey(array("q", prompt))
        self.cache.insert(InsertParams(key=key, value=slots["kv"], mamba_value=slots.get("mamba")))
        assert self.cache.linker.pending_offloads
        eventually(lambda: self.cache.check_hicache_events() or not self.cache.linker.pending_offloads)
        return self._pages(slots)

    def look_up(self, prompt):
        request = Req(f"request {time.monotonic()}", "", array("q", prompt), SamplingParams())
        match = self.cache.match_prefix(MatchPrefixParams(RadixKey(array("q", prompt)), req=request))
        request.last_node = match.last_device_node
        return request, match.host_hit_length

    def load(self, request, hit):
        """Returns the pages of each pool that SGLang will now use for the request."""
        assert self.cache.init_load_back(InitLoadBackParams(request.last_node, hit, req=request))[0] == hit
        slots = {"kv": self.cache.linker.private_load_indices[request.rid]}
        if "swa" in self.buffers:
            window = -(-WINDOW // self.page) * self.page
            slots["swa"] = self.allocator.translate_loc_from_full_to_swa(slots["kv"][-window:])
        if "mamba" in self.buffers:
            slots["mamba"] = request.kv.mamba_pool_idx[None]
        assert self.cache.ready_to_load_host_cache() >= 0
        assert self.cache.finish_external_linker_loads([request]) == []
        return self._pages(slots)

    def copy(self):
        return {name: [own.clone() for own in buffers] for name, buffers in self.buffers.items()}

    def _pages(self, slots):
        return {name: own if name == "mamba" else own[:: self.page] // self.page for name, own in slots.items()}
