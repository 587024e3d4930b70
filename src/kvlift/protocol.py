"""The messages between a client and the store: length-prefixed msgpack on a Unix socket.

The store speaks first, with a `Welcome` that carries the arena's file descriptor. From then on it answers requests
in order. A request gets no reply unless its docstring names one. A request's class name is its tag on the wire.
"""

import struct
from typing import Annotated, Any

import msgspec

from kvlift.core.context import NO_REQUEST, RequestContext, Tenant
from kvlift.core.hints import MAX_RETAIN_SECONDS, HintAction
from kvlift.core.keys import KEY_BYTES, MAX_KEYS, SPACE_BYTES
from kvlift.core.namespaces import MAX_ALIASES, MAX_FIELDS, MAX_VALUES
from kvlift.core.residency import MAX_REPORTED
from kvlift.core.tenants import SESSION_BYTES
from kvlift.core.tiers import DeviceState

VERSION = 7
"""Raise it with any change to a message. A client works only with a store of its own version."""
MAX_FRAME = 32 << 20
MAX_CLIENTS = 256
MAX_OPERATORS = 256
"""Further connections, which may only look at the store and clear it."""
MAX_LEASES = 4096
"""For each client, as is `MAX_LEASED_KEYS`."""
MAX_LEASED_KEYS = 8 * MAX_KEYS
MAX_LABEL = 200
MAX_PROBE_SPACES = 16

LENGTH = struct.Struct("<I")

Key = Annotated[bytes, msgspec.Meta(min_length=KEY_BYTES, max_length=KEY_BYTES)]
Keys = Annotated[list[Key], msgspec.Meta(max_length=MAX_KEYS)]
"""Always in the order of the prefix, head first: eviction relies on it."""
Label = Annotated[str, msgspec.Meta(max_length=MAX_LABEL)]
Size = Annotated[int, msgspec.Meta(gt=0, lt=1 << 40)]
Space = Annotated[bytes, msgspec.Meta(min_length=SPACE_BYTES, max_length=SPACE_BYTES)]
Spaces = Annotated[list[Annotated[bytes, msgspec.Meta(max_length=SPACE_BYTES)]], msgspec.Meta(max_length=1024)]
Lookbacks = Annotated[list[Annotated[int, msgspec.Meta(ge=0)]], msgspec.Meta(min_length=1, max_length=MAX_KEYS)]
Aliases = Annotated[list[str], msgspec.Meta(max_length=MAX_ALIASES)]
Fields = Annotated[
    dict[Label, Annotated[list[Label], msgspec.Meta(max_length=MAX_VALUES)]], msgspec.Meta(max_length=MAX_FIELDS)
]


class Welcome(msgspec.Struct):
    """A map, unlike the requests, so that a client of any version can read `version`."""

    version: int
    capacity: int = 0
    """The arena's size in bytes."""
    lower_tiers: list[str] = msgspec.field(default_factory=list)
    """The names of the tiers below host memory."""
    problems: list[str] = msgspec.field(default_factory=list)
    key_problems: list[str] = msgspec.field(default_factory=list)
    """Those of `problems` that are about a folder of another key, which can still be counted and cleared."""
    refusal: str | None = None
    """Why the store can't start with its settings."""
    full: bool = False
    """The store has `MAX_CLIENTS` already, so it takes only an `OperatorRequest` from this one."""


class _Message(msgspec.Struct, array_like=True, tag=True):
    pass


class LookupRequest(_Message):
    """Which tier has each of these chunks? The reply has one byte for each key: `ABSENT`, or one of `TIER_FLAGS`.

    It may have to wait for a shared tier. The client's later requests are served meanwhile, but their replies wait.
    A client that has sent a `DeviceChunksRequest` may also get `ON_DEVICE`, or a flag with `SAVE_AGAIN`.
    """

    keys: Keys
    context: RequestContext = NO_REQUEST
    lookback_chunks: Lookbacks = msgspec.field(default_factory=lambda: [0])
    """As in `PrefixKeys`. The object tier can't ask about every key, so it must know which a hit needs."""
    probe_spaces: Annotated[list[Space], msgspec.Meta(max_length=MAX_PROBE_SPACES)] = []
    """Each adds a flag to the reply: that of its own key for the first chunk that this host lacks, if there is one."""


class PromiseRequest(_Message):
    """Keep these chunks from eviction for a few seconds, within half of the arena. Prefetch those in lower tiers."""

    keys: Keys
    context: RequestContext = NO_REQUEST
    is_renewal: bool = False
    """The request has been made a promise before. Its load will use up only one, so this one just extends that."""


