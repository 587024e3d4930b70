"""The process that runs Mooncake's client for a store: python -m kvlift.tiers.cluster PIPE_FD [BUFFER_FD...].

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

from kvlift.tiers.cluster.messages import NOT_INSTALLED, PoolCall, PoolReply
from kvlift.tiers.cluster.options import OPTIONS_VARIABLE, ClusterOptions
from kvlift.tiers.cluster.pool_client import PoolClient, TransferUnsettled
from kvlift.units import MIB

BATCH_CHUNKS = 64
"""With four runs a chunk and four threads, that stays within the 1,024 buffers that a peer takes at once."""
BATCH_BYTES = 32 * MIB
MIN_BUFFER_BYTES = MIB
"""Of Mooncake's local buffer, which claims go through."""
NICENESS = 10
LEAVE_SECONDS = 5

RunBatch = Callable[[list[PoolCall]], Iterator[list[PoolReply]]]
SendReplies = Callable[[list[PoolReply]], None]


class CallQueue:
    def __init__(self, run_batch: RunBatch, send: SendReplies, num_threads: int, max_calls: int = 1) -> None:
        """A batch has at most `max_calls`."""
        self._run_batch = run_batch
        self._send = send
        self._max_calls = max_calls
        self._calls: deque[PoolCall] = deque()
        self._changed = threading.Condition()
        for _ in range(num_threads):
            threading.Thread(target=self._work, daemon=True).start()

    def put(self, call: PoolCall) -> None:
        with self._changed:
            self._calls.append(call)
            self._changed.notify()

    def _take_batch(self) -> list[PoolCall]:
        with self._changed:
            self._changed.wait_for(lambda: self._calls)
            batch = [self._calls.popleft()]
            num_bytes = batch[0].size
            while self._calls and len(batch) < self._max_calls:
                call = self._calls[0]
                num_bytes += call.size
                if num_bytes > BATCH_BYTES:
                    break
                # Mooncake fills only one buffer of a key that a batch names twice, and reports both as done.
                if any(other.names == call.names for other in batch):
                    break
                batch.append(self._calls.popleft())
            return batch

    def _work(self) -> None:
        # Mooncake spins while it waits for a transfer, at the cost of the very threads that do it. This is per thread.
        if self._max_calls > 1:
            os.nice(NICENESS)
        try:
            while True:
                for replies in self._run_batch(self._take_batch()):
                    self._send(replies)
        except (TransferUnsettled, BrokenPipeError):
            pass
        except Exception:  # noqa: BLE001 - a thread that is gone would leave its calls unanswered
            traceback.print_exc()
        os._exit(1)


def main(options: ClusterOptions, pipe_fd: int, *buffer_fds: int) -> None:
    """Gets go into the first of the buffers, which is the arena, and puts come from the last."""
    pipe = Connection(pipe_fd)
    send_lock = threading.Lock()

    def send(replies: list[PoolReply]) -> None:
        with send_lock:
            pipe.send_bytes(msgspec.msgpack.encode(replies))

    def receive() -> PoolCall:
        return msgspec.msgpack.decode(pipe.recv_bytes(), type=PoolCall)

    join_call = receive()
    try:
        from mooncake import store as mooncake
    except ImportError as error:
        send([PoolReply(join_call.id, NOT_INSTALLED, text=str(error))])
        return
    client = mooncake.MooncakeDistributedStore()
    status = _join(client, options)
    buffers = [mmap.mmap(descriptor, 0) for descriptor in buffer_fds]
    addresses = []
    for buffer in buffers:
        buffer.madvise(mmap.MADV_DONTDUMP)
        addresses.append(ctypes.addressof(ctypes.c_char.from_buffer(buffer)))
        status = status or client.register_buffer(addresses[-1], len(buffer))
    send([PoolReply(join_call.id, status)])
    if status:
        return
    addresses = addresses or [0]
    pool = PoolClient(client, mooncake.ReplicateConfig, addresses[0], addresses[-1], options)
    default_queue = CallQueue(pool.ask_master, send, num_threads=1)
    queue_by_verb = {
        "get": CallQueue(pool.get, send, num_threads=2, max_calls=BATCH_CHUNKS),
        "put": CallQueue(pool.put, send, num_threads=2, max_calls=BATCH_CHUNKS),
        "claim": CallQueue(pool.claim, send, num_threads=1),
        "exist": CallQueue(pool.ask_master, send, num_threads=1),
        "find": CallQueue(pool.ask_master, send, num_threads=2),
    }
    with suppress(EOFError, ConnectionError):
        while True:
            call = receive()
            queue_by_verb.get(call.verb, default_queue).put(call)
    if options.segment_size:
        # Leaving properly takes our objects out of the master's index at once. The alarm needs no GIL.
        signal.alarm(LEAVE_SECONDS)
        client.close()


def _join(client: Any, options: ClusterOptions) -> int:
    """Return Mooncake's status code."""
    # Older releases of Mooncake take no keywords, so none is passed that isn't needed.
    keywords: dict[str, object] = {}
    if options.tenant != "default":
        keywords["tenant_id"] = options.tenant
    has_offload_path = options.offload_path or "MOONCAKE_OFFLOAD_FILE_STORAGE_PATH" in os.environ
    if options.segment_size and options.offload and has_offload_path:
        keywords["enable_ssd_offload"] = True
        keywords["ssd_offload_path"] = options.offload_path
    buffer_size = 0 if options.segment_size else max(options.buffer_size, MIN_BUFFER_BYTES)
    status = client.setup(
        options.address,
        options.metadata,
        options.segment_size,
        buffer_size,
        options.protocol,
        ",".join(options.devices),
        options.master,
        **keywords,
    )
    return int(status)


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        main(msgspec.json.decode(os.environ[OPTIONS_VARIABLE], type=ClusterOptions), *map(int, sys.argv[1:]))
    # Mooncake's own destructors can hang or crash.
    os._exit(0)
