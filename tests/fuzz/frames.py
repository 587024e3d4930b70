"""Two clients send anything to a real server with a disk and an object tier.

A third holds a chunk, and must lose nothing by it.
"""

import select
import socket
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import msgspec
from msgspec import inspect

from kvlift import protocol
from kvlift.core.context import RequestContext
from kvlift.core.keys import KEY_BYTES
from kvlift.core.places import NOWHERE, PAGE
from kvlift.core.status import StoreContents
from kvlift.core.tenants import SESSION_BYTES, TENANT_BYTES
from kvlift.protocol import LENGTH
from kvlift.store.config import StoreConfig
from kvlift.store.server import StoreServer
from kvlift.tiers import executor
from kvlift.tiers.disk import DiskTier
from kvlift.tiers.object_store import ObjectOptions
from kvlift.units import MIB
from tests.fuzz.choices import Choices

REQUESTS = inspect.type_info(protocol.AnyRequest).types
# Most of the store's state comes of saves and hints.
STATEFUL = (protocol.ReserveRequest, protocol.CommitRequest, protocol.HintRequest)
REQUESTS += 3 * tuple(kind for kind in REQUESTS if kind.cls in STATEFUL)
HELD = b"h" * 32
LETTERS = [b"a", b"b", b"c", b"h"]
"""Keys, spaces, tenants and sessions are one of these over and over, so that requests meet each other's."""


def request(choices, lease):
    """Mostly about the client's own lease and with lists of one length, or it would be dropped before it got far."""
    kind, length = choices.one_of(REQUESTS), choices.below(4)
    fields = (
        lease if field.name in ("lease", "extends") and choices.below(8) else value(choices, field.type, length)
        for field in kind.fields
    )
    return protocol.frame(kind.cls(*fields))


def context(choices):
    """A valid one, so that its request is served. It began long ago, now or never, and its engine may be fast."""
    tenant = choices.one_of([b"a", b"b", b"\0"]) * TENANT_BYTES
    session = choices.one_of([b"a", b"b", b""]) * SESSION_BYTES
    started_at = choices.one_of([None, 0.0, time.monotonic()])
    return RequestContext("", tenant, session, started_at, choices.one_of([0.0, 1e-9, 1.0]))


def save(choices, lease):
    """All the requests of a save, since hints and watches need stored chunks."""
    keys = [choices.one_of(LETTERS) * KEY_BYTES for _ in range(1 + choices.below(3))]
    sizes = [PAGE * (1 + choices.below(24))] * len(keys)
    owner = context(choices)
    requests = [
        protocol.LeaseRequest(keys, lease, owner),
        protocol.ReserveRequest(lease, keys, sizes, PAGE, [owner] * len(keys)),
        protocol.CommitRequest(lease, goes_on=True),
    ]
    return b"".join(map(protocol.frame, requests))


def value(choices, kind, length):
    """One of the right type, though not always within its limits."""
    match kind:
        case inspect.StructType() if kind.cls is RequestContext and choices.below(4):
            return context(choices)
        case inspect.StructType():
            return kind.cls(*(value(choices, field.type, length) for field in kind.fields))
        case inspect.UnionType():
            return value(choices, choices.one_of(kind.types), length)
        case inspect.ListType() | inspect.VarTupleType():
            return [value(choices, kind.item_type, length) for _ in range(length + (choices.below(32) == 1))]
        case inspect.TupleType():
            return [value(choices, item, length) for item in kind.item_types]
        case inspect.DictType():
            return {value(choices, kind.key_type, 0): value(choices, kind.value_type, length) for _ in range(length)}
        case inspect.BytesType():
            return choices.one_of(LETTERS) * (kind.min_length or choices.below(17))
        case inspect.StrType():
            return choices.one_of(["", "model", "é" * 150, choices.blob().decode(errors="replace")])
        case inspect.IntType():
            return choices.number()
        case inspect.FloatType() if choices.below(2):
            return choices.one_of([0.0, 1.5, 3600.0])
        case inspect.FloatType():
            return choices.one_of([0.0, 1.5, 2.0**60, -1.0, 1e308, float("inf"), float("nan")])
        case inspect.BoolType():
            return bool(choices.below(2))
        case inspect.LiteralType():
            return choices.one_of(kind.values)
    return None


