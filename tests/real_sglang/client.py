"""A client of an SGLang server with kvlift attached, and the means to tell what served a request."""

import os
import signal
import tempfile
import time
from collections import Counter
from contextlib import closing, suppress
from typing import NamedTuple

import numpy as np
import requests

from kvlift.client import BlockingClient
from kvlift.core.places import PAGE
from kvlift.core.tenants import tenant_of
from kvlift.engines.sglang.runtime import PREFIX, REPORT_SECONDS
from kvlift.store.runtime import runtime_folder
from kvlift.transfer.chunk import ALIGN, ENTRY, FRONT, MAGIC, round_up
from tests.support.engines import stores
from tests.support.real_engines import kvlift_metrics
from tests.support.waiting import eventually

ADMIN_KEY = ["--admin-api-key", "test"]
ADMIN = {"Authorization": "Bearer test"}


class Answer(NamedTuple):
    scored: list
    """The greedy tokens with their logprobs."""
    cached: int


def kill_store():
    (store,) = stores()
    store.kill()
    eventually(lambda: store not in stores())


def connect():
    (path,) = runtime_folder().glob("*.sock")
    return closing(BlockingClient.connect(path))


def report():
    with connect() as store:
        return store.gauges()


def clear_salt(salt):
    """Erase one tenant's chunks, and none whose tenant is unknown. Returns their number."""
    with connect() as store:
        num_chunks = store.clear(None, tenants=[tenant_of(salt)])
        store.flush()
    return num_chunks


def stored_chunks():
    with connect() as store:
        arena = np.frombuffer(store.map_arena(), np.uint8)
    starts = PAGE * np.flatnonzero(arena.view("S4")[:: PAGE // 4] == MAGIC)
    return [arena[at : at + FRONT.unpack_from(arena, at)[4]] for at in starts]


def zero_store():
    """Zero the KV of all chunks in host memory, and leave their headers good."""
    for chunk in stored_chunks():
        chunk[round_up(FRONT.size + ENTRY.size * FRONT.unpack_from(chunk)[3], ALIGN) :] = 0


def rendezvous():
    """SGLang's own would listen on all addresses."""
    return {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{tempfile.mkdtemp()}/ranks"}


def end(group):
    with suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)
    eventually(lambda: not stores())


class Client:
    health_path = "model_info"

    def __init__(self, port):
        self.url = f"http://127.0.0.1:{port}"
        self._seen = Counter()

    def wait_until_up(self, is_alive):
        def is_up():
            assert is_alive(), "the server has exited"
            with suppress(requests.ConnectionError):
                return requests.get(f"{self.url}/{self.health_path}").ok

        eventually(is_up, 300)

    def post(self, path, **body):
        response = requests.post(f"{self.url}/{path}", json=body, headers=ADMIN)
        assert response.ok, response.text
        return response

    def answers(self, prompts, **options):
        sampling = {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True}
        outputs = self.post("generate", input_ids=prompts, sampling_params=sampling, return_logprob=True, **options)
        infos = [output["meta_info"] for output in outputs.json()]
        assert {info["finish_reason"]["type"] for info in infos} == {"length"}
        return [Answer([own[1::-1] for own in info["output_token_logprobs"]], info["cached_tokens"]) for info in infos]

    def answer(self, prompt, **options):
        return self.answers([prompt], **options)[0]

    def flush(self):
        eventually(lambda: requests.post(f"{self.url}/flush_cache", headers=ADMIN).ok)

    def metrics(self):
        time.sleep(2 * REPORT_SECONDS)
        return self.metrics_now()

    def metrics_now(self):
        samples = kvlift_metrics(requests.get(f"{self.url}/metrics").text, PREFIX)
        return Counter({name.replace("_total", ""): value for name, value in samples.items()})

    def expect(self, **loaded):
        """Wait until the metrics say that each tier has served so many tokens since the last call, and no more."""

        def served():
            now = {name[14:-1]: n for name, n in self.metrics().items() if name.startswith("loaded_tokens[")}
            return Counter(now) - self._seen

        deadline = time.monotonic() + 10
        while (found := served()) != Counter(loaded):
            assert time.monotonic() < deadline, f"the tiers served {found}, not {loaded}"
        self._seen += found

    def replay(self, prompt, tier, hit, **options):
        """The scored answer, after a flush and a hit of `hit` tokens from that tier."""
        self.flush()
        answer = self.answer(prompt, **options)
        assert answer.cached == hit
        self.expect(**{tier: hit})
        return answer.scored

    def miss(self, prompt, **options):
        return self.replay(prompt, "host", 0, **options)

    def reference(self, prompt, hit, **options):
        """The scored answer after a hit of `hit` tokens in SGLang's own cache, which rounds as ours does."""
        assert self.answer([*prompt[:hit], 1], **options).cached == 0
        answer = self.answer(prompt, **options)
        assert answer.cached == hit
        return answer.scored
