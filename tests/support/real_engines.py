"""The set-up that the suites of real vLLM and real SGLang share. Their conftest.py imports the fixtures.

It imports no torch, so that a conftest can set its environment first.
"""

import random
from collections import Counter
from contextlib import closing

import pytest

from tests.support.engines import SIZES, apart, stores
from tests.support.waiting import eventually

LOCAL_ONLY = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
"""Variables that keep an engine on loopback, with its telemetry off."""
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def tokens(count, seed=0):
    """A prompt for a tiny model, with none of its special tokens."""
    return random.Random(seed).choices(range(3, SIZES["vocab_size"]), k=count)


def kvlift_metrics(page, prefix):
    """What an engine's /metrics has under this prefix, summed over its ranks, by names like `chunks[raw]`."""
    # Not before SGLang's conftest has named the folder that prometheus_client reads when it is imported.
    from prometheus_client.parser import text_string_to_metric_families

    samples = Counter()
    for family in text_string_to_metric_families(page):
        for name, labels, value, *_ in family.samples:
            if name.startswith(prefix) and not name.endswith("_created"):
                suffix = "".join(f"[{text}]" for label, text in labels.items() if label not in ("model_name", "engine"))
                samples[name.removeprefix(prefix) + suffix] += value
    return samples


@pytest.fixture(autouse=True)
def own_stores(tmp_path):
    """Each test's stores listen in a folder of its own, and none may outlive its clients."""
    # `tmp_path` has made pytest's own folder by now, which must outlast this test's TMPDIR.
    with apart():
        yield
        eventually(lambda: not stores())


@pytest.fixture
def shared():
    """The settings of a store that outlives its engines."""
    from kvlift.client.launch import PrivateStore
    from kvlift.config import Settings

    store = PrivateStore(Settings(128 << 20))
    with closing(store.start()):
        yield {"store": store.path}
    store.reap()


@pytest.fixture(scope="session")
def smollm2():
    """The folder of a small trained model."""
    from huggingface_hub import snapshot_download

    return snapshot_download(SMOLLM2, allow_patterns=["*.json", "*.txt", "*.safetensors"])
