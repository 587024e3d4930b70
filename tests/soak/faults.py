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

from kvlift.tiers.disk.files import DATA_FILE, INDEX_FILE
from kvlift.units import KIB
from tests.soak import erasures
from tests.soak.rig import DISK, MAX_AGE_SECONDS, START_SECONDS
from tests.soak.slate import GRACE_SECONDS
from tests.support.drives import fill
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
    eventually(lambda: rig.store.survey() and rig.expiring.survey(), START_SECONDS)


def step_clock(rig, seconds):
    """What is saved before the step, and after it, must expire on time."""
    planted = rig.erasures.plant(rig.expiring)
    rig.step_clock(step := random.choice([-86400, -3600, -60, 3600]))
    planted &= rig.erasures.plant(rig.expiring)
    time.sleep(MAX_AGE_SECONDS + GRACE_SECONDS)
    return rig.erasures.check(rig.expiring, f"max_age and a step of {step} s") and planted


def clear(rig, seconds):
    planted, other = rig.erasures.plant(rig.store), random.choice(["dense", "hybrid", "engine", "linker", None])
    if other:
        erasures.clear(rig.store, other)
    model = other and erasures.MODEL
    return (
        erasures.clear(rig.store, model) and rig.erasures.check(rig.store, f"a clear of {model or 'all'}") and planted
    )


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
    "cache cleared": Fault("cache", clear),
}
