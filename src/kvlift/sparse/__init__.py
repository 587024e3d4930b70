"""Decoding with sparse attention from host memory: the device holds only the rows that top-k keeps asking for."""

from kvlift.sparse.errors import PoolFull
from kvlift.sparse.kv import SparseKV
from kvlift.sparse.request import Request
from kvlift.sparse.stats import SparseStats

__all__ = ["PoolFull", "Request", "SparseKV", "SparseStats"]
