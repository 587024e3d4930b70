"""The peers' own kernels, driven as their engines drive them, on 1 GiB of Llama-3-8B's KV at random blocks of 16.

These are bare kernels: unlike kvlift's rows, they include no hashing, lookup or allocation.
"""

import importlib.util
from functools import partial
from pathlib import Path

import torch

LAYERS = 32
HEADS = 8
DIM = 128
BLOCK = 16
TOKENS = 8192
BLOCKS = TOKENS // BLOCK


def lmcache(link, repeats):
    """LMCache 0.5.3's server path, its fastest: DMA through a staging buffer, 256 tokens a chunk."""
    # Only the compiled kernels are loaded, which spares the package's hundred dependencies.
    library = next(Path(importlib.util.find_spec("lmcache").submodule_search_locations[0]).glob("c_ops.*.so"))
    spec = importlib.util.spec_from_file_location("c_ops", library)
    ops = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(ops)

    pool, blocks = _pool()
    host = link.host.clone().pin_memory()
    chunk_tokens = 256
    num_chunks = TOKENS // chunk_tokens
    chunk_bytes = host.nbytes // num_chunks
    chunk_blocks = BLOCKS // num_chunks
    staging = torch.empty(4, chunk_bytes, dtype=torch.uint8, device="cuda")
    slots = [slot.data_ptr() for slot in staging]
    pointers = torch.tensor([layer.data_ptr() for layer in pool], device="cuda")
    block_ids = blocks.cuda()
    shape = ops.PageBufferShapeDesc()
    shape.nl, shape.kv_size, shape.nb, shape.bs, shape.nh, shape.hs = pool.shape
    shape.element_size = 2
    shape.block_stride_elems = 0
    layout = ops.EngineKVFormat.NL_X_TWO_NB_BS_NH_HS
    group = ops.KernelGroupSpec(pointers.data_ptr(), slots, shape, chunk_tokens, layout, block_ids.data_ptr(), BLOCKS)

    def transfer(is_save, chunks_per_step):
        steps = []
        for first_chunk in range(0, num_chunks, chunks_per_step):
            copies = []
            for index in range(chunks_per_step):
                offset = (first_chunk + index) * chunk_bytes
                host_address = host.data_ptr() + offset
                if is_save:
                    copies.append(ops.StagingCopy(host_address, slots[index], chunk_bytes, offset))
                else:
                    copies.append(ops.StagingCopy(slots[index], host_address, chunk_bytes, offset))
            launch = ops.LaunchVar(0, first_chunk * chunk_blocks, chunks_per_step * chunk_blocks, chunks_per_step, 0)
            steps.append(ops.BatchStep(copies, [launch]))
        ops.execute_object_group_transfer(ops.TransferDirection(int(is_save)), pool.device, 1 << 26, [group], steps)

    load = partial(transfer, is_save=False, chunks_per_step=len(slots))
    save = partial(transfer, is_save=True, chunks_per_step=1)
    return _compare(pool, blocks, load, save, link, repeats)


def sglang(link, repeats, page=BLOCK):
    """SGLang 0.5.23's HiCache at its defaults: page-first host memory, loads by layer, staged saves."""
    from sglang.kernels.ops.kvcache import hicache

    pool, blocks = _pool(page)
    host = link.host.clone().pin_memory()
    device_k, device_v = pool.flatten(2, 3).unbind(1)
    host_k, host_v = host.view(torch.bfloat16).view(2, TOKENS, LAYERS, HEADS, DIM)
    on_device = _token_indexes(blocks, page).cuda()
    on_host = _token_indexes(torch.randperm(len(blocks)), page)
    on_host_gpu = on_host.cuda()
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


def _token_indexes(page_ids, page_tokens):
    return (page_ids[:, None] * page_tokens + torch.arange(page_tokens)).flatten()


def _pool(block=BLOCK):
    blocks = TOKENS // block
    pool = torch.randn(LAYERS, 2, 2 * blocks, block, HEADS, DIM, dtype=torch.bfloat16, device="cuda")
    return pool, torch.randperm(2 * blocks)[:blocks]


def _compare(pool, blocks, load, save, link, repeats):
    def load_and_wait():
        load()
        torch.cuda.synchronize()

    def save_and_wait():
        save()
        torch.cuda.synchronize()

    expected = pool[:, :, blocks]
    torch.cuda.synchronize()
    # Batched copies refuse the default stream.
    with torch.cuda.stream(torch.cuda.Stream()):
        comparison = link.beside(load_and_wait, save_and_wait, expected.nbytes, repeats)
        pool.zero_()
        load_and_wait()
    if not torch.equal(pool[:, :, blocks], expected):
        raise AssertionError("the peer's round trip was not exact")
    return comparison


PEERS = {"LMCache 0.5.3": lmcache, "SGLang 0.5.23": sglang}
