"""What the files in deploy/ say."""

import json
import re
from configparser import ConfigParser
from string import Template

import prometheus_client
import yaml

from kvlift.metrics import METRICS, PrometheusExporter
from tests.support import ROOT

DEPLOY = ROOT / "deploy"

DASHBOARD = json.loads((DEPLOY / "grafana.json").read_text())
CHOICES = {own["name"]: own["query"].split(",") for own in DASHBOARD["templating"]["list"] if own["type"] == "custom"}
DOCKERFILE = (DEPLOY / "Dockerfile").read_text()
STORE_POD, ENGINE_POD = (
    own["spec"]["template"]["spec"] for own in yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())
)
FLEET_POD, ROUTER_POD = (
    own["spec"]["template"]["spec"]
    for own in yaml.safe_load_all((DEPLOY / "fleet.yaml").read_text())
    if "template" in own["spec"]
)

_unit = ConfigParser(interpolation=None)
_unit.read(DEPLOY / "kvlift.service")
SERVICE = _unit["Service"]


def instruction(name):
    (found,) = re.findall(rf"^{name} (.*)", DOCKERFILE, re.MULTILINE)
    return json.loads(found) if found.startswith("[") else found


def variables(container):
    return {own["name"]: own["value"] for own in container.get("env", ())}


def queries(engine, store):
    """Each of the dashboard's, as Grafana would send it, with its legend."""
    for panel in DASHBOARD["panels"]:
        for target in panel.get("targets", ()):
            query = Template(target["expr"]).substitute(engine=engine, store=store, __rate_interval="1m")
            yield query, target["legendFormat"]


class EngineMetrics:
    """Every declared metric, through the exporter that the engines' adapters use."""

    def __init__(self, prefix):
        self.registry = prometheus_client.CollectorRegistry()
        classes = {
            kind: lambda kind=kind, **given: getattr(prometheus_client, kind.title())(registry=self.registry, **given)
            for kind in ("counter", "gauge", "histogram")
        }
        self._exporter = PrometheusExporter(f"{prefix}_", classes, ["model_name"])

    def advance(self):
        readings = {name: {",".join(own.labels): [0.01] if own.buckets else 64} for name, own in METRICS.items()}
        self._exporter.observe(readings, "model")
