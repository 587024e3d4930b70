"""Finding the KV heads that SGLang puts on several tensor-parallel ranks. This imports no SGLang."""

from collections.abc import Iterator, Sequence
from math import gcd
from typing import Any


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
