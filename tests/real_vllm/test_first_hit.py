"""docs/quickstart.md, word for word: its commands run in a shell, and print what the page says."""

import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.real_vllm.server import Server
from tests.support import ROOT
from tests.support.engines import free_port
from tests.support.waiting import eventually

pytestmark = pytest.mark.cpu

# By default the CPU backend would compile the model, and take most of the machine's memory for its cache.
CPU_FLAGS = "--enforce-eager --gpu-memory-utilization 0.02 --kv-cache-memory-bytes 256M"
READY = "Application startup complete"
RESTORED_TOKENS = 256


def code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)


def printed_by(script):
    return subprocess.run(["bash", "-ec", script], stdout=subprocess.PIPE, text=True, check=True).stdout


@contextmanager
def started(script, log_path):
    """Runs the script as in a terminal of its own, until the block ends with a Ctrl-C."""
    environment = dict(os.environ)
    environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), environment["PATH"]])
    # The other tests keep the engine in their own process.
    del environment["VLLM_ENABLE_V1_MULTIPROCESSING"]
    with log_path.open("w") as log:
        shell = psutil.Popen(["bash", "-ec", script], env=environment, stdout=log, stderr=log, start_new_session=True)
    try:
        eventually(lambda: shell.poll() is not None or READY in log_path.read_text(), 600)
        assert shell.poll() is None
        yield
        os.killpg(shell.pid, signal.SIGINT)
        shell.wait(120)
    finally:
        print(log_path.read_text())
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)


def test_the_pages_commands_get_a_hit_from_the_host_tier(tmp_path):
    port = free_port()
    page = (ROOT / "docs/quickstart.md").read_text().replace("8000", str(port))
    install, start, ask_twice, read_counter = code_blocks(page, "sh")
    cached_tokens, counter = code_blocks(page, "text")
    # `make test-vllm` has run this already.
    assert install == "pip install .\n"
    assert f"`{READY}`" in page

    with started(f"{start.rstrip()} {CPU_FLAGS}", tmp_path / "log"):
        assert printed_by(ask_twice) == cached_tokens
        assert printed_by(read_counter) == counter

        metrics = Server(port).metrics()
        assert metrics["loaded_tokens_total[host]"] == RESTORED_TOKENS
        assert metrics["engine_tokens_total"] == 0
        num_computed = metrics["missed_tokens_total[absent]"] + metrics["missed_tokens_total[tail]"]
        prompt_tokens = (num_computed + RESTORED_TOKENS) / 2
        assert f"a prompt of {prompt_tokens:.0f} tokens" in page
