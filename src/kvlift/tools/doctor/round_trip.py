"""Checks a real round trip: four chunks of KV go through a `Cache`, and are compared bit for bit."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from logging.handlers import BufferingHandler
from typing import TYPE_CHECKING

from kvlift.config import Settings
from kvlift.errors import KVLiftError
from kvlift.tools.doctor.finding import Finding, Status
from kvlift.units import MIB

if TYPE_CHECKING:
    import torch

    from kvlift.tools.bench import KVWorkload

MODEL = "kvlift doctor"
KV_BYTES = MIB // 2
HOST_SIZE = 8 * MIB


def check(settings: Settings) -> Iterator[Finding]:
    advice = "see the findings above; if they don't explain it, report it with this output"
    yield from check_tier(
        "host", advice, store=settings.store, packing=settings.packing, pin_memory=settings.pin_memory
    )


def check_tier(tier: str, advice: str, status_if_failed: Status = "failure", **settings: object) -> Iterator[Finding]:
    """Save KV into a tier and load it back. Only host memory is tried from a GPU, since no other tier ever sees one."""
    if not find_spec("torch"):
        yield Finding("note", f"no round trip through the {tier} tier, which takes torch")
        return
    import torch

    if tier == "host" and torch.cuda.is_available():
        device = torch.device("cuda")
        route = f"from GPU 0 to the {tier} tier and back"
    else:
        device = torch.device("cpu")
        route = f"from the CPU to the {tier} tier and back"
    with _captured_warnings() as warnings:
        try:
            workload = _make_workload(device)
            _save_and_load(tier, workload, settings)
            finding = Finding("ok", f"{len(workload.tokens)} tokens went {route}, bit for bit")
        except KVLiftError as error:
            finding = Finding(status_if_failed, f"KV didn't go {route}: {error}", advice)
    yield finding
    # For a lower tier, its own check has already said whatever was logged.
    if tier == "host" and finding.status == "ok":
        for warning in warnings:
            yield Finding("warning", warning.getMessage(), advice)


def _make_workload(device: "torch.device") -> "KVWorkload":
    import torch

    from kvlift.tools.bench import KVShape, KVWorkload

    # These are the same on every run, host and release of torch, so a shared store or pool only ever gains one copy.
    def fixed_values(layer_index: int, shape: torch.Size) -> torch.Tensor:
        integers = (torch.arange(shape.numel()) * (2 * layer_index + 37)) % 251 - 125
        return integers.reshape(shape).to(device) / 64

    return KVWorkload(KVShape(layers=2, halves=2, heads=4, dim=64), KV_BYTES, device, values=fixed_values)


def _save_and_load(tier: str, workload: "KVWorkload", settings: dict[str, object]) -> None:
    """Raises KVLiftError unless all of the KV comes back from that tier, unchanged."""
    from kvlift.cache import Cache

    def load() -> None:
        tokens_by_tier = cache.load(workload.tokens, workload.target, salt).result().by_tier
        is_complete = sum(tokens_by_tier.values()) == len(workload.tokens)
        # A shared store may have moved an earlier run's chunks to a lower tier.
        is_from_right_tier = settings.get("store") or list(tokens_by_tier) == [tier]
        if not is_complete or not is_from_right_tier:
            raise KVLiftError(f"{tokens_by_tier.get(tier, 0)} of {len(workload.tokens)} tokens came back")

    with ExitStack() as stack:
        cache = stack.enter_context(Cache(workload.kv, MODEL, host_size=HOST_SIZE, **settings))
        salt = workload.save(cache)
        if tier != "host":
            # A new cache starts with nothing in host memory, so it has to read the lower tier.
            cache.close()
            cache = stack.enter_context(Cache(workload.kv, MODEL, host_size=HOST_SIZE, **settings))
        workload.check(load)


@contextmanager
def _captured_warnings() -> Iterator[list[logging.LogRecord]]:
    handler = BufferingHandler(capacity=100)
    handler.setLevel(logging.WARNING)
    log = logging.getLogger("kvlift")
    log.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        log.removeHandler(handler)
