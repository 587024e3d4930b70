"""Deciding, for all hosts of a pool, which space adopts a former one.

A claim is a small pinned object that is named after the former space and holds its taker. Mooncake keeps the first
value that is put under a name, so the first taker wins. The object is lost with its owner or the master, so every
host that has seen it puts it again.
"""

from collections.abc import Mapping
from contextlib import suppress

from kvlift.tiers.cluster.child import Child


def settle(
    client: Child, prefix: str, offers: Mapping[bytes, bytes], takers: Mapping[bytes, bytes]
) -> dict[bytes, bytes]:
    """Returns the taker of each former space of `offers`, as far as the pool tells. This waits for the pool.

    `takers` is the previous result.
    """
    settled = dict(takers)
    names = {former_space: prefix + former_space.hex() for former_space in offers}
    found = client.start("exist", [*names.values()]).result()
    if found.error:
        return settled
    for (former_space, name), exists in zip(names.items(), found.numbers, strict=True):
        if former_space in takers and exists:
            continue
        candidate = takers.get(former_space, offers[former_space])
        reply = client.start("claim", [name, candidate.hex()]).result()
        with suppress(ValueError):
            if taker := bytes.fromhex(reply.text):
                settled[former_space] = taker
    return settled
