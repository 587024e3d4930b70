"""One soak: faults for a time, then recovery, then rest, and a verdict on all three."""

import random
import signal
import statistics
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from kvlift.units import MIB, format_size
from tests.real_fleet.servers import SECRET as S3_SECRET
from tests.soak.bucket import QUOTA
from tests.soak.faults import FAULTS
from tests.soak.rig import START_SECONDS, Rig
from tests.soak.slate import CALLS, DEADLINES, TIERS
from tests.soak.truth import SALTS
from tests.support.kv import alive

TICK_SECONDS = 0.1
FAULT_EVERY_SECONDS, LONGEST_FAULT_SECONDS = 10, 12
LEAST_FAULTS_A_SECOND = 100 / 1800
LAST_STORE_FROM = 0.4
"""The share of the run after which the store is only frozen, so that its leaks have time to add up."""
MOST_GROWTH, MOST_WHILE_WARMING, WARM_SECONDS = 4 * MIB, 16 * MIB, 300
"""In a short run, a client may meet its first long prompt late."""
QUOTA_TOLERANCE = 0.25
# What kvlift says after an exception that it didn't expect. The soak damages nothing that could excuse one.
SURPRISES = ("Traceback", "kvlift could not load", "kvlift dropped a save")
SECRETS = (S3_SECRET, "tenant-", *filter(None, SALTS))
"""No log may have a credential or a salt."""


class Finding(NamedTuple):
    ok: bool
    text: str


