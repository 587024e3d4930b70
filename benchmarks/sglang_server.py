"""A real SGLang server with random weights, in processes of its own, and a client that times its answers."""

import json
import os
import signal
import subprocess
import sys
import time
import tomllib
from collections import Counter
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import requests

from benchmarks.engine_vllm import LOCAL_ONLY

ROOT = Path(__file__).parents[1]
KVLIFT = [sys.executable, "-c", "from kvlift.cli import main; main()"]
PLUGINS = "sglang.srt.plugins"
TIMEOUT_SECONDS = 120
SETTLE_SECONDS = 0.1
"""After each answer, so that the next one doesn't run beside this one's save."""


def declare_plugin(folder, name, target):
    """SGLang will load it if `folder` is on PYTHONPATH."""
    record = folder / f"{name}-0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 0\n")
    (record / "entry_points.txt").write_text(f"[{PLUGINS}]\n{name} = {target}\n")


def declare_entry_point(folder):
    """For a kvlift that is only on PYTHONPATH: what installing it would have declared."""
    if not metadata.entry_points(group=PLUGINS, name="kvlift"):
        groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
        declare_plugin(folder, "kvlift", groups[PLUGINS]["kvlift"])


def randomise_dummy_weights():
    """A plugin. With SGLang's dummy weights, attention would not depend on the KV, nor would that pack as real KV."""
    import torch
    from sglang.srt.model_loader import loader

    def randomise(model):
        torch.manual_seed(0)
        for weight in model.parameters():
            if weight.dim() > 1:
                weight.data.normal_(std=weight.shape[-1] ** -0.5)
            else:
                weight.data.fill_(1)

    loader.initialize_dummy_weights = randomise


class Answer(NamedTuple):
    seconds: float
    info: dict
    """SGLang's `meta_info`."""

    @property
    def cached(self):
        """The tokens from the GPU, and those from RAM. SGLang counts a linker's as from storage."""
        details = Counter(self.info.get("cached_tokens_details"))
        return details["device"], details["host"] + details["storage"]


class Server:
    def __init__(self, launcher, flags, port, folder, log):
        """Start it, without waiting. `launcher` goes before SGLang's command, and `folder` is an empty one."""
        declare_entry_point(folder)
        declare_plugin(folder, "random_weights", f"{__name__}:{randomise_dummy_weights.__name__}")
        variables = os.environ | LOCAL_ONLY
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), str(ROOT), str(folder)]))
        variables["SGLANG_HOST_IP"] = "127.0.0.1"
        variables["NCCL_SOCKET_IFNAME"] = "lo"
        # SGLang's own rendezvous would listen on all addresses.
        variables["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{folder}/ranks"
        command = [*launcher, sys.executable, "-m", "sglang.launch_server", *flags]
        command += ["--load-format", "dummy", "--enable-metrics", "--host", "127.0.0.1", "--port", str(port)]
        self._url = f"http://127.0.0.1:{port}"
        self._log = log
        with log.open("w") as file:
            self._process = subprocess.Popen(command, env=variables, stdout=file, stderr=file, start_new_session=True)

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def is_up(self):
        if self._process.poll() is not None:
            raise RuntimeError(f"a server has exited:\n{self.log[-4000:]}")
        return "ready to roll" in self.log

    def ask(self, prompt, num_tokens=1, with_logprobs=False):
        sampling = {"temperature": 0, "max_new_tokens": num_tokens, "ignore_eos": True}
        body = json.dumps({"input_ids": prompt, "sampling_params": sampling, "return_logprob": with_logprobs})
        headers = {"Content-Type": "application/json"}
        started = time.perf_counter()
        response = requests.post(f"{self._url}/generate", body, headers=headers, timeout=TIMEOUT_SECONDS)
        seconds = time.perf_counter() - started
        response.raise_for_status()
        time.sleep(SETTLE_SECONDS)
        return Answer(seconds, response.json()["meta_info"])

    def metrics(self):
        """The samples of /metrics without their prefix, by name and then by name and each label's value."""
        from prometheus_client.parser import text_string_to_metric_families

        page = requests.get(f"{self._url}/metrics", timeout=TIMEOUT_SECONDS).text
        samples = Counter()
        for family in text_string_to_metric_families(page):
            for sample in family.samples:
                name = sample.name.removeprefix("sglang:")
                samples[name] += sample.value
                for label in sample.labels.values():
                    samples[name, label] += sample.value
        return samples

    def close(self):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
