import signal

import numpy as np
import pytest
import torch

from kvlift import ConfigError, UsageError
from kvlift.sparse import PoolFull
from tests.integration.sparse.support import prefill, random_rows, read, read_all, same, small
from tests.support.kv import Pool


def spilled(kv, tokens=100):
    """A request whose first 80 rows, at least, are on the host alone."""
    request, rows = kv.open(tokens + 8), random_rows(kv, tokens)
    prefill(kv, request, rows)
    return request, rows


def zero_the_host(kv):
    kv.begin({})
    if kv.rows.is_cuda:
        torch.cuda.synchronize()
    kv._core.swapper.host.zero_()


def check_lru(device):
    with small(device, hot_rows=6) as kv:
        request, rows = spilled(kv)
        # 1 is the oldest when 7 comes, since 0 has been read again.
        for positions, misses in (
            ([0], 1),
            ([1], 1),
            ([2, 3, 4, 5], 4),
            ([0], 0),
            ([7], 1),
            ([0, 2, 3, 4, 5, 7], 0),
            ([1], 1),
        ):
            before = kv.stats()
            assert same(read(kv, request, positions), rows[0, positions])
            assert kv.stats().misses - before.misses == misses
            assert kv.stats().fetched_bytes - before.fetched_bytes == 48 * misses
            assert kv.stats().hot_hits - before.hot_hits == len(positions) - misses


def test_a_miss_replaces_the_least_recently_used_row(device):
    check_lru(device)


def test_so_it_does_in_the_interpreter(interpreted):
    check_lru("cpu")


def test_spilled_rows_come_from_the_host_and_the_tail_stays(device):
    with small(device) as kv:
        request, rows = spilled(kv, 102)
        zero_the_host(kv)
        found = read_all(kv, request)
        assert not found[:, :80].any()
        assert same(found[:, 100:], rows[:, 100:])


def test_a_request_that_fits_never_reads_the_host_even_beside_a_long_prefill(device):
    with small(device, resident_pages=12) as kv:
        short, rows = kv.open(22), random_rows(kv, 22, seed=1)
        prefill(kv, short, rows)
        spilled(kv)
        zero_the_host(kv)
        assert same(read_all(kv, short), rows)
        assert kv.stats().misses == kv.stats().hot_hits == 0


def test_a_prefill_takes_all_free_pages_if_it_fits_and_half_if_it_does_not(device):
    page_bytes = 2 * 4 * 48
    for tokens, pages in ((32, 8), (100, 4)):
        with small(device) as kv:
            prefill(kv, kv.open(tokens), random_rows(kv, tokens))
            assert kv.stats().resident_bytes == pages * page_bytes
            assert kv.stats().spilled_pages == tokens // 4 - pages


def test_the_queries_of_a_request_resolve_as_one_union_that_fills_the_buffer(device):
    with small(device, max_queries=3, hot_rows=12) as kv:
        request, rows = spilled(kv)
        for positions, misses in ((torch.arange(12), 12), (torch.arange(6, 18), 6), (torch.arange(12) % 4 + 30, 4)):
            before = kv.stats().misses
            kv.begin({request: 0})
            found = kv.resolve(0, positions.view(1, 3, 4).to(device, torch.int32))
            assert same(kv.rows[0, found.flatten()], rows[0, positions])
            assert kv.stats().misses - before == misses


def test_layers_that_share_an_index_share_its_plan(device):
    with small(device, layers=3, shared_layers=[1]) as kv:
        request, rows = spilled(kv)
        kv.begin({request: 0})
        positions = torch.tensor([[3, 9, 50]], dtype=torch.int32, device=device)
        assert same(kv.rows[:2, kv.resolve(0, positions)[0]], rows[:2, positions[0]])
        assert (kv.stats().misses, kv.stats().fetched_bytes) == (3, 2 * 3 * 48)
        with pytest.raises(UsageError, match="layer 1 shares an index"):
            kv.resolve(1, positions)


def test_a_rejected_row_is_never_served_and_final_ones_stay(device):
    with small(device, max_queries=3) as kv:
        request, rows = spilled(kv, 99)
        prefill(kv, request, random_rows(kv, 3, seed=1))
        with pytest.raises(UsageError, match="but 0 to 3"):
            request.rollback(4)
        request.rollback(3)
        positions = torch.tensor([[98, 99, 101]], dtype=torch.int32, device=device)
        with pytest.raises(UsageError, match="call `begin` first"):
            kv.resolve(0, positions)
        kv.begin({request: 0})
        assert (kv.resolve(0, positions) >= 0).tolist() == [[True, False, False]]
        prefill(kv, request, accepted := random_rows(kv, 3, seed=2))
        spilled(kv)
        assert same(read_all(kv, request), torch.cat([rows, accepted], 1))


def test_a_request_never_gets_the_hot_rows_of_the_one_that_had_its_slot_and_pages(device):
    with small(device, host_pages=25) as kv:
        for seed in range(2):
            with kv.open(100) as request:
                prefill(kv, request, rows := random_rows(kv, 100, seed))
                assert same(read(kv, request, range(4)), rows[0, :4])
        assert kv.stats().misses == 8


