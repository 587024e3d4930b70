"""Each of the soak's checks can fail. One run has a real cause for every one of them."""

import signal
import time
from contextlib import ExitStack, closing

from kvlift.client import BlockingClient
from kvlift.core.keys import SPACE_BYTES
from kvlift.core.places import PAGE
from kvlift.core.residency import BELOW_RAM, IN_RAM
from kvlift.core.tenants import tenant_of
from kvlift.protocol import LENGTH, MAX_FRAME, LeaseReply, LeaseRequest
from kvlift.scheduler.announcer import Announcement
from tests.soak import erasures
from tests.soak.bucket import QUOTA
from tests.soak.faults import Fault, erase_tenant
from tests.soak.router import Router, describer
from tests.soak.run import soak
from tests.soak.slate import CALLS, DEADLINES, GRACE_SECONDS
from tests.support.buckets import host_with
from tests.support.kv import Pool, keys_of
from tests.support.waiting import eventually

SECONDS = 12


def erase_too_little(rig, store):
    """Check a secret that nothing has erased. It may expire first."""
    leaks = rig.erasures.leaks
    num_before = len(leaks)
    secret = store.secrets.plant()
    erasures.wait_for_object(store, secret)
    rig.erasures.check(store, secret, "nothing")
    found = " ".join(leaks[num_before:])
    return all(place in found for place in ("the arena", "kvlift.chunks", "/chunks/"))


def test_every_check_fails_on_what_it_looks_for(tmp_path, monkeypatch):
    clear = erasures.clear
    monkeypatch.setattr(erasures, "clear", lambda store, _salt_flag: clear(store))

    def sabotage(rig, _):
        began = time.monotonic()
        rig.pause(True)
        # An erasure that takes all tenants. Then KV that none takes: plain in one store, and encrypted in the other.
        eventually(lambda: erase_tenant(rig, 0))
        eventually(lambda: erase_too_little(rig, rig.store))
        eventually(lambda: erase_too_little(rig, rig.expiring))
        # A retention that stays, and an object that no sweep takes.
        eventually(lambda: rig.store.secrets.cache.retain(erasures.TOKENS, 3600, rig.store.secrets.plant().salt))
        rig.bucket.objects.write("foreign", bytes(4 * QUOTA // 3))
        rig.pause(False)
        # Descriptors and a lease that stay, no hits from the cluster, and a crash, after which a router is out of date.
        store, *_ = [stack.enter_context(closing(BlockingClient.connect(rig.store.path))) for _ in range(20)]
        rig.owner.kill()
        store.ask(LeaseRequest([]), LeaseReply)
        rig.clients["mortal scheduler"].process.kill()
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
        "erasures": "was in the arena after nothing",
        "bystanders": "lost KV in the host and the bucket",
        "events": "no agreement for ",
        "tables": "retentions",
        "quota": "the bucket holds ",
        "exits": "mortal scheduler exited with -9",
        "faults": "0 store killed",
    }
    assert verdict.keys() == reasons.keys()
    for check, (ok, text) in verdict.items():
        assert not ok, text
        assert reasons[check] in text
    assert not verdict["bytes"].text.startswith("0 ")


def test_a_router_finds_broken_rules_and_outdated_chunks():
    with host_with(Pool()) as cache:
        keys = keys_of(cache, range(128))
        describe = describer([key[SPACE_BYTES:] for key in keys], tenant_of(None))
        router = Router([keys[0][:SPACE_BYTES]])

        def announce(is_stored, medium, chunk):
            return router.apply(Announcement(is_stored, medium, 0, [describe(0, chunk)]))

        assert announce(False, IN_RAM, 0) == ["taken back but not announced"]
        assert announce(True, IN_RAM, 1) == ["announced without its parent"]
        assert announce(True, BELOW_RAM, 0) == []
        assert announce(True, BELOW_RAM, 0) == ["announced twice"]
        assert router.count_outdated(cache.store) == 2
        cache.save(range(128), range(8)).result()
        assert router.count_outdated(cache.store) == 1
        assert announce(True, IN_RAM, 0) == []
        assert router.count_outdated(cache.store) == 0
