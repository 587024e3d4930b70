"""The SGLang linker's locked hits, loads and saves, also under faults. `real_sglang/` has the engine itself."""

import threading
import time
from contextlib import closing
from unittest.mock import Mock

import numpy as np
import psutil
import pytest
import torch

import kvlift
from kvlift.config import Settings
from kvlift.core.groups import KVGroupSpec
from kvlift.engines.sglang import linker_scheduler
from kvlift.engines.sglang.epoch import KeyEpoch
from kvlift.engines.sglang.linker_scheduler import ChunksToSave, LinkerScheduler
from kvlift.engines.sglang.pools import FULL, WINDOW
from kvlift.store.tiering import TieringManager
from kvlift.transfer.chunk import MAGIC
from kvlift.transfer.mover import DeviceError
from kvlift.units import MIB
from kvlift.worker import OffloadWorker, loader, worker
from kvlift.worker.shards import engine_shard
from tests.support.faulty_tier import FaultyTier, failing, serving, slow
from tests.support.kv import gaussian
from tests.support.sglang_linker import Linked, hashes
from tests.support.waiting import eventually

KEYS = hashes("a", 16)


@pytest.fixture(autouse=True)
def _patient_however_busy_the_machine(monkeypatch):
    monkeypatch.setattr(linker_scheduler, "WAIT_SECONDS", 20)


@pytest.mark.parametrize(("page", "has_head"), [(1, True), (16, False)])
def test_a_batch_of_loads_fills_only_the_pages_that_the_device_lacks(any_mover, monkeypatch, page, has_head):
    mover, device = any_mover
    if has_head:
        monkeypatch.setattr(loader, "head_of_load_by_layer", lambda *_: 1)
    monkeypatch.setattr(worker, "mover_for", lambda *_: mover)
    monkeypatch.setattr(mover, "close", lambda: None)
    span = 64 // page
    first, second = hashes("a", 2 * span + 3), hashes("b", span)
    order = np.random.default_rng(0).permutation(8 * span).tolist()
    sources, targets = order[: 4 * span], order[4 * span :]
    with Linked(device, page, 8 * span, heads=1, packing="on") as linked:
        assert linked.save(first, sources[: len(first)])
        assert linked.save(second, sources[-span:])
        expected = linked[range(8 * span)]
        expected[:, :, targets[3 : 2 * span]] = linked[sources[3 : 2 * span]]
        expected[:, :, targets[-span:]] = linked[sources[-span:]]
        linked.queue(first, targets[3 : 2 * span], on_device=3)
        linked.queue(second, targets[-span:], request="another")
        load = Mock(wraps=mover.load)
        monkeypatch.setattr(mover, "load", load)
        assert linked.finish() == {"host": 3 * 64 - 3 * page}
        assert [len(call.args[0][0].chunks) for call in load.mock_calls] == ([1, 2] if has_head else [3])
        assert torch.equal(linked[range(8 * span)], expected)


def test_a_locked_hit_outlives_eviction_and_the_store_itself(device):
    with Linked(device, host_size="1MB", packing="off") as linked:
        assert linked.save(KEYS, range(16))
        assert linked.lookup(KEYS) == 16
        for other in range(8):
            linked.linker.offload(linked.transfers(hashes(other, 16), range(16, 32)))
            assert linked.linker.pop_completed_offload()
        psutil.Process(linked.worker._session._launcher._process.pid).kill()
        eventually(lambda: linked.worker.metrics.total("errors"))
        assert linked.linker.load("r", linked.transfers(KEYS, range(32, 48)))
        assert linked.finish() == {"host": 256}
        assert torch.equal(linked[range(32, 48)], linked[range(16)])
        eventually(lambda: linked.worker.metrics.total("reconnects"))
        assert linked.lookup(KEYS) == 0


@pytest.mark.parametrize("ending", ["the next step", "the next lookup", "an abort", "a flush"])
def test_a_locked_hit_that_becomes_no_load_is_released(ending):
    with Linked() as linked:
        assert linked.save(KEYS, range(16))
        linker, transfers = linked.linker, linked.transfers(KEYS, range(16, 32))
        assert (linked.lookup(KEYS), linked.report()["leases"]) == (16, 1)
        match ending:
            case "the next step":
                linker.begin_step()
            case "the next lookup":
                assert linked.lookup(hashes("b", 16), request="another") == 0
            case "an abort":
                assert linker.load("r", transfers)
                assert linker.cancel_queued_load("r")
            case "a flush":
                assert linker.load("r", transfers)
                linker.reset()
        assert linked.report()["leases"] == 0
        assert not linker.load("r", transfers)
        assert linker.start_layer_wise_loading() == -1


def test_only_what_was_locked_is_loaded():
    with Linked() as linked:
        assert linked.save(KEYS[:8], range(8))
        assert linked.lookup(KEYS) == 8
        for keys in (KEYS[:12], KEYS[:7], hashes("b", 8)):
            assert not linked.linker.load("r", linked.transfers(keys, range(len(keys))))


