"""Timing one device, with a store of its own."""

from typing import Any

import torch

from kvlift.cache import Cache
from kvlift.errors import UsageError
from kvlift.host import memory
from kvlift.tools.bench.link import Comparison, Link
from kvlift.tools.bench.workload import LLAMA_3_8B, Workload
from kvlift.units import format_size


def check_room(size: int, device: torch.device) -> None:
    room = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else memory.available() // 2
    if 4 * size > room:
        raise UsageError(f"moving {format_size(size)} takes four times that, of {format_size(room)}: lower --size")


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"


def report_rows(raw: Comparison, packed: Comparison) -> dict[str, dict[str, float]]:
    return {"link": Comparison(raw.link, raw.link).figures(), "raw": raw.figures(), "packed": packed.figures()}


def survey(size: int, device: torch.device, repeats: int = 5) -> dict[str, Any]:
    """What `kvlift bench` reports: the link, and a cache with packing off and on. GB/s are 10**9 bytes."""
    check_room(size, device)
    work = Workload(LLAMA_3_8B, size, device)
    link = Link(work.size, device)
    comparisons = []
    for packing in ("off", "on"):
        with Cache(
            work.kv, "bench", host_size=2 * size, packing=packing, chunk_tokens=64, cluster_master="off"
        ) as cache:
            comparisons.append(work.compare(cache, link, repeats))
    return {"device": device_name(device), "bytes": work.size} | report_rows(*comparisons)
