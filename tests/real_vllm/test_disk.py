"""Real engines on a disk, and on a store that outlives them."""

import subprocess
import sys
from multiprocessing import Pipe, get_context

import pytest

from kvlift.tiers.disk.files import DATA_FILE
from tests.real_vllm.engine import C, Engine, assert_close, in_child
from tests.support.engines import stores
from tests.support.real_engines import tokens
from tests.support.waiting import eventually

PROMPT = tokens(6 * C + 1)


@pytest.mark.each_release
@pytest.mark.parametrize("kind", ["llama", "window"])
def test_a_hit_from_disk_after_a_full_restart(models, tmp_path, kind):
    @in_child
    def before():
        return Engine(models[kind], {"disk_path": tmp_path}).assert_exact_hit(PROMPT, 6 * C)

    @in_child
    def after(reference):
        engine = Engine(models[kind], {"disk_path": tmp_path})
        answer, counted = engine.replay(PROMPT)
        assert counted["loaded_tokens[disk]"] == counted["prompt_tokens_cached_by_source[disk]"] == 6 * C
        assert answer == reference
        engine.assert_clean()
        assert engine.metrics()["disk_read_bytes"]
        engine.assert_zeros_show(PROMPT, reference)

    # The first engine is killed, and its store finishes the writes by itself.
    reference = before()
    eventually(lambda: not stores())
    after(reference)


@pytest.mark.cpu
def test_a_bad_chunk_on_disk_and_a_reset(models, tmp_path):
    """Cases 7, 10 and 25."""
    other = tokens(2 * C + 1, seed=1)

    def start():
        eventually(lambda: not stores())
        return Engine(models["llama"], {"disk_path": tmp_path}, dtype="float32")

    reference = in_child(lambda: start().answer(PROMPT))()
    eventually(lambda: not stores())
    with (tmp_path / DATA_FILE).open("r+b") as file:
        file.seek(2 * 132 * 1024 + 9000)
        file.write(b"flipped")

    @in_child
    def damaged_then_reset():
        engine = start()
        answer, counted = engine.replay(PROMPT)
        assert_close([answer], [reference])
        assert counted["loaded_tokens[disk]"] + counted["loaded_tokens[host]"] == 2 * C
        assert (counted["failed_loads"], counted["disk_damaged_chunks"]) == (1, 1)
        assert engine.llm.reset_prefix_cache(reset_connector=True)
        for prompt in (PROMPT, other):
            assert engine.replay(prompt)[1]["missed_tokens[absent]"] == len(prompt) - 1

    @in_child
    def healed_and_without_what_followed_the_reset():
        engine = start()
        answer, counted = engine.replay(PROMPT)
        assert_close([answer], [reference])
        assert counted["loaded_tokens[disk]"] == 6 * C
        assert engine.replay(other)[1]["missed_tokens[absent]"] == 2 * C

    damaged_then_reset()
    healed_and_without_what_followed_the_reset()


@pytest.mark.cpu
def test_two_engines_hit_each_others_prefixes_through_kvlift_serve(models, tmp_path_factory):
    path, model = tmp_path_factory.mktemp("s") / "s", models["llama"]
    prompts = [tokens(4 * C + 1, seed) for seed in range(2)]

    @in_child
    def second(reference):
        engine = Engine(model, {"store": path})
        answer, counted = engine.replay(prompts[0])
        assert (answer, counted["loaded_tokens[host]"]) == (reference, 4 * C)
        return engine.assert_exact_hit(prompts[1], 4 * C)

    @in_child
    def first(ask):
        # It starts before the store does.
        engine = Engine(model, {"store": path})
        assert "starts uncached" in engine.log
        assert engine.replay(prompts[0])[1]["missed_tokens[store_down]"] == 4 * C
        with subprocess.Popen(
            [sys.executable, "-m", "kvlift.cli", "serve", "--store", path, "--host-size", "64MB"]
        ) as store:
            try:
                eventually(lambda: engine.hit(prompts[0]))
                theirs = ask(engine.assert_exact_hit(prompts[0], 4 * C))
                answer, counted = engine.replay(prompts[1])
                assert (answer, counted["loaded_tokens[host]"]) == (theirs, 4 * C)
                engine.assert_zeros_show(prompts[1], theirs)
            finally:
                store.kill()

    # Both are forked from here, since a process can hold only one engine.
    ours, theirs = Pipe()
    helper = get_context("fork").Process(target=lambda: theirs.send(second(theirs.recv())))
    helper.start()
    theirs.close()
    try:
        first(lambda reference: ours.send(reference) or ours.recv())
    finally:
        helper.kill()
        helper.join()
