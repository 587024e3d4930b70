"""kvlift as its users get it: installed outside the checkout, and beside an engine. This needs the package index."""

import json
import os
import subprocess
import sys
import venv
from importlib import metadata

import pytest
from packaging.requirements import Requirement

from kvlift.engines.releases import SGLANG, VLLM
from tests.integration.test_demo import tiny_model
from tests.support import ROOT

ENGINES = [f"vllm=={VLLM.oldest}.0", f"vllm=={VLLM.newest}.0", f"sglang=={SGLANG.newest}"]
# Not every mirror of the index has the releases of these that SGLang pins.
LEFT_OUT = """
    flashinfer-python sgl-deep-ep sgl-deep-gemm sgl-deepseek-recipe sgl-fa3 sgl-flash-mla sglang-kernel tml-renderers
"""
UNSET = "PYTHONPATH", "PYTHONDONTWRITEBYTECODE"


def run(*words, cwd, **options):
    variables = {name: value for name, value in os.environ.items() if name not in UNSET}
    done = subprocess.run([*map(str, words)], cwd=cwd, env=variables, capture_output=True, text=True, **options)
    assert not done.returncode, done.stdout + done.stderr
    return done.stdout


def uv(*words, cwd, **options):
    return run("uv", "--quiet", "--no-config", *words, cwd=cwd, **options)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    uv("build", "--wheel", "--python", sys.executable, "--out-dir", folder, ROOT, cwd=folder)
    (built,) = folder.glob("*-py3-none-any.whl")
    return built


def lend(name, folder):
    """Link a package of this environment, and all that it needs, into a folder.

    That must never be one that an installer writes to, or it would write through the links.
    """
    found = metadata.distribution(name)
    for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
        if not (folder / top).exists():
            (folder / top).symlink_to(found.locate_file(top))
    for need in map(Requirement, found.requires or ()):
        if not need.marker or need.marker.evaluate({"extra": ""}):
            lend(need.name, folder)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_doctor_and_demo_run(source, tmp_path, request):
    venv.create(tmp_path / "venv", symlinks=True)
    python, kvlift = tmp_path / "venv/bin/python", tmp_path / "venv/bin/kvlift"
    (site,), lent = tmp_path.glob("venv/lib/*/site-packages"), tmp_path / "lent"
    (site / "lent.pth").write_text(str(lent))
    lent.mkdir()
    # Installing torch would take a minute, and say nothing about kvlift.
    lend("torch", lent)
    address = request.getfixturevalue("wheel") if source == "wheel" else f"git+{ROOT.as_uri()}"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", address, cwd=tmp_path)
    assert not (site / "torch").exists()
    assert run(python, "-c", "import kvlift; print(kvlift.__file__)", cwd=tmp_path).startswith(str(site))

    findings = json.loads(run(kvlift, "doctor", "--json", cwd=tmp_path))["findings"]
    assert (findings[-1]["check"], findings[-1]["status"]) == ("round trip", "ok")

    # Only now, since it brings some of what kvlift must declare itself.
    lend("transformers", lent)
    # The real model takes a minute, so only one install runs it.
    tier, flags = ("disk", ["--disk"]) if source == "wheel" else ("host", ["--model", tiny_model(tmp_path / "model")])
    report = json.loads(run(kvlift, "demo", "--json", *flags, cwd=tmp_path))
    assert (report["identical"], report["restored_by_tier"]) == (True, {tier: report["restored_tokens"]})
    assert report["restored_tokens"] >= 2000
    assert source != "wheel" or "Marta" in report["answer"]


@pytest.mark.parametrize("engine", ENGINES)
def test_an_engine_keeps_its_packages_and_gains_few(engine, wheel, tmp_path):
    """The official CUDA release, resolved from the index's metadata: its wheels are gigabytes."""
    left_out = LEFT_OUT.split() if engine.startswith("sglang") else []
    (tmp_path / "overrides").write_text("".join(f'{name}; sys_platform == "none"\n' for name in left_out))

    def resolve(*needs):
        flags = "--python", sys.executable, "--python-version", "3.12", "--no-header", "--no-annotate", "-o", "pins"
        uv("pip", "compile", *flags, "--overrides", "overrides", "-", cwd=tmp_path, input="\n".join(needs))
        return {*(tmp_path / "pins").read_text().splitlines()}

    # A mirror may list a new release in one answer and not in the next. A real conflict shows both times.
    for _ in range(2):
        (tmp_path / "pins").unlink(missing_ok=True)
        alone = resolve(engine)
        # The file's pins now stand for what is installed: they are kept, unless kvlift rules one out.
        beside = resolve(engine, f"kvlift[s3,encryption] @ {wheel.as_uri()}")
        if alone < beside:
            break
    print(f"{engine} has {len(alone)} packages, and gains {sorted(own.split()[0] for own in beside - alone)}")
    assert engine in alone
    assert alone < beside
    assert {"obstore", "cryptography"} <= {own.partition("==")[0] for own in beside}
    assert len(beside - alone) <= 10
