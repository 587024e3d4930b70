"""The arena on a host with several NUMA nodes. Only the topology is made up."""

import errno
import random
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kvlift.client import BlockingClient
from kvlift.core.places import PAGE, PLACE
from kvlift.host import numa
from kvlift.store import nodes
from kvlift.store.entries import StoreLease
from kvlift.store.index import HostIndex
from kvlift.store.nodes import NumaAllocator, nodes_for
from kvlift.units import GIB, MIB
from kvlift.worker import reporter
from tests.support import faulty_tier
from tests.support.commands import kvlift, reading
from tests.support.kv import Pool
from tests.support.topology import fake_host

TWO = (numa.NumaNode(0, GIB), numa.NumaNode(1, GIB))
TOKENS, BLOCKS = range(256), range(16)
SAVED = 4 * 68 * 1024


@pytest.fixture
def placed(monkeypatch):
    """Lets small arenas be split, and lists what the kernel would have been asked."""
    calls = []
    monkeypatch.setattr(nodes, "MIN_NODE_BYTES", 2 * MIB)
    monkeypatch.setattr(numa, "prefer", lambda *call: calls.append(call))
    return calls


def save(index, allocator, node, keys, size=16 * PAGE):
    """Returns the node that each chunk went to, of two equal ones."""
    allocator.client_node = node
    index.lease(lease := StoreLease(), keys)
    places = index.reserve(lease, keys, [size] * len(keys), size)
    index.release(lease, commit=True)
    return [2 * place[0] // index.capacity_pages for place in PLACE.iter_unpack(places)]


@pytest.mark.parametrize(
    ("host", "ranks", "expected"),
    [
        ({"memory": [GIB]}, 8, []),
        ({}, 1, [0, 1]),
        ({"allowed": "1"}, 8, []),
        ({"policy": "bind:0"}, 4, []),
        ({"policy": "bind:0"}, 8, [0, 1]),
        ({"policy": "bind:0", "gpus": [-1] * 8}, 8, []),
    ],
)
def test_it_is_split_unless_the_operator_has_said_where_it_goes(tmp_path, host, ranks, expected):
    root = fake_host(tmp_path, **{"gpus": [0] * 4 + [1] * 4} | host)
    assert [node.id for node in nodes_for(ranks, root)] == expected


def test_each_clients_saves_go_to_its_node_and_any_client_loads_them(tmp_path, placed, monkeypatch):
    found, pool = nodes_for(1, fake_host(tmp_path, memory=[GIB, 0, 3 * GIB])), Pool()
    with faulty_tier.serving(None, 16 * MIB, nodes=found) as path:
        start = placed[0][0]
        assert placed == [(start, 4 * MIB, 0), (start + 4 * MIB, 12 * MIB, 2)]
        for node, stored in ((2, [0, SAVED]), (0, [SAVED, SAVED]), (7, [2 * SAVED, SAVED])):
            monkeypatch.setattr(reporter, "numa_node_of", lambda _, node=node: node)
            with pool.cache(store=path) as cache:
                cache.save(TOKENS, BLOCKS, salt=str(node)).result()
                assert [part["stored_bytes"] for part in reading("--store", path)["nodes"]] == stored
                pool.assert_restores(cache, TOKENS, pool[BLOCKS], salt="2")
                assert f"cpu node {node}" in kvlift("top", "--store", path)


def test_the_kernel_keeps_the_places_for_the_clients(monkeypatch):
    if not numa.nodes() or numa.placement_error(numa.nodes()[0].id):
        pytest.skip("this process can't place memory")
    monkeypatch.setattr(nodes, "MIN_NODE_BYTES", 2 * MIB)
    real = numa.nodes()[0]
    with faulty_tier.serving(None, 4 * MIB, nodes=(real,)) as path, closing(BlockingClient.connect(path)) as store:
        view = store.map_arena()
        address = torch.frombuffer(view, dtype=torch.uint8).data_ptr()
        assert f"{address:x} prefer:{real.id} " in Path("/proc/self/numa_maps").read_text()


@pytest.mark.parametrize(("size", "refused"), [(3 * MIB, False), (8 * MIB, True)])
def test_one_that_is_small_or_cannot_be_placed_stays_whole(placed, monkeypatch, caplog, size, refused):
    def refuse(*_):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(numa, "prefer", refuse)
    with faulty_tier.serving(None, size, nodes=TWO) as path:
        assert reading("--store", path)["nodes"] == []
    assert ("add the capability SYS_NICE" in caplog.text) == refused


def test_a_full_arena_still_gives_each_node_its_own_room():
    allocator, chance, local = NumaAllocator(TWO, 64 * MIB), random.Random(0), []
    index = HostIndex(64 * MIB, float, numa_allocator=allocator)
    for _ in range(1000):
        node = chance.randrange(2)
        keys = [chance.randbytes(32) for _ in range(chance.randint(1, 8))]
        local += [went == node for went in save(index, allocator, node, keys)]
    assert len(local) > 4 * len(index.keys) > 4 * 1000
    assert sum(local[-3000:]) > 0.95 * 3000


def test_one_gpu_alone_uses_all_of_it_and_no_node_keeps_stale_chunks():
    allocator, keys = NumaAllocator(TWO, 16 * MIB), [n.to_bytes(32) for n in range(1024)]
    index = HostIndex(16 * MIB, float, numa_allocator=allocator)
    assert [save(index, allocator, 1, [key])[0] for key in keys[:256]] == [1] * 128 + [0] * 128
    for key in keys[256:]:
        save(index, allocator, 1, [key])
    assert len(index.keys) == 256
    assert {*keys[-256 * 7 // 8 :]} <= {*index.keys} <= {*keys[-2 * 256 :]}


@given(st.lists(st.tuples(st.sampled_from([None, 0, 1, 2, 9]), st.integers(-9, 400)), max_size=40))
def test_runs_stay_within_one_node_and_never_overlap(steps):
    arena, taken = NumaAllocator([numa.NumaNode(node, GIB) for node in range(3)], 6 * MIB), []
    for arena.client_node, step in steps:
        if step <= 0 and taken:
            arena.free(taken.pop(step % len(taken)))
        elif step > 0 and (runs := arena.allocate(step)):
            assert len({page // 512 for start, size in runs for page in (start, start + size - 1)}) == 1
            taken.append(runs)
        used = [page for runs in taken for start, size in runs for page in range(start, start + size)]
        assert len({*used}) == len(used) == arena.capacity_pages - arena.free_pages


@pytest.mark.gpu
def test_a_gpus_node_is_that_of_its_address(monkeypatch):
    monkeypatch.setattr(numa, "nodes", lambda: TWO)
    monkeypatch.setattr(numa, "node_of", lambda address: address)
    address = reporter.numa_node_of(torch.device("cuda", 0))
    listed = subprocess.check_output(["nvidia-smi", "--query-gpu=pci.bus_id", "--format=csv,noheader"], text=True)
    # There the domain has eight digits.
    assert address in [line.strip().lower()[-len(address) :] for line in listed.splitlines()]
