"""The processes of a soak: Mooncake's master and an owner, an S3 server, three stores, and their clients."""

import json
import mmap
import multiprocessing.forkserver
import os
import signal
import struct
import subprocess
import sys
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psutil

from kvlift.client import BlockingClient, StoreDown
from kvlift.tiers.encryption import ChunkCipher
from kvlift.units import MIB
from tests.real_fleet.servers import aws_variables
from tests.real_mooncake.servers import Cluster
from tests.soak import clients
from tests.soak.bucket import QUOTA, SharedBucket
from tests.soak.erasures import Erasures, SecretKeeper
from tests.soak.slate import Slate
from tests.support.kv import alive
from tests.support.waiting import eventually

HOST, DISK, POOL = 4 * MIB, 24 * MIB, 192 * MIB
START_SECONDS, MAX_AGE_SECONDS = 120, 3
# Those called mortal are killed again and again. The others live through the whole run, so that leaks add up.
CLIENTS = {
    "cache": (clients.Library, {"model": "dense", "packing": "off"}),
    "hybrid cache": (clients.Library, {"model": "hybrid", "packing": "off"}),
    "scheduler": (clients.Scheduler, {}),
    "claimant": (clients.Claimant, {}),
    "remote cache": (clients.Library, {"model": "dense", "packing": "off"}),
    "mortal cache": (clients.Library, {"model": "dense", "packing": "on"}),
    "mortal scheduler": (clients.Scheduler, {}),
}

# A client starts without the seconds that importing torch takes.
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload([clients.__name__])


class Client:
    def __init__(self, name, store, logs):
        self.name, self.slate = name, _processes.RawValue(Slate)
        self._arguments = (*CLIENTS[name], store, self.slate, logs / f"{name}.log")
        self.slate.paused = True
        self.start()

    def start(self):
        self._process = _processes.Process(target=clients.run, args=self._arguments, daemon=True)
        self._process.start()
        self.process = psutil.Process(self._process.pid)

    def end(self, within=0):
        """Returns its exit status, which is that of SIGKILL if it has lived for so long."""
        self._process.join(within)
        self._process.kill()
        self._process.join()
        self.slate.close()
        return self._process.exitcode


class Store:
    def __init__(self, name, rig, bucket, is_encrypted, *flags):
        """Its object tier is the `SharedBucket`, or else a folder of its own."""
        self.path, self.disk = rig.tmpdir / f"kvlift-{os.getuid()}" / f"{name}.sock", rig.drive / name
        self._log, self.children = rig.logs / f"{name}.log", set()
        self.bucket = bucket
        self.cipher = ChunkCipher.from_file(rig.key_file) if is_encrypted else None
        self._object_folder = rig.key_file.with_name(f"{name}-objects")
        self._object_folder.mkdir(mode=0o700)
        self._tables_file = rig.logs / f"{name}-tables.json"
        object_url = bucket.url if bucket else f"file://{self._object_folder}"
        self._command = [sys.executable, "-m", "kvlift.cli", "serve", f"--store={self.path}", f"--host-size={HOST}"]
        self._command += [f"--object-url={object_url}", f"--object-size={QUOTA}", *flags]
        if any(flag.startswith("--disk-size") for flag in flags):
            self._command.append(f"--disk-path={self.disk}")
        if is_encrypted:
            self._command.append(f"--encryption-key-file={rig.key_file}")
        path = filter(None, [str(Path(__file__).with_name("site")), os.environ.get("PYTHONPATH")])
        own = {"TMPDIR": str(rig.tmpdir), "SOAK_CLOCK": str(rig.clock_file), "PYTHONPATH": os.pathsep.join(path)}
        own["SOAK_TABLES"] = str(self._tables_file)
        inherited = {name: value for name, value in os.environ.items() if not _redirects_s3(name)}
        self._variables = inherited | own | aws_variables(rig.bucket.proxy.port)
        self.start()

    def start(self):
        with self._log.open("a") as log:
            self.process = psutil.Popen(self._command, env=self._variables, stdout=log, stderr=log)
        eventually(lambda: self.survey() or self.process.poll() is not None, START_SECONDS)

    def survey(self):
        with suppress(StoreDown), closing(BlockingClient.connect(self.path)) as store:
            return store.contents()
        return None

    def tables(self):
        """What `site/store_tables.py` says. None if the store is dead."""
        if not self.survey():
            return None
        self._tables_file.unlink(missing_ok=True)
        self.process.send_signal(signal.SIGUSR1)
        eventually(lambda: self._tables_file.exists() or not alive(self.process))
        assert self._tables_file.exists(), self._log.read_text()[-1000:]
        return json.loads(self._tables_file.read_text())

    def object_names(self):
        if self.bucket:
            return [chunk.name for chunk in self.bucket.chunks()]
        return [os.path.join(folder, name) for folder, _, names in os.walk(self._object_folder) for name in names]

    def read_object(self, name):
        return self.bucket.objects.read(name) if self.bucket else Path(name).read_bytes()

    def end(self, how=signal.SIGKILL):
        """Returns its exit status. Its children are noted, since they must follow."""
        with suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
            self.children = {child for child in (*self.children, *self.process.children()) if alive(child)}
            self.process.send_signal(how)
            self.process.wait(START_SECONDS)
        with suppress(psutil.NoSuchProcess):
            self.process.kill()
        return self.process.wait()


