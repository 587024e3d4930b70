"""Faults of other offloaders that need an engine of an unusual kind."""

import threading

import pytest

from kvlift.units import MIB
from tests.real_vllm.engine import C, Engine, assert_close, in_child, sampling
from tests.support.engines import stores
from tests.support.faulty_tier import FaultyTier, serving
from tests.support.real_engines import tokens
from tests.support.waiting import eventually

# `models` makes pytest's folder before each test gets a TMPDIR of its own.
pytestmark = [pytest.mark.cpu, pytest.mark.usefixtures("models")]
PROMPT = tokens(4 * C + 1)


def test_pipeline_stages_miss_what_one_rank_saved_and_say_their_share(models, tmp_path):
    """Cases 6 and 35."""

    @in_child
    def visit(**options):
        engine = Engine(models["llama"], {"disk_path": tmp_path}, dtype="float32", **options)
        if options:
            engine.workers("warm_up")
        answer, counted = engine.replay(PROMPT)
        return answer, counted, engine.metrics(), engine.log

    reference, *_ = visit()
    eventually(lambda: not stores())
    answer, counted, metrics, log = visit(pipeline_parallel_size=2)
    assert metrics["disk_chunks"] >= 4
    assert counted["missed_tokens[absent]"] == 4 * C
    assert_close([answer], [reference])
    assert metrics["capacity_bytes"] == 128 * MIB
    assert "128.00 MiB of host memory holds" in log
    assert "or 64.00 MiB for each of 2 ranks" in log


@in_child
def test_decoding_goes_on_while_the_disk_takes_no_write(models, tmp_path):
    """Case 33's delayed backend. The delay lasts as long as the answers take, so no clock is needed."""
    tier, answered = FaultyTier(tmp_path), threading.Event()
    tier.faults["write"] = answered.wait
    with serving(tier, 4 * MIB) as store:
        try:
            engine = Engine(models["llama"], {"store": store})
            # Three times what RAM holds.
            prompts = [tokens(8 * C + 1, seed) for seed in range(24)]
            assert [*map(len, engine.answers(prompts, sampling(8)))] == [8] * 24
            metrics = engine.metrics()
            assert metrics["disk_skipped_chunks"] > 0 == metrics["disk_chunks"]
            engine.assert_clean()
            engine.assert_zeros_show(PROMPT, engine.assert_exact_hit(PROMPT, 4 * C))
        finally:
            answered.set()
