"""Where a rank stands among the hosts of an engine that was started with --nnodes.

Each host has a store of its own. SGLang itself makes the ranks agree on a hit, whichever hosts they are on.
"""

from sglang.srt.runtime_context import get_parallel

from kvlift.engines.sglang.options import option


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


def _num_tp_ranks_on_host() -> int:
    return num_ranks_on_host() // num_stages_on_host()


def _tp_rank_on_host() -> int:
    return int(get_parallel().tp_rank % _num_tp_ranks_on_host())
