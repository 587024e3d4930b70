"""Checks the settings, and the host's memory."""

import os
import resource
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

from kvlift.client import BlockingClient, StoreDown
from kvlift.client.launch import arena_size, held_by_stores
from kvlift.config import Settings
from kvlift.errors import ConfigError
from kvlift.host import memory, numa
from kvlift.tools.doctor.finding import Finding
from kvlift.units import format_size

_CAP_IPC_LOCK = 1 << 14


def check_settings(settings: Settings) -> Iterator[Finding]:
    for notice in settings.notices:
        yield Finding("warning", notice, "`kvlift config` shows how each setting was read")
    if settings.trace_path and not settings.store and not _can_append(settings.trace_path):
        yield Finding("failure", f"trace_path: can't write {str(settings.trace_path)!r}", "name another file")
    if settings.sources:
        yield Finding("ok", f"given: {', '.join(settings.sources)}")
    else:
        yield Finding("ok", "all are defaults")


def check_memory(settings: Settings) -> Iterator[Finding]:
    if not settings.store:
        yield _check_host_size(settings.host_size)
        return
    store = f"the store at {str(settings.store)!r}"
    try:
        with closing(BlockingClient.connect(settings.store)) as client:
            yield Finding("ok", f"{store} has {format_size(client.capacity)}")
            for problem in client.problems:
                yield Finding("failure", f"{store} says: {problem}", "run `kvlift doctor` with that store's settings")
    except StoreDown as error:
        advice = "start `kvlift serve` there, with a --group of yours if another user runs it; or unset store"
        yield Finding("failure", f"can't use {store}: {error}", advice)


def check_locked_memory(settings: Settings, root: Path = Path("/")) -> Iterator[Finding]:
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if limit == resource.RLIM_INFINITY or _has_ipc_lock_capability(root):
        yield Finding("ok", "unlimited")
        return
    fact = f"limited to {format_size(limit)}"
    advice = "raise it: `ulimit -l unlimited`, LimitMEMLOCK=infinity in systemd, or the capability IPC_LOCK"
    if settings.store or settings.cluster_protocol != "rdma":
        yield Finding("note", f"{fact}, which matters for RDMA, or if kvlift says that it could not pin", advice)
        return
    host_size = settings.host_size or arena_size(None)
    locked_bytes = host_size + settings.cluster_segment_size
    if limit < locked_bytes:
        yield Finding("failure", f"{fact}, but RDMA locks all {format_size(locked_bytes)}", advice)
    else:
        yield Finding("ok", f"{fact}, of which RDMA locks {format_size(locked_bytes)}")


def check_numa(settings: Settings, root: Path = Path("/")) -> Iterator[Finding]:
    nodes = numa.nodes(root)
    gpu_nodes = list(numa.gpus(root).values())
    if len(nodes) < 2:
        yield Finding("ok", "one node")
        return
    descriptions = []
    for node in nodes:
        descriptions.append(f"node {node.id} has {format_size(node.memory)} and {gpu_nodes.count(node.id)} GPUs")
    yield Finding("ok", "; ".join(descriptions))
    if None in gpu_nodes:
        fact = f"the firmware names no node for {gpu_nodes.count(None)} GPUs, so their KV may lie on a far one"
        yield Finding("warning", fact, "turn NUMA on in the BIOS, or pass the topology on to the virtual machine")
    if settings.store:
        return

    policy = numa.policy(root)
    if policy:
        fact = f"the memory policy {policy} places all of host_size"
        yield Finding("note", fact, "start kvlift without numactl to have it split among the nodes")
        return
    refusal = numa.placement_error(nodes[0].id)
    if refusal:
        fact = f"host_size can't be split among the nodes: {refusal}"
        yield Finding("warning", fact, "give the store's container the capability SYS_NICE")


def _check_host_size(host_size: int | None) -> Finding:
    try:
        size = arena_size(host_size)
        available = memory.available()
    except ConfigError:
        # These may be the very settings of a store that is running.
        if not host_size or host_size > memory.available() + held_by_stores():
            raise
        fact = f"host_size is {format_size(host_size)}, which fits in place of your running stores, but not beside them"
        return Finding("warning", fact, "to check a store that runs, name it with --store")
    verb = "is" if host_size else "would be"
    return Finding("ok", f"host_size {verb} {format_size(size)}, of {format_size(available)} available")


def _can_append(path: Path) -> bool:
    if os.path.exists(path):
        return path.is_file() and os.access(path, os.W_OK)
    return os.path.isdir(path.parent) and os.access(path.parent, os.W_OK | os.X_OK)


def _has_ipc_lock_capability(root: Path) -> bool:
    """With it, a process may lock any amount of memory."""
    with suppress(OSError):
        for line in (root / "proc/self/status").read_bytes().splitlines():
            if line.startswith(b"CapEff:"):
                capabilities = int(line.split()[1], 16)
                return bool(capabilities & _CAP_IPC_LOCK)
    return False
