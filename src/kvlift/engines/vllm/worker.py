"""The connector's half in a worker: it starts the rank's `OffloadWorker`, and hands it each step's jobs."""

import time
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

from vllm.distributed import get_tensor_model_parallel_rank
from vllm.forward_context import get_forward_context, is_forward_context_available

from kvlift.config import Settings
from kvlift.core.groups import KVGroupSpec
from kvlift.core.jobs import StepJobs
from kvlift.engines.naming.model_name import name_with_expert_split, name_with_sizes
from kvlift.engines.vllm.adapters import list_adapter
from kvlift.engines.vllm.engine_config import (
    engine_name,
    expert_split,
    rank_within_host,
    ranks_on_host,
    run_name,
    shares_experts,
)
from kvlift.engines.vllm.groups import layer_specs_of
from kvlift.engines.vllm.hosts import name_for_all_ranks
from kvlift.engines.vllm.identity import engine_identity, name_model
from kvlift.engines.vllm.job_runner import FinishedLoads, JobRunner
from kvlift.engines.vllm.layer_order import can_overlap_loads, order_layers
from kvlift.engines.vllm.loaded_model import VllmLoadedModel
from kvlift.engines.vllm.messages import HandshakeMetadata, StepMetadata, WorkerMetadata
from kvlift.engines.vllm.other_sizes import shards_of_other_sizes
from kvlift.engines.vllm.overlap import LoadOverlap, StepReads
from kvlift.engines.vllm.plugin import missing_hook
from kvlift.engines.vllm.shards import TensorParallelRanks, shards_of
from kvlift.scheduler.hosts import HostRelay, with_host_times
from kvlift.worker import OffloadWorker

_NO_JOBS = StepMetadata(StepJobs([], None), [], StepReads())


