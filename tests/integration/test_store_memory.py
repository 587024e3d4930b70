"""A store's own memory levels off: its tables by the size of its tiers, and what malloc keeps for its threads."""

import gc
import subprocess
import sys
import threading
import time
import weakref
from collections import Counter
from types import FunctionType, ModuleType

import pytest

from kvlift.core.keys import SPACE_BYTES
from kvlift.core.places import PAGE
from kvlift.core.residency import RESTORABLE
from kvlift.store import residency_log
from kvlift.store.index import HostIndex
from kvlift.tiers import operation_queue
from kvlift.tiers.object_store import ObjectOptions, ObjectTier
from kvlift.tiers.operation_queue import OperationQueue
from kvlift.tiers.tier import ChunkInfo, TierOperation
from kvlift.units import KIB, MIB
from tests.support.direct_store import DirectStore, context_of, keys_named
from tests.support.waiting import eventually


def entries_by_table(root):
    """The number of objects that can be reached through each attribute of kvlift's classes."""
    counts = Counter()
    seen = set()
    to_visit = [("", root)]
    while to_visit:
        name, value = to_visit.pop()
        counts[name] += 1
        if id(value) in seen or isinstance(value, type | ModuleType | FunctionType):
            continue
        seen.add(id(value))
        if type(value).__module__.startswith("kvlift") and hasattr(value, "__dict__"):
            to_visit += [(f"{type(value).__name__}.{field}", member) for field, member in vars(value).items()]
        else:
            to_visit += [(name, member) for member in gc.get_referents(value)]
    return counts


def test_no_table_of_a_small_store_goes_on_growing_with_new_sessions():
    store = DirectStore(64, None, "lru", tenant_share=0.5)

    def run_sessions(numbers):
        for number in numbers:
            context = context_of(f"tenant {number % 5}", f"chat {number}")
            keys = keys_named(number, 3)
            store.request(keys, context)
            store.hint("retain", context.session, context, keys, 60)
            if number % 3:
                store.hint("release", context.session, context)
            else:
                store.hint("invalidate", context.session, context, keys)

    run_sessions(range(1100))
    warm = entries_by_table(store)
    run_sessions(range(1100, 1600))
    growth = entries_by_table(store) - warm
    assert warm["LatestPrefixes._by_name"] > 100
    assert {name: count for name, count in growth.items() if count > 250} == {}


def run_on(queue, count):
    """The thread on which each of so many operations has run."""
    threads = []
    answers = []
    for _ in range(count):
        queue.submit(TierOperation(lambda: threads.append(threading.current_thread())), answers.append)
    eventually(lambda: queue.poll() or len(answers) == count)
    assert answers == [None] * count
    return threads


@pytest.fixture
def queue(monkeypatch):
    monkeypatch.setattr(operation_queue, "THREAD_SECONDS", 0)
    monkeypatch.setattr(operation_queue, "IDLE_CHECK_SECONDS", 0.01)
    return OperationQueue("disk trial", 1, 16, 60, lambda: None)


def test_a_thread_is_replaced_once_its_queue_is_idle_and_then_trims_the_heap(queue, monkeypatch):
    trimmers = []
    monkeypatch.setattr(operation_queue, "trim_heap_if_due", lambda: trimmers.append(threading.current_thread()))
    (first,) = set(run_on(queue, 8))
    eventually(lambda: not first.is_alive())
    assert first in trimmers
    assert first not in run_on(queue, 1)


def test_a_thread_that_cant_be_replaced_goes_on(queue, monkeypatch):
    refusals = []

    def refuse():
        refusals.append(None)
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(queue, "_start_thread", refuse)
    first = run_on(queue, 1)
    eventually(lambda: refusals)
    assert run_on(queue, 1) == first


TRIM_SCRIPT = """
from kvlift.host.heap import trim_heap_if_due

def resident_pages():
    return int(open("/proc/self/statm").read().split()[1])

buffers = [b"x" * 65536 for _ in range(256)]
del buffers[:-1]
before = resident_pages()
trim_heap_if_due()
print(before - resident_pages())
"""


def test_trimming_gives_back_free_memory_in_the_middle_of_the_heap():
    assert PAGE * int(subprocess.check_output([sys.executable, "-c", TRIM_SCRIPT])) > 8 * MIB


@pytest.fixture
def tier(tmp_path):
    return ObjectTier(ObjectOptions(f"file://{tmp_path}/shared", MIB), None, MIB, 256 * KIB)


def write_page(tier, key):
    write = tier.write(key, ChunkInfo(1, PAGE, 0.0), [memoryview(bytearray(PAGE))])
    write.run()
    write.end(True)
    return write


def test_the_object_tiers_pooled_threads_end_after_each_check(tier):
    objects = tier._objects
    thread = objects.threads.submit(threading.current_thread).result()
    objects.refresh()
    eventually(lambda: not thread.is_alive())
    assert objects.head_all(keys_named("absent", 2), bytes(16), 60) == [None, None]


def test_an_objects_write_is_freed_without_the_garbage_collector(tier):
    (key,) = keys_named("written", 1)
    write = write_page(tier, key)
    assert key in tier.keys
    end = weakref.ref(write.end)
    del write
    assert end() is None


def test_reports_to_a_router_end_when_a_tier_knows_more_keys_than_the_log_would_keep(tier, monkeypatch):
    monkeypatch.setattr(residency_log, "MAX_SHARED_KEYS", 4)
    log = residency_log.ResidencyLog(HostIndex(MIB, time.monotonic), [], [tier])
    keys = keys_named("many", 8)
    groups = [[keys[0][:SPACE_BYTES]]]
    log.report("engine", groups, [])
    for key in keys:
        write_page(tier, key)
    report = log.report("engine", groups, [])
    assert report.keys == keys
    assert all(residency & RESTORABLE for residency in report.residencies)
    assert not log.report("engine", groups, []).keys
