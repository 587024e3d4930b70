"""A client and a store of different protocols, with the real release 07e2d2f on one side. Each gets one clear line."""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import gettempdir

import pytest

import kvlift
from kvlift.units import MIB
from tests.support.faulty_tier import serving
from tests.support.kv import Pool
from tests.support.released import unpack_release

KVLIFT = [sys.executable, "-m", "kvlift.cli"]
ADVICE = "it speaks protocol 2, and this kvlift 7: install one release of kvlift for the store and its clients"


@pytest.fixture(scope="module")
def released_environment(tmp_path_factory):
    return os.environ | {"PYTHONPATH": str(unpack_release(tmp_path_factory.mktemp("release")))}


@pytest.fixture(scope="module")
def released_store(released_environment):
    """Its socket is where the commands look for this user's stores."""
    path = Path(gettempdir(), f"kvlift-{os.getuid()}", "released.sock")
    path.parent.mkdir(0o700, exist_ok=True)
    with subprocess.Popen(
        [*KVLIFT, "serve", "--host-size=1MB", f"--store={path}"],
        env=released_environment,
        stderr=subprocess.PIPE,
        text=True,
    ) as store:
        try:
            assert "serving" in store.stderr.readline()
            yield path
        finally:
            store.terminate()


def test_a_cache_refuses_a_released_store(released_store):
    with pytest.raises(kvlift.ConfigError, match=ADVICE):
        Pool().cache(store=released_store)


def test_clear_finds_a_released_store_and_does_not_pass_over_it(released_store):
    done = subprocess.run([*KVLIFT, "clear"], capture_output=True, text=True)
    (line,) = done.stderr.splitlines()
    assert done.returncode != 0
    assert ADVICE in line


def test_a_released_client_refuses_todays_store(released_environment):
    with serving(None, MIB) as path:
        command = [*KVLIFT, "stats", f"--store={path}"]
        done = subprocess.run(command, env=released_environment, capture_output=True, text=True)
    (line,) = done.stderr.splitlines()
    assert "it speaks protocol 7, and this kvlift 2" in line
