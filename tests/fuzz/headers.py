"""A stored chunk with some bytes changed, on its way from a lower tier to the device.

Its checksum must tell. But a checksum can be made for anything that a client wrote, so nothing may rely on that.
"""

import time
from contextlib import contextmanager, suppress

import torch

from kvlift.core.places import PAGE
from kvlift.layout import Group
from kvlift.store.index import HostIndex
from kvlift.tiers import checksum
from kvlift.tiers.tier import ChunkDamaged, ChunkInfo
from kvlift.transfer.chunk import ChunkFormat
from kvlift.transfer.cpu import CpuMover
from tests.fuzz.choices import Choices
from tests.support.kv import Bench, bits, gaussian


@contextmanager
def target():
    bench, kv = Bench(CpuMover(), 4 * PAGE), gaussian((2, 3, 16, 128))
    group, before = Group(kv, "block token dim"), kv.clone()
    chunks = []
    for pack in (False, True):
        (place,) = bench.save(group, [0], 16, pack)
        checksum.seal([bench.arena.data[: place[1] * PAGE]])
        starts = [0, *ChunkFormat(group, 16).offsets(bench.arena.data)]
        chunks.append((place, bench.load(group, [1], 16, [place])[0].size, starts, bench.arena.copy()))

    def run(data):
        choices = Choices(data)
        place, size, starts, intact = choices.one_of(chunks)
        cut, arena = PAGE * (1 + choices.below(place[1])), bench.arena.data
        views = [view for view in (arena[:cut], arena[cut : place[1] * PAGE]) if view]
        arena[:] = intact.data
        while choices:
            at = choices.one_of(starts) + choices.below(256) if choices.below(4) else choices.below(size)
            patch = choices.blob() if choices.below(2) else (choices.number() % (1 << 32)).to_bytes(4, "little")
            arena[at : at + len(patch)] = patch

        try:
            checksum.verify(views, bench.KEY)
        except ChunkDamaged:
            assert arena[:size] != intact.data[:size]
        else:
            assert arena[:size] == intact.data[:size]

        checksum.seal(views)
        with suppress(ChunkDamaged):
            checksum.verify(views, bench.KEY)
            index = HostIndex(len(arena), time.monotonic)
            index.admit(index.pin_new(bench.KEY, ChunkInfo(place[1], 0, 0.0)), checksum.kv_bytes(views))
        bench.load(group, [1], 16, [place])
        assert torch.equal(bits(kv[:, ::2]), bits(before[:, ::2]))

    yield run