def test_ctrl_c_between_sealing_and_copying_loses_nothing(monkeypatch):
    with small("cpu") as kv:
        request, rows = kv.open(100), random_rows(kv, 100)
        prefill(kv, request, rows[:, :8])
        with monkeypatch.context() as patch:
            mirror = kv._core.swapper.mirror
            patch.setattr(kv._core.swapper, "mirror", lambda *args: (signal.raise_signal(signal.SIGINT), mirror(*args)))
            with pytest.raises(KeyboardInterrupt):
                kv.begin({request: 5})
        assert request.length == 8
        prefill(kv, request, rows[:, 8:])
        assert same(read_all(kv, request), rows)


def test_numpy_counts_and_inference_mode():
    with torch.inference_mode():
        kv = small("cpu", max_tokens=np.int64(128))
    with kv, kv.open(np.int32(9)) as request:
        kv.begin({request: np.int64(3)})
        kv.append(np.int64(0), rows := random_rows(kv, 3)[0])
        request.rollback(np.int64(1))
        assert same(read(kv, request, range(2)), rows[:2])
        request.close()
        with pytest.raises(UsageError, match="call `begin` first"):
            kv.append(0, rows)


def test_a_full_pool_refuses_a_new_request_and_the_running_one_goes_on_to_its_end(device):
    with small(device, host_pages=30) as kv:
        request, rows = spilled(kv)
        with pytest.raises(PoolFull, match=r"13 tokens need 1\.50 KiB of host memory, and 1\.12 KiB is free"):
            kv.open(13)
        assert kv.stats().host_bytes == kv.stats().host_capacity_bytes * 27 // 30
        kv.open(1), kv.open(1)
        with pytest.raises(PoolFull, match="raise max_requests"):
            kv.open(1)
        prefill(kv, request, more := random_rows(kv, 8, seed=1))
        assert same(read_all(kv, request), torch.cat([rows, more], 1))
        request.close()
        assert kv.open(108).length == 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"row_bytes": 50}, "row_bytes is 50: pad"),
        ({"hot_rows": 7, "max_queries": 2}, "hot_rows is 7: write a whole number from 8 to 32,768"),
        ({"top_k": "4"}, "top_k is '4'"),
        ({"max_tokens": 2**40}, "max_tokens is"),
        ({"shared_layers": [0]}, "shared_layers is"),
        ({"resident_pages": 7}, "resident_size is 2688.* at least 3,072 bytes"),
        ({"host_size": "lots"}, "host_size is 'lots'"),
        ({"row_bytes": 65536, "host_size": "100TB"}, "host_size is 100.00 TiB, but only"),
        ({"dtype": "bf16"}, "dtype is 'bf16'"),
        ({"device": "cuda:99"}, "device is 'cuda:99'"),
        ({"pool": "/etc/passwd"}, "pool is '/etc/passwd'"),
    ],
)
def test_a_bad_argument_is_named(changes, message):
    with pytest.raises(ConfigError, match=message):
        small(**{"device": "cpu"} | changes)


def test_the_pool_leaves_running_stores_their_memory():
    with Pool().cache(), pytest.raises(ConfigError, match="set aside for other kvlift stores"):
        small("cpu", row_bytes=65536, host_size="100TB")


def test_a_wrong_call_changes_nothing(device):
    with small(device) as kv, small(device) as other:
        (request, rows), second, third, closed = spilled(kv), kv.open(40), kv.open(40), other.open(1)
        closed.close()
        positions = torch.zeros(1, 9, dtype=torch.int32, device=device)
        for call, message in (
            (lambda: kv.open(129), "1 to 128 tokens"),
            (lambda: kv.begin({request: 9}), "opened for 108 tokens"),
            (lambda: kv.begin({second: 13}), "may append 12 rows"),
            (lambda: kv.begin({request: 8, second: 12, third: 12, closed: 0}), "requests of this SparseKV"),
            (lambda: kv.begin({request: -1}), "requests of this SparseKV"),
            (lambda: kv.append(2, rows[0, :4]), "layer must be from 0 to 1"),
            (lambda: kv.append(0, rows[0, :3]), "rows must be 4 to 32 rows"),
            (lambda: kv.append(0, rows[0, :8:2]), "contiguous"),
            (lambda: kv.resolve(0, positions.long()), "torch.int32"),
            (lambda: kv.resolve(0, positions), "1 to 8 positions"),
            (lambda: second.gather(0), "name the request in `begin`"),
            (lambda: closed.length, "the request is closed"),
        ):
            with pytest.raises(UsageError, match=message):
                call()
        assert same(read_all(kv, request), rows)
        prefill(kv, second, rows[:, :1])
        with pytest.raises(UsageError, match="writes to 9 pages"):
            kv.begin({request: 8, second: 12, third: 12})
        assert (request.length, second.length, third.length) == (100, 1, 0)
    with pytest.raises(UsageError, match="the SparseKV is closed"):
        kv.begin({})
    request.close()
