"""Sending a request's hints to the store. An engine's adapter calls each function once for each request."""

from kvlift import protocol
from kvlift.client.base import StoreClient
from kvlift.core.context import RequestContext
from kvlift.core.hints import RequestHints
from kvlift.metrics import MetricsRecorder


def count_hints(metrics: MetricsRecorder, hints: RequestHints) -> None:
    for (action, outcome), num_hints in hints.outcomes.items():
        metrics.record("hints", num_hints, action, outcome)


def send_hints_on_arrival(client: StoreClient, hints: RequestHints, context: RequestContext) -> None:
    """Call it before the request's lookup."""
    for action, name in hints.on_arrival:
        client.send(protocol.HintRequest(action, name, context))


def send_hints_on_finish(client: StoreClient, hints: RequestHints, keys: list[bytes], context: RequestContext) -> None:
    """Call it once the request's saves have ended, after its last touch. `keys` are those of that touch."""
    for name in hints.final_releases:
        client.send(protocol.HintRequest("release", name, context))
    for name, seconds in hints.retain_seconds.items():
        client.send(protocol.HintRequest("retain", name, context, keys, seconds))
