"""From SGLang's page hashes and token slots to kvlift's digests and block ids."""

from collections.abc import Iterable
from hashlib import sha256

import torch

from kvlift.core.keys import DIGEST_BYTES
from kvlift.transfer.codec import Array


def digests_of(page_hashes: Iterable[str], salt: str) -> list[bytes]:
    """A chunk is named by the hash of its last page, which stands for all that comes before."""
    return [sha256((page_hash + salt).encode()).digest()[:DIGEST_BYTES] for page_hash in page_hashes]


def pages_of(slots: torch.Tensor, page_size: int) -> Array:
    """The ids of the pages that these slots fill. SGLang names a slot for each token."""
    pages: Array = slots.numpy()[::page_size] // page_size
    return pages
