"""What the scheduler's and the workers' connectors tell each other, in the envelopes that vLLM requires."""

from dataclasses import dataclass, field
from typing import Any, Self

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from kvlift.core.jobs import StepJobs
from kvlift.engines.naming.listing import FileListing
from kvlift.engines.vllm.job_runner import RankInfo
from kvlift.engines.vllm.loaded_model import RankFingerprint
from kvlift.engines.vllm.overlap import StepReads
from kvlift.scheduler.hosts import HostMessage, HostReply


@dataclass
class HandshakeMetadata(KVConnectorHandshakeMetadata):
    """From each worker to the scheduler, once."""

    rank: RankInfo
    host: int
    """Its place among the hosts that this scheduler's ranks are on. The scheduler is on host 0."""
    boot_id: str
    """Differs between machines."""
    monotonic_time: float
    fingerprint: RankFingerprint
    named_by_files: bool
    other_connectors: list[str]
    """The names of the other children of a MultiConnector."""
    recomputes_failed_loads: bool = False
    """Only a worker can tell, because a MultiConnector hides the engine's config from the scheduler's half."""


@dataclass
class MultiHandshakeMetadata(KVConnectorHandshakeMetadata):
    """The handshakes of all children of one worker's MultiConnector. vLLM has a class for this from 0.35 on."""

    by_child: list[Any]


@dataclass
class StepMetadata(KVConnectorMetadata):
    """From the scheduler to each worker, at every step."""

    jobs: StepJobs
    adapter_files: list[tuple[str, FileListing]]
    """The path of each LoRA adapter whose KV the save may have, and the files that it must still lead to."""
    reads: StepReads
    to_hosts: dict[int, HostMessage] = field(default_factory=dict)


@dataclass
class WorkerMetadata(KVConnectorWorkerMetadata):
    """From the workers to the scheduler, after a step."""

    ended_jobs: list[tuple[int, bool]]
    """A job's id and whether it succeeded, once for each rank."""
    host_replies: list[HostReply]

    def aggregate(self, other: Self) -> "WorkerMetadata":
        return WorkerMetadata(self.ended_jobs + other.ended_jobs, self.host_replies + other.host_replies)
