"""Made-up request traces that the eviction policy was not tuned on.

Usage: python benchmarks/workloads.py NAME [SEED] > trace.jsonl

A workload gives its requests as (seconds, blocks), in any order. As in Mooncake's traces, a prompt's last block is
partial, so no later prompt has it.
"""

import json
import random
import sys
from itertools import accumulate, count, islice


class Maker(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self._ids = count()

    def blocks(self, median, spread=0.0):
        """New blocks, of a log-normal number."""
        return [*islice(self._ids, round(median * self.lognormvariate(0, spread)))]

    def arrivals(self, seconds, gap):
        now = 0.0
        while (now := now + self.expovariate(1 / gap)) < seconds:
            yield now


def agents(make, seconds=3600, gap=30, turns=50, pause=6, context=300):
    """Coding agents: long sessions that return within seconds, compact their context, and then end for good."""
    tools = [make.blocks(25, 0.3) for _ in range(3)]
    for now in make.arrivals(seconds, gap):
        head = make.choice(tools)
        prompt = head + make.blocks(8, 0.8)
        for _ in range(1 + int(make.expovariate(1 / turns))):
            yield now, prompt + make.blocks(1)
            # Now and then a person reads the result, or a build runs.
            now += make.lognormvariate(0, 0.8) * pause * (20 if make.random() < 0.05 else 1)
            prompt = prompt + make.blocks(2, 1.1) if len(prompt) < context else head + make.blocks(12, 0.4)


def rag(make, seconds=3600, gap=0.5, documents=2000, skew=0.9, each=2):
    """Questions about documents of Zipf's popularity. Only a prompt's first documents are a prefix of others."""
    system, library = make.blocks(2), [len(make.blocks(12, 0.7)) for _ in range(documents)]
    weights, known = [*accumulate(rank**-skew for rank in range(1, documents + 1))], {}
    for now in make.arrivals(seconds, gap):
        prompt, chosen = system, ()
        for document in make.choices(range(documents), cum_weights=weights, k=make.randint(1, each)):
            chosen += (document,)
            prompt = prompt + known.setdefault(chosen, make.blocks(library[document]))
        yield now, prompt + make.blocks(1)


def chat(make, seconds=3600, gap=1.5, stay=0.6, pause=45):
    """Conversations with no memory: after any turn, another is as likely. There is next to nothing to learn."""
    for now in make.arrivals(seconds, gap):
        prompt = make.blocks(10, 0.8)
        yield now, prompt + make.blocks(1)
        while make.random() < stay:
            now, prompt = now + make.expovariate(1 / pause), prompt + make.blocks(2, 0.8)
            yield now, prompt + make.blocks(1)


def scans(make, seconds=3600, every=500, documents=200, size=40):
    """Conversations, and bursts of documents that are read once."""
    yield from chat(make, seconds)
    for start in make.arrivals(seconds, every):
        for number in range(documents):
            yield start + number / 5, make.blocks(size, 0.5) + make.blocks(1)


def shifting(make, seconds=1800, phases=(rag, agents, scans)):
    """A load that changes character, so that what was learned turns wrong."""
    for number, phase in enumerate(phases):
        yield from ((number * seconds + now, prompt) for now, prompt in phase(make, seconds) if now < seconds)


def reversing(make, seconds=3600, gap=0.7, pause=60):
    """The worst change: long prompts return once and short ones never, and from midway it is the other way round."""
    for now in make.arrivals(seconds, gap):
        long = make.random() < 0.5
        prompt = make.blocks(32 if long else 10, 0.2)
        yield now, prompt + make.blocks(1)
        if long == (now < seconds / 2):
            yield now + make.expovariate(1 / pause), prompt + make.blocks(2)


WORKLOADS = {own.__name__: own for own in (agents, rag, chat, scans, shifting, reversing)}


def generate(name, seed=0, **parameters):
    return sorted(WORKLOADS[name](Maker(seed), **parameters))


if __name__ == "__main__":
    for seconds, blocks in generate(sys.argv[1], *map(int, sys.argv[2:])):
        print(json.dumps({"timestamp": round(1000 * seconds), "input_length": 512 * len(blocks), "hash_ids": blocks}))
