"""From SGLang's page hashes and token slots to kvlift's digests and block ids."""

from collections.abc import Iterable
from hashlib import sha256
from typing import Any

import torch

from kvlift.core.keys import DIGEST_BYTES
from kvlift.transfer.codec import Array


def digests_of(page_hashes: Iterable[str], salt: str) -> list[bytes]:
    """A chunk is named by the hash of its last page, which stands for all that comes before."""
    return [sha256((page_hash + salt).encode()).digest()[:DIGEST_BYTES] for page_hash in page_hashes]


def hashes_from_root(cache: Any, node_id: object) -> list[str]:
    """The hashes of the pages in SGLang's radix tree, from its root to the end of this node."""
    if not isinstance(node_id, int):
        # A streaming session keeps its KV outside the tree, and has a stand-in for a node.
        return []
    return [*cache.get_prefix_hash_values(node_id), *cache.tree_core.get_hash_values(node_id)]


def pages_of(slots: torch.Tensor, page_size: int) -> Array:
    """The ids of the pages that these slots fill. SGLang names a slot for each token."""
    pages: Array = slots.numpy()[::page_size] // page_size
    return pages
