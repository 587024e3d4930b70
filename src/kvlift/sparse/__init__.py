"""Decoding with sparse attention from host memory: the device holds only the rows that top-k keeps asking for.

A *row* is one token's KV in one layer. All of a request's rows have room in the *host pool*. The device has two caches
in front of that: *resident pages* of the newest rows, which are *mirrored* to the host once they are full, and for each
request a *hot buffer* of single rows that were fetched back.

`kv.py` and `request.py` are the API. `core.py` ties the bookkeeping in `pages.py` to a swapper, which moves the rows.
"""

from kvlift.sparse.errors import PoolFull
from kvlift.sparse.kv import SparseKV
from kvlift.sparse.request import Request
from kvlift.sparse.stats import SparseStats

__all__ = ["PoolFull", "Request", "SparseKV", "SparseStats"]
