"""What goes wrong. Each fault lasts for about so many seconds, and then undoes itself.

Faults overlap, unless they have the same victim. One that returns False found nothing to harm, and is dealt again.
"""

import os
import random
import shutil
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from math import inf
from typing import NamedTuple

import psutil

from kvlift.core.places import PAGE
from kvlift.tiers.disk.files import DATA_FILE, INDEX_FILE
from kvlift.units import KIB
from tests.soak import erasures
from tests.soak.bucket import QUOTA
from tests.soak.rig import DISK, MAX_AGE_SECONDS, START_SECONDS
from tests.soak.slate import GRACE_SECONDS
from tests.soak.truth import SALTS
from tests.support.drives import fill
from tests.support.kv import MARK
from tests.support.waiting import eventually

FILL_SECONDS = 30


class Fault(NamedTuple):
    victim: str
    inject: Callable
    ends_store: bool = False


def freeze(process, seconds):
    process.send_signal(signal.SIGSTOP)
    time.sleep(seconds)
    process.send_signal(signal.SIGCONT)


def kill_client(rig, seconds):
    client = rig.clients[random.choice(["mortal cache", "mortal scheduler"])]
    assert (status := client.end()) == -signal.SIGKILL, f"{client.name} had exited with {status}"
    time.sleep(seconds / 4)
    client.start()


def freeze_client(rig, seconds):
    client = random.choice([*rig.clients.values()])
    client.slate.thawed = inf
    freeze(client.process, seconds)
    client.slate.thawed = time.monotonic()


def end_store(how, expected):
    def inject(rig, seconds):
        assert (status := rig.store.end(how)) in expected, f"the store exited with {status}"
        time.sleep(seconds / 4)
        rig.store.start()

    return inject


def restart(server, seconds):
    server.kill()
    time.sleep(seconds)
    server.start()


def signal_mooncakes_client(how):
    def inject(rig, seconds):
        """The store has to notice, and to start another."""
        with suppress(psutil.NoSuchProcess):
            for child in rig.store.process.children():
                child.send_signal(how)
                rig.store.children.add(child)
                return True
        return False

    return inject


