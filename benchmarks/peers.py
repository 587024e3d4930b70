"""The peers' own kernels, driven as their engines drive them, on 1 GiB of Llama-3-8B's KV at random blocks of 16.

These are bare kernels: unlike kvlift's rows, they include no hashing, lookup or allocation.
"""

import importlib.util
from pathlib import Path

import torch

LAYERS, HEADS, DIM, BLOCK, TOKENS = 32, 8, 128, 16, 8192
BLOCKS = TOKENS // BLOCK


def lmcache(link, repeats):
    """LMCache 0.5.3's server path, its fastest: DMA through a staging buffer, 256 tokens a chunk."""
    # Only the compiled kernels are loaded, which spares the package's hundred dependencies.
    library = next(Path(importlib.util.find_spec("lmcache").submodule_search_locations[0]).glob("c_ops.*.so"))
    spec = importlib.util.spec_from_file_location("c_ops", library)
    ops = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(ops)

    (pool, blocks), host = _pool(), link.host.clone().pin_memory()
    chunk_tokens, chunks = 256, TOKENS // 256
    chunk_bytes, chunk_blocks = host.nbytes // chunks, BLOCKS // chunks
    staging = torch.empty(4, chunk_bytes, dtype=torch.uint8, device="cuda")
    slots = [slot.data_ptr() for slot in staging]
    pointers, ids = torch.tensor([layer.data_ptr() for layer in pool], device="cuda"), blocks.cuda()
    shape = ops.PageBufferShapeDesc()
    shape.nl, shape.kv_size, shape.nb, shape.bs, shape.nh, shape.hs = pool.shape
    shape.element_size, shape.block_stride_elems = 2, 0
    layout = ops.EngineKVFormat.NL_X_TWO_NB_BS_NH_HS
    group = ops.KernelGroupSpec(pointers.data_ptr(), slots, shape, chunk_tokens, layout, ids.data_ptr(), BLOCKS)

    def run(direction, per_step):
        steps = []
        for first in range(0, chunks, per_step):
            copies = []
            for slot, offset in zip(
                slots, range(first * chunk_bytes, (first + per_step) * chunk_bytes, chunk_bytes), strict=False
            ):
                ends = slot, host.data_ptr() + offset
                copies.append(ops.StagingCopy(*(ends[::-1] if direction else ends), chunk_bytes, offset))
            launch = ops.LaunchVar(0, first * chunk_blocks, per_step * chunk_blocks, per_step, 0)
            steps.append(ops.BatchStep(copies, [launch]))
        ops.execute_object_group_transfer(ops.TransferDirection(direction), pool.device, 1 << 26, [group], steps)

    return _compare(pool, blocks, lambda: run(0, 4), lambda: run(1, 1), link, repeats)


def sglang(link, repeats, page=BLOCK):
    """SGLang 0.5.23's HiCache at its defaults: page-first host memory, loads by layer, staged saves."""
    from sglang.kernels.ops.kvcache import hicache

    (pool, blocks), host = _pool(page), link.host.clone().pin_memory()
    device_k, device_v = pool.flatten(2, 3).unbind(1)
    host_k, host_v = host.view(torch.bfloat16).view(2, TOKENS, LAYERS, HEADS, DIM)
    on_device, on_host = (
        (ids[:, None] * page + torch.arange(page)).flatten() for ids in (blocks, torch.randperm(len(blocks)))
    )
    on_device, on_host_gpu = on_device.cuda(), on_host.cuda()
    tables = [
        torch.tensor([x.data_ptr() for x in half], dtype=torch.uint64, device="cuda") for half in (device_k, device_v)
    ]
    staging = torch.empty(2, 64 * page, LAYERS, HEADS, DIM, dtype=torch.bfloat16, device="cuda")
    layers = list(zip(device_k, device_v, host_k.unbind(1), host_v.unbind(1), strict=True))

    def load():
        for k, v, from_k, from_v in layers:
            hicache.transfer_hicache_one_layer(
                k, v, on_device, from_k, from_v, on_host_gpu, element_dim=HEADS * DIM, page_size=page
            )

    def save():
        hicache.transfer_hicache_all_layer_staged_lf_pf(
            *tables, on_device, on_host, *staging, host_k, host_v, page_size=page
        )

    return _compare(pool, blocks, load, save, link, repeats)


def _pool(block=BLOCK):
    blocks = TOKENS // block
    pool = torch.randn(LAYERS, 2, 2 * blocks, block, HEADS, DIM, dtype=torch.bfloat16, device="cuda")
    return pool, torch.randperm(2 * blocks)[:blocks]


def _compare(pool, blocks, load, save, link, repeats):
    def finished(action):
        return lambda: (action(), torch.cuda.synchronize())

    expected = pool[:, :, blocks]
    torch.cuda.synchronize()
    # Batched copies refuse the default stream.
    with torch.cuda.stream(torch.cuda.Stream()):
        comparison = link.beside(finished(load), finished(save), expected.nbytes, repeats)
        pool.zero_()
        finished(load)()
    if not torch.equal(pool[:, :, blocks], expected):
        raise AssertionError("the peer's round trip was not exact")
    return comparison


PEERS = {"LMCache 0.5.3": lmcache, "SGLang 0.5.23": sglang}
