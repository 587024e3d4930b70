"""What became of each request's prompt: counted once, and logged if the setting `log_requests` asks for it."""

from collections.abc import Mapping

from kvlift.logs import announce
from kvlift.metrics import Recorder
from kvlift.store.protocol import MAX_LABEL


class Outcomes:
    def __init__(self, metrics: Recorder, logs: bool) -> None:
        self._metrics, self.logs = metrics, logs

    def count(self, request: str, tokens: int, reachable: int, cached: int, tiers: Mapping[str, int], why: str) -> None:
        """Of so many `tokens`, a hit could have had the `reachable`. The `cached` are the engine's and the `tiers`'.

        `why` there were no more is one of the reasons of the metric `missed_tokens`.
        """
        matched, missed = min(sum(tiers.values()), cached), max(0, reachable - cached)
        self._metrics.record("engine_tokens", cached - matched)
        self._metrics.record("missed_tokens", tokens - cached - missed, "tail")
        self._metrics.record("missed_tokens", missed, why)
        if self.logs:
            served = "".join(f" {tier}={own}" for tier, own in tiers.items() if own)
            announce(
                f"request={request[:MAX_LABEL]!a} tokens={tokens} engine={cached - matched} matched={matched}{served} "
                f"ended={why if missed else 'tail'}"
            )
