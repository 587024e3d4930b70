"""Deciding, for all hosts of a pool, which space adopts a former one.

A claim is a small pinned object that is named after the former space and holds its adopter. Mooncake keeps the first
value that is put under a name, so the first adopter wins. The object is lost with its owner or the master, so every
host that has seen it puts it again.
"""

from collections.abc import Mapping
from contextlib import suppress

from kvlift.tiers.cluster.process import MooncakeProcess


def decide_adopters(
    client: MooncakeProcess, name_prefix: str, offers: Mapping[bytes, bytes], known_adopters: Mapping[bytes, bytes]
) -> dict[bytes, bytes]:
    """Return the adopter of each former space of `offers`, as far as the pool tells. This waits for the pool.

    `known_adopters` is the previous result.
    """
    adopters = dict(known_adopters)
    names = [name_prefix + former_space.hex() for former_space in offers]
    existing = client.submit("exist", names).result()
    if existing.error:
        return adopters
    for former_space, name, exists in zip(offers, names, existing.numbers, strict=True):
        if former_space in known_adopters and exists:
            continue
        candidate = known_adopters.get(former_space, offers[former_space])
        reply = client.submit("claim", [name, candidate.hex()]).result()
        with suppress(ValueError):
            adopter = bytes.fromhex(reply.text)
            if adopter:
                adopters[former_space] = adopter
    return adopters
