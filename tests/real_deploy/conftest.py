import socket
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest


@pytest.fixture
def folder():
    """Short enough for a socket."""
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this through tests/real_mooncake/isolated"
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        yield Path(name)


@pytest.fixture
def stack(folder):
    with ExitStack() as stack:
        yield stack
