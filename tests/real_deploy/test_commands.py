"""The command lines in deploy/, as another user on a read-only root. systemd, Docker and a kubelet don't run here."""

import json
import os
import shlex
import subprocess

import psutil
import pytest

from tests.real_deploy.programs import confined, get, running
from tests.support.deploy_files import ENGINE_POD, SERVICE, STORE_POD, instruction, variables
from tests.support.kv import Pool
from tests.support.waiting import eventually, until_store_answers

pytestmark = pytest.mark.skipif(os.getuid() != 0, reason="needs the right to change its uid")
SMALL = {"KVLIFT_HOST_SIZE": "16MB"}
TOKENS, BLOCKS = range(256), range(16)


def made(folder, mode, owner=0):
    folder.mkdir()
    folder.chmod(mode)
    os.chown(folder, owner, owner)
    return folder


def stop(sandbox):
    """As a service manager does. bwrap passes on the status, but no signal."""
    psutil.Process(sandbox.pid).children(recursive=True)[-1].terminate()
    assert sandbox.wait(30) == 0


def test_the_unit_keeps_its_kv_over_a_restart(folder):
    # The one account that every system has stands in for kvlift's.
    pool, nobody = Pool(), 65534
    words = [str(nobody) if word == SERVICE["Group"] else word for word in shlex.split(SERVICE["ExecStart"])]
    mounts = {"/tmp": made(folder / "tmp", 0o1777)}
    for kind, parent in (("Runtime", "/run"), ("Cache", "/var/cache")):
        own = made(folder / kind, int(SERVICE[f"{kind}DirectoryMode"], 8), nobody)
        mounts[f"{parent}/{SERVICE[f'{kind}Directory']}"] = own
    for restarted in (False, True):
        with running(*confined(words, nobody, mounts, SMALL | dict([SERVICE["Environment"].split("=")]))) as store:
            eventually(lambda: get(f"http://{words[-1]}/health") == "ok\n")
            with pool.cache(store=folder / "Runtime/store.sock") as cache:
                if restarted:
                    pool.assert_restores(cache, TOKENS, pool[BLOCKS], tier="disk")
                cache.save(TOKENS, BLOCKS)
            stop(store)


def test_the_images_default_command(folder):
    pool, uid = Pool(), int(instruction("USER").partition(":")[0])
    mounts = {"/tmp": made(folder / "tmp", 0o1777), "/run/kvlift": made(folder / "run", 0o750, uid)}
    with running(*confined(instruction("ENTRYPOINT") + instruction("CMD"), uid, mounts, SMALL)) as store:
        until_store_answers(folder / "run/store.sock")
        with pool.cache(store=folder / "run/store.sock") as cache:
            cache.save(TOKENS, BLOCKS).result()
            pool.assert_restores(cache, TOKENS, pool[BLOCKS])
        stop(store)


def test_the_pods_probes_pass_and_the_engines_pod_reaches_the_store(folder):
    def mounts(pod, container):
        places = {own["name"]: own.get("hostPath", {}).get("path", "empty").replace("/", "-") for own in pod["volumes"]}
        for name in places.values():
            if not (folder / name).exists():
                made(folder / name, 0o777 if name == "empty" else 0o755)
        return {own["mountPath"]: folder / places[own["name"]] for own in container["volumeMounts"]}

    (first,), (store,), (engine,) = STORE_POD["initContainers"], STORE_POD["containers"], ENGINE_POD["containers"]
    subprocess.run(confined(first["command"], 0, mounts(STORE_POD, first)), check=True)
    words, uid = instruction("ENTRYPOINT") + store["args"], store["securityContext"]["runAsUser"]
    with running(*confined(words, uid, mounts(STORE_POD, store), variables(store) | SMALL)) as sandbox:
        ports = {own["name"]: own["containerPort"] for own in store["ports"]}
        for probe in (store[f"{kind}Probe"]["httpGet"] for kind in ("startup", "readiness", "liveness")):
            # A kubelet doesn't come by 127.0.0.1.
            eventually(lambda probe=probe: get(f"http://127.0.0.2:{ports[probe['port']]}{probe['path']}") == "ok\n")

        theirs = mounts(ENGINE_POD, engine) | {"/tmp": made(folder / "engine", 0o1777)}
        read_only = [own["mountPath"] for own in engine["volumeMounts"] if own.get("readOnly")]
        groups = ENGINE_POD["securityContext"]["supplementalGroups"]
        doctor = confined(["kvlift", "doctor", "--json"], 4242, theirs, variables(engine), groups, read_only)
        report = json.loads(subprocess.run(doctor, capture_output=True).stdout)
        assert report["ok"], report
        assert "kvlift_chunks 4.0" in get(f"http://127.0.0.2:{ports['http']}/metrics")
        stop(sandbox)
