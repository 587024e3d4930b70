"""What became of each request's prompt: counted once, and logged if the setting `log_requests` asks for it."""

from collections.abc import Mapping

from kvlift.core.context import MAX_REQUEST_ID
from kvlift.logs import announce
from kvlift.metrics import MetricsRecorder


class RequestCounter:
    def __init__(self, metrics: MetricsRecorder, log_requests: bool) -> None:
        self._metrics = metrics
        self._log_requests = log_requests

    def count(
        self,
        request_id: str,
        *,
        num_tokens: int,
        max_hit_tokens: int,
        cached_tokens: int,
        tokens_by_tier: Mapping[str, int],
        miss_reason: str,
    ) -> None:
        """Count a prompt of `num_tokens`, of which a hit could have had `max_hit_tokens`.

        `cached_tokens` were not computed: the engine had them, or kvlift served them from the tiers given.
        `miss_reason` says why there were no more, as a label of the metric `missed_tokens`.
        """
        matched_tokens = min(sum(tokens_by_tier.values()), cached_tokens)
        engine_tokens = cached_tokens - matched_tokens
        missed_tokens = max(0, max_hit_tokens - cached_tokens)
        self._metrics.record("engine_tokens", engine_tokens)
        self._metrics.record("missed_tokens", num_tokens - cached_tokens - missed_tokens, "tail")
        self._metrics.record("missed_tokens", missed_tokens, miss_reason)
        if self._log_requests:
            served = "".join(f" {tier}={tokens}" for tier, tokens in tokens_by_tier.items() if tokens)
            announce(
                f"request={request_id[:MAX_REQUEST_ID]!a} tokens={num_tokens} engine={engine_tokens} "
                f"matched={matched_tokens}{served} ended={miss_reason if missed_tokens else 'tail'}"
            )