class TouchRequest(_Message):
    """Tell eviction that a prefix was used just now. The keys are all that a hit needs, from its first chunk on."""

    keys: Keys
    finished: bool | None = None
    """Whether the request has ended. None if the client can't tell."""
    context: RequestContext = NO_REQUEST


class DeviceChunksRequest(_Message):
    """An engine says which stored chunks its own KV cache holds, once a `GaugesRequest` has told it to.

    A full store drops those that are "held" first, and the engine saves them again before it evicts them. They are
    "leaving" once it starts to, and "gone" if it can't. Without `keys`, all that it held are gone.
    """

    state: DeviceState
    keys: Keys = []


class HintRequest(_Message):
    """Retain, release, invalidate or prefetch a prefix, within the context's tenant.

    A release or an invalidation with `keys` is trusted. Without them it is a remote client's, and touches only this
    host's chunks that the context's session was the first to save, and that nobody else has used or retains.
    A prefetch without `keys` is for the prefix that `name` was last used with.
    """

    action: HintAction
    name: Annotated[bytes, msgspec.Meta(min_length=SESSION_BYTES, max_length=SESSION_BYTES)]
    """Of a retention, or the context's session."""
    context: RequestContext
    keys: Keys = []
    seconds: Annotated[float, msgspec.Meta(ge=0, le=MAX_RETAIN_SECONDS)] = 0.0
    """How long to retain."""
    wants_reply: bool = False
    """The reply is how many of the leading `keys` are retained."""


class LeaseRequest(_Message):
    """Hold those of these chunks that are in host memory, until the lease ends. The reply is a `LeaseReply`."""

    keys: Keys
    extends: int | None = None
    """A lease to add them to, as the continuation of its prefix."""
    context: RequestContext = NO_REQUEST


class FetchRequest(_Message):
    """Hold the leading chunks that are in host memory, and prefetch the next ones. The reply is a `LeaseReply`."""

    keys: Keys
    extends: int | None = None
    context: RequestContext = NO_REQUEST


class LeaseReply(msgspec.Struct, array_like=True):
    lease: int | None
    """None if the client has reached `MAX_LEASES` or `MAX_LEASED_KEYS`. What it holds already stays held."""
    places: bytes = b""
    """A packed `Place` for each key of a `LeaseRequest`, or for the leading keys of a `FetchRequest`."""
    prefetched: dict[int, int] = msgspec.field(default_factory=dict)
    """For each chunk that came from a lower tier and has not been loaded since: its index, and that tier's flag."""
    gone: bool = False
    """No use in asking again: no tier has a `FetchRequest`'s first chunk, or the lease fills its tenant's share."""
    dropped: list[int] = []
    """The indices of the chunks that the store has freed because a GPU holds them. Only these may be saved again."""


class ReserveRequest(_Message):
    """Add room for new chunks to a lease. The reply is a `ReserveReply`."""

    lease: int
    keys: Keys
    sizes: Annotated[list[Size], msgspec.Meta(max_length=MAX_KEYS)]
    kv_bytes: Annotated[int, msgspec.Meta(gt=0, lt=1 << 32)]
    """The size of one chunk's KV on the device. The limit is what a disk's record can hold."""
    contexts: Annotated[list[RequestContext], msgspec.Meta(max_length=MAX_KEYS)] = []
    """Of the request that has computed each chunk, since one save may be for several. Empty if none is known."""


class ReserveReply(msgspec.Struct, array_like=True):
    places: bytes
    """A packed `Place` for as many of the leading chunks as found room."""
    busy: bool
    """Other leases or writes hold memory, so asking again may find more."""
    spills: bool
    """What is committed is written to a lower tier, and can then be evicted to make room."""


class ReleaseRequest(_Message):
    """End a lease, and give up its reservations."""

    lease: int
    loaded: bool = False
    """Its chunks were loaded, so those that were prefetched count as host memory's from now on."""
    num_used: Annotated[int, msgspec.Meta(ge=0)] | None = None
    """If a later lease will load the rest: how many leading keys this one has used. The others keep their promises."""


class CommitRequest(_Message):
    """End a lease whose reserved chunks are written, which makes them visible."""

    lease: int
    patient: bool = False
    """The client would rather wait for room than have a lower tier skip these chunks."""
    goes_on: bool = False
    """Keep the lease, holding nothing, for more of the same prefix."""


class DiscardRequest(_Message):
    """Forget a damaged chunk."""

    key: Key


class PrepareRequest(_Message):
    """Another request follows at once, for at least `room` bytes. The store can wake up and start to evict."""

    room: Annotated[int, msgspec.Meta(ge=0, lt=1 << 40)] = 0


