"""A child of the store: python -m kvlift.tiers.cluster OPTIONS PIPE_FD [ARENA_FD].

Calls wait in queues, and a thread takes all that have gathered as one batch.
"""

import ctypes
import mmap
import os
import signal
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import msgspec

from kvlift.tiers.cluster.messages import NOT_INSTALLED, Call, Reply
from kvlift.tiers.cluster.options import OPTIONS_VARIABLE, Options
from kvlift.tiers.cluster.pool import Pool, Unsafe
from kvlift.units import MIB

# With four runs a chunk and four threads, that stays within the 1,024 buffers that a peer takes at once.
BATCH_CHUNKS = 64
BATCH_BYTES = 32 * MIB
LEAST_BUFFER = MIB
"""Claims go through it."""
NICENESS = 10
LEAVE_SECONDS = 5

Work = Callable[[list[Call]], Iterator[list[Reply]]]


class Queue:
    def __init__(self, work: Work, send: Callable[[list[Reply]], None], threads: int, most: int) -> None:
        self._work, self._send, self._most = work, send, most
        self._calls: deque[Call] = deque()
        self._changed = threading.Condition()
        for _ in range(threads):
            threading.Thread(target=self._run, daemon=True).start()

    def put(self, call: Call) -> None:
        with self._changed:
            self._calls.append(call)
            self._changed.notify()

    def _take(self) -> list[Call]:
        with self._changed:
            self._changed.wait_for(lambda: self._calls)
            batch = [self._calls.popleft()]
            room = BATCH_BYTES - batch[0].size
            while self._calls and len(batch) < self._most and (room := room - self._calls[0].size) >= 0:
                # Mooncake fills only one buffer of a key that a batch names twice, and reports both as done.
                if any(own.names == self._calls[0].names for own in batch):
                    break
                batch.append(self._calls.popleft())
            return batch

    def _run(self) -> None:
        # Mooncake spins while it waits for a transfer, at the cost of the very threads that do it. This is per thread.
        os.nice(NICENESS if self._most > 1 else 0)
        try:
            while True:
                for replies in self._work(self._take()):
                    self._send(replies)
        except (Unsafe, BrokenPipeError):
            pass
        except Exception:  # noqa: BLE001 - a thread that is gone would leave its calls unanswered
            traceback.print_exc()
        os._exit(1)


def main(options: Options, pipe_fd: int, arena_fd: int | None = None) -> None:
    pipe, sending = Connection(pipe_fd), threading.Lock()

    def send(replies: list[Reply]) -> None:
        with sending:
            pipe.send_bytes(msgspec.msgpack.encode(replies))

    def receive() -> Call:
        return msgspec.msgpack.decode(pipe.recv_bytes(), type=Call)

    join = receive()
    try:
        from mooncake import store as mooncake
    except ImportError as error:
        send([Reply(join.id, NOT_INSTALLED, text=str(error))])
        return
    client, address = mooncake.MooncakeDistributedStore(), 0
    status = _join(client, options)
    if not status and arena_fd is not None:
        arena = mmap.mmap(arena_fd, 0)
        arena.madvise(mmap.MADV_DONTDUMP)
        address = ctypes.addressof(ctypes.c_char.from_buffer(arena))
        status = client.register_buffer(address, len(arena))
    send([Reply(join.id, status)])
    if status:
        return
    pool = Pool(client, mooncake.ReplicateConfig, address, options)
    chores = Queue(pool.chore, send, 1, 1)
    queues = {
        "get": Queue(pool.get, send, 2, BATCH_CHUNKS),
        "put": Queue(pool.put, send, 2, BATCH_CHUNKS),
        "claim": Queue(pool.claim, send, 1, 1),
        "exist": Queue(pool.chore, send, 1, 1),
        "find": Queue(pool.chore, send, 2, 1),
    }
    with suppress(EOFError, ConnectionError):
        for call in iter(receive, None):
            queues.get(call.verb, chores).put(call)
    if options.segment_size:
        # Leaving properly takes our objects out of the master's index at once. The alarm needs no GIL.
        signal.alarm(LEAVE_SECONDS)
        client.close()


def _join(client: Any, options: Options) -> int:
    # Older clients take no keywords, so none is passed that isn't needed.
    keywords: dict[str, object] = {} if options.tenant == "default" else {"tenant_id": options.tenant}
    if (
        options.segment_size
        and options.offload
        and (options.offload_path or "MOONCAKE_OFFLOAD_FILE_STORAGE_PATH" in os.environ)
    ):
        keywords |= {"enable_ssd_offload": True, "ssd_offload_path": options.offload_path}
    sizes = options.segment_size, 0 if options.segment_size else max(options.buffer_size, LEAST_BUFFER)
    network = options.protocol, ",".join(options.devices), options.master
    return int(client.setup(options.address, options.metadata, *sizes, *network, **keywords))


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        main(msgspec.json.decode(os.environ[OPTIONS_VARIABLE], type=Options), *map(int, sys.argv[1:]))
    # Mooncake's own destructors can hang or crash.
    os._exit(0)
