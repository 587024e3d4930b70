"""A real round trip: four chunks of KV through a `Cache`, compared bit for bit."""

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

    from kvlift.tools.bench import Workload

MODEL = "kvlift doctor"
KV_BYTES, HOST_SIZE = MIB // 2, 8 * MIB


def check(settings: Settings) -> Iterator[Finding]:
    advice = "see the findings above; if they don't explain it, report it with this output"
    yield from through("host", advice, store=settings.store, packing=settings.packing, pin_memory=settings.pin_memory)


def through(tier: str, advice: str, bad: Status = "failure", **settings: object) -> Iterator[Finding]:
    """Into a tier and back. Only host memory is tried from a GPU, since no other tier ever sees one."""
    if not find_spec("torch"):
        yield Finding("note", f"no round trip through the {tier} tier, which takes torch")
        return
    import torch

    device = torch.device("cuda" if tier == "host" and torch.cuda.is_available() else "cpu")
    way = f"from {'GPU 0' if device.type == 'cuda' else 'the CPU'} to the {tier} tier and back"
    with _warnings() as warnings:
        try:
            finding = Finding("ok", f"{_go(tier, _workload(device), settings)} tokens went {way}, bit for bit")
        except KVLiftError as error:
            finding = Finding(bad, f"KV didn't go {way}: {error}", advice)
    yield finding
    # A lower tier's check has said all there is to say.
    for warning in warnings if tier == "host" and finding.status == "ok" else ():
        yield Finding("warning", warning.getMessage(), advice)


def _workload(device: "torch.device") -> "Workload":
    import torch

    from kvlift.tools.bench import Shape, Workload

    # The same on every run, host and release of torch, so that a shared store or pool only ever gains one copy.
    def values(layer: int, shape: torch.Size) -> torch.Tensor:
        return ((torch.arange(shape.numel()) * (2 * layer + 37)) % 251 - 125).reshape(shape).to(device) / 64

    return Workload(Shape(layers=2, halves=2, heads=4, dim=64), KV_BYTES, device, values=values)


def _go(tier: str, work: "Workload", settings: dict[str, object]) -> int:
    from kvlift.cache import Cache

    def load() -> None:
        served = cache.load(work.tokens, work.target, salt).result().by_tier
        # A shared store may have moved an earlier run's chunks to a lower tier.
        if sum(served.values()) != len(work.tokens) or not (settings.get("store") or [*served] == [tier]):
            raise KVLiftError(f"{served.get(tier, 0)} of {len(work.tokens)} tokens came back")

    with ExitStack() as stack:
        cache = stack.enter_context(Cache(work.kv, MODEL, host_size=HOST_SIZE, **settings))
        salt = work.save(cache)
        if tier != "host":
            cache.close()
            cache = stack.enter_context(Cache(work.kv, MODEL, host_size=HOST_SIZE, **settings))
        work.check(load)
    return len(work.tokens)


@contextmanager
def _warnings() -> Iterator[list[logging.LogRecord]]:
    handler, log = BufferingHandler(capacity=100), logging.getLogger("kvlift")
    handler.setLevel(logging.WARNING)
    log.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        log.removeHandler(handler)
