"""The messages between a client and the store: length-prefixed msgpack on a Unix socket.

The store speaks first, with a `Welcome` that carries the arena's file descriptor. From then on it
answers requests in order. Those that don't name an answer get none.
"""

import struct
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Self

import msgspec

from kvlift.keys import KEY_BYTES, SPACE_BYTES
from kvlift.namespaces import MAX_FIELDS, MAX_VALUES, Origin, digest
from kvlift.tiers.arena import MAX_RUNS as MAX_RUNS
from kvlift.tiers.arena import PAGE as PAGE

VERSION = 2
CLUSTERED = 3
"""What a store with a cluster speaks: the same, with a flag and metrics that earlier clients would misread."""
MAX_KEYS = 1 << 18
MAX_FRAME = 32 << 20
MAX_CLIENTS = 256
MAX_OPERATORS = 256
"""Further connections, which may only look at the store and clear it."""
MAX_LEASES, MAX_LEASED_KEYS = 4096, 8 * MAX_KEYS

PLACE = struct.Struct(f"<{2 * MAX_RUNS}I")
Place = tuple[int, ...]
"""Where a chunk lies: (first page, pages) for each run, padded with zeros. Its bytes fill the runs in order."""
NOWHERE = bytes(PLACE.size)
LENGTH = struct.Struct("<I")
FLAGS = {"host": 1, "disk": 2, "cluster": 3}
"""The nearest tier that has a chunk. One that was promoted counts for its source until it has been loaded."""
IN_HOST = FLAGS["host"]

Key = Annotated[bytes, msgspec.Meta(min_length=KEY_BYTES, max_length=KEY_BYTES)]
Keys = Annotated[list[Key], msgspec.Meta(max_length=MAX_KEYS)]
"""Always in the order of the prefix, head first: eviction relies on it."""
MAX_LABEL = 200
Label = Annotated[str, msgspec.Meta(max_length=MAX_LABEL)]
"""Names an engine's request in the store's log."""
Size = Annotated[int, msgspec.Meta(gt=0, lt=1 << 40)]
Space = Annotated[bytes, msgspec.Meta(min_length=SPACE_BYTES, max_length=SPACE_BYTES)]
Spaces = Annotated[list[Annotated[bytes, msgspec.Meta(max_length=SPACE_BYTES)]], msgspec.Meta(max_length=1024)]
MAX_ALIASES = 32
Aliases = Annotated[list[str], msgspec.Meta(max_length=MAX_ALIASES)]
Fields = Annotated[
    dict[Label, Annotated[list[Label], msgspec.Meta(max_length=MAX_VALUES)]], msgspec.Meta(max_length=MAX_FIELDS)
]


class Welcome(msgspec.Struct):
    """A map, unlike the requests, so that a client of any version can read `version`."""

    version: int
    capacity: int = 0
    layered: bool = False
    """Whether there are tiers below host memory."""
    problems: list[str] = msgspec.field(default_factory=list)
    refusal: str | None = None
    """Why the store can't start with its settings."""
    observes: bool = False
    """Whether it knows `Introduce`, `Account` and `Observe`. A store that doesn't would hang up."""
    adopts: bool = False
    """Likewise for `Adopt`."""
    full: bool = False
    """It has `MAX_CLIENTS`, so it takes only the requests `OfOperators` from this one."""


class _Request(msgspec.Struct, array_like=True, tag=True):
    pass


class Probe(_Request):
    """Which of these keys are stored? Answered with a byte for each: 0, or one of `FLAGS`.

    Alone among the requests it may have to wait, for a cluster's word, and the client's later ones wait with it.
    """

    keys: Keys


class Promise(_Request):
    """Keep these chunks for a few seconds, as far as the budget goes, and start to promote those below."""

    keys: Keys
    request: Label = ""


class Touch(_Request):
    """These chunks were used just now. They are all that a hit needs, from the prefix's head on."""

    keys: Keys
    ends: bool | None = None
    """Whether it is the last word of its request, if the client can tell. Earlier stores pass over it."""


class Lease(_Request):
    """Hold those of these chunks that are stored, until the lease is released. Answered with `Leased`."""

    keys: Keys
    extends: int | None = None
    """A lease to add them to, as the continuation of its prefix."""


class Leased(msgspec.Struct, array_like=True):
    lease: int | None
    """None if the client has reached `MAX_LEASES` or `MAX_LEASED_KEYS`. What it holds already stays held."""
    places: bytes


class Fetch(_Request):
    """A new lease on the leading chunks that are in host memory, and promotion of the next. Answered with `Fetched`."""

    keys: Keys
    request: Label = ""


class Fetched(msgspec.Struct, array_like=True):
    lease: int | None
    """None as in `Leased`."""
    places: bytes
    tiers: list[str]
    """Where each of those came from."""
    gone: bool
    """The first chunk is nowhere, so there is no use in asking again."""