def _redirects_s3(variable):
    return variable.startswith("AWS_") or variable.lower().endswith("_proxy")


class Rig:
    def __init__(self, folder, logs, is_encrypted):
        """The stores that share the bucket are encrypted, or else the third is."""
        self.key_file = folder / "key"
        self.key_file.write_text(os.urandom(32).hex())
        self.drive, self.logs = folder / "drive", logs
        self.tmpdir, self.clock_file, self.erasures = folder / "tmp", folder / "clock", Erasures()
        self.drive.mkdir()
        self.tmpdir.mkdir()
        self.clock_file.write_bytes(struct.pack("d", 0))
        with ExitStack() as stack:
            self.bucket = stack.enter_context(closing(SharedBucket(folder / "s3")))
            multiprocessing.forkserver.ensure_running()
            self._clock = stack.enter_context(mmap.mmap(stack.enter_context(self.clock_file.open("r+b")).fileno(), 0))
            subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={DISK * 3 // 2}", "none", self.drive], check=True)
            stack.callback(subprocess.run, ["umount", "-l", self.drive])
            self.cluster = stack.enter_context(
                closing(Cluster(logs, "--enable_offload=false", "--offload_on_evict=false"))
            )
            self.owner = self.cluster.owner(POOL)
            pool = f"--cluster-master={self.cluster.address}", "--cluster-mode=standalone-store"
            self.store = Store(
                "store", self, self.bucket, is_encrypted, f"--disk-size={DISK}", "--tenant-share=0.5", *pool
            )
            stack.callback(self.store.end)
            self.disk = self.store.disk
            # As on another host, which has only RAM and the bucket.
            self.remote = Store("remote", self, self.bucket, is_encrypted, "--eviction=lru")
            stack.callback(self.remote.end)
            # Of its own, since a store with a max_age sends nothing to a pool.
            self.expiring = Store(
                "expiring", self, None, not is_encrypted, f"--disk-size={8 * MIB}", f"--max-age={MAX_AGE_SECONDS}s"
            )
            stack.callback(self.expiring.end)
            self.stores = {"store": self.store, "remote": self.remote, "expiring": self.expiring}
            for store in (self.store, self.expiring):
                store.secrets = SecretKeeper(store.path)
                stack.callback(store.secrets.cache.close)
            self.clients = {}
            for name in CLIENTS:
                store = self.remote if "remote" in name else self.store
                self.clients[name] = Client(name, store.path, logs)
                stack.callback(self.clients[name].end)
            self.bucket.wait_until_up()
            eventually(lambda: all(store.survey().gauges["object_up"] for store in self.stores.values()))
            self.close = stack.pop_all().close

    @property
    def slates(self):
        return [client.slate for client in self.clients.values()]

    @property
    def survivors(self):
        """By name, the processes whose memory and descriptors count."""
        lasting = {name: client.process for name, client in self.clients.items() if "mortal" not in name}
        return {name: store.process for name, store in self.stores.items()} | lasting

    @property
    def free_bytes(self):
        system = os.statvfs(self.drive)
        return system.f_bavail * system.f_frsize

    def object_gauge(self, name):
        """Summed over the stores that share the bucket. None unless both answer."""
        surveys = [self.store.survey(), self.remote.survey()]
        return sum(survey.gauges[f"object_{name}"] for survey in surveys) if all(surveys) else None

    def step_clock(self, seconds):
        struct.pack_into("d", self._clock, 0, struct.unpack("d", self._clock)[0] + seconds)

    def pause(self, paused):
        for slate in self.slates:
            slate.paused = paused
