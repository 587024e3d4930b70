"""A process that runs Mooncake's client, as the store sees it.

A transfer that Mooncake has given up can still write to its buffer later. So a call that goes wrong in that way ends
the process, and only fails once that is dead: the pages are then safe to reuse, and no thread is left spinning.
"""

import os
import socket
import struct
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from itertools import count
from multiprocessing.connection import Connection
from typing import IO, NamedTuple

import msgspec

from kvlift.tiers.cluster.messages import Call, Reply, Verb
from kvlift.tiers.cluster.options import OPTIONS_VARIABLE, Options
from kvlift.units import GIB
from kvlift.urls import address_without_secrets, without_scheme, without_secrets

SILENCE_SECONDS = 4.0
"""The longest that calls of one kind may all go unanswered."""
# Joining registers memory with the network cards, and a wipe goes through all the master's keys.
SLOW_SECONDS = {"join": 600.0, "wipe": 50.0, "ping": 15.0}
GUEST_JOIN_SECONDS, JOIN_SECONDS_A_GIB = 30.0, 10.0
"""The pool is out of use while a client hangs in joining, so one with little to register gets less time."""
WATCH_SECONDS = 0.25
DEFAULT_VARIABLES = {
    "MC_STORE_CLIENT_METRIC": "0",
    "MC_RPC_TIMEOUT_MS": "3000",
    "MC_RPC_CONNECT_TIMEOUT_MS": "1000",
    # Each try takes seconds while the master is down, and we try again anyway.
    "MC_STORE_CLIENT_SETUP_RETRIES": "1",
    # It reads from its sockets 64 KiB at a time otherwise.
    "MC_TCP_SLICE_SIZE": str(8 << 20),
    "MC_LOG_LEVEL": "ERROR",
}

_decode = msgspec.msgpack.Decoder(list[Reply]).decode


class _Pending(NamedTuple):
    reply: Future[Reply]
    verb: Verb
    since: float


def _relay(log: IO[bytes], secret_urls: Sequence[str]) -> None:
    """Mooncake's errors quote its URLs, with or without their scheme."""
    with log:
        for raw in log:
            line = raw.decode(errors="replace")
            for url in secret_urls:
                line = line.replace(without_scheme(url), without_scheme(address_without_secrets(url)))
            with suppress(OSError):
                sys.stderr.write(without_secrets(line))


class Child:
    """Safe to use from several threads."""

    def __init__(self, options: Options, arena: int | None = None, **variables: str) -> None:
        """It can transfer only if it has the `arena`'s descriptor."""
        variables[OPTIONS_VARIABLE] = msgspec.json.encode(options).decode()
        secret_urls = [url for url in (options.master, options.metadata) if address_without_secrets(url) != url]
        ours, theirs = socket.socketpair()
        with theirs:
            descriptors = [theirs.fileno()] if arena is None else [theirs.fileno(), arena]
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __package__, *map(str, descriptors)],
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE if secret_urls else None,
                # Ctrl-C is for the store, which then has writes to finish.
                process_group=0,
                # Mooncake would give an embedded host's SSD files to all users.
                umask=0o077,
                env=DEFAULT_VARIABLES | dict(os.environ) | variables,
            )
        if log := self._process.stderr:
            threading.Thread(target=_relay, args=(log, secret_urls), name="kvlift cluster log", daemon=True).start()
        # In case it freezes halfway through a message.
        ours.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", int(SILENCE_SECONDS), 0))
        self._pipe = Connection(ours.detach())
        self._ids = count()
        self._lock, self._sending = threading.Lock(), threading.Lock()
        self._pending: dict[int, _Pending] = {}
        self._heard: dict[Verb, float] = {}
        self._slow = dict(SLOW_SECONDS)
        if not options.segment_size:
            registered = options.buffer_size + (0 if arena is None else os.fstat(arena).st_size)
            self._slow["join"] = min(SLOW_SECONDS["join"], GUEST_JOIN_SECONDS + JOIN_SECONDS_A_GIB * registered / GIB)
        self.ended: Exception | None = None
        self.joined = self.start("join")
        threading.Thread(target=self._listen, name="kvlift cluster replies", daemon=True).start()

    def start(
        self, verb: Verb, names: Sequence[str] = (), spans: Sequence[tuple[int, int]] = (), request: str = ""
    ) -> Future[Reply]:
        """It fails with an `OSError` if the process ends, but not before."""
        reply = Future[Reply]()
        with self._lock:
            if self.ended:
                raise ConnectionError(*self.ended.args)
            self._pending[number := next(self._ids)] = _Pending(reply, verb, time.monotonic())
        with self._sending, suppress(OSError):
            self._pipe.send_bytes(msgspec.msgpack.encode(Call(number, verb, [*names], [*spans], request)))
        return reply

    def kill(self) -> None:
        self._process.kill()

    def _listen(self) -> None:
        cause: Exception = TimeoutError("Mooncake's client has stopped answering")
        try:
            while not self._is_silent():
                if self._pipe.poll(WATCH_SECONDS):
                    self._deliver(_decode(self._pipe.recv_bytes()))
        except (OSError, EOFError, msgspec.DecodeError):
            cause = ConnectionError("a transfer failed, or Mooncake's client crashed")
        self._process.kill()
        self._process.wait()
        with self._lock:
            self.ended, pending, self._pending = cause, self._pending, {}
        with self._sending:
            self._pipe.close()
        for reply, _, _ in pending.values():
            reply.set_exception(type(cause)(*cause.args))

    def _deliver(self, replies: list[Reply]) -> None:
        for reply in replies:
            with self._lock:
                pending = self._pending.pop(reply.id)
            self._heard[pending.verb] = time.monotonic()
            pending.reply.set_result(reply)

    def _is_silent(self) -> bool:
        with self._lock:
            oldest = {verb: since for _, verb, since in reversed(self._pending.values())}
        return any(
            time.monotonic() > max(since, self._heard.get(verb, 0)) + self._slow.get(verb, SILENCE_SECONDS)
            for verb, since in oldest.items()
        )
