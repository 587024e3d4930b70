"""The files in deploy/ before systemd's checker, Kubernetes' API server and Prometheus."""

import json
import math
import re
import subprocess
import sys
from urllib.parse import urlencode

import prometheus_client

from tests.real_deploy.programs import KVLIFT, get, running
from tests.support import deploy_files
from tests.support.deploy_files import CHOICES, DEPLOY, FLEET_POD, ROOT, SERVICE, variables
from tests.support.kv import Pool
from tests.support.waiting import eventually


def test_systemd_finds_no_fault_in_the_unit(folder):
    def verify(text):
        (folder / "kvlift.service").write_text(text)
        done = subprocess.run(["systemd-analyze", "verify", folder / "kvlift.service"], capture_output=True, text=True)
        return [line for line in done.stderr.splitlines() if "kvlift" in line]

    # It wants the program to exist.
    unit = (DEPLOY / "kvlift.service").read_text().replace(SERVICE["ExecStart"].split()[0], sys.executable)
    assert verify(unit) == []
    assert verify(unit.replace("KillMode", "KilMode"))


def test_kubernetes_accepts_the_manifests(folder, stack):
    key, etcd = folder / "key", "http://127.0.0.1:2379"
    subprocess.run(["openssl", "genrsa", "-out", key], check=True, capture_output=True)
    (folder / "tokens").write_text("test,test,test,system:masters\n")
    log = stack.enter_context((folder / "log").open("w"))
    stack.enter_context(running("etcd", "--data-dir", folder / "etcd", stderr=log))
    flags = {
        "etcd-servers": etcd,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "endpoint-reconciler-type": "none",
        "cert-dir": folder,
        "token-auth-file": folder / "tokens",
        "service-account-issuer": "test",
        "service-account-key-file": key,
        "service-account-signing-key-file": key,
    }
    stack.enter_context(running("kube-apiserver", *(f"--{name}={own}" for name, own in flags.items()), stderr=log))

    def kubectl(*words, text=""):
        server = "--server=https://127.0.0.1:6443", f"--certificate-authority={folder}/apiserver.crt", "--token=test"
        own = "--kubeconfig=/dev/null", f"--cache-dir={folder}"
        return subprocess.run(["kubectl", *own, *server, *words], input=text, capture_output=True, text=True)

    eventually(lambda: not kubectl("get", "namespace", "default").returncode, seconds=120)
    manifests, apply = (DEPLOY / "kubernetes.yaml").read_text(), ("apply", "--validate=strict", "-f", "-")
    assert kubectl(*apply, "--dry-run=server", text=manifests.replace("livenessProbe", "liveProbe")).returncode
    done = kubectl(*apply, text=manifests)
    assert (done.stderr, done.stdout) == ("", "daemonset.apps/kvlift created\ndeployment.apps/vllm created\n")

    done = kubectl(*apply, text=(DEPLOY / "fleet.yaml").read_text())
    assert (done.stderr, done.stdout.count(" created\n")) == ("", 5)
    # The guide's commands make the Secrets that the replicas name.
    guide = (ROOT / "docs/fleet.md").read_text().replace("\\\n", "")
    for command in re.findall(r"^kubectl (create secret .*)", guide, re.MULTILINE):
        assert not kubectl(*command.replace("=kvlift.key", f"={key}").split()).returncode
    (engine,) = FLEET_POD["containers"]
    (volume,) = FLEET_POD["volumes"]

    def secret(name):
        return json.loads(kubectl("get", "secret", name, "-o", "json").stdout)["data"]

    assert "AWS_SECRET_ACCESS_KEY" in secret(engine["envFrom"][0]["secretRef"]["name"])
    (key_name,) = secret(volume["secret"]["secretName"])
    assert variables(engine)["KVLIFT_ENCRYPTION_KEY_FILE"] == f"{engine['volumeMounts'][0]['mountPath']}/{key_name}"


def test_prometheus_answers_every_query_of_the_dashboard(folder, stack):
    """The store is real. The engines are their exporter, fed with every metric."""
    flags = "--store", folder / "s", "--host-size", "8MB", "--disk-path", folder / "disk", "--http", "9425"
    flags += "--object-url", f"file://{folder}/shared"
    stack.enter_context(running(*KVLIFT, "serve", *flags))
    engines = {port: deploy_files.EngineMetrics(prefix) for port, prefix in enumerate(CHOICES["engine"], 8000)}
    for port, engine in engines.items():
        stack.callback(prometheus_client.start_http_server(port, "127.0.0.1", engine.registry)[0].shutdown)
    job = {"job_name": "kvlift", "static_configs": [{"targets": [f"127.0.0.1:{port}" for port in (9425, *engines)]}]}
    (folder / "yaml").write_text(json.dumps({"global": {"scrape_interval": "500ms"}, "scrape_configs": [job]}))
    flags = f"--config.file={folder}/yaml", f"--storage.tsdb.path={folder}/data", "--web.listen-address=127.0.0.1:9090"
    stack.enter_context(running("prometheus", *flags, "--log.level=error"))
    eventually(lambda: get("http://127.0.0.1:9425/health"))
    with Pool().cache(store=folder / "s") as cache:
        cache.save(range(256), range(16))

    def values(query):
        page = get(f"http://127.0.0.1:9090/api/v1/query?{urlencode({'query': query})}")
        return [float(own["value"][1]) for own in json.loads(page)["data"]["result"]] if page else []

    def scraped_while_busy():
        for engine in engines.values():
            engine.advance()
        return len(values("count_over_time(up[1m]) > 3")) == 3

    eventually(scraped_while_busy, seconds=60)
    for store in CHOICES["store"]:
        for query, _ in deploy_files.queries(store if store in CHOICES["engine"] else "vllm:kvlift", store):
            # This store has no cluster.
            if "(kvlift_cluster_" not in query:
                found = values(query)
                assert found, query
                assert all(map(math.isfinite, found)), query
    # The exporter gives as many tokens to each of loaded, the engine's and missed.
    share, _ = next(deploy_files.queries("vllm:kvlift", "kvlift"))
    assert math.isclose(*values(share), 1 / 3, rel_tol=0.1)
    assert not values("kvlift_no_such_metric")
