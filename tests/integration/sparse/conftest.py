import pytest
import torch

from kvlift.sparse import core


@pytest.fixture
def interpreted(monkeypatch):
    """A `SparseKV` on the CPU runs the GPU's swapper and kernels."""
    if torch.cuda.is_available():
        pytest.skip("the kernels run on the GPU instead")
    from kvlift.sparse.cuda import CudaSwapper
    from tests.support.interpreted_gpu import InterpretedDriver

    monkeypatch.setattr(core, "swapper_for", lambda tables, pool: CudaSwapper(tables, pool, InterpretedDriver()))
    monkeypatch.setattr("kvlift.sparse.cuda.MIRROR_PROGRAMS", 2)
    monkeypatch.setattr("kvlift.sparse.cuda.LOOK_UP_BLOCK", 8)
