"""Times one device, with a private store."""

from typing import Any

import torch

from kvlift.cache import Cache
from kvlift.errors import UsageError
from kvlift.host import memory
from kvlift.tools.bench.link import HostLink, LinkComparison
from kvlift.tools.bench.workload import CHUNK_TOKENS, LLAMA_3_8B, KVWorkload
from kvlift.units import format_size


def measure_device(size: int, device: torch.device, repeats: int = 5) -> dict[str, Any]:
    """Return the report of `kvlift bench`: the speed of the link, and of a cache with packing off and on."""
    check_free_memory(size, device)
    workload = KVWorkload(LLAMA_3_8B, size, device)
    link = HostLink(workload.size, device)

    def measure(packing: str) -> LinkComparison:
        settings = {"host_size": 2 * size, "packing": packing, "chunk_tokens": CHUNK_TOKENS, "cluster_master": "off"}
        with Cache(workload.kv, "bench", **settings) as cache:
            return workload.compare(cache, link, repeats)

    raw = measure(packing="off")
    packed = measure(packing="on")
    return {"device": device_name(device), "bytes": workload.size, **report_rows(raw, packed)}


def check_free_memory(size: int, device: torch.device) -> None:
    if device.type == "cuda":
        free_bytes, _ = torch.cuda.mem_get_info(device)
    else:
        free_bytes = memory.available() // 2
    if 4 * size > free_bytes:
        raise UsageError(
            f"moving {format_size(size)} takes four times that, of {format_size(free_bytes)}: lower --size"
        )


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return "the CPU"


def report_rows(raw: LinkComparison, packed: LinkComparison) -> dict[str, dict[str, float]]:
    link_alone = LinkComparison(measured=raw.link, link=raw.link)
    return {"link": link_alone.figures(), "raw": raw.figures(), "packed": packed.figures()}
