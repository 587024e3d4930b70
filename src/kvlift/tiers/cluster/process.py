"""A child process that runs Mooncake's client, as the store sees it.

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

from kvlift.tiers.cluster.messages import PoolCall, PoolReply, Span, Verb
from kvlift.tiers.cluster.options import OPTIONS_VARIABLE, ClusterOptions
from kvlift.units import GIB
from kvlift.urls import address_without_secrets, without_scheme, without_secrets

SILENCE_SECONDS = 4.0
"""The longest that calls of one kind may all go unanswered."""
SLOW_SECONDS = {"join": 600.0, "wipe": 50.0, "ping": 15.0}
"""The calls that get longer. Joining registers memory with the network cards, and a wipe goes through all keys."""
# The pool is out of use while a client hangs in joining, so one with little to register gets less time.
GUEST_JOIN_SECONDS = 30.0
JOIN_SECONDS_PER_GIB = 10.0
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

_decode = msgspec.msgpack.Decoder(list[PoolReply]).decode


class _PendingCall(NamedTuple):
    reply: Future[PoolReply]
    verb: Verb
    sent_at: float


class MooncakeProcess:
    """Safe to use from several threads."""

    def __init__(self, options: ClusterOptions, *buffer_fds: int, **variables: str) -> None:
        """Start the process, which joins the pool.

        To transfer chunks it needs `buffer_fds`: the arena, and then the buffer of ciphertext if puts come from that.
        """
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = _spawn(options, theirs.fileno(), buffer_fds, variables)
        # In case it freezes halfway through a message.
        ours.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", int(SILENCE_SECONDS), 0))
        self._pipe = Connection(ours.detach())
        self._call_ids = count()
        self._lock = threading.Lock()
        self._send_lock = threading.Lock()
        self._pending: dict[int, _PendingCall] = {}
        self._last_reply_at: dict[Verb, float] = {}
        self._slow_seconds = SLOW_SECONDS | {"join": _join_seconds(options, buffer_fds)}
        self.exit_error: Exception | None = None
        """Why the process has ended. None while it runs."""
        self.joined = self.submit("join")
        threading.Thread(target=self._receive_replies, name="kvlift cluster replies", daemon=True).start()

    def submit(
        self, verb: Verb, names: Sequence[str] = (), spans: Sequence[Span] = (), request_id: str = ""
    ) -> Future[PoolReply]:
        """The future fails with an `OSError` if the process ends, but not before."""
        reply = Future[PoolReply]()
        with self._lock:
            if self.exit_error:
                raise ConnectionError(*self.exit_error.args)
            call_id = next(self._call_ids)
            self._pending[call_id] = _PendingCall(reply, verb, time.monotonic())
        call = PoolCall(call_id, verb, list(names), list(spans), request_id)
        with self._send_lock, suppress(OSError):
            self._pipe.send_bytes(msgspec.msgpack.encode(call))
        return reply

    def kill(self) -> None:
        self._process.kill()

    def _receive_replies(self) -> None:
        error: Exception = TimeoutError("Mooncake's client has stopped answering")
        try:
            while not self._is_silent():
                if self._pipe.poll(WATCH_SECONDS):
                    self._deliver(_decode(self._pipe.recv_bytes()))
        except (OSError, EOFError, msgspec.DecodeError):
            error = ConnectionError("a transfer failed, or Mooncake's client crashed")
        self._process.kill()
        self._process.wait()
        with self._lock:
            self.exit_error = error
            unanswered = self._pending
            self._pending = {}
        with self._send_lock:
            self._pipe.close()
        for call in unanswered.values():
            call.reply.set_exception(type(error)(*error.args))

    def _deliver(self, replies: list[PoolReply]) -> None:
        for reply in replies:
            with self._lock:
                call = self._pending.pop(reply.id)
            self._last_reply_at[call.verb] = time.monotonic()
            call.reply.set_result(reply)

    def _is_silent(self) -> bool:
        """Whether the calls of some kind have all gone unanswered for too long."""
        with self._lock:
            # In reverse, so that the oldest call of each kind is the one that stays.
            first_sent_at = {call.verb: call.sent_at for call in reversed(self._pending.values())}
        for verb, sent_at in first_sent_at.items():
            silent_since = max(sent_at, self._last_reply_at.get(verb, 0))
            if time.monotonic() > silent_since + self._slow_seconds.get(verb, SILENCE_SECONDS):
                return True
        return False


def _spawn(
    options: ClusterOptions, pipe_fd: int, buffer_fds: Sequence[int], variables: dict[str, str]
) -> "subprocess.Popen[bytes]":
    descriptors = [pipe_fd, *buffer_fds]
    environment = DEFAULT_VARIABLES | dict(os.environ) | variables
    environment[OPTIONS_VARIABLE] = msgspec.json.encode(options).decode()
    secret_urls = [url for url in (options.master, options.metadata) if address_without_secrets(url) != url]
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", __package__, *map(str, descriptors)],
        pass_fds=descriptors,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE if secret_urls else None,
        # Ctrl-C is for the store, which then has writes to finish.
        process_group=0,
        # Mooncake would give an embedded host's SSD files to all users.
        umask=0o077,
        env=environment,
    )
    if process.stderr:
        arguments = (process.stderr, secret_urls)
        threading.Thread(target=_relay_log, args=arguments, name="kvlift cluster log", daemon=True).start()
    return process


def _relay_log(log: IO[bytes], secret_urls: Sequence[str]) -> None:
    """Copy Mooncake's log to ours without its secrets. Its errors quote its URLs, with or without their scheme."""
    with log:
        for raw_line in log:
            line = raw_line.decode(errors="replace")
            for url in secret_urls:
                line = line.replace(without_scheme(url), without_scheme(address_without_secrets(url)))
            with suppress(OSError):
                sys.stderr.write(without_secrets(line))


def _join_seconds(options: ClusterOptions, buffer_fds: Sequence[int]) -> float:
    if options.segment_size:
        return SLOW_SECONDS["join"]
    registered_bytes = options.buffer_size + sum(os.fstat(descriptor).st_size for descriptor in buffer_fds)
    return min(SLOW_SECONDS["join"], GUEST_JOIN_SECONDS + JOIN_SECONDS_PER_GIB * registered_bytes / GIB)