class GaugesRequest(_Message):
    """The reply is a map of the store's gauges."""

    after_others: bool = False
    """First serve what other clients have sent so far, such as the releases of an engine's ranks.

    The reply then also has `wants_device_chunks`, which is 1 if this client should send `DeviceChunksRequest`s.
    """


class WatchRequest(_Message):
    """Where are these chunks, and which have moved since the last such request? The reply is a `ResidencyReport`.

    The first one starts a log of changes for this client, which lasts as long as its connection.
    """

    groups: Annotated[list[Annotated[list[Space], msgspec.Meta(max_length=1024)]], msgspec.Meta(max_length=256)]
    """For each KV cache group, the spaces of its shards."""
    keys: Annotated[list[Key], msgspec.Meta(max_length=MAX_REPORTED)]
    """Of each chunk's first shard."""


class ModelNameRequest(_Message):
    """The keys in these spaces are this model's."""

    spaces: Spaces
    model: str
    aliases: Aliases = msgspec.field(default_factory=list)
    """Other names by which a `ClearRequest` finds the model."""


class AdoptRequest(_Message):
    """Serve the chunks of each former space as those of the space that it maps to, unless another took them first.

    The reply says whether all tiers have decided. The client repeats the request until they have.
    """

    offers: Annotated[dict[Space, Space], msgspec.Meta(max_length=1024)]


class IntroduceRequest(_Message):
    """Who this client is, and what the spaces that it has named are made of. The fields of one run's clients add up."""

    run: Label
    role: Label
    fields: Fields
    node: Annotated[int, msgspec.Meta(ge=0)] | None = None
    """The NUMA node on which its saves are best placed."""


class CountersRequest(_Message):
    """What this client's counters have gained since it last sent them, for `kvlift top`."""

    counters: Annotated[dict[Label, Annotated[float, msgspec.Meta(ge=0, le=1 << 60)]], msgspec.Meta(max_length=64)]


class ActivityRequest(_Message):
    """The reply is a `StoreActivity`."""


class ContentsRequest(_Message):
    """The reply is a `StoreContents`."""


class FlushRequest(_Message):
    """Make all that was committed durable in the lower tiers. The reply is a ticket for `FlushStatusRequest`."""

    leaving: bool = False
    """The store is about to exit, so a tier that takes only evicted chunks should take them all."""


class FlushStatusRequest(_Message):
    """The reply is a list: empty while that flush is under way, and then holding whether it worked."""

    ticket: int


class ClearRequest(_Message):
    """Erase one model's chunks, or all. The reply is their number. The erasure is durable after a flush."""

    model: str | None
    aliases: Aliases = msgspec.field(default_factory=list)
    """Other names that the user may mean by `model`."""
    tenants: Annotated[list[Tenant], msgspec.Meta(max_length=1024)] | None = None
    """Erase only these tenants' chunks."""


class CountUnknownTenantRequest(_Message):
    """Count one model's chunks, or all, whose tenant isn't known. The reply is the number on this host.

    After a flush, `StoreContents` has those of the shared tiers.
    """

    model: str | None
    aliases: Aliases = msgspec.field(default_factory=list)


_PrefixRequest = LookupRequest | PromiseRequest | TouchRequest | HintRequest | DiscardRequest | PrepareRequest
_LeasingRequest = LeaseRequest | FetchRequest | ReserveRequest | ReleaseRequest | CommitRequest
_ReportingRequest = ModelNameRequest | AdoptRequest | IntroduceRequest | CountersRequest | WatchRequest
_ErasingRequest = ClearRequest | CountUnknownTenantRequest | FlushRequest | FlushStatusRequest
OperatorRequest = GaugesRequest | ActivityRequest | ContentsRequest | _ErasingRequest
AnyRequest = _PrefixRequest | _LeasingRequest | _ReportingRequest | DeviceChunksRequest | OperatorRequest


def frame(message: Any) -> bytes:
    body = msgspec.msgpack.encode(message)
    return LENGTH.pack(len(body)) + body


def next_frame(inbox: bytearray) -> bytearray | None:
    """Take the first frame's body out of `inbox`, if all of it is there."""
    if len(inbox) < LENGTH.size:
        return None
    (length,) = LENGTH.unpack_from(inbox)
    if length > MAX_FRAME:
        raise ConnectionError("the frame is too large")
    end = LENGTH.size + length
    if len(inbox) < end:
        return None
    body = inbox[LENGTH.size : end]
    del inbox[:end]
    return body
