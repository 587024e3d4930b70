import os
import signal
import time

import pytest
import torch
from hypothesis import HealthCheck, settings

from kvlift.tiers.clock import AgeClock, clock
from kvlift.transfer import mover_for
from tests.support.engines import apart
from tests.support.kv import Pool

pytest.register_assert_rewrite("tests.support.buckets")

# Without a GPU the kernels run in Triton's interpreter, which must be chosen before they are imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# A shell's background job starts with Ctrl-C ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True, scope="session")
def _apart_from_this_users_stores():
    with apart():
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def step_clock(monkeypatch):
    """Sets the system's clock forth or back, as this process sees it. Later tests' stores remember none of it."""
    for name, value in vars(AgeClock()).items():
        monkeypatch.setattr(clock, name, value)
    system, steps = time.time, []
    monkeypatch.setattr(time, "time", lambda: system() + sum(steps))
    return steps.append


@pytest.fixture
def pool(device):
    return Pool(device)


@pytest.fixture(params=["cpu", "interpreted", pytest.param("cuda", marks=pytest.mark.gpu)])
def any_mover(request):
    """Each mover, with the device that its KV is on."""
    if request.param != "interpreted":
        device = torch.empty(0, device=request.param).device
        mover = mover_for(device, pin=True)
    elif torch.cuda.is_available():
        pytest.skip("the kernels run on the GPU instead")
    else:
        from kvlift.transfer.cuda.mover import CudaMover
        from tests.support.interpreted_gpu import InterpretedDriver

        device, mover = "cpu", CudaMover(InterpretedDriver(), pin=True)
    yield mover, device
    type(mover).close(mover)
