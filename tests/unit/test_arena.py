import random

from hypothesis import given
from hypothesis import strategies as st

from kvlift.core.places import MAX_RUNS, PAGE, PLACE
from kvlift.store.entries import StoreLease
from kvlift.store.index import HostIndex
from kvlift.tiers.allocator import RunAllocator


def pages_of(runs):
    return {page for start, size in runs for page in range(start, start + size)}


@given(st.lists(st.integers(-40, 30).filter(bool), max_size=120))
def test_runs_never_overlap_and_free_pages_join_up_again(steps):
    arena, taken = RunAllocator(200), []
    for step in steps:
        used = pages_of(run for runs in taken for run in runs)
        assert arena.free_pages == 200 - len(used)
        if step < 0:
            if taken:
                arena.free(taken.pop(step % len(taken)))
        elif runs := arena.allocate(step):
            assert len(runs) <= MAX_RUNS
            assert len(pages_of(runs)) == step
            assert pages_of(runs) <= set(range(200)) - used
            taken.append(runs)
        else:
            holes = "".join(" " if page in used else "x" for page in range(200)).split()
            assert sum(sorted(map(len, holes))[-MAX_RUNS:]) < step
    for runs in taken:
        arena.free(runs)
    assert arena.allocate(200) == [(0, 200)]


def test_mixed_sizes_keep_a_turned_over_arena_full_and_in_few_pieces():
    chance, index, keys = random.Random(0), HostIndex(1 << 30, clock=float), []
    runs = 0
    for _ in range(800):
        size = chance.choice([200_000, 1_000_000, 5_700_000])
        new = [chance.randbytes(32) for _ in range(chance.randint(1, 16))]
        index.lease(lease := StoreLease(), new)
        places = index.reserve(lease, new, [int(size * chance.gauss(1, 0.01)) for _ in new], size)
        index.release(lease, commit=True)
        keys.append(new)
        index.lease(lease := StoreLease(), chance.choice(keys[-40:]))
        index.release(lease, commit=False)
        assert len(places) == PLACE.size * len(new)
        runs += sum(bool(pages) for place in PLACE.iter_unpack(places) for pages in place[1::2])
    assert index.gauges()["stored_bytes"] > 0.98 * (1 << 30)
    assert index.gauges()["stored_bytes"] % PAGE == 0
    assert runs < 1.8 * sum(map(len, keys))
