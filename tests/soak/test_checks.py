"""Each of the soak's checks can fail. One run has a real cause for every one of them."""

import signal
import time
from contextlib import ExitStack, closing

from kvlift.client import BlockingClient
from kvlift.core.places import PAGE
from kvlift.protocol import LENGTH, MAX_FRAME, LeaseReply, LeaseRequest
from tests.soak.faults import Fault
from tests.soak.run import soak
from tests.soak.slate import CALLS, DEADLINES, GRACE_SECONDS
from tests.support.kv import MARK
from tests.support.waiting import eventually

SECONDS = 12


def test_every_check_fails_on_what_it_looks_for(tmp_path):
    def sabotage(rig, _):
        began = time.monotonic()
        # Descriptors and a lease that stay, no hits from the cluster, and a crash.
        store, *_ = [stack.enter_context(closing(BlockingClient.connect(rig.store.path))) for _ in range(5)]
        rig.owner.kill()
        store.ask(LeaseRequest([]), LeaseReply)
        rig.clients["mortal cache"].process.kill()
        # A copy of marked KV that no erasure knows of.
        (rig.expiring.disk / "copy").write_bytes(MARK)
        rig.erasures.check(rig.expiring, "nothing")
        # A call that hangs.
        client, step = rig.clients["scheduler"], CALLS.index("engine step")

        def caught_in_a_step():
            client.process.send_signal(signal.SIGCONT)
            deadline = time.monotonic() + 1
            while not client.slate.began[step] and time.monotonic() < deadline:
                pass
            client.process.send_signal(signal.SIGSTOP)
            eventually(lambda: client.process.status() == "stopped")
            return client.slate.began[step]

        eventually(caught_in_a_step, 60)
        time.sleep(DEADLINES["engine step"] + GRACE_SECONDS + 0.1)
        client.process.send_signal(signal.SIGCONT)
        # One wrong byte in each page of host memory, where nothing has a checksum.
        arena, deadline = store.map_arena(), time.monotonic() + 60
        while not any(slate.wrong_bytes for slate in rig.slates) and time.monotonic() < deadline:
            arena[PAGE - 1 :: PAGE] = b"\xff" * (len(arena) // PAGE)
            time.sleep(0.1)
        # Memory that grows, well into the store's life: it keeps frames that never end.
        time.sleep(max(0, began + SECONDS - time.monotonic()))
        store._sock.sendall(LENGTH.pack(MAX_FRAME) + bytes(MAX_FRAME - 1))

    with ExitStack() as stack:
        verdict = soak(SECONDS / 2, tmp_path, {"sabotage": Fault("all", sabotage)}, patience=6)
    reasons = {
        "bytes": " wrong in ",
        "deadlines": " calls late",
        "hits": "cluster or ",
        "memory": "MiB: store",
        "leases": "1 leases",
        "descriptors": "store's descriptors are up by",
        "erasures": "was in copy after nothing",
        "exits": "mortal cache exited with -9",
        "faults": "0 store killed",
    }
    assert verdict.keys() == reasons.keys()
    for check, (ok, text) in verdict.items():
        assert not ok, text
        assert reasons[check] in text
    assert not verdict["bytes"].text.startswith("0 ")
