"""What the scheduler remembers of a request."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from kvlift.client.nonblocking import PendingLookup
from kvlift.core.groups import GroupShard
from kvlift.core.hints import RequestHints
from kvlift.core.match import MatchResult
from kvlift.core.prefix import PrefixKeys
from kvlift.scheduler.interfaces import EngineRequest


class StateBlock(NamedTuple):
    """A block that holds a group's recurrent state after `num_tokens` tokens, once this step has run."""

    group_id: int
    block_id: int
    num_tokens: int


class RequestPhase(Enum):
    WAITING = auto()
    LOADING = auto()
    RUNNING = auto()


@dataclass(eq=False)
class OtherSizeLookup:
    """One question to the store about the chunks that engines of another tensor-parallel size have saved."""

    pending: PendingLookup
    prefix: PrefixKeys
    start_chunk: int
    tier_flags: bytes | None = None
    """The answer, from `start_chunk` on. None until it has come."""


class OtherSizeHit(NamedTuple):
    """The end of a hit, which comes from the chunks of another tensor-parallel size."""

    tp_size: int
    prefix: PrefixKeys
    start_chunk: int


@dataclass(eq=False)
class RequestLookup:
    """One question to the store about a request's first `num_chunks` chunks."""

    pending: PendingLookup
    num_chunks: int
    time: float
    """From when its answer ages. Infinite while the engine, told to ask again, has yet to come back for the answer."""
    tier_flags: bytes | None = None
    """The answer. None until it has come, and empty if the store is down."""
    optimistic_answer: bytes | None = None
    """Until all hosts have answered: the first host's answer, if `tier_flags` takes it for everyone's."""
    failed_answer: bytes | None = None
    """The first host's answer, if the optimistic load that relied on it has failed."""
    is_promised: bool = False
    """Whether the store has been asked to keep the hit."""
    probe_flags: bytes = b""
    """For each other tensor-parallel size: whether the answer says that it may have more of the prefix."""
    other_sizes: dict[int, OtherSizeLookup] = field(default_factory=dict)
    """The questions that have followed for those sizes."""


class RequestState:
    def __init__(
        self, request_id: str, engine_request: EngineRequest, shards: Sequence[GroupShard], epoch: str
    ) -> None:
        self.request_id = request_id
        self.context = engine_request.context
        self.engine_request = engine_request
        self.hints: RequestHints | None = None
        self.phase = RequestPhase.WAITING
        self.num_jobs = 0
        self.num_local_tokens = 0
        """What the engine's own cache had at the last lookup."""
        self.loaded_by_tier: dict[str, int] = {}
        self.num_failed_loads = 0
        self.awaits_all_hosts = False
        """A load of it has failed, so no later one is optimistic."""
        self.miss_reason = "absent"
        self.is_counted = False
        """Whether its prompt is in the metrics. A later load then resumes it after a preemption."""
        self.is_outdated = False
        """Its KV is from before a reset, and must not be saved under today's keys."""
        self.awaited_keys = -1
        """Of a prompt that another host is saving: the most keys that a lookup has found so far."""
        self.awaited_since = 0.0
        self._shards = shards
        self.start_epoch(epoch)

    def start_epoch(self, epoch: str) -> None:
        """Change the request's keys, and forget all that was known under the old ones."""
        self.prefix = PrefixKeys(self._shards, self.engine_request.digests(epoch))
        self.lookup: RequestLookup | None = None
        self.match: MatchResult | None = None
        """The hit that the engine was last offered."""
        self.promised_chunks = 0
        """The longest hit that the store has been asked to keep, and that no load of this request has taken yet."""
        self.other_size_hit: OtherSizeHit | None = None
        """The part of `match` that this engine's size lacks, if there is one."""
        self.other_size_keys: list[bytes] = []
        """The other size's whole prefix, once a load of its chunks has been scheduled."""
        self.must_recheck_saves = False
        """Whether chunks before `saved_chunks` may have to be saved again."""
        self.saved_chunks = 0
        """The longest hit that saves have been scheduled for."""
        self.touched_chunks = 0
        """What `saved_chunks` was when the store was last told of the prefix's use."""
        self.dropped_chunks: set[int] = set()
        """Those that count as saved only because the store takes the engine's own cache to have them."""
        self.asked_again_for = -1
        """The last of those that the engine's cache has turned out to lack."""
        self._is_saved: dict[int, bytearray] = {}

    def is_saved(self, group_id: int, min_chunks: int = 0) -> bytearray:
        """A group's flags, for the caller to change: whether each chunk is stored or on its way there."""
        flags = self._is_saved.setdefault(group_id, bytearray())
        flags += bytes(max(0, min_chunks - len(flags)))
        return flags
