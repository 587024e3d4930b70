"""What a cache costs in memory, and what happens while its arena isn't pinned."""

import logging
import threading

import psutil
import pytest
import torch

from kvlift.transfer.mover import DeviceError
from kvlift.units import GIB, MIB
from tests.support.kv import Pool

pytestmark = pytest.mark.gpu


def proportional_memory():
    """Of this process and its children, with each shared page counted once."""
    return sum(process.memory_full_info().pss for process in [psutil.Process(), *psutil.Process().children()])


def test_a_cache_takes_what_it_was_given_and_returns_it():
    """Case 30."""
    pool, size = Pool("cuda", layers=32, heads=16), int(2.1 * GIB)
    pool.cache(host_size="64MB").close()  # loads the compiler, which is the process's and not a cache's
    host, device = proportional_memory(), torch.cuda.memory_allocated()
    with pool.cache(host_size=size) as cache:
        cache._worker._mover._arena.join()
        cache.save(range(256), range(16)).result()
        pool.assert_restores(cache, range(256), pool[range(16)])
        assert size * 0.95 <= proportional_memory() - host <= size * 1.05
        assert torch.cuda.memory_allocated() - device <= 510 * MIB
    assert proportional_memory() - host < 100 * MIB
    assert torch.cuda.memory_allocated() == device


def test_a_cache_serves_while_the_rest_of_its_arena_is_still_being_pinned(monkeypatch):
    """Case 32."""
    from kvlift.transfer.cuda.pinning import PinnedArena

    pool, go_on, pin_all = Pool("cuda"), threading.Event(), PinnedArena._pin_all

    def held_up(arena, pieces):
        if pieces.stop > 1:
            go_on.wait()
        pin_all(arena, pieces)

    monkeypatch.setattr(PinnedArena, "_pin_all", held_up)
    with pool.cache(host_size="1GB") as cache:
        try:
            cache.save(range(256), range(16)).result()
            pool.assert_restores(cache, range(256), pool[range(16)])
            assert sum(cache._worker._mover._arena._pinned) == 1
        finally:
            go_on.set()


def test_a_failed_registration_costs_speed_and_one_warning(monkeypatch, caplog):
    """Case 32."""
    from kvlift.transfer.cuda.driver import CudaDriver
    from kvlift.transfer.cuda.pinning import PIECE_BYTES

    pool, pin, allowed = Pool("cuda", blocks=256, layers=32, heads=16), CudaDriver.pin, [True]

    def limited(driver, address, size):
        if size == PIECE_BYTES and not (allowed and allowed.pop()):
            raise DeviceError("out of memory")
        pin(driver, address, size)

    monkeypatch.setattr(CudaDriver, "pin", limited)
    with pool.cache(host_size="512MB") as cache:
        cache.save(range(2048), range(128)).result()
        pool.assert_restores(cache, range(2048), pool[range(128)])
    assert [record.levelno for record in caplog.records].count(logging.WARNING) == 1


def test_pinning_can_be_switched_off():
    pool = Pool("cuda")
    with pool.cache(pin_memory=False) as cache:
        cache.save(range(256), range(16)).result()
        pool.assert_restores(cache, range(256), pool[range(16)])
        assert not any(cache._worker._mover._arena._pinned)
