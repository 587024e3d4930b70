"""What the store is told about SGLang's requests, through the linker and through the storage backend."""

import json
from functools import partialmethod

import pytest
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

from kvlift.core.tenants import UNKNOWN_TENANT, tenant_of
from kvlift.worker import OffloadWorker
from tests.real_sglang.client import clear_salt, connect, report, zero_store
from tests.real_sglang.pools import IS_OLDEST
from tests.real_sglang.server import HICACHE, Server
from tests.real_sglang.test_engines import TINY, write_model
from tests.real_sglang.test_hints import hints
from tests.support.real_engines import tokens
from tests.support.waiting import eventually

HIT = 320
PROMPT = tokens(HIT + 9)
BACKENDS = {"linker": ([], HIT // 64), "storage": (HICACHE, HIT // 16)}
"""The flags, and how many chunks the prompt has."""


def clear_while_computing(trigger):
    """If `trigger` exists, the salt in it is cleared after a request's forward pass, and before its KV is saved."""

    def clearing(cache, checkpoint, *arguments, **keywords):
        if trigger.exists():
            clear_salt(trigger.read_text())
            trigger.unlink()
        return checkpoint(cache, *arguments, **keywords)

    UnifiedRadixCache.checkpoint = partialmethod(clearing, UnifiedRadixCache.checkpoint)


def record_lookups(path):
    """Keep the tenant and the `chunk_seconds` of the latest lookup in a file."""

    def recording(worker, look_up, prefix, num_chunks, context, *arguments, **keywords):
        path.write_text(json.dumps([context.tenant.hex(), context.chunk_seconds]))
        return look_up(worker, prefix, num_chunks, context, *arguments, **keywords)

    OffloadWorker.lookup = partialmethod(recording, OffloadWorker.lookup)
    OffloadWorker.acquire = partialmethod(recording, OffloadWorker.acquire)


@pytest.mark.each_release
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_salt_is_a_tenant_that_can_be_erased_and_that_other_hosts_find(tmp_path, backend):
    flags, num_chunks = BACKENDS[backend]
    trigger, latest_lookup = tmp_path / "clear", tmp_path / "lookup"

    def inside():
        clear_while_computing(trigger)
        record_lookups(latest_lookup)

    model = write_model(tmp_path / "model")
    (folder := tmp_path / "shared").mkdir()
    settings = {"object_url": f"file://{folder}", "object_loads": "always"}
    with Server(model, *TINY, *flags, inside=inside, **settings) as server:
        retain = {"session_id": "chat", "kv_hints": hints(("retain", {}))}
        server.answer(PROMPT, cache_salt="erased", extra_key="no part of a tenant", **retain)
        assert json.loads(latest_lookup.read_text())[1] == 0
        # A prefill's time counts once the next batch has ended. This prompt is too short to be saved.
        server.answer(PROMPT[:3])
        reference = server.reference(PROMPT, HIT, cache_salt="kept")
        eventually(lambda: report()["chunks"] == 2 * num_chunks)
        tenant, chunk_seconds = json.loads(latest_lookup.read_text())
        if backend == "storage" and IS_OLDEST:
            assert (tenant, clear_salt("erased")) == (UNKNOWN_TENANT.hex(), 0)
            with connect() as store:
                assert store.clear(None, tenants=[UNKNOWN_TENANT]) == 2 * num_chunks
            return
        assert tenant == tenant_of("kept").hex()
        assert chunk_seconds > 0
        is_retained = backend == "linker"
        assert server.metrics()["hints[retain][accepted]" if is_retained else "hints[retain][ignored]"] == 1
        assert bool(report()["retained_bytes"]) == is_retained

        assert clear_salt("erased") == num_chunks
        assert server.replay(PROMPT, "host", HIT, cache_salt="kept") == reference
        trigger.write_text("erased")
        server.miss(PROMPT, cache_salt="erased", extra_key="no part of a tenant")
        assert not trigger.exists()
        # That request began before the second clear, so it has saved nothing. The next one saves again.
        server.miss(PROMPT, cache_salt="erased", extra_key="no part of a tenant")
        server.replay(PROMPT, "host", HIT, cache_salt="erased", extra_key="no part of a tenant")
        assert clear_salt("erased") == num_chunks

    # Objects have their tenant in their names, so a hit shows that lookups and saves agree on it.
    with Server(model, *TINY, *flags, **settings) as other_host:
        assert report()["chunks"] == 0
        assert other_host.replay(PROMPT, "object", HIT, cache_salt="kept") == reference
        other_host.miss(PROMPT, cache_salt="erased", extra_key="no part of a tenant")
        zero_store()
        assert other_host.replay(PROMPT, "host", HIT, cache_salt="kept") != reference