def test_a_damaged_chunk_is_never_reported_and_is_saved_again():
    with Linked() as linked:
        assert linked.save(KEYS, range(16))
        starts = np.frombuffer(linked.worker._session._store.arena, "S4")[::1024]
        starts[np.flatnonzero(starts == MAGIC)[2]] = b"oops"
        assert (linked.lookup(KEYS), linked.worker.metrics.total("errors")) == (8, 1)
        assert linked.save(KEYS, range(16))
        assert (linked.lookup(KEYS), linked.worker.metrics.total("saved_chunks")) == (16, 5)


def test_pages_that_were_just_loaded_are_not_saved_again():
    with Linked() as linked:
        assert linked.save(KEYS[:8], range(8))
        linked.queue(KEYS, range(16, 24))
        assert linked.finish() == {"host": 128}
        assert linked.save(KEYS, range(16, 32))
        assert linked.worker.metrics.total("saved_chunks") == 2


@pytest.fixture
def on_disk(tmp_path):
    """A linker whose `KEYS` are on disk alone, and that disk."""
    with serving(tier := FaultyTier(tmp_path), MIB) as path, Linked(store=path) as linked:
        for keys in (KEYS, *(hashes(other, 16) for other in range(3))):
            assert linked.save(keys, range(16))
            linked.worker.flush()
        yield linked, tier


def test_a_disk_hit_is_awaited_and_counted_however_often_it_is_looked_up(on_disk):
    linked, tier = on_disk
    tier.faults["read"] = slow(0.05)
    assert linked.lookup(KEYS) == 16
    linked.linker.begin_step()
    linked.queue(KEYS, range(16, 32))
    assert linked.finish() == {"disk": 256}
    assert torch.equal(linked[range(16, 32)], linked[range(16)])


def test_a_tier_is_told_which_request_it_reads_for(on_disk, monkeypatch):
    (linked, tier), requests = on_disk, set()
    read = tier.read
    monkeypatch.setattr(
        tier, "read", lambda key, into, context: requests.add(context.request_id) or read(key, into, context)
    )
    assert (linked.lookup(KEYS, request="SGLang's id"), requests) == (16, {"SGLang's id"})


@pytest.mark.parametrize("fault", [failing, slow(3)])
def test_a_disk_that_fails_or_hangs_is_a_miss(on_disk, monkeypatch, fault):
    linked, tier = on_disk
    monkeypatch.setattr(linker_scheduler, "WAIT_SECONDS", 0.1)
    linked.linker.begin_step()
    tier.faults["read"] = fault
    assert linked.lookup(KEYS) == 0
    # Neither this request nor, once the step's time is up, any other would wait again.
    monkeypatch.setattr(
        "kvlift.worker.locked_prefix.time", type("Clock", (), {"monotonic": time.monotonic, "sleep": failing})
    )
    assert linked.lookup(KEYS, request="another") == 0
    linked.linker.begin_step()
    assert linked.lookup(KEYS) == 0
    assert linked.report()["leases"] == 0


def test_a_request_that_comes_when_the_steps_time_is_up_waits_in_a_later_step(on_disk, monkeypatch):
    linked, tier = on_disk
    tier.faults["read"] = slow(0.05)
    with monkeypatch.context() as patch:
        patch.setattr(linker_scheduler, "WAIT_SECONDS", 0)
        linked.linker.begin_step()
    assert linked.lookup(KEYS) == 0
    linked.linker.begin_step()
    linked.queue(KEYS, range(16, 32))
    assert linked.finish() == {"disk": 256}


def test_a_disk_hit_takes_at_most_half_of_host_memory(tmp_path):
    keys = hashes("long", 32)
    with Linked(host_size="4MB", disk_path=tmp_path) as linked:
        assert linked.save(keys, range(32))
    with Linked(host_size="1MB", disk_path=tmp_path) as linked:
        linked.queue(keys, range(32, 52))
        assert linked.finish() == {"disk": 320}
        assert torch.equal(linked[range(32, 52)], linked[range(20)])


def test_saves_end_in_order_and_a_failed_one_gives_its_pages_back(monkeypatch):
    with Linked() as linked:
        stage, outcomes = linked.worker._mover.stage, iter([True, False, True])
        monkeypatch.setattr(
            linked.worker._mover, "stage", lambda *given: stage(*given) if next(outcomes) else failing()
        )
        monkeypatch.setattr(linker_scheduler, "MAX_SAVES", 3)
        for name in range(4):
            assert linked.linker.offload(linked.transfers(hashes(name, 4), range(4)))
        assert [linked.saved() for _ in range(4)] == [True, False, True, False]
        assert linked.worker.metrics.take()["dropped_chunks"] == {"error": 1, "busy": 1}


def test_saves_go_on_after_one_whose_slots_make_no_sense():
    with Linked() as linked:
        assert not linked.save(KEYS, range(15))
        assert linked.save(KEYS, range(16))
        assert (linked.worker.metrics.total("errors"), linked.lookup(KEYS)) == (1, 16)


