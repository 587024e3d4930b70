"""From when each kind of chunk comes back, to how long each is worth keeping.

The work is done by generators that yield between short steps, so that no request waits for all of it.
"""

from collections import defaultdict
from collections.abc import Generator, Mapping, Sequence
from itertools import accumulate, pairwise
from math import exp, expm1
from operator import itemgetter, mul

from kvlift.eviction.kinds import Kind
from kvlift.eviction.returns import AGES, Evidence

DOUBT = 4.0
"""The returns that it takes for a group's own record to weigh as much as that of the wider group."""
BLUR = 2
"""The bands on either side whose returns count for a band too."""

_WIDTHS = [end - start for start, end in pairwise(AGES)]
_GROUPINGS = (itemgetter(0), itemgetter(0, 1), itemgetter(0, 2), itemgetter(0, 1, 2))


def fit(evidence: Mapping[Kind, Evidence], requests: float, capacity: int) -> Generator[None, None, dict[Kind, int]]:
    """The lifetimes that get the most hits from the room, or none if there is room for all.

    Keeping a kind for longer costs room and buys hits. Room goes to the best offers until the next doesn't fit.
    Erring on that side is cheaper: too little kept stretches all lifetimes, and too much cuts short the best too.
    """
    hazards = yield from _hazards(evidence)
    offers = []
    for kind, hazard in hazards.items():
        rate = evidence[kind].chunks / requests
        offers += [(-hits / cost, end, rate * cost, kind) for hits, cost, end in _offers(hazard)]
        yield
    lifetimes, room = dict.fromkeys(evidence, 1), float(capacity)
    for _, end, cost, kind in sorted(offers):
        if cost > room:
            return lifetimes
        lifetimes[kind], room = AGES[end], room - cost
    return {}


def _hazards(evidence: Mapping[Kind, Evidence]) -> Generator[None, None, dict[Kind, list[float]]]:
    """By kind and band, the rate at which waiting runs come back.

    All start with the rate of all together. Each group of kinds that share a trait then corrects it, as far as its
    evidence goes. So kinds differ only where that is plain to see, and a rare one follows those like it.
    """
    returns = _total([own.returns for own in evidence.values()])
    exposure = _total([own.exposure for own in evidence.values()])
    # Never quite zero, so that room which nothing needs is spread over all kinds alike.
    pooled = [(back + 1e-3) / (waited + width) for back, waited, width in zip(returns, exposure, _WIDTHS, strict=False)]
    hazards = dict.fromkeys(evidence, pooled)
    for trait in _GROUPINGS:
        groups = defaultdict(list)
        for kind in evidence:
            groups[trait(kind)].append(kind)
        for kinds in groups.values():
            yield
            seen = _total([evidence[kind].returns for kind in kinds])
            expected = _total([[*map(mul, hazards[kind], evidence[kind].exposure)] for kind in kinds])
            overall = (sum(seen) + DOUBT) / (sum(expected) + DOUBT)
            factors = [
                overall * (own + DOUBT) / (overall * due + DOUBT)
                for own, due in zip(_blurred(seen), _blurred(expected), strict=True)
            ]
            for kind in kinds:
                hazards[kind] = [*map(mul, hazards[kind], factors)]
    return hazards


def _offers(hazard: Sequence[float]) -> list[tuple[float, float, int]]:
    """For one chunk: the hits and the cost of each further stretch of life, and the band before which that ends.

    Each is worth less than the last. A quiet time before a busy one is only worth anything together with it.
    """
    offers: list[tuple[float, float, int]] = []
    waiting = 1.0
    for end, (rate, width) in enumerate(zip(hazard, _WIDTHS, strict=False), 1):
        hits = -waiting * expm1(-rate * width)
        cost, waiting = hits / rate, max(1e-9, waiting * exp(-rate * width))
        while offers and offers[-1][0] * cost <= hits * offers[-1][1]:
            earlier = offers.pop()
            hits, cost = hits + earlier[0], cost + earlier[1]
        offers.append((hits, cost, end))
    return offers


def _total(rows: Sequence[Sequence[float]]) -> list[float]:
    return [*map(sum, zip(*rows, strict=True))]


def _blurred(row: Sequence[float]) -> list[float]:
    sums = [0.0, *accumulate([*[0.0] * BLUR, *row, *[0.0] * BLUR])]
    return [high - low for low, high in zip(sums, sums[2 * BLUR + 1 :], strict=False)]
