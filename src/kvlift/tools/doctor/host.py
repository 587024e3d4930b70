"""The settings, and the host's memory."""

import os
import resource
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

from kvlift.client import BlockingClient, StoreDown
from kvlift.client.launch import arena_size, held_by_stores
from kvlift.config import Settings
from kvlift.errors import ConfigError
from kvlift.host import memory as host_memory
from kvlift.host import numa
from kvlift.tools.doctor.finding import Finding
from kvlift.units import format_size

_CAP_IPC_LOCK = 14


def notices(settings: Settings) -> Iterator[Finding]:
    for notice in settings.notices:
        yield Finding("warning", notice, "`kvlift config` shows how each setting was read")
    if (trace := settings.trace_path) and not settings.store and not _can_append(trace):
        yield Finding("failure", f"trace_path: can't write {str(trace)!r}", "name another file")
    given = ", ".join(settings.sources)
    yield Finding("ok", f"given: {given}" if given else "all are defaults")


def memory(settings: Settings) -> Iterator[Finding]:
    if not settings.store:
        yield _room(settings.host_size)
        return
    where = f"the store at {str(settings.store)!r}"
    try:
        with closing(BlockingClient.connect(settings.store)) as store:
            yield Finding("ok", f"{where} has {format_size(store.capacity)}")
            for problem in store.problems:
                yield Finding("failure", f"{where} says: {problem}", "run `kvlift doctor` with that store's settings")
    except StoreDown as down:
        advice = "start `kvlift serve` there, with a --group of yours if another user runs it; or unset store"
        yield Finding("failure", f"can't use {where}: {down}", advice)


def locked_memory(settings: Settings, root: Path = Path("/")) -> Iterator[Finding]:
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if limit == resource.RLIM_INFINITY or _may_lock_any(root):
        yield Finding("ok", "unlimited")
        return
    fact = f"limited to {format_size(limit)}"
    advice = "raise it: `ulimit -l unlimited`, LimitMEMLOCK=infinity in systemd, or the capability IPC_LOCK"
    if settings.store or settings.cluster_protocol != "rdma":
        yield Finding("note", f"{fact}, which matters for RDMA, or if kvlift says that it could not pin", advice)
    elif limit < (needed := (settings.host_size or arena_size(None)) + settings.cluster_segment_size):
        yield Finding("failure", f"{fact}, but RDMA locks all {format_size(needed)}", advice)
    else:
        yield Finding("ok", f"{fact}, of which RDMA locks {format_size(needed)}")


def nodes(settings: Settings, root: Path = Path("/")) -> Iterator[Finding]:
    found, gpus = numa.nodes(root), [*numa.gpus(root).values()]
    if len(found) < 2:
        yield Finding("ok", "one node")
        return
    shares = (f"node {node.id} has {format_size(node.memory)} and {gpus.count(node.id)} GPUs" for node in found)
    yield Finding("ok", "; ".join(shares))
    if None in gpus:
        fact = f"the firmware names no node for {gpus.count(None)} GPUs, so their KV may lie on a far one"
        yield Finding("warning", fact, "turn NUMA on in the BIOS, or pass the topology on to the virtual machine")
    if settings.store:
        return
    if policy := numa.policy(root):
        fact = f"the memory policy {policy} places all of host_size"
        yield Finding("note", fact, "start kvlift without numactl to have it split among the nodes")
    elif refusal := numa.refusal(found[0].id):
        fact = f"host_size can't be split among the nodes: {refusal}"
        yield Finding("warning", fact, "give the store's container the capability SYS_NICE")


def _room(host_size: int | None) -> Finding:
    try:
        size, free = format_size(arena_size(host_size)), format_size(host_memory.available())
    except ConfigError:
        # These may be the very settings of a store that is running.
        if not host_size or host_size > host_memory.available() + held_by_stores():
            raise
        fact = f"host_size is {format_size(host_size)}, which fits in place of your running stores, but not beside them"
        return Finding("warning", fact, "to check a store that runs, name it with --store")
    return Finding("ok", f"host_size {'is' if host_size else 'would be'} {size}, of {free} available")


def _can_append(file: Path) -> bool:
    if os.path.exists(file):
        return file.is_file() and os.access(file, os.W_OK)
    return os.path.isdir(file.parent) and os.access(file.parent, os.W_OK | os.X_OK)


def _may_lock_any(root: Path) -> bool:
    with suppress(OSError):
        for line in (root / "proc/self/status").read_bytes().splitlines():
            if line.startswith(b"CapEff:"):
                return bool(int(line.split()[1], 16) >> _CAP_IPC_LOCK & 1)
    return False
