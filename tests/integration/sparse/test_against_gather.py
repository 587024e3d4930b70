"""Whatever an engine does, a resolved row is the row that a plain gather of all the KV gives."""

import random
from collections import Counter
from dataclasses import asdict

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvlift.sparse import PoolFull
from tests.integration.sparse.support import random_rows, small

LAYERS, REQUESTS = 3, 3


class Engine:
    """Runs each step on buffers of a fixed size, so that it can do so eagerly or from a graph."""

    def __init__(self, kv, queries, top_k, shared, graph):
        self.kv, self.shared, self.graph = kv, shared, None
        self.new = kv.rows.new_zeros(LAYERS, kv.max_append + REQUESTS * queries, kv.rows.shape[2])
        self.positions = kv.rows.new_zeros(LAYERS, REQUESTS, queries, top_k, dtype=torch.int32)
        self.found = torch.empty_like(self.positions)
        self.read = kv.rows.new_zeros(*self.positions.shape, kv.rows.shape[2])
        if graph:
            kv.begin({})
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self._forward()

    def step(self):
        self.graph.replay() if self.graph else self._forward()

    def _forward(self):
        for layer in range(LAYERS):
            self.kv.append(layer, self.new[layer])
            if layer not in self.shared:
                found = self.kv.resolve(layer, self.positions[layer])
            self.found[layer].copy_(found)
            self.read[layer].copy_(self.kv.rows[layer, found.clamp(min=0)])


class Trial:
    def __init__(self, engine, queries, rng):
        self.engine, self.kv, self.queries, self.rng = engine, engine.kv, queries, rng
        self.truth, self.room, self.seen = {}, {}, Counter()

    def open(self):
        tokens = self.rng.randint(1, 128)
        try:
            request = self.kv.open(tokens)
        except PoolFull:
            self.seen["refusals"] += 1
        else:
            self.truth[request], self.room[request] = random_rows(self.kv, 0), tokens

    def close(self):
        if self.truth:
            request = self.rng.choice([*self.truth])
            request.close()
            del self.truth[request]
            self.seen["closes"] += 1

    def step(self):
        rng, engine = self.rng, self.engine
        requests = rng.sample([*self.truth], rng.randint(len(self.truth) // 2, len(self.truth)))
        prefilling = rng.choice([None, *requests])
        batch = {
            request: min(
                rng.randint(0, self.kv.max_append if request is prefilling else self.queries),
                self.room[request] - request.length,
            )
            for request in requests
        }
        engine.new.copy_(random_rows(self.kv, engine.new.shape[1], rng.getrandbits(32)))
        for request, rows in zip(
            batch, engine.new[:, : sum(batch.values())].split([*batch.values()] or [0], 1), strict=False
        ):
            self.truth[request] = torch.cat([self.truth[request], rows], 1)
        lengths = [self.truth[request].shape[1] for request in batch] + [0] * (REQUESTS - len(batch))
        positions = torch.tensor([[self._top_k(length) for length in lengths] for _ in range(LAYERS)])
        for layer in engine.shared:
            positions[layer] = positions[layer - 1]
        engine.positions.copy_(positions.view_as(engine.positions))
        self.kv.begin(batch)
        engine.step()
        self._check(batch, lengths)
        for request, rows in batch.items():
            if rejected := rng.randint(0, min(rows, self.queries)):
                request.rollback(rejected)
                self.truth[request] = self.truth[request][:, :-rejected]
                self.seen["rollbacks"] += 1

    def _top_k(self, length):
        """Old favourites, the newest rows and those just rolled back, any others, and padding. With repeats."""
        kinds = (0, 5), (length - 3, length + 2), (0, length), (0, length), (-2, 0)
        return [self.rng.randint(*self.rng.choice(kinds)) for _ in range(self.engine.positions[0, 0].numel())]

    def _check(self, batch, lengths):
        engine = self.engine
        lengths = torch.tensor(lengths, device=engine.found.device)[:, None, None]
        valid = (engine.positions >= 0) & (engine.positions < lengths)
        assert torch.equal(engine.found == -1, ~valid)
        self.seen["positions"] += sum(int(valid[n].sum()) for n in range(LAYERS) if n not in engine.shared)
        for entry, request in enumerate(batch):
            assert request.length == self.truth[request].shape[1]
            for layer, rows in enumerate(self.truth[request]):
                asked = valid[layer, entry]
                assert torch.equal(engine.read[layer, entry][asked], rows[engine.positions[layer, entry][asked]])
            assert torch.equal(request.gather(LAYERS - 1), self.truth[request][-1])


def check(device, examples, rounds, graph=False):
    seen = Counter()

    @settings(max_examples=examples)
    @given(
        rng=st.integers(0, 2**32).map(random.Random),
        row_bytes=st.sampled_from([48, 20]),
        sizes=st.sampled_from([(3, 5, 17, 4), (1, 4, 4, 3), (2, 6, None, 1)]),
        shared=st.sampled_from([(1,), (), (1, 2)]),
    )
    def run(rng, row_bytes, sizes, shared):
        queries, top_k, hot_rows, page_tokens = sizes
        options = {"max_queries": queries, "top_k": top_k, "hot_rows": hot_rows, "page_tokens": page_tokens}
        pages = 200 // page_tokens, 16
        with small(device, *pages, layers=LAYERS, row_bytes=row_bytes, shared_layers=shared, **options) as kv:
            trial = Trial(Engine(kv, queries, top_k, shared, graph), queries, rng)
            for _ in range(rounds):
                for action in rng.sample([trial.open] * 3 + [trial.step] * 14, 17):
                    action()
                trial.close()
            stats = kv.stats()
            assert stats.resident_hits + stats.hot_hits + stats.misses == trial.seen["positions"]
            seen.update(trial.seen + Counter(asdict(stats)))
            for request in trial.truth:
                request.close()
            assert (kv.stats().requests, kv.stats().host_bytes, kv.stats().resident_bytes) == (0, 0, 0)

    run()
    for event in ("resident_hits", "hot_hits", "misses", "spilled_pages", "rollbacks", "closes", "refusals"):
        assert seen[event], event


def test_eagerly(device):
    check(device, examples=8, rounds=4)


def test_the_kernels_in_the_interpreter(interpreted):
    check("cpu", examples=1, rounds=2)


@pytest.mark.gpu
def test_under_graph_replay():
    check("cuda", examples=12, rounds=5, graph=True)
