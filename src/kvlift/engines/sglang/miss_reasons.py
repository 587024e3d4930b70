"""Why a hit was no longer, when the ranks have looked in different hosts' stores. This imports no SGLang."""

from collections.abc import Callable, Sequence

import torch

from kvlift.engines.sglang.linker_scheduler import LinkerLookup

_REASONS = ("store_down", "late", "incomplete", "absent", "tail")
"""If the ranks with the shortest hit have different reasons, the earliest of these counts."""


def miss_reasons_of_all_ranks(
    lookups: Sequence[LinkerLookup], reduce_min: Callable[[torch.Tensor], object]
) -> list[str]:
    """For each lookup, the reason of the rank with the shortest hit. `reduce_min` is an all-reduce in place."""
    rows = []
    for lookup in lookups:
        hit_chunks = max(lookup.hit_lengths, default=0)
        # The least of the first column is the shortest hit with its reason, and that of the second the longest hit.
        rows.append([hit_chunks * len(_REASONS) + _REASONS.index(lookup.miss_reason), -hit_chunks])
    table = torch.tensor(rows)
    reduce_min(table)

    reasons = []
    for hit_and_reason, negated_longest_hit in table.tolist():
        shortest_hit, reason_index = divmod(hit_and_reason, len(_REASONS))
        reason = _REASONS[reason_index]
        if reason == "absent" and -negated_longest_hit > shortest_hit:
            reason = "incomplete"
        reasons.append(reason)
    return reasons
