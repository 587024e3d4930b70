"""How an engine's ranks are spread over hosts, and what the ranks of several hosts must agree on."""

import json
from collections.abc import Sequence
from dataclasses import replace
from hashlib import sha256
from typing import Any

import torch.distributed
from vllm.distributed import get_world_group

from kvlift.core.namespaces import digest
from kvlift.engines.vllm.identity import VllmModelName
from kvlift.engines.vllm.messages import HandshakeMetadata
from kvlift.errors import ConfigError
from kvlift.scheduler.hosts import HostInfo


def workers_by_host(workers: Sequence[HandshakeMetadata]) -> list[list[HandshakeMetadata]]:
    """`workers` are in the order of their ranks."""
    by_host: dict[int, list[HandshakeMetadata]] = {}
    for worker in workers:
        by_host.setdefault(worker.host, []).append(worker)
    for host_workers in by_host.values():
        # Only Ray puts ranks on other machines without saying so in the config.
        if len({(worker.boot_id, worker.rank.store_path) for worker in host_workers}) > 1:
            raise ConfigError("kvlift can't serve workers that Ray spreads over hosts: use --nnodes instead")
    return [*by_host.values()]


def host_info(host_workers: Sequence[HandshakeMetadata]) -> HostInfo:
    spaces = {shard.space for worker in host_workers for shard in worker.rank.shards}
    for worker in host_workers:
        spaces.update(shard.space for shards in worker.rank.other_sizes.values() for shard in shards)
    latest_time = max(worker.monotonic_time for worker in host_workers)
    return HostInfo(host_workers[0].rank.store_path, spaces, latest_time)


def name_on_all_hosts(vllm_config: Any, model: VllmModelName) -> VllmModelName:
    """Each host reads its own files and flags, but a rank's KV depends on those of all. All ranks must call this.

    The name stays as it is if they agree.
    """
    parallel = vllm_config.parallel_config
    # vLLM leaves this size above 1 only for ranks that share experts.
    shares_experts_with_other_hosts = parallel.data_parallel_size > max(1, parallel.data_parallel_size_local)
    # Ranks that join by elastic scaling would wait for the others in vain.
    if parallel.enable_elastic_ep or not (parallel.nnodes > 1 or shares_experts_with_other_hosts):
        return model
    world = get_world_group()
    digests = [""] * world.world_size
    torch.distributed.all_gather_object(digests, sha256(model.current.encode()).hexdigest(), group=world.cpu_group)
    if len(set(digests)) == 1:
        return model
    identity = model.identity._replace(model={**model.identity.model, "differing_hosts": digest(digests)})
    return replace(model, current=json.dumps(digests), former=None, identity=identity)