def fill_disk(rig, seconds):
    """The store has long had all its room, so it is made to begin again, on a drive with half of its quota left."""
    (taken := rig.drive / "taken").mkdir()
    try:
        rig.disk.rename(taken / "kv")
        (taken / "filler").write_bytes(bytes(max(0, rig.free_bytes - DISK // 2)))
        deadline = time.monotonic() + FILL_SECONDS
        while rig.free_bytes > 64 * KIB:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.02)
        time.sleep(seconds)
        return True
    except FileNotFoundError:
        return False
    finally:
        shutil.rmtree(taken)


def damage_disk(rig, seconds):
    with suppress(FileNotFoundError, ValueError):
        for name in (DATA_FILE, INDEX_FILE):
            with (rig.disk / name).open("r+b", buffering=0) as file:
                for _ in range(40):
                    os.pwrite(file.fileno(), os.urandom(8), random.randrange(os.fstat(file.fileno()).st_size - 8))
        return True
    return False


def fill_drive(rig, seconds):
    """Another program takes all that is left. New chunks must go on replacing old ones."""

    def written():
        return (survey := rig.store.survey()) and survey.gauges["disk_written_bytes"]

    try:
        fill(rig.drive)
        if (before := written()) is None or (rig.disk / DATA_FILE).stat().st_blocks * 512 < DISK // 4:
            return False
        time.sleep(seconds)
        eventually(lambda: abs((written() or before) - before) > DISK // 8, START_SECONDS)
        assert not any("disk" in problem for problem in getattr(rig.store.survey(), "problems", ()))
        return True
    except FileNotFoundError:
        return False
    finally:
        (rig.drive / "filler").unlink(missing_ok=True)


def clean_tmpdir(rig, seconds):
    shutil.rmtree(rig.tmpdir, ignore_errors=True)
    eventually(lambda: all(store.survey() for store in rig.stores.values()), START_SECONDS)


def step_clock(rig, seconds):
    """What is saved before the step, and after it, must expire on time."""
    secrets = [rig.expiring.secrets.plant()]
    rig.step_clock(step := random.choice([-86400, -3600, -60, 3600]))
    secrets.append(rig.expiring.secrets.plant())
    if not all(secrets) or not erasures.places_on_host(rig.expiring, secrets[-1]):
        return False
    time.sleep(MAX_AGE_SECONDS + GRACE_SECONDS)
    return all(rig.erasures.check(rig.expiring, secret, f"max_age and a step of {step} s") for secret in secrets)


def clear_and_check(rig, secret, *flags):
    """If a shared tier is down, the command says so, and the store goes on trying."""
    process = rig.store.process
    emptied = erasures.clear(rig.store, *flags)
    if not emptied or rig.store.process is not process:
        return False
    bucket_seconds = 0 if emptied == "all" else erasures.RETRY_SECONDS
    return rig.erasures.check(rig.store, secret, " ".join(["clear", *flags]), bucket_seconds=bucket_seconds)


def clear(rig, seconds):
    secret = rig.store.secrets.plant()
    if not secret or not erasures.places_on_host(rig.store, secret):
        return False
    # What is left of all earlier secrets must go too.
    secret = secret._replace(mark=MARK)
    other = random.choice(["dense", "hybrid", "engine", "linker", None])
    if not other:
        return clear_and_check(rig, secret)
    erasures.clear(rig.store, f"--model={other}")
    return clear_and_check(rig, secret, f"--model={erasures.MODEL}")


def erase_tenant(rig, seconds):
    store = rig.store
    process = store.process
    retained_until = time.monotonic() + erasures.RETAIN_SECONDS
    written_before = rig.object_gauge("written_bytes")

    def may_be_evicted():
        """The oldest objects go first, so most of the quota must have been written since."""
        written = rig.object_gauge("written_bytes")
        return written is None or written - written_before > 2 * QUOTA // 3

    # Not even a retention keeps a tenant's KV.
    bystander, secret = secrets = [store.secrets.plant(retains=True) for _ in range(2)]
    try:
        if written_before is None or not all(each and erasures.wait_for_object(store, each) for each in secrets):
            return False
        if not clear_and_check(rig, secret, f"--salt={secret.salt}"):
            return False
        losses = erasures.places_that_lost(store, bystander, may_be_evicted)
        if losses is None or store.process is not process or time.monotonic() > retained_until:
            return False
        rig.erasures.bystanders += 1
        rig.erasures.losses += losses
        return True
    finally:
        for each in filter(None, secrets):
            store.secrets.cache.release(erasures.TOKENS, each.salt)


def erase_busy_tenant(rig, seconds):
    """One whose loads and saves are under way, through either host."""
    store = random.choice([rig.store, rig.remote])
    return bool(erasures.clear(store, f"--salt={random.choice([*filter(None, SALTS)])}"))


def invalidate(rig, seconds):
    process = rig.store.process
    # Its front is not one that a clear meanwhile would search for.
    secret = rig.store.secrets.plant(front=MARK.lower())
    if not secret:
        return False
    # Otherwise its writes may still be under way.
    if random.random() < 0.5:
        erasures.wait_for_object(rig.store, secret)
    cache = rig.store.secrets.cache
    if not cache.invalidate(erasures.TOKENS, secret.salt):
        return False
    cache.flush()
    if rig.store.process is not process:
        return False
    return rig.erasures.check(rig.store, secret, "an invalidation", erasures.RETRY_SECONDS, erasures.RETRY_SECONDS)


def throttle_s3(rig, seconds):
    """Some or all requests get a 503, and others are slow or lose their connections."""
    share = random.choice([0.1, 0.5, 1])

    def fault(_method, _path):
        if random.random() < share:
            return 503
        time.sleep(random.expovariate(20))
        return None

    proxy = rig.bucket.proxy
    proxy.fault = fault
    time.sleep(seconds)
    proxy.close_connections()
    proxy.fault = lambda _method, _path: None


def damage_objects(rig, seconds):
    """Flip a bit in some of the newest, cut some short, within a page or at its end, and delete some."""
    objects = rig.bucket.objects
    chunks = sorted(rig.bucket.chunks(), key=lambda chunk: chunk.written_at)
    # To write a secret's object back might undo its erasure.
    names = [chunk.name for chunk in chunks if chunk.size > PAGE and rig.store.secrets.space not in chunk.name]
    if len(names) < 100:
        return False
    for number, name in enumerate(random.sample(names[-100:], 32)):
        with suppress(FileNotFoundError):
            content = bytearray(objects.read(name))
            match number % 4:
                case 0:
                    content[random.randrange(len(content))] ^= 1 << random.randrange(8)
                    objects.write(name, bytes(content))
                case 1:
                    objects.write(name, bytes(content[: random.randrange(len(content))]))
                case 2:
                    objects.write(name, bytes(content[:-PAGE]))
                case 3:
                    objects.delete(name)
    return True


FAULTS = {
    "store killed": Fault("store", end_store(signal.SIGKILL, [-signal.SIGKILL]), ends_store=True),
    # It exits with 1 if the disk is not there to be flushed.
    "store stopped": Fault("store", end_store(signal.SIGTERM, [0, 1]), ends_store=True),
    "store frozen": Fault("store", lambda rig, seconds: freeze(rig.store.process, seconds)),
    "client killed": Fault("client", kill_client),
    "client frozen": Fault("client", freeze_client),
    "master killed": Fault("master", lambda rig, seconds: restart(rig.cluster.master, seconds)),
    "master frozen": Fault("master", lambda rig, seconds: freeze(rig.cluster.master.process, seconds)),
    "owner killed": Fault("owner", lambda rig, seconds: restart(rig.owner, seconds)),
    "owner frozen": Fault("owner", lambda rig, seconds: freeze(rig.owner.process, seconds)),
    "Mooncake's client killed": Fault("child", signal_mooncakes_client(signal.SIGKILL)),
    "Mooncake's client frozen": Fault("child", signal_mooncakes_client(signal.SIGSTOP)),
    "disk filled": Fault("disk", fill_disk),
    "drive filled by others": Fault("disk", fill_drive),
    "TMPDIR cleaned": Fault("tmpdir", clean_tmpdir),
    "clock stepped": Fault("clock", step_clock),
    "disk damaged": Fault("disk", damage_disk),
    "S3 frozen": Fault("s3", lambda rig, seconds: freeze(rig.bucket.server.process, seconds)),
    "S3 throttled": Fault("s3", throttle_s3),
    "objects damaged": Fault("objects", damage_objects),
    "cache cleared": Fault("cache", clear),
    "tenant erased": Fault("cache", erase_tenant),
    "busy tenant erased": Fault("tenant", erase_busy_tenant),
    "prefix invalidated": Fault("prefix", invalidate),
}
