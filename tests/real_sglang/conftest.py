import os
import runpy
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.engines import apart, stores

pytest.register_assert_rewrite("tests.real_sglang.client", "tests.real_sglang.pools", "tests.real_sglang.server")

SITE = Path(__file__).with_name("site")
runpy.run_path(str(SITE / "sitecustomize.py"))
_METRICS = tempfile.TemporaryDirectory()

MODELS = {"llama", "commandr", "deepseek_v2", "gemma3_mm"}
"""The modules of the models that the tests serve. SGLang would import all of its models at each start."""
_ALL_MODELS = {path.stem for path in Path(find_spec("sglang").origin).with_name("srt").glob("models/*")}

os.environ.update(
    SGLANG_DISABLED_MODEL_ARCHS=",".join(_ALL_MODELS - MODELS),
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    SGLANG_USE_CPU_ENGINE="1",
    SGLANG_CPU_OMP_THREADS_BIND="0|0",
    SGLANG_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    OMP_NUM_THREADS="1",
    TOKENIZERS_PARALLELISM="false",
    TORCHDYNAMO_DISABLE="1",
    # SGLang compiles its hash function on first use, with the ninja beside this Python.
    TORCH_EXTENSIONS_DIR=str(Path(sys.prefix, "extensions")),
    PATH=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
    PYTHONPATH=os.pathsep.join(filter(None, [str(SITE), os.environ.get("PYTHONPATH")])),
    # Read when prometheus_client is imported, which for forked servers is here.
    PROMETHEUS_MULTIPROC_DIR=_METRICS.name,
)


@pytest.fixture(autouse=True)
def _own_stores(tmp_path):
    """Each test's stores listen in a folder of its own, and none may outlive its clients."""
    from tests.support.kv import eventually

    # `tmp_path` has made pytest's own folder by now, which must outlast this test's TMPDIR.
    with apart():
        yield
        eventually(lambda: not stores())


@pytest.fixture(scope="session")
def smollm2():
    from huggingface_hub import snapshot_download

    return snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.txt", "*.safetensors"])
