"""The store's memory and time as ever more salts use it. Requests go straight to its handler, without a socket.

python -m benchmarks.tenants [SALTS] [--one-salt]

Each salt has one session, which saves four chunks, retains them, hits them and releases them. Between two salts, one
tenant that is over its share saves four more. With --one-salt, the control, all those sessions share one salt.
"""

import argparse
import time
from collections import Counter
from collections.abc import Callable

import psutil

from kvlift import protocol
from tests.support.direct_store import DirectStore, context_of, keys_named

CHUNKS = 8192
ROWS = 10


def main(num_salts: int, one_salt: bool) -> None:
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
        context = context_of("the one" if one_salt else str(salt), f"chat {salt}")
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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("salts", type=int, nargs="?", default=100_000)
    parser.add_argument("--one-salt", action="store_true")
    args = parser.parse_args()
    main(args.salts, args.one_salt)
