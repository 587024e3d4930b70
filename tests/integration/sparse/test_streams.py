"""What only a real GPU can get wrong: order between streams, and waiting for the device."""

import pytest
import torch

import kvlift
from kvlift.sparse import SparseKV
from tests.integration.sparse.support import prefill, random_rows, read_all, same, small

pytestmark = pytest.mark.gpu
DELAY = 200_000_000


def delay_the_mirrors(kv):
    with torch.cuda.stream(torch.cuda.ExternalStream(kv._core.swapper._mirror_stream.handle)):
        torch.cuda._sleep(DELAY)


@pytest.mark.parametrize("waits", [True, False])
def test_a_page_is_not_reused_before_its_copy_has_finished(waits, monkeypatch):
    with small("cuda") as kv:
        request, rows = kv.open(100), random_rows(kv, 100)
        if not waits:
            monkeypatch.setattr(kv._core.swapper, "order_after_mirror", lambda number: None)
        # A kernel's first launch loads it, which waits for the device.
        with kv.open(100) as first:
            prefill(kv, first, random_rows(kv, 100, seed=1))
        delay_the_mirrors(kv)
        prefill(kv, request, rows)
        torch.cuda.synchronize()
        assert same(read_all(kv, request), rows) == waits


def test_a_save_reads_and_a_fill_writes_only_after_the_mirrors():
    with small("cuda", 4, row_bytes=256) as kv, kvlift.Cache(kv.host, "m", host_size="16MB", chunk_tokens=4) as cache:
        # The first round loads the kernels, which waits for the device.
        for seed in range(2):
            rows, tokens = random_rows(kv, 12, seed), [seed] * 12
            with kv.open(16) as request:
                prefill(kv, request, rows)
                delay_the_mirrors(kv)
                request.save(cache, tokens).result()
            with kv.open(16) as request:
                prefill(kv, request, random_rows(kv, 12, seed=9))
                delay_the_mirrors(kv)
                kv.begin({})
            with kv.open(16) as request:
                assert request.fill(cache, tokens).result() == 12
                torch.cuda.synchronize()
                pages = kv._core.swapper.host.unflatten(1, (4, 4))[:, request._pages.host_pages[:3]]
                assert same(pages.flatten(1, 2), rows)


def test_steps_neither_wait_for_the_device_nor_allocate_and_a_mirror_follows_its_step():
    with small("cuda") as kv:
        request, rows = kv.open(100), random_rows(kv, 100)
        positions = torch.tensor([[0, 1, 2, 3]], dtype=torch.int32, device="cuda")
        prefill(kv, request, rows[:, :20])
        kv.resolve(0, positions)
        allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
        torch.cuda._sleep(5 * DELAY)
        (slept := torch.cuda.Event()).record()
        for position in range(20, 100):
            prefill(kv, request, rows[:, position : position + 1])
            kv.resolve(0, positions)
        assert not slept.query()
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
        assert same(read_all(kv, request), rows)


@pytest.mark.parametrize(("row_bytes", "queries", "hot_rows"), [(1152, 1, 4096), (656, 4, 32768), (656, 3, 6144)])
def test_real_sizes_with_many_programs_racing_for_the_same_rows(row_bytes, queries, hot_rows):
    tokens, sizes = 40_000, {"top_k": 2048, "max_queries": queries, "hot_rows": hot_rows, "shared_layers": [1]}
    pools = {"host_size": "512MB", "resident_size": "16MB", "max_requests": 4, "max_tokens": tokens}
    with SparseKV(layers=2, row_bytes=row_bytes, device="cuda", **sizes, **pools) as kv:
        truth = {kv.open(tokens): random_rows(kv, tokens, seed) for seed in range(3)}
        for request, rows in truth.items():
            prefill(kv, request, rows)
        kv.begin(dict.fromkeys(truth, 0))
        for step in range(60):
            positions = torch.randint(
                3000 if step % 3 else tokens, (4, queries, 2048), dtype=torch.int32, device="cuda"
            )
            found = kv.resolve(0, positions)
            assert (found[3] == -1).all()
            for entry, rows in enumerate(truth.values()):
                assert same(kv.rows[:, found[entry]], rows[:, positions[entry]])
        assert kv.stats().misses > 3 * hot_rows


def test_the_host_may_run_a_whole_argument_buffer_ahead():
    with small("cuda", 2**15, 2**14, layers=1, row_bytes=16, max_tokens=2**17) as kv:
        rows = random_rows(kv, 2**17)
        for _ in range(3):
            with kv.open(2**17) as request:
                torch.cuda._sleep(DELAY)
                for _ in range(8):
                    kv.begin({request: kv.max_append})
                    request.rollback(kv.max_append)
                prefill(kv, request, rows)
                assert same(request.gather(0), rows[0])