def test_a_failing_device_is_reported_after_the_forward_pass(monkeypatch):
    def refuse(*_):
        raise DeviceError("an injected fault")

    with Linked() as linked:
        assert linked.save(KEYS, range(16))
        monkeypatch.setattr(linked.worker._mover, "load", refuse)
        linked.queue(KEYS, range(16, 32))
        linked.linker.layer_done_counter.set_consumer(index := linked.linker.start_layer_wise_loading())
        linked.linker.layer_done_counter.wait_until(0)
        assert not linked.linker.finish_layer_wise_loading(index)
        assert (linked.worker.metrics.total("failed_loads"), linked.report()["leases"]) == (1, 0)
        assert linked.worker.metrics.total("loaded_tokens") == 0


def test_a_loads_time_ends_with_its_transfer_and_not_with_the_forward_pass():
    with Linked() as linked:
        assert linked.save(KEYS, range(16))
        linked.queue(KEYS, range(16, 32))
        linked.worker.metrics.take()
        started = time.monotonic()
        index = linked.linker.start_layer_wise_loading()
        eventually(lambda: not linked.report()["leases"] and linked.worker.metrics.total("moved_bytes"))
        until_arrival = time.monotonic() - started
        assert linked.linker.finish_layer_wise_loading(index)
        (seconds,) = linked.worker.metrics.take()["transfer_seconds"]["load"]
        assert 0 < seconds < until_arrival
        assert torch.equal(linked[range(16, 32)], linked[range(16)])


def test_eviction_hears_of_a_save_chunk_by_chunk(monkeypatch):
    """Shard by shard, one shard's head would be evicted before another's tail. A window is named whole."""
    groups = [kvlift.Group(gaussian((1, 4, 16, 64), seed=seed), "block token dim") for seed in range(3)]
    first, second, window = shards = [
        engine_shard(FULL, KVGroupSpec(16, 16), groups[0], "model", "first"),
        engine_shard(FULL, KVGroupSpec(16, 16), groups[1], "model", "second"),
        engine_shard(WINDOW, KVGroupSpec(16, 16, 32), groups[2], "model", "window"),
    ]
    digests = [bytes([chunk]) * 16 for chunk in range(4)]
    chunks = {FULL: ChunksToSave(digests, np.arange(4)), WINDOW: ChunksToSave(digests[3:], np.arange(3, 4))}
    touched = []
    monkeypatch.setattr(TieringManager, "touch", lambda _, keys, *__: touched.append(keys))
    with (
        serving(None, MIB) as path,
        closing(OffloadWorker.for_rank(shards, Settings(store=path), "engine", "model")) as offload_worker,
        closing(LinkerScheduler(offload_worker, num_ranks=1)) as scheduler,
    ):
        scheduler.save(lambda: chunks, 5)
        assert scheduler.pop_save()
        assert offload_worker.store_gauges()["chunks"] == 9
    head = [shard.space + digest for digest in digests[:2] for shard in (first, second)]
    tail = [shard.space + digest for digest in digests[2:] for shard in (first, second, window)]
    assert touched == [head + tail]


class Engine:
    """An epoch, and the count of forward passes that it follows."""

    def __init__(self):
        self.passes = 0
        self.epoch = KeyEpoch("run", count_forward_passes=lambda: self.passes)


def test_a_save_that_is_pending_when_the_weights_change_is_dropped():
    with Linked() as linked:
        epoch, held = linked.linker._epoch, threading.Event()
        linked.linker._scheduler.save(lambda: held.wait() and {}, 0)
        assert linked.linker.offload(linked.transfers(KEYS, range(16)))
        epoch.set_weights("other")
        held.set()
        assert [linked.saved(), linked.saved()] == [True, False]
        epoch.set_weights("")
        assert linked.lookup(KEYS) == 0
        assert linked.worker.metrics.take()["dropped_chunks"] == {"reset": 4}


@pytest.mark.parametrize(
    ("events", "saves"),
    [
        ("begin change", True),
        ("forward begin change", False),
        ("load begin change", False),
        ("forward begin flush change", True),
        ("forward begin flush forward change", False),
        ("forward begin change flush", True),
        ("forward begin keep", True),
        ("begin forward keep", False),
        ("forward begin change begin keep", False),
        ("begin", False),
    ],
)
def test_saves_stop_while_the_engine_may_hold_kv_of_other_weights(events, saves):
    engine = Engine()
    actions = {
        "forward": lambda: setattr(engine, "passes", engine.passes + 1),
        "load": engine.epoch.load_salt,
        "begin": engine.epoch.begin_update,
        "change": lambda: engine.epoch.set_weights("other"),
        "keep": engine.epoch.keep_weights,
        "flush": engine.epoch.note_flush,
    }
    for event in events.split():
        actions[event]()
    assert (engine.epoch.save_salt() is not None) == saves


def test_weights_that_cant_be_named_never_get_an_earlier_salt():
    epoch = Engine().epoch
    salts = [epoch.load_salt()]
    for change in (lambda: epoch.set_weights(None), lambda: epoch.set_weights(None), epoch.reset, epoch.begin_update):
        change()
        salts.append(epoch.load_salt())
    assert len(set(salts)) == 5
    assert all("run" in salt for salt in salts[1:])
