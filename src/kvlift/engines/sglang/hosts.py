"""Where a rank stands among the hosts of an engine that was started with --nnodes.

Each host has a store of its own. SGLang itself makes the ranks agree on a hit, whichever hosts they are on.
"""

import json
import logging
from dataclasses import replace

import torch
from sglang.srt.runtime_context import get_parallel

from kvlift.engines.sglang.identity import SGLangModelName
from kvlift.engines.sglang.options import option

log = logging.getLogger("kvlift")


def spans_hosts() -> bool:
    return bool(option("nnodes") > 1)


def num_ranks_on_host() -> int:
    """Of one replica of the model."""
    return int(option("tp_size") * option("pp_size") // option("nnodes"))


def num_stages_on_host() -> int:
    """SGLang gives a host either whole pipeline stages, or a part of one."""
    return max(1, int(option("pp_size") // option("nnodes")))


def is_first_rank_on_host() -> bool:
    parallel = get_parallel()
    if spans_hosts():
        return not (_tp_rank_on_host() or parallel.pp_rank % num_stages_on_host())
    return not (parallel.tp_rank or parallel.pp_rank or parallel.dp_rank)


def attention_ranks_on_host() -> range:
    """Of the tensor-parallel ranks that divide a request's attention with this one, those on this host."""
    parallel = get_parallel()
    if not spans_hosts():
        return range(parallel.attn_tp_size)
    # With DP attention, a host may have several such groups, and a group may start or end on another host.
    start = parallel.attn_tp_rank - _tp_rank_on_host()
    stop = start + _num_tp_ranks_on_host()
    return range(max(start, 0), min(stop, parallel.attn_tp_size))


def name_on_all_hosts(own_name: SGLangModelName) -> SGLangModelName:
    """A name that covers what every host has loaded, since each rank's KV depends on all of it.

    Hosts that agree keep the name that one host would give the model. All ranks must call this at the same point.
    """
    if not spans_hosts():
        return own_name
    world_group = get_parallel().world_group
    names = [own_name] * world_group.world_size
    torch.distributed.all_gather_object(names, own_name, group=world_group.cpu_group)
    current_names = [name.current for name in names]
    if len(set(current_names)) == 1:
        # A former name covers the files' times, in which copies of a checkpoint may differ.
        has_one_former_name = len({name.former for name in names}) == 1
        return own_name if has_one_former_name else replace(own_name, former=None)

    different_parts = _different_parts(names)
    if is_first_rank_on_host():
        log.warning(
            "kvlift: the hosts differ in %s, so KV is shared only with engines whose hosts differ in the same way",
            ", ".join(different_parts),
        )
    return SGLangModelName(
        current=json.dumps(current_names),
        former=None,
        parts=own_name.parts | different_parts,
        leaves_weights_to_epoch=any(name.leaves_weights_to_epoch for name in names),
    )


def _different_parts(names: list[SGLangModelName]) -> dict[str, object]:
    """Each rank's value, for the parts in which these names differ."""
    different_parts: dict[str, object] = {}
    for label in sorted({label for name in names for label in name.parts}):
        values = [name.parts.get(label) for name in names]
        if any(value != values[0] for value in values):
            different_parts[label] = values
    return different_parts


def _num_tp_ranks_on_host() -> int:
    return num_ranks_on_host() // num_stages_on_host()


def _tp_rank_on_host() -> int:
    return int(get_parallel().tp_rank % _num_tp_ranks_on_host())