class Reserve(_Request):
    """Add room for new chunks to a lease. Answered with `Reserved`."""

    lease: int
    keys: Keys
    sizes: Annotated[list[Size], msgspec.Meta(max_length=MAX_KEYS)]
    kv_bytes: Annotated[int, msgspec.Meta(gt=0, lt=1 << 32)]
    """Within what a disk's record can hold."""


class Reserved(msgspec.Struct, array_like=True):
    places: bytes
    """For as many of the leading chunks as found room."""
    busy: bool
    """Other leases or writes hold memory, so asking again may find more."""
    spills: bool
    """What is committed goes down to a lower tier, and then makes room."""


class Release(_Request):
    """End a lease, and give up its reservations."""

    lease: int


class Commit(_Request):
    """End a lease whose reserved chunks are written, which makes them visible."""

    lease: int
    patient: bool = False
    """The saver would rather wait for room than have a lower tier skip them."""
    goes_on: bool = False
    """Keep the lease, holding nothing, for more of the same prefix."""


class Discard(_Request):
    """Forget a damaged chunk."""

    key: Key


class Expect(_Request):
    """A request will follow at once, for at least `room` bytes. Waking up and evicting can start now."""

    room: Annotated[int, msgspec.Meta(ge=0, lt=1 << 40)] = 0


class Report(_Request):
    """Answered with a map of the store's gauges."""


class Changes(_Request):
    """Answered with `Changed`. With `evictions`, the store keeps a list of them for the next such request."""

    evictions: bool


class Changed(msgspec.Struct, array_like=True):
    gauges: dict[str, int]
    evicted: list[bytes] | None
    """Since the last request. None if there was none, or if they were too many."""


class Name(_Request):
    """The keys in these spaces are this model's."""

    spaces: Spaces
    model: str
    aliases: Aliases = msgspec.field(default_factory=list)
    """Other names by which `Clear` finds it."""


class Adopt(_Request):
    """Serve the chunks of each former space as those of the space that it maps to, unless another took them first.

    Answered with whether all tiers have decided. The client repeats it until they have.
    """

    offers: Annotated[dict[Space, Space], msgspec.Meta(max_length=1024)]


class Introduce(_Request):
    """Who this client is, and what the spaces that it has named are made of. A run's fields add up."""

    run: Label
    role: Label
    fields: Fields
    node: Annotated[int, msgspec.Meta(ge=0)] | None = None
    """The NUMA node on which its saves are best placed."""

    @classmethod
    def of(
        cls, origin: Origin, role: str, layouts: Iterable[Mapping[str, object]] = (), node: int | None = None
    ) -> Self:
        return cls(origin.run and digest(origin.run), role, origin.fields(layouts), node)


class Account(_Request):
    """What this client has counted since it last told: see `Recorder.take_news`."""

    news: Annotated[dict[Label, Annotated[float, msgspec.Meta(ge=0, le=1 << 60)]], msgspec.Meta(max_length=64)]


class Observe(_Request):
    """Answered with `Observed`."""


class Flush(_Request):
    """Make all that was committed durable in the lower tiers. Answered with a ticket for `Flushed`."""

    leaving: bool = False


class Flushed(_Request):
    """Answered with a list: empty while that flush is under way, and then of whether it worked."""

    ticket: int


class Clear(_Request):
    """Erase one model's chunks, or all. Answered with their number. It is for good after a flush."""

    model: str | None
    aliases: Aliases = msgspec.field(default_factory=list)
    """Other names that the asker may mean by `model`."""


class Survey(_Request):
    """Answered with `Surveyed`."""


class Unerased(msgspec.Struct):
    """What is still to be destroyed of the KV that has been cleared or has expired."""

    held_chunks: int = 0
    """In host memory, while a copy uses them."""
    host_blocks: int = 0
    folders: int = 0


class Surveyed(msgspec.Struct):
    gauges: dict[str, int]
    models: dict[str, dict[str, tuple[int, int]]]
    """By model and tier: chunks and bytes."""
    problems: list[str]
    unerased: Unerased = msgspec.field(default_factory=Unerased)
    zeroes_memory: bool = False
    """Earlier releases only forget the chunks that they clear, and don't send this."""


_OfJobs = Probe | Promise | Touch | Lease | Fetch | Reserve | Release | Commit | Discard | Expect
_OfClients = Name | Adopt | Introduce | Account
OfOperators = Report | Flush | Flushed | Clear | Survey | Observe
Request = _OfJobs | _OfClients | Changes | OfOperators


def label(request: str) -> str:
    return request[:MAX_LABEL].encode(errors="replace").decode()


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
    if len(inbox) < (end := LENGTH.size + length):
        return None
    body = inbox[LENGTH.size : end]
    del inbox[:end]
    return body
