"""What vLLM's CPU backend lacks to split experts among data-parallel ranks: two collectives, and a map of experts."""

import torch


def install(monkeypatch):
    """For the engines that are forked from this process."""
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
    from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts

    apply = CPUUnquantizedExperts.apply

    def apply_own_experts(experts, *, topk_ids, topk_weights, expert_map, **arguments):
        own_ids = expert_map[topk_ids.long()].to(topk_ids.dtype)
        weights = topk_weights * (own_ids >= 0)
        return apply(experts, topk_ids=own_ids.clamp(min=0), topk_weights=weights, expert_map=None, **arguments)

    monkeypatch.setattr(CPUUnquantizedExperts, "apply", apply_own_experts)
    monkeypatch.setattr(CpuCommunicator, "all_gatherv", _all_gatherv)
    monkeypatch.setattr(CpuCommunicator, "reduce_scatterv", _reduce_scatterv)


def _all_gatherv(communicator, tensors, dim, sizes):
    by_rank = [None] * communicator.world_size
    torch.distributed.all_gather_object(by_rank, tensors, group=communicator.cpu_group)
    return [torch.cat(parts, dim) for parts in zip(*by_rank, strict=True)]


def _reduce_scatterv(communicator, tensor, dim, sizes):
    return communicator.all_reduce(tensor).split(sizes, dim)[communicator.rank_in_group]