def message(choices, lease):
    form = choices.below(16)
    if form > 13:
        return save(choices, lease)
    if form > 1:
        return request(choices, lease)
    if not form:
        return choices.blob()
    body = bytearray(request(choices, lease)[LENGTH.size :])
    at = choices.below(len(body))
    body[at : at + choices.below(8)] = choices.blob()
    return LENGTH.pack(len(body)) + body


class InlineClient:
    """A client on the server's own thread, so that what the server raises reaches the fuzzer."""

    def __init__(self, server):
        self._server, (self._sock, self._theirs), self._inbox = server, socket.socketpair(), bytearray()
        self._sock.setblocking(False)
        server._admit(self._theirs)
        self.answer(protocol.Welcome)

    @property
    def dropped(self):
        watch = select.poll()
        watch.register(self._sock, select.POLLRDHUP)
        return bool(watch.poll(0))

    def send(self, data):
        with suppress(OSError):
            self._sock.send(data)
        self._turn()

    def ask(self, request, kind):
        self._sock.sendall(protocol.frame(request))
        return self.answer(kind)

    def close(self):
        self._sock.close()

    def _turn(self):
        self._server._wake()
        self._server._turn()

    def answer(self, kind):
        while (body := protocol.next_frame(self._inbox)) is None:
            self._turn()
            with suppress(BlockingIOError):
                data = self._sock.recv(1 << 16)
                assert data, "the good client was dropped"
                self._inbox += data
        return msgspec.msgpack.decode(body, type=kind)


class Stranger:
    """It comes back whenever it is dropped."""

    def __init__(self, server):
        self._server, self._client, self._lease = server, None, None

    def act(self, choices):
        if not self._client or self._client.dropped:
            self.close()
            self._client = InlineClient(self._server)
            self._lease = self._client.ask(protocol.LeaseRequest([b"a" * 32, b"b" * 32]), protocol.LeaseReply).lease
        self._client.send(message(choices, self._lease))

    def close(self):
        if self._client:
            self._client.close()


class InlineQueue(executor.OperationQueue):
    """Without threads, an input always takes the same path, and much less time."""

    def submit(self, *task, **keywords):
        super().submit(*task, **keywords)
        self._run(self._todo.get())

    def _work(self):
        pass


@contextmanager
def target():
    # In memory, or syncing would take most of the time.
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as folder,
        patch.object(executor, "OperationQueue", InlineQueue),
        patch("kvlift.store.server.QUARANTINE_SECONDS", 0),
    ):
        objects = ObjectOptions(f"file://{folder}/objects", MIB)
        config = StoreConfig(64 * PAGE, objects=objects, tenant_share=0.5)
        server = StoreServer(config, [DiskTier(Path(folder, "disk"), MIB)])
        good = InlineClient(server)

        def flush():
            ticket = good.ask(protocol.FlushRequest(), int)
            while not (worked := good.ask(protocol.FlushStatusRequest(ticket), list[bool])):
                pass
            assert worked == [True]

        def run(data):
            lease = good.ask(protocol.LeaseRequest([HELD]), protocol.LeaseReply).lease
            place = good.ask(protocol.ReserveRequest(lease, [HELD], [PAGE], PAGE), protocol.ReserveReply).places
            good.send(protocol.frame(protocol.CommitRequest(lease)))
            held = good.ask(protocol.LeaseRequest([HELD]), protocol.LeaseReply)
            assert held.places == place != NOWHERE

            choices = Choices(data)
            with closing(Stranger(server)) as one, closing(Stranger(server)) as other:
                while choices:
                    choices.one_of([one, other]).act(choices)

            flush()
            good.ask(protocol.ContentsRequest(), StoreContents)
            good.ask(protocol.ClearRequest(None), int)
            flush()
            report = good.ask(protocol.GaugesRequest(), dict[str, int])
            while report["prefetching_bytes"] or report["open_prefetches"]:
                report = good.ask(protocol.GaugesRequest(), dict[str, int])
            assert not report["retained_bytes"]
            assert not any(path.is_file() for path in Path(folder).glob("objects/*/chunks/*/*/*"))
            assert (report["leases"], report["stored_bytes"], report["disk_chunks"]) == (1, PAGE, 0)
            good.send(protocol.frame(protocol.ReleaseRequest(held.lease)))

        yield run
        good.close()