class ConnectorWorker:
    def __init__(
        self, vllm_config: Any, kv_cache_config: Any, groups: Mapping[int, KVGroupSpec], settings: Settings
    ) -> None:
        """`groups` are those that kvlift restores, by vLLM's group id."""
        self.kv_caches: Mapping[str, Any] = {}
        self.runner: JobRunner | None = None
        """None until the handshake. vLLM's warm-up steps come before that."""
        self.overlap: LoadOverlap | None = None
        """None if the GPU computes a request only once its whole load has ended."""
        self._vllm_config = vllm_config
        self._kv_cache_config = kv_cache_config
        self._groups = groups
        self._settings = settings
        self._handshake: HandshakeMetadata | None = None
        self._host: int = vllm_config.parallel_config.node_rank_within_dp
        self._relay: HostRelay | None = None
        """Only in the first rank of each host besides the scheduler's."""
        self._step = _NO_JOBS
        self._fence: object = None
        self._ended_jobs: dict[int, bool] = {}

    def handshake(self) -> HandshakeMetadata:
        """This also starts the worker. Any earlier, its buffers would be in the pool that sleep mode throws away."""
        # vLLM asks again on waking.
        if self._handshake is None:
            self._handshake = self._start()
        return self._handshake

    def begin_step(self, step: StepMetadata) -> None:
        self._step = step
        if self._relay and self._host in step.to_hosts:
            self._relay.forward(step.to_hosts[self._host])
        # Jobs are enqueued after the forward pass, so as not to delay it. This earlier fence lets them run beside it.
        if self.runner and (step.jobs.loads or step.jobs.save):
            self._fence = self.runner.worker.fence()
        if self.overlap:
            self.overlap.begin_forward(_current_graph_mode())

    def start_jobs(self) -> None:
        step = self._step
        self._step = _NO_JOBS
        if not self.runner:
            return
        for load in step.jobs.loads:
            # Ranks that share experts step together, so none is ever idle.
            if shares_experts(self._vllm_config):
                load = load._replace(overlap_seconds=0.0)
            self.runner.start_load(load, self._fence)
        save = step.jobs.save
        if not save:
            return
        if self._host in step.to_hosts:
            save = with_host_times(save, step.to_hosts[self._host])
        # The adapters were loaded for earlier steps, so files that are still the same are those that were read.
        if all(list_adapter(path) == listing for path, listing in step.adapter_files):
            self.runner.start_save(save, self._fence)
        else:
            self._ended_jobs[save.job_id] = False

    def take_finished_loads(self) -> FinishedLoads:
        if not self.runner:
            return FinishedLoads(set(), set())
        finished_loads = self.runner.take_finished_loads()
        # vLLM reads our metrics after this call, and stops stepping after the last job's report. A job that was
        # found to have ended any later would not be in those metrics.
        self._ended_jobs |= self.runner.take_ended_jobs()
        return finished_loads

    def take_metadata(self) -> WorkerMetadata | None:
        host_replies = self._relay.take_replies() if self._relay else []
        if not (self._ended_jobs or host_replies):
            return None
        metadata = WorkerMetadata([*self._ended_jobs.items()], host_replies)
        self._ended_jobs = {}
        return metadata

    def close(self) -> None:
        if self._relay:
            self._relay.close()
            self._relay = None
        runner = self.runner
        self.runner = None
        if runner:
            runner.close()

    def _start(self) -> HandshakeMetadata:
        config = self._vllm_config
        loaded = VllmLoadedModel.current
        if not loaded:
            raise missing_hook("call of WorkerWrapperBase.init_device")
        loaded.finish_loading()
        fingerprint = loaded.fingerprint()
        vllm_groups = self._kv_cache_config.kv_cache_groups
        specs_by_group = [layer_specs_of(vllm_groups[vllm_group_id]) for vllm_group_id in self._groups]
        tp_size = config.parallel_config.tensor_parallel_size
        fingerprint_covers_all = fingerprint.covers_all_weights and not shares_experts(config)
        model = name_for_all_ranks(config, name_model(config, loaded, fingerprint_covers_all))
        if loaded.keeps_sizes_apart():
            model = name_with_expert_split(model, expert_split(config))
            if _has_layers_that_ranks_hold_whole(specs_by_group):
                model = name_with_sizes(model, tensor_parallel_size=tp_size)
        by_files = not model.leaves_weights_to_epoch
        tp_rank = get_tensor_model_parallel_rank()
        ranks = TensorParallelRanks(tp_rank, first_on_host=max(0, tp_rank - rank_within_host(config)))
        head_replicas = loaded.kv_head_replicas() if by_files else {}
        shards = shards_of(config, self._kv_cache_config, self._groups, self.kv_caches, model, ranks, head_replicas)
        heads = loaded.heads_at_any_size() if by_files else {}
        other_sizes = shards_of_other_sizes(shards, heads, model.current, tp_rank, tp_size)
        shards, layer_order = order_layers(config, loaded, self.kv_caches, specs_by_group, shards)
        worker = OffloadWorker.for_rank(
            shards,
            self._settings,
            engine=engine_name(config),
            model=config.model_config.model,
            identity=engine_identity(config, model),
            num_ranks=ranks_on_host(config),
            other_sizes=other_sizes,
        )
        if self._settings.overlap_loads and worker.loads_beside_model and can_overlap_loads(loaded, layer_order):
            self.overlap = LoadOverlap(layer_order)
        self.runner = JobRunner(worker, self.overlap)
        if self._host and not rank_within_host(config):
            self._relay = HostRelay(self._host, worker.store_path, run_name(config))
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text()
        return HandshakeMetadata(
            self.runner.rank_info(),
            self._host,
            boot_id,
            time.monotonic(),
            fingerprint,
            by_files,
            loaded.other_connectors,
        )


def _has_layers_that_ranks_hold_whole(specs_by_group: Sequence[Mapping[str, Any]]) -> bool:
    """Their shards, as with MLA, have the same keys at every size unless the model's name has the size."""
    return any(getattr(spec, "max_tp_shards", None) for specs in specs_by_group for spec in specs.values())


def _current_graph_mode() -> Hashable | None:
    """The CUDA graph mode of the forward pass that is about to run. None for a full graph, and for an empty step."""
    if not is_forward_context_available():
        return None
    graph_mode: Hashable = get_forward_context().cudagraph_runtime_mode
    return graph_mode
