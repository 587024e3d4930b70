"""Chooses each reuse class's TTL from the ages at which its runs are reused.

The work is done by generators that yield between short steps, so that no request waits for all of it.
"""

from collections import defaultdict
from collections.abc import Generator, Mapping, Sequence
from itertools import accumulate, pairwise
from math import exp, expm1
from operator import attrgetter, mul

from kvlift.eviction.reuse_classes import ReuseClass
from kvlift.eviction.reuse_tracker import BUCKET_STARTS, ReuseStats

PRIOR_REUSES = 4.0
"""It takes this many reuses for a group of classes' own record to weigh as much as that of the wider group."""
SMOOTHING_BUCKETS = 2
"""The reuses in this many age buckets on either side count for a bucket too."""

_BUCKET_WIDTHS = [end - start for start, end in pairwise(BUCKET_STARTS)]
# The ways to group similar classes, from the widest groups to single classes.
_GROUPINGS = (
    attrgetter("role"),
    attrgetter("role", "frequency_bucket"),
    attrgetter("role", "distance_bucket"),
    attrgetter("role", "frequency_bucket", "distance_bucket"),
)

StatsByClass = Mapping[ReuseClass, ReuseStats]

_Extension = tuple[float, float, int]
"""A further stretch of TTL for one chunk: its expected hits, its cost, and the age bucket before which it ends.

The cost is the time for which the chunk is expected to take up room. A fit makes thousands, so this is a plain tuple.
"""


def fit_ttls(stats: StatsByClass, num_requests: float, capacity: int) -> Generator[None, None, dict[ReuseClass, int]]:
    """Return the TTLs that get the most hits from `capacity` keys, or none if there is room for everything.

    A longer TTL costs room and buys hits. Room goes to the extensions with the highest hit density, which is hits for
    their cost, until the next doesn't fit. Erring on that side is cheaper: if too little is kept, all TTLs stretch,
    and if too much is, even the best chunks are evicted early.
    """
    hazard_rates = yield from _estimate_hazard_rates(stats)
    candidates = []
    for reuse_class, rates in hazard_rates.items():
        keys_per_request = stats[reuse_class].num_keys / num_requests
        for hits, cost, end_bucket in _extensions(rates):
            hit_density = hits / cost
            room_needed = keys_per_request * cost
            candidates.append((-hit_density, end_bucket, room_needed, reuse_class))
        yield

    ttls = dict.fromkeys(stats, 1)
    room_left = float(capacity)
    for _, end_bucket, room_needed, reuse_class in sorted(candidates):
        if room_needed > room_left:
            return ttls
        ttls[reuse_class] = BUCKET_STARTS[end_bucket]
        room_left -= room_needed
    return {}


def _estimate_hazard_rates(stats: StatsByClass) -> Generator[None, None, dict[ReuseClass, list[float]]]:
    """Return, by class and age bucket, the rate at which runs that still wait are reused.

    Every class starts with the rate of all classes together. Each group of similar classes then corrects it, as far
    as that group's observations go. So classes differ only where the data show it, and a rare one follows its like.
    """
    all_reuses = _sum_by_bucket([class_stats.reuses for class_stats in stats.values()])
    all_exposure = _sum_by_bucket([class_stats.exposure for class_stats in stats.values()])
    # A rate is never quite zero, so that room which nothing needs is spread over all classes alike.
    pooled_rates = [
        (reuses + 1e-3) / (exposure + width)
        for reuses, exposure, width in zip(all_reuses, all_exposure, _BUCKET_WIDTHS, strict=False)
    ]
    rates = dict.fromkeys(stats, pooled_rates)
    for group_of in _GROUPINGS:
        groups = defaultdict(list)
        for reuse_class in stats:
            groups[group_of(reuse_class)].append(reuse_class)
        for members in groups.values():
            yield
            observed = _sum_by_bucket([stats[member].reuses for member in members])
            expected = _sum_by_bucket([list(map(mul, rates[member], stats[member].exposure)) for member in members])
            corrections = _corrections(observed, expected)
            for member in members:
                rates[member] = list(map(mul, rates[member], corrections))
    return rates


def _corrections(observed_reuses: Sequence[float], expected_reuses: Sequence[float]) -> list[float]:
    """Return a factor for each bucket's rate. With few reuses in a bucket, it is near that of all buckets together."""
    overall = (sum(observed_reuses) + PRIOR_REUSES) / (sum(expected_reuses) + PRIOR_REUSES)
    return [
        overall * (observed + PRIOR_REUSES) / (overall * expected + PRIOR_REUSES)
        for observed, expected in zip(_smoothed(observed_reuses), _smoothed(expected_reuses), strict=True)
    ]


def _extensions(hazard_rates: Sequence[float]) -> list[_Extension]:
    """Cut a chunk's possible life into stretches, each with a lower hit density than the one before it.

    A quiet stretch before a busy one is only worth anything together with it, so those two are merged.
    """
    extensions: list[_Extension] = []
    survival = 1.0  # The probability that the chunk has not been reused yet.
    for end_bucket, (rate, width) in enumerate(zip(hazard_rates, _BUCKET_WIDTHS, strict=False), 1):
        hits = -survival * expm1(-rate * width)
        cost = hits / rate
        survival = max(1e-9, survival * exp(-rate * width))
        while extensions:
            earlier_hits, earlier_cost, _ = extensions[-1]
            if earlier_hits * cost > hits * earlier_cost:
                break
            extensions.pop()
            hits += earlier_hits
            cost += earlier_cost
        extensions.append((hits, cost, end_bucket))
    return extensions


def _sum_by_bucket(histograms: Sequence[Sequence[float]]) -> list[float]:
    return list(map(sum, zip(*histograms, strict=True)))


def _smoothed(histogram: Sequence[float]) -> list[float]:
    """Return the sum of each bucket and its neighbours."""
    padding = [0.0] * SMOOTHING_BUCKETS
    running_sums = [0.0, *accumulate([*padding, *histogram, *padding])]
    window = 2 * SMOOTHING_BUCKETS + 1
    return [high - low for low, high in zip(running_sums, running_sums[window:], strict=False)]
