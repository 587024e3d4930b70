import os
import shutil

import pytest

from kvlift.client.launch import PrivateStore
from kvlift.config import Settings
from tests.support.engines import apart, stores

pytest.register_assert_rewrite("tests.real_vllm.engine")

ON_GPU = shutil.which("nvidia-smi") is not None and os.environ.get("VLLM_TARGET_DEVICE") != "cpu"

os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    OMP_NUM_THREADS="1",
)
if not ON_GPU:
    # Asking for logprobs would otherwise start a C++ compiler.
    os.environ.update(VLLM_CPU_OMP_THREADS_BIND="nobind", TORCHDYNAMO_DISABLE="1")
    # Set to anything, it lets data-parallel ranks share a NUMA node.
    os.environ["VLLM_CPU_SIM_MULTI_NUMA"] = "0"


def pytest_runtest_setup(item):
    if item.get_closest_marker("cpu" if ON_GPU else "gpu"):
        pytest.skip("is for the other backend")


@pytest.fixture(autouse=True)
def _own_stores():
    """Each test's stores listen in a folder of its own, and none may outlive its clients."""
    from tests.real_vllm.engine import eventually

    with apart():
        yield
        eventually(lambda: not stores())


@pytest.fixture
def shared():
    """The settings of a store that outlives its engines."""
    store = PrivateStore(Settings(128 << 20))
    connection = store.start()
    yield {"store": store.path}
    connection.close()
    store.reap()


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    from tests.real_vllm.models import Models

    return Models(tmp_path_factory.mktemp("models"))
