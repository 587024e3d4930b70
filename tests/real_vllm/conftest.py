import os
import shutil

import pytest

from tests.support.real_engines import LOCAL_ONLY, own_stores, shared, smollm2  # noqa: F401 - fixtures

pytest.register_assert_rewrite("tests.real_vllm.engine")

ON_GPU = shutil.which("nvidia-smi") is not None and os.environ.get("VLLM_TARGET_DEVICE") != "cpu"

os.environ.update(LOCAL_ONLY, VLLM_ENABLE_V1_MULTIPROCESSING="0", OMP_NUM_THREADS="1")
if not ON_GPU:
    # Asking for logprobs would otherwise start a C++ compiler.
    os.environ.update(VLLM_CPU_OMP_THREADS_BIND="nobind", TORCHDYNAMO_DISABLE="1")
    # Set to anything, it lets data-parallel ranks share a NUMA node.
    os.environ["VLLM_CPU_SIM_MULTI_NUMA"] = "0"


def pytest_runtest_setup(item):
    if item.get_closest_marker("cpu" if ON_GPU else "gpu"):
        pytest.skip("is for the other backend")


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    from tests.real_vllm.models import Models

    return Models(tmp_path_factory.mktemp("models"))
