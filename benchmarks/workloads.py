"""Made-up request traces that the eviction policy was not tuned on.

Usage: python benchmarks/workloads.py NAME [SEED] > trace.jsonl

A workload gives its requests as (seconds, blocks), in any order. As in Mooncake's traces, a prompt's last block is
partial, so no later prompt has it.
"""

import json
import random
import sys
from itertools import accumulate, count, islice


class TraceRandom(random.Random):
    """Draws the parts of a trace. Block ids count up, so each block is new."""

    def __init__(self, seed):
        super().__init__(seed)
        self._block_ids = count()

    def blocks(self, median, spread=0.0):
        """Return a log-normal number of new blocks."""
        num_blocks = round(median * self.lognormvariate(0, spread))
        return list(islice(self._block_ids, num_blocks))

    def arrivals(self, seconds, gap):
        """Yield the times of a Poisson process with this mean gap."""
        now = self.expovariate(1 / gap)
        while now < seconds:
            yield now
            now += self.expovariate(1 / gap)


def agents(rng, seconds=3600, gap=30, turns=50, pause=6, context=300):
    """Coding agents: long sessions that return within seconds, compact their context, and then end for good."""
    system_prompts = [rng.blocks(25, 0.3) for _ in range(3)]
    for now in rng.arrivals(seconds, gap):
        system_prompt = rng.choice(system_prompts)
        prompt = system_prompt + rng.blocks(8, 0.8)
        num_turns = 1 + int(rng.expovariate(1 / turns))
        for _ in range(num_turns):
            yield now, prompt + rng.blocks(1)
            delay = rng.lognormvariate(0, 0.8) * pause
            # Now and then a person reads the result, or a build runs.
            if rng.random() < 0.05:
                delay *= 20
            now += delay
            has_room = len(prompt) < context
            prompt = prompt + rng.blocks(2, 1.1) if has_room else system_prompt + rng.blocks(12, 0.4)


def rag(rng, seconds=3600, gap=0.5, documents=2000, skew=0.9, max_per_prompt=2):
    """Questions about documents of Zipf's popularity. Only a prompt's first documents are a prefix of others."""
    system_prompt = rng.blocks(2)
    document_lengths = [len(rng.blocks(12, 0.7)) for _ in range(documents)]
    cumulative_weights = list(accumulate(rank**-skew for rank in range(1, documents + 1)))
    # A document has other blocks after each different sequence of documents.
    blocks_by_sequence = {}
    for now in rng.arrivals(seconds, gap):
        prompt = system_prompt
        sequence = ()
        num_documents = rng.randint(1, max_per_prompt)
        for document in rng.choices(range(documents), cum_weights=cumulative_weights, k=num_documents):
            sequence += (document,)
            prompt = prompt + blocks_by_sequence.setdefault(sequence, rng.blocks(document_lengths[document]))
        yield now, prompt + rng.blocks(1)


def chat(rng, seconds=3600, gap=1.5, stay=0.6, pause=45):
    """Conversations with no memory: after any turn, another is as likely. There is next to nothing to learn."""
    for now in rng.arrivals(seconds, gap):
        prompt = rng.blocks(10, 0.8)
        yield now, prompt + rng.blocks(1)
        while rng.random() < stay:
            now += rng.expovariate(1 / pause)
            prompt = prompt + rng.blocks(2, 0.8)
            yield now, prompt + rng.blocks(1)


def scans(rng, seconds=3600, every=500, documents=200, size=40):
    """Conversations, and bursts of documents that are read once."""
    yield from chat(rng, seconds)
    for start in rng.arrivals(seconds, every):
        for index in range(documents):
            yield start + index / 5, rng.blocks(size, 0.5) + rng.blocks(1)


def shifting(rng, seconds=1800, phases=(rag, agents, scans)):
    """A load that changes character, so that what was learned turns wrong."""
    for index, phase in enumerate(phases):
        for now, prompt in phase(rng, seconds):
            if now < seconds:
                yield index * seconds + now, prompt


def reversing(rng, seconds=3600, gap=0.7, pause=60):
    """The worst change: long prompts return once and short ones never, and from midway it is the other way round."""
    for now in rng.arrivals(seconds, gap):
        is_long = rng.random() < 0.5
        prompt = rng.blocks(32 if is_long else 10, 0.2)
        yield now, prompt + rng.blocks(1)
        is_first_half = now < seconds / 2
        if is_long == is_first_half:
            yield now + rng.expovariate(1 / pause), prompt + rng.blocks(2)


WORKLOADS = {workload.__name__: workload for workload in (agents, rag, chat, scans, shifting, reversing)}


def generate(name, seed=0, **parameters):
    return sorted(WORKLOADS[name](TraceRandom(seed), **parameters))


if __name__ == "__main__":
    for seconds, blocks in generate(sys.argv[1], *map(int, sys.argv[2:])):
        print(json.dumps({"timestamp": round(1000 * seconds), "input_length": 512 * len(blocks), "hash_ids": blocks}))
