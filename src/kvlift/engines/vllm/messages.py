"""What the scheduler's and the workers' connectors tell each other, in the envelopes that vLLM requires."""

from dataclasses import dataclass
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


@dataclass
class HandshakeMetadata(KVConnectorHandshakeMetadata):
    """From each worker to the scheduler, once."""

    rank: RankInfo
    boot_id: str
    """Differs between hosts."""
    fingerprint: RankFingerprint
    named_by_files: bool
    other_connectors: list[str]
    """The names of the other children of a MultiConnector."""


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


@dataclass
class WorkerMetadata(KVConnectorWorkerMetadata):
    """From the workers to the scheduler, after a step."""

    ended_jobs: list[tuple[int, bool]]
    """A job's id and whether it succeeded, once for each rank."""

    def aggregate(self, other: Self) -> "WorkerMetadata":
        return WorkerMetadata(self.ended_jobs + other.ended_jobs)
