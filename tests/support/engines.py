"""Set-up that the suites share. It imports no torch, so a conftest can import it before it sets its variables."""

import atexit
import os
import socket
import tempfile
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest

SIZES = {
    "vocab_size": 1024,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
    # Large enough that attention matters.
    "initializer_range": 0.06,
}
"""Of a tiny model with random weights."""


@contextmanager
def apart():
    """From this user's stores and settings."""
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        for name in [name for name in os.environ if name.startswith(("KVLIFT_", "MOONCAKE_", "VLLM_MOONCAKE_"))]:
            patch.delenv(name)
        patch.setenv("TMPDIR", folder)
        patch.setattr(tempfile, "tempdir", folder)
        yield


def free_port():
    """One that stays free while a server starts.

    It is below those that the kernel hands out, since an engine's ranks listen on dozens of those before its server
    binds. The UDP port of the same number, held until this process exits, keeps other test processes off it.
    """
    for port in range(20000, 32768):
        with suppress(OSError), ExitStack() as claim:
            claim.enter_context(socket.socket(type=socket.SOCK_DGRAM)).bind(("127.0.0.1", port))
            socket.create_server(("127.0.0.1", port)).close()
            atexit.register(claim.pop_all().close)
            return port
    pytest.fail("no port is free")


def stores():
    """The store processes that this test has started."""
    return [
        process
        for process in psutil.process_iter(["cmdline", "environ"])
        if "kvlift.store" in (process.info["cmdline"] or ())
        and (process.info["environ"] or {}).get("TMPDIR") == os.environ["TMPDIR"]
    ]
