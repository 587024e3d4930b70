import os
import runpy
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.real_engines import LOCAL_ONLY, own_stores, shared, smollm2  # noqa: F401 - fixtures

pytest.register_assert_rewrite("tests.real_sglang.client", "tests.real_sglang.pools", "tests.real_sglang.server")

SITE = Path(__file__).with_name("site")
runpy.run_path(str(SITE / "sitecustomize.py"))
_METRICS = tempfile.TemporaryDirectory()

MODELS = {"llama", "commandr", "deepseek_v2", "gemma3_mm"}
"""The modules of the models that the tests serve. SGLang would import all of its models at each start."""
_ALL_MODELS = {path.stem for path in Path(find_spec("sglang").origin).with_name("srt").glob("models/*")}

os.environ.update(
    LOCAL_ONLY,
    SGLANG_DISABLED_MODEL_ARCHS=",".join(_ALL_MODELS - MODELS),
    SGLANG_USE_CPU_ENGINE="1",
    SGLANG_CPU_OMP_THREADS_BIND="0|0",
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
