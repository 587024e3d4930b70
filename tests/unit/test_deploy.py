"""The files in deploy/ name only what kvlift has. `make test-deploy` gives them to the real tools."""

import json
import re
import shlex
import tomllib
from urllib.parse import urlsplit

import pytest
from packaging.requirements import Requirement
from typer.main import get_command

from kvlift.cli import app
from kvlift.config import load_settings
from tests.support import deploy_files
from tests.support.deploy_files import (
    CHOICES,
    ENGINE_POD,
    FLEET_POD,
    ROOT,
    ROUTER_POD,
    SERVICE,
    STORE_POD,
    instruction,
    variables,
)

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def test_the_dashboard_offers_the_prefixes_that_are_exported():
    source = "".join(path.read_text() for path in (ROOT / "src/kvlift").rglob("*.py"))
    assert {*re.findall(r'PREFIX = "([a-z:]+)_"', source)} == {*CHOICES["store"]}
    assert {*CHOICES["engine"]} == {*CHOICES["store"]} - {"kvlift"}


def test_each_query_names_exported_series_and_their_labels():
    (metrics := deploy_files.EngineMetrics("x:kvlift")).advance()
    exported = {
        sample.name: {*sample.labels, "instance"} for family in metrics.registry.collect() for sample in family.samples
    }
    found = [*deploy_files.queries("x:kvlift", "x:kvlift")]
    assert len(found) > 20
    for query, legend in found:
        grouped = {*re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query)))}
        names = re.findall(r"x:\w+", query)
        assert grouped <= exported[names[0]], query
        assert {*re.findall(r"{{(\w+)}}", legend)} <= grouped, query
        for name in names:
            assert name in exported
            assert (f"rate({name}[" in query) == name.endswith(("_total", "_bucket")), query


@pytest.mark.parametrize(
    ("words", "environment"),
    [
        (shlex.split(SERVICE["ExecStart"])[1:], dict([SERVICE["Environment"].split("=")])),
        (instruction("CMD"), {}),
        (STORE_POD["containers"][0]["args"], variables(STORE_POD["containers"][0])),
        (ENGINE_POD["containers"][0]["command"][1:], variables(ENGINE_POD["containers"][0])),
    ],
    ids=["systemd", "docker", "store", "engine"],
)
def test_each_command_line_is_understood(words, environment):
    given = get_command(app).commands[words[0]].make_context(words[0], words[1:]).params
    settings = load_settings({"store": given["store"]}, environment)
    assert (str(settings.store), settings.notices) == ("/run/kvlift/store.sock", ())


def test_the_fleets_router_listens_to_what_its_replicas_publish():
    (engine,) = FLEET_POD["containers"]
    settings = load_settings({}, variables(engine))
    assert (settings.object_url, settings.notices) == ("s3://my-bucket/kv", ())
    block_size, _, events = engine["args"]
    router_flags = ROUTER_POD["containers"][0]["args"]
    assert block_size.replace("--", "--kv-event-") in router_flags
    assert f"--kv-event-model={engine['command'][-1]}" in router_flags
    for url in router_flags[router_flags.index("--worker-urls") + 1 :]:
        for flag, key in (("--kv-event-source", "endpoint"), ("--kv-event-replay-source", "replay_endpoint")):
            assert f"{flag}={url}={json.loads(events)[key].replace('*', urlsplit(url).hostname)}" in router_flags


def test_the_stores_image_has_every_dependency_but_torch():
    lines = re.findall(r"pip install --no-cache-dir ([a-z][\w -]*)", deploy_files.DOCKERFILE)
    extras = PROJECT["optional-dependencies"]
    needs = [*PROJECT["dependencies"], *extras["mooncake"], *extras["s3"], *extras["encryption"]]
    assert {*" ".join(lines).split()} == {Requirement(need).name for need in needs} - {"torch"}
