"""Tensor-parallel ranks that have the same KV, which each host stores only once. This imports no SGLang.

With MLA, all ranks do. With more ranks than KV heads, each head is on several consecutive ranks.
"""

from collections.abc import Iterator, Sequence
from math import gcd
from typing import Any, NamedTuple


class ReplicaRole(NamedTuple):
    first_replica: int
    """The first rank on any host that has this KV. All replicas use its keys."""
    saves: bool
    """Whether this rank is the first on its own host that has it."""
    num_parts_on_host: int
    """How many different parts of the KV the host's ranks have."""


def replica_role(rank: int, num_replicas: int, ranks_on_host: range) -> ReplicaRole:
    """The role of a rank, if each `num_replicas` consecutive ranks have the same KV."""
    first_replica = rank - rank % num_replicas
    parts_on_host = {other_rank // num_replicas for other_rank in ranks_on_host}
    return ReplicaRole(first_replica, rank == max(first_replica, ranks_on_host.start), len(parts_on_host))


def count_head_replicas(models: Sequence[Any], num_ranks: int) -> int:
    """On how many consecutive ranks all attention layers of these models have the same KV heads. 1 if in doubt."""
    counts = []
    for model in models:
        # A model may hide its attention layers, as those of the Transformers backend do.
        counts += [*_replicas_by_layer(model, num_ranks)] or [1]
    return gcd(*counts)


def _replicas_by_layer(model: Any, num_ranks: int) -> Iterator[int]:
    for module in model.modules():
        attentions = _children_of_class(module, "RadixAttention")
        if not attentions:
            continue
        projections = _children_of_class(module, "QKVParallelLinear")
        if not projections or any(attention.tp_k_head_num != 1 for attention in attentions):
            yield 1
        for projection in projections:
            num_replicas = projection.num_kv_head_replicas
            spans_all_ranks = num_replicas * projection.total_num_kv_heads == num_ranks
            yield num_replicas if spans_all_ranks else 1


def _children_of_class(module: Any, class_name: str) -> list[Any]:
    """By their exact class, since a subclass may spread its heads over the ranks in another way."""
    return [child for child in module.children() if type(child).__name__ == class_name]
