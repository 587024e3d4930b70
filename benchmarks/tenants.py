"""The store's memory and time as ever more salts use it. Requests go straight to its handler, without a socket.

python -m benchmarks.tenants [SALTS]

Each salt has one session, which saves four chunks, retains them, hits them and releases them. Between two salts, one
tenant that is over its share saves four more.
"""

import sys
import time
from collections import Counter
from collections.abc import Callable

import psutil

from kvlift import protocol
from tests.support.direct_store import DirectStore, context_of, keys_named

CHUNKS = 8192
ROWS = 10


def main(num_salts: int) -> None:
    store = DirectStore(CHUNKS, tenant_share=0.5)
    seconds: Counter[str] = Counter()

    def timed(name: str, call: Callable[..., object], *arguments: object) -> None:
        started = time.process_time()
        call(*arguments)
        seconds[name] += time.process_time() - started

    print("salts    MiB  save us  hit us  retain us  release us  flood us  stats ms")
    salts_per_row = num_salts // ROWS
    for salt in range(1, num_salts + 1):
        keys = keys_named(salt, 4)
        context = context_of(str(salt), "chat")
        timed("save", store.request, keys, context)
        timed("retain", store.hint, "retain", context.session, context, keys, 60)
        timed("hit", store.request, keys, context)
        timed("release", store.hint, "release", context.session, context)
        timed("flood", store.request, keys_named(-salt, 4), context_of("loud"))
        if salt % salts_per_row:
            continue
        timed("stats", store.send, protocol.ActivityRequest())
        means = [1e6 * seconds[name] / salts_per_row for name in ("save", "hit", "retain", "release", "flood")]
        memory = psutil.Process().memory_info().rss >> 20
        print(f"{salt:7} {memory:4}", *(f"{mean:9.0f}" for mean in means), f"{1000 * seconds['stats']:9.1f}")
        seconds.clear()


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 100_000)
