"""The arithmetic that cuts a transfer into steps, at sizes that the interpreter could never move."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from kvlift.store.protocol import PAGE
from kvlift.transfer.chunk import ALIGN, MAX_SEGMENT
from kvlift.transfer.cuda.route import KERNEL_PIECE, SLOT, Route
from kvlift.transfer.places import Places
from tests.test_movers import shredded


def cells(start, length):
    return np.arange(start // ALIGN, (start + length) // ALIGN)


@given(st.data(), st.integers(1, 6), st.integers(1, 5), st.sampled_from([Places.end_to_end, shredded]), st.booleans())
def test_each_wanted_segment_reaches_the_place_that_the_kernel_is_told_once(data, chunks, layers, place, split):
    most = data.draw(st.sampled_from([8, 40_000, MAX_SEGMENT // ALIGN]))
    lengths = ALIGN * np.array([[data.draw(st.integers(1, most)) for _ in range(layers)] for _ in range(chunks)])
    offsets = np.hstack([np.full((chunks, 1), 11 * ALIGN), lengths]).cumsum(1)
    first = data.draw(st.integers(0, layers - 1))
    wanted = data.draw(st.sampled_from([None, range(first, data.draw(st.integers(first + 1, layers)))]))
    places = place(offsets[:, -1])
    route = Route(places, offsets, wanted)
    if split:
        route.split_for_kernel()
        assert route.pieces[:, 2].max() <= KERNEL_PIECE

    owned = [np.concatenate([*map(cells, *runs)]) for runs in zip(places.start, places.length, strict=True)]
    seen = []
    for step in route.steps():
        source, target, length = route.pieces[step.pieces.start : step.pieces.stop].T
        assert np.array_equal(target, length.cumsum() - length)
        assert length.sum() <= SLOT
        slot = np.concatenate([*map(cells, source, length)])
        for chunk in step.chunks:
            for layer in step.layers:
                stored = owned[chunk][cells(offsets[chunk, layer], lengths[chunk, layer])]
                assert np.array_equal(slot[cells(*route.segments[chunk, layer])], stored)
                seen.append((chunk, layer))
    assert sorted(seen) == [(chunk, layer) for chunk in range(chunks) for layer in wanted or range(layers)]
    assert route.pieces[:, 2].sum() <= places.room.sum()


def test_neighbours_in_the_arena_cross_the_link_as_one_piece():
    offsets = np.tile([ALIGN, 100 * PAGE + ALIGN], (10, 1))
    assert len(Route(Places.end_to_end(offsets[:, -1]), offsets, None).pieces) == 1
