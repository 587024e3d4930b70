"""What `kvlift plan` makes of the requests that a run of `benchmarks.agents` has sent."""

import json
from typing import NamedTuple

from kvlift.tools.plan.gpu_pool import GpuPool, gpu_hits
from kvlift.tools.plan.replay import replay

CHUNK_TOKENS = 64


class SentRequest(NamedTuple):
    conversation: str
    prompt_tokens: int
    answer_tokens: int

    def block_ids(self):
        """No two conversations share a prefix. An answer's last token has no KV."""
        num_chunks = (self.prompt_tokens + self.answer_tokens - 1) // CHUNK_TOKENS
        return [f"{self.conversation}/{chunk}" for chunk in range(num_chunks)]


def write_trace(path, requests, token_bytes):
    with path.open("w") as file:
        for request in requests:
            print(json.dumps({"hash_ids": request.block_ids(), "block_bytes": CHUNK_TOKENS * token_bytes}), file=file)


def planned_hit_ratios(requests, num_measured, pool_tokens, host_tokens, eviction):
    """Return the share of the last `num_measured` prompts' tokens that the pool should hit, and that RAM should."""
    prefixes = [[block_id.encode().rjust(48) for block_id in request.block_ids()] for request in requests]
    pool = GpuPool(pool_tokens // CHUNK_TOKENS)
    pool_hits = gpu_hits(prefixes, pool.num_blocks)
    all_hits = list(replay(prefixes, host_tokens // CHUNK_TOKENS, eviction, pool))
    prompt_chunks = sum(request.prompt_tokens for request in requests[-num_measured:]) / CHUNK_TOKENS
    pool_ratio = sum(pool_hits[-num_measured:]) / prompt_chunks
    return {"pool": pool_ratio, "host": sum(all_hits[-num_measured:]) / prompt_chunks - pool_ratio}