def soak(seconds, logs, faults=FAULTS, patience=120, is_encrypted=False):
    """The verdict, by check. Hits must be back, and then all at rest, within `patience` seconds each."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, closing(Rig(Path(folder), logs, is_encrypted)) as rig:
        return _Run(rig, seconds, faults, patience).verdict()


class _Run:
    def __init__(self, rig, seconds, faults, patience):
        self.rig, self.seconds, self.faults, self.patience = rig, seconds, faults, patience
        self.injected, self.crashes = Counter(), []
        self.memory = defaultdict(list)
        self.started = self.sampled = time.monotonic()

    def verdict(self):
        rig = self.rig
        self._until(
            lambda: all(own.slate.idle or not alive(own.process) for own in rig.clients.values()), START_SECONDS
        )
        assert all(slate.idle for slate in rig.slates), f"a client did not start: see {rig.logs}"
        before = self._handles()
        rig.pause(False)
        self._inject()
        print(f"{self.elapsed:6.0f} s  the last fault has ended", flush=True)
        findings = {"hits": self._recovery(), "memory": self._growth()}
        self._until(self._bucket_is_full, self.patience, tick_seconds=1)
        rig.pause(True)
        deadline = time.monotonic() + self.patience
        self._until(lambda: all(slate.idle for slate in rig.slates), self.patience)
        for client in self._schedulers():
            client.slate.must_compare = True
        findings["events"] = self._at_rest(self._events, deadline)
        findings["leases"] = self._at_rest(self._leases, deadline)
        findings["tables"] = self._at_rest(self._tables, deadline)
        findings["quota"] = self._quota()
        findings["descriptors"] = self._at_rest(lambda: self._descriptors(before), deadline)
        findings["erasures"] = self._erasures()
        findings["bystanders"] = self._bystanders()
        findings["exits"] = self._exits()
        return {"bytes": self._bytes(), "deadlines": self._deadlines(), **findings, "faults": self._faults()}

    def _inject(self):
        """Deal the faults like cards, so that even a short run has had them all."""
        self.started, deck, under_way = time.monotonic(), [], {}
        gap = min(FAULT_EVERY_SECONDS, self.seconds / (len(self.faults) + 1))
        with ThreadPoolExecutor(len(self.faults)) as threads:
            while ((self.elapsed < self.seconds or self._owed()) and not self.crashes) or under_way:
                self._until(lambda: False, random.uniform(0.5, 1.5) * gap)
                for victim in [victim for victim, (_, outcome) in under_way.items() if outcome.done()]:
                    self._note(*under_way.pop(victim))
                if not deck or self.elapsed > self.seconds or self.crashes:
                    deck = [] if self.crashes else self._shuffle()
                if name := next((name for name in deck if self.faults[name].victim not in under_way), None):
                    deck.remove(name)
                    # Most are shorter than any deadline, and some longer than all.
                    lasts = min(LONGEST_FAULT_SECONDS, self.seconds / 6) * random.uniform(0.3, 1) ** 2
                    print(f"{self.elapsed:6.0f} s  {name}", flush=True)
                    under_way[self.faults[name].victim] = (
                        name,
                        threads.submit(self.faults[name].inject, self.rig, lasts),
                    )

    def _shuffle(self):
        early = self.elapsed < LAST_STORE_FROM * self.seconds
        names = [name for name, fault in self.faults.items() if early or not fault.ends_store]
        names = self._owed() if self.elapsed > self.seconds else names
        return sorted(
            names, key=lambda name: (name in self.injected or not self.faults[name].ends_store, random.random())
        )

    def _owed(self):
        return [name for name in self.faults if not self.injected[name] and self.elapsed < self.seconds + self.patience]

    def _note(self, name, outcome):
        if error := outcome.exception():
            self.crashes.append(f"{name}: {error!r}")
        elif outcome.result() is not False:
            self.injected[name] += 1
        else:
            print(f"{self.elapsed:6.0f} s  ({name} is dealt again)", flush=True)

    @property
    def elapsed(self):
        return time.monotonic() - self.started

    def _until(self, condition, seconds, tick_seconds=TICK_SECONDS):
        deadline = time.monotonic() + seconds
        while not (met := condition()) and time.monotonic() < deadline:
            time.sleep(tick_seconds)
            if time.monotonic() > self.sampled + min(5, self.seconds / 40):
                self.sampled = time.monotonic()
                for process in self.rig.survivors.values():
                    with suppress(psutil.NoSuchProcess):
                        # Less the arena, and the libraries' files.
                        used = process.memory_info()
                        self.memory[process].append(used.rss - used.shared)
        return met

    def _at_rest(self, check, deadline):
        finding = check()
        while not finding.ok and time.monotonic() < deadline:
            time.sleep(TICK_SECONDS)
            finding = check()
        return finding

    def _tokens(self):
        return Counter({tier: sum(own.tokens[n] for own in self.rig.slates) for n, tier in enumerate(TIERS)})

    def _recovery(self):
        slates, tokens, began = self.rig.slates, self._tokens(), time.monotonic()
        checked = [slate.checked_bytes for slate in slates]

        def lacking():
            clients = zip(self.rig.clients, slates, checked, strict=True)
            starved = [name for name, slate, before in clients if slate.checked_bytes == before]
            return [tier for tier in TIERS if self._tokens()[tier] == tokens[tier]] + starved

        ok = self._until(lambda: not lacking(), self.patience)
        served = ", ".join(f"{tokens:,} {tier}" for tier, tokens in self._tokens().items())
        back = "every tier and client again" if ok else f"none for {' or '.join(lacking())}"
        return Finding(ok, f"tokens: {served}; {back} within {time.monotonic() - began:.0f} s of the last fault")

    def _growth(self):
        """From the second quarter of each process's life, when it is warm, to the last."""
        growth, sizes = {}, []
        for name, process in self.rig.survivors.items():
            if not (quarter := len(samples := self.memory[process]) // 4) or not alive(process):
                return Finding(False, f"{name} did not live long enough to tell")
            warm, last = statistics.median(samples[quarter : 2 * quarter]), statistics.median(samples[-quarter:])
            growth[name] = last - warm
            sizes.append(f"{name} {warm / MIB:.1f} to {last / MIB:.1f}")
        most = MOST_GROWTH if self.seconds >= WARM_SECONDS else MOST_WHILE_WARMING
        return Finding(max(growth.values()) <= most, f"MiB: {', '.join(sizes)}")

    def _leases(self):
        if not (survey := self.rig.store.survey()):
            return Finding(False, "the store doesn't answer")
        in_chunks = sum(tiers.get("host", (0, 0))[1] for tiers in survey.models.values())
        left = {
            "leases": survey.gauges["leases"],
            "bytes promised": survey.gauges["promised_bytes"],
            "bytes in no chunk": survey.gauges["stored_bytes"] - in_chunks,
            "blocks held": sum(slate.held for slate in self.rig.slates),
            "busy clients": sum(not slate.idle for slate in self.rig.slates),
        }
        return Finding(not any(left.values()), ", ".join(f"{count} {what}" for what, count in left.items()))

    def _schedulers(self):
        return [client for name, client in self.rig.clients.items() if "scheduler" in name]

    def _events(self):
        events = self._total("events")
        wrong = self._total("wrong_events")
        text = f"{wrong} of {events:,} broke the routers' rules"
        differing = [client.name for client in self._schedulers() if client.slate.must_compare]
        if differing:
            outdated = self._total("outdated_chunks")
            return Finding(False, f"{text}; {outdated} chunks outdated, and no agreement for {' or '.join(differing)}")
        return Finding(events > 0 and not wrong, f"{text}; at rest the routers agree with the store")

    def _tables(self):
        left = []
        for name, store in self.rig.stores.items():
            tables = store.tables()
            if not tables:
                return Finding(False, f"{name} doesn't answer")
            sizes = tables["must_be_empty"]
            num_schedulers = len(self._schedulers()) if store is self.rig.store else 0
            sizes["watchers too many"] = max(0, tables["watchers"] - num_schedulers)
            left += [f"{name} has {size} {what}" for what, size in sizes.items() if size]
        hints = self._total("hints")
        text = ", ".join(left) or "no pin, retention, prefetch, write or deletion is left"
        return Finding(hints > 0 and not left, f"after {hints:,} hints, {text}")

    def _bucket_is_full(self):
        """It may have been cleared a moment ago."""
        has_evicted = self.rig.object_gauge("evicted_chunks")
        return has_evicted and self.rig.bucket.stored_bytes() >= (1 - QUOTA_TOLERANCE / 2) * QUOTA

    def _quota(self):
        share = self.rig.bucket.stored_bytes() / QUOTA
        written = (self.rig.object_gauge("written_bytes") or 0) / QUOTA
        damaged = self.rig.object_gauge("damaged_chunks")
        text = f"the bucket holds {share:.0%} of it; the last stores wrote {written:.1f} times it"
        return Finding(abs(share - 1) <= QUOTA_TOLERANCE, f"{text}, and met {damaged} damaged objects")

    def _handles(self):
        # As a service does with idle ones. Whichever a store then keeps open has leaked.
        self.rig.bucket.proxy.close_connections()
        time.sleep(TICK_SECONDS)
        handles = Counter()
        for name, store in self.rig.stores.items():
            # The object tier starts these as it needs them, up to a fixed number.
            handles[f"{name}'s threads"] -= (store.tables() or {}).get("pooled_threads", 0)
        for name, process in self.rig.survivors.items():
            with suppress(psutil.NoSuchProcess, FileNotFoundError):
                handles[f"{name}'s descriptors"] = process.num_fds()
                handles[f"{name}'s threads"] += process.num_threads()
                handles[f"{name}'s arenas"] = Path(f"/proc/{process.pid}/maps").read_text().count("kvlift-arena")
        return handles

    def _descriptors(self, before):
        if dead := [name for name, process in self.rig.survivors.items() if not alive(process)]:
            return Finding(False, f"{dead[0]} is dead")
        if more := self._handles() - before:
            return Finding(False, ", ".join(f"{what} are up by {count}" for what, count in more.items()))
        return Finding(True, "no more descriptors, threads or mapped arenas than at the start")

    def _exits(self):
        rig = self.rig
        for slate in rig.slates:
            slate.stopped = True
        statuses = {name: client.end(DEADLINES["flush"]) for name, client in rig.clients.items()}
        statuses |= {name: store.end(signal.SIGTERM) for name, store in rig.stores.items()}
        problems = self.crashes + [f"{name} exited with {status}" for name, status in statuses.items() if status]
        if not self._until(lambda: not any(map(alive, rig.store.children)), self.patience):
            problems.append("a store's child outlived it")
            for child in filter(alive, rig.store.children):
                child.kill()
        for name in statuses:
            log = (rig.logs / f"{name}.log").read_text(errors="replace")
            problems += [f"{name}.log has {words!r}" for words in (*SURPRISES, *SECRETS) if words in log]
        return Finding(not problems, "; ".join(problems) or "no crash, no unexpected exception and no process left")

    def _erasures(self):
        checked, leaks = self.rig.erasures.checked, self.rig.erasures.leaks
        found = f"in {'; '.join(leaks)}" if leaks else "in no arena, file or object"
        return Finding(checked > 0 and not leaks, f"after {checked} erasures, the mark was {found}")

    def _bystanders(self):
        erasures = self.rig.erasures
        lost = f"lost KV in {' and '.join(erasures.losses)}" if erasures.losses else "kept their KV"
        return Finding(
            erasures.bystanders > 0 and not erasures.losses,
            f"after {erasures.bystanders} erasures of a tenant, others {lost}",
        )

    def _total(self, name):
        return sum(getattr(slate, name) for slate in self.rig.slates)

    def _bytes(self):
        wrong, checked = self._total("wrong_bytes"), self._total("checked_bytes")
        return Finding(checked > 0 and not wrong, f"{wrong:,} wrong in {format_size(checked)} restored")

    def _deadlines(self):
        slowest = {call: max(slate.slowest[n] for slate in self.rig.slates) for n, call in enumerate(CALLS)}
        each = ", ".join(f"{call} {seconds:.1f} of {DEADLINES[call]:.0f}" for call, seconds in slowest.items())
        late = self._total("late")
        return Finding(not late, f"{late} of {self._total('calls'):,} calls late; the slowest, in seconds: {each}")

    def _faults(self):
        total, least = self.injected.total(), self.seconds * LEAST_FAULTS_A_SECOND
        each = ", ".join(f"{self.injected[name]} {name}" for name in FAULTS)
        besides = f"besides {self._total('aborts'):,} aborts and {self._total('resets')} resets"
        return Finding(total >= least and all(self.injected[name] for name in FAULTS), f"{total}: {each}; {besides}")
