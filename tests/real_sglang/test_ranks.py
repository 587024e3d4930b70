"""Two ranks that schedule for themselves, of which one has all the bad luck. SGLang's own code joins their hits."""

import json
import random
from collections import Counter
from contextlib import ExitStack, closing
from datetime import timedelta
from functools import partial
from types import SimpleNamespace

import torch
from sglang.srt.mem_cache.unified_cache.unified_cache_linker import UnifiedCacheLinkerWrapper
from torch import distributed

from kvlift.client import BlockingClient
from kvlift.engines.sglang import linker_scheduler
from kvlift.engines.sglang.page_hashes import digests_of
from kvlift.protocol import DiscardRequest, LeaseReply, LeaseRequest, ReleaseRequest, ReserveReply, ReserveRequest
from kvlift.units import KIB, MIB
from tests.real_sglang.server import forked
from tests.support.faulty_tier import FaultyTier, serving, slow
from tests.support.sglang_linker import Linked, hashes
from tests.support.waiting import eventually

STEPS, PAGES = 1000, 16
FAULTS = None, "slow disk", "missing chunk", "full pool"
agree = partial(
    UnifiedCacheLinkerWrapper._sync_restorable_prefix,
    SimpleNamespace(cache=SimpleNamespace(_all_reduce_attn_groups=distributed.all_reduce)),
    num_pages=PAGES,
    device_hit_pages=0,
)


def schedule(rank, folder):
    """Each rank has a store of its own, so that a fault meets only one. The second's RAM holds few prefixes."""
    distributed.init_process_group("gloo", f"file://{folder}/ranks", timedelta(seconds=60), world_size=2, rank=rank)
    tier, chance, calls, own_hits = FaultyTier(folder / str(rank)), random.Random(0), [], []
    with ExitStack() as stack:
        path = stack.enter_context(serving(tier, MIB if rank else 16 * MIB))
        linked = stack.enter_context(Linked(pages=8 * PAGES, layers=2, heads=1, store=path))
        linker, store = linked.linker, stack.enter_context(closing(BlockingClient.connect(path)))
        for step in range(STEPS):
            prompt, fault, chunk = chance.randrange(7), chance.choice(FAULTS), chance.randrange(4)
            keys, source = hashes(prompt, PAGES), range(PAGES * prompt, PAGES * (prompt + 1))
            own, lease = fault if rank else None, store.ask(LeaseRequest([]), LeaseReply).lease
            tier.faults["read"] = slow(0.02 * (own == "slow disk"))
            linker_scheduler.WAIT_SECONDS = 0.005 if own == "slow disk" else 0.05
            if own == "missing chunk":
                store.send(DiscardRequest(linked.worker.shards[0].space + digests_of(keys[3::4], "")[chunk]))
            if own == "full pool":
                fillers = [bytes([number]) * 32 for number in range(64)]
                store.ask(ReserveRequest(lease, fillers, [16 * KIB] * 64, 16 * KIB), ReserveReply)

            linker.begin_step()
            lengths = linker.lookup(str(step), linked.transfers(keys))
            own_hits.append((fault, max(lengths, default=0)))
            if hit := agree(lengths)[0]:
                target = range(7 * PAGES, 7 * PAGES + hit)
                linked.tensor[:, :, target] = 0
                calls.append(["load", hit, linker.load(str(step), linked.transfers(keys[:hit], target))])
                calls.append(["landed", linker.finish_layer_wise_loading(linker.start_layer_wise_loading())])
                assert torch.equal(linked[target], linked[source[:hit]])
            if hit < PAGES:
                calls.append(["offload", linker.offload(linked.transfers(keys, source))])
                linked.saved()
            calls.append(["step", hit])
            store.send(ReleaseRequest(lease))
        linker.begin_step()
        eventually(lambda: not linked.report()["leases"])
    (folder / f"{rank}.json").write_text(json.dumps([calls, own_hits]))


def test_both_make_the_same_calls_and_take_the_shorter_hit(tmp_path):
    """Case 26."""
    for process in [forked(partial(schedule, rank, tmp_path)) for rank in range(2)]:
        process.join()
        assert process.exitcode == 0
    (calls, lucky), (other_calls, unlucky) = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert calls == other_calls
    assert all(call[-1] for call in calls if call[0] != "step")
    pairs = [(fault, first, second) for (fault, first), (_, second) in zip(lucky, unlucky, strict=True)]
    assert [call[1] for call in calls if call[0] == "step"] == [min(hits) for _, *hits in pairs]
    shortened = Counter(fault for fault, first, second in pairs if second < first)
    print(shortened, Counter(second for *_, second in pairs))
    assert min(shortened[fault] for fault in FAULTS[1:]) >= 20
    assert sum(0 < second < first for _, first, second in pairs) >= 20
