"""What several test files share."""

import mmap
from contextlib import suppress

import numpy as np
import psutil
import torch

import kvlift
from kvlift.transfer.chunk import ChunkFormat
from kvlift.transfer.mover import ChunkBatch, ChunkRead
from kvlift.transfer.places import end_to_end

AXES = "kv block token head dim"
MARK = b"SECRET-KV-BYTES!"


def bits(tensor):
    """A view in which NaNs compare equal, and that every dtype can be indexed through."""
    return tensor.view(getattr(torch, f"int{8 * tensor.element_size()}"))


def gaussian(shape, dtype=torch.bfloat16, device="cpu", seed=0):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return (values if dtype.is_floating_point else (40 * values).int()).to(dtype).to(device)


class Pool:
    """A small engine's KV: 2 layers of 2 heads in blocks of 16, so that a raw chunk is 64 KiB and a header."""

    def __init__(self, device="cpu", blocks=64, layers=2, heads=2, seed=0):
        self.tensor = gaussian((layers, 2, blocks, 16, heads, 64), device=device, seed=seed)
        self.kv = kvlift.PagedKV(self.tensor, AXES)

    def cache(self, model="test", host_size="8MB", **settings):
        return kvlift.Cache(self.kv, model, host_size=host_size, **settings)

    def __getitem__(self, blocks):
        return bits(self.tensor)[:, :, list(blocks)].cpu()

    def assert_restores(self, cache, tokens, expected, salt=None, tier="host"):
        """A load into the last blocks gives `expected`, from that tier, and touches nothing else."""
        count, total = expected.shape[2], self.tensor.shape[2]
        target = range(total - 1, total - 1 - len(tokens) // 16, -1)
        self.tensor[:, :, list(target)] = 0
        whole = self[range(total)]
        loaded = cache.load(tokens, target, salt).result()
        assert (loaded.tokens, loaded.by_tier) == (16 * count, {tier: 16 * count} if count else {})
        assert expected.any() or not count
        whole[:, :, list(target[:count])] = expected
        assert torch.equal(self[range(total)], whole)


def marked_pool():
    """One whose KV is `MARK` over and over, and so can be searched for."""
    pool = Pool()
    pool.tensor.view(torch.uint8).view(-1, len(MARK))[:] = torch.tensor([*MARK], dtype=torch.uint8)
    return pool


class Bench:
    """A mover and an arena with no store, for looking at stored bytes."""

    KEY = bytes(range(32))

    def __init__(self, mover, size):
        self.mover, self.arena = mover, np.frombuffer(mmap.mmap(-1, size), np.uint8)
        mover.attach(self.arena.data)

    def save(self, group, blocks, chunk_tokens, pack, place=end_to_end):
        batch = self._batch(group, blocks, chunk_tokens)
        layout, write = self.mover.stage(batch, [self.KEY] * len(batch.blocks), pack, self.mover.fence())
        places = place(layout.sizes)
        write(places).wait()
        return places

    def load(self, group, blocks, chunk_tokens, places, layers=None):
        """Load the chunks unless one is refused, and return what `inspect` said of them."""
        batch = self._batch(group, blocks, chunk_tokens)
        chunks = [batch.format.inspect(self.arena.data, place, self.KEY) for place in places]
        if all(chunks):
            self.mover.load([ChunkRead(batch, chunks, range(len(group._layers)))], layers, self.mover.fence()).wait()
        return chunks

    def _batch(self, group, blocks, chunk_tokens):
        table = np.array(blocks, np.int32).reshape(-1, chunk_tokens // group.block_size)
        return ChunkBatch(group, ChunkFormat(group, chunk_tokens), table)


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def store_process(cache):
    return psutil.Process(cache._worker._session._launcher._process.pid)


def client_of(cache):
    return cache._worker._session._store.client


def keys_of(cache, tokens, salt=None):
    checked = cache._layout.check_tokens(tokens, salt, cache._layout.kv)
    return checked.prefix.keys(checked.num_chunks)
