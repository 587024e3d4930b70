"""A request runs while its later layers still load, and still reads each of them only once it has arrived."""

import os
from unittest.mock import Mock

import pytest

from kvlift.transfer.mover import DeviceError
from tests.real_vllm import late_layers
from tests.real_vllm.conftest import ON_GPU
from tests.real_vllm.engine import C, Engine, assert_close, in_child, sampling
from tests.real_vllm.inside import connector_worker
from tests.support.real_engines import tokens

LAST_LAYER = 1


def start(model, **options):
    late_layers.prepare()
    engine = Engine(model, **options)
    assert connector_worker().overlap
    return engine


def gpu_hit(engine, prompt, params=None):
    """The prompt's answer from vLLM's own cache. kvlift then has it too."""
    engine.answer(prompt, params)
    return engine.answer(prompt, params)


@pytest.mark.parametrize("kind", ["llama", "window", "mla"])
@in_child
def test_a_late_layer_is_waited_for_and_without_its_wait_the_answer_changes(models, kind):
    engine, prompt = start(models[kind]), tokens(4 * C + 30)
    reference = gpu_hit(engine, prompt)
    for layer_id in (0, LAST_LAYER):
        late_layers.delay_layer(layer_id)
        waits = late_layers.record_waits()
        answer, counted = engine.replay(prompt)
        assert (counted["loaded_tokens[host]"], answer, waits) == (4 * C, reference, [0, LAST_LAYER])

        late_layers.record_waits(skipped_id=layer_id)
        answer, counted = engine.replay(prompt)
        assert counted["loaded_tokens[host]"] == 4 * C
        assert answer != reference
    engine.assert_clean()


@in_child
def test_loads_are_planned_after_their_report_only_once_the_driver_has_taken_one(models):
    engine, prompt = start(models["llama"]), tokens(4 * C + 30)
    assert engine.scheduler.skip_idle_steps
    reference = gpu_hit(engine, prompt)
    mover = connector_worker().runner.worker._mover
    mover.load = Mock(side_effect=DeviceError("refused"))
    _, counted = engine.replay(prompt)
    assert (counted["failed_loads"], counted["loaded_tokens[host]"]) == (2, 0)
    assert not mover.enqueues_layers_in_background

    del mover.load
    answer, counted = engine.replay(prompt)
    assert (answer, counted["loaded_tokens[host]"]) == (reference, 4 * C)
    assert mover.enqueues_layers_in_background


@pytest.mark.cpu
@pytest.mark.parametrize(("load_seconds", "joins_at_once"), [(0.9, True), (1.1, False)])
@in_child
def test_a_request_joins_a_busy_batch_once_its_prefill_hides_its_load(models, load_seconds, joins_at_once):
    engine, prompt = start(models["llama"], dtype="float32"), tokens(4 * C + 30)
    reference = gpu_hit(engine, prompt)
    _, counted = engine.replay(prompt)
    engine.forget()
    speeds = connector_worker().runner._load_timer._seconds_per_byte
    assert len(speeds) == 1
    speeds[0] = load_seconds / counted["moved_bytes[load]"]
    prefill_timer = engine.kvlift._prefill_timer
    prefill_timer.first_step_seconds = lambda _: 1.0
    late_layers.delay_layer(LAST_LAYER)
    waits = late_layers.record_waits()
    engine.add("decoding", tokens(10, "decoding"), sampling(100))
    engine.step_until(lambda: len(engine.scheduler.running) == 1 and not prefill_timer._prefills)
    prefill_timer.rate.add = Mock()

    engine.add("hit", prompt, sampling())
    engine.step_until(lambda: connector_worker().runner._running)
    assert bool(connector_worker().overlap._reported) == joins_at_once
    speeds[0] /= 2
    assert_close([engine.settle()["hit"]], [reference], tolerance=1e-3)
    assert waits == [0, LAST_LAYER]
    assert engine.counted()["loaded_tokens[host]"] == 4 * C
    # Its prefill has waited for the load, and so says nothing of the model's speed.
    prefill_timer.rate.add.assert_not_called()


@pytest.mark.cpu
@in_child
def test_a_request_with_one_new_token_does_not_overlap_its_load_in_a_busy_engine(models):
    engine, prompt = start(models["llama"], dtype="float32"), tokens(4 * C + 1)
    reference = gpu_hit(engine, prompt)
    engine.forget()
    engine.counted()
    engine.kvlift._prefill_timer.first_step_seconds = lambda _: float("inf")
    waits = late_layers.record_waits()
    engine.add("decoding", tokens(10, "decoding"), sampling(100))
    engine.add("hit", prompt, sampling())
    connector_worker().overlap.add = Mock()
    assert_close([engine.settle()["hit"]], [reference], tolerance=1e-3)
    assert (engine.counted()["loaded_tokens[host]"], waits) == (4 * C, [])
    connector_worker().overlap.add.assert_not_called()


@pytest.mark.cpu
@pytest.mark.parametrize("limit", ["max_num_seqs", "max_num_active_seqs"])
@in_child
def test_loads_do_not_overlap_while_their_requests_may_find_the_batch_full(models, limit):
    engine = start(models["llama"], dtype="float32", **{limit: 2})
    prompts = {name: tokens(4 * C + 30, name) for name in ("first", "second")}
    references = {name: gpu_hit(engine, prompt) for name, prompt in prompts.items()}
    engine.replay(prompts["first"])
    engine.kvlift._prefill_timer.first_step_seconds = lambda _: float("inf")
    late_layers.delay_layer(LAST_LAYER)
    for hits, expected_waits in ((["first"], [0, LAST_LAYER]), (["first", "second"], [])):
        engine.forget()
        engine.counted()
        waits = late_layers.record_waits()
        engine.add("decoding", tokens(10, "decoding"), sampling(100))
        for name in hits:
            engine.add(name, prompts[name], sampling())
        answers = engine.settle()
        assert_close([answers[name] for name in hits], [references[name] for name in hits], tolerance=1e-3)
        assert (engine.counted()["loaded_tokens[host]"], waits) == (len(hits) * 4 * C, expected_waits)


@in_child
def test_a_prefill_is_timed_with_the_prompt_tokens_that_share_its_step_and_without_the_decodes(models):
    engine = Engine(models["llama"], max_num_batched_tokens=1024)
    timer = engine.kvlift._prefill_timer
    engine.add("decoding", tokens(10, "decoding"), sampling(30))
    engine.step_until(lambda: timer._short_seconds)
    for seed in range(3):
        engine.add(str(seed), tokens(300, seed), sampling())
    engine.settle()
    assert [num_tokens for num_tokens, _ in timer._long_samples] == [900]


@pytest.mark.gpu
@in_child
def test_a_piecewise_graph_waits_by_layer_and_a_full_graph_for_all_layers(models):
    engine = start(models["llama"], enforce_eager=False)
    assert engine.frontend.vllm_config.scheduler_config.async_scheduling
    late_layers.delay_layer(LAST_LAYER)
    for num_new_tokens, expected_waits in ((10, [0, LAST_LAYER]), (1, [])):
        prompt = tokens(4 * C + num_new_tokens, num_new_tokens)
        reference = gpu_hit(engine, prompt)
        waits = late_layers.record_waits()
        answer, counted = engine.replay(prompt)
        assert (counted["loaded_tokens[host]"], answer, waits) == (4 * C, reference, expected_waits)

    connector_worker().overlap._wait_for_all = connector_worker().overlap._received.clear
    assert engine.replay(prompt)[0] != reference


# On a CPU, vLLM has no prefix cache for MLA, and so shares no blocks.
@pytest.mark.parametrize(
    ("kind", "num_blocks"), [("llama", 14), ("window", 22), pytest.param("mla", 14, marks=pytest.mark.gpu)]
)
@in_child
def test_a_busy_engine_under_shared_blocks_aborts_and_preemption(models, kind, num_blocks):
    # Otherwise the logprobs would depend on which requests happen to share a step.
    os.environ["VLLM_BATCH_INVARIANT"] = str(int(ON_GPU))
    dtype = "auto" if ON_GPU else "float32"
    engine = start(models[kind], dtype=dtype, num_gpu_blocks_override=num_blocks, max_model_len=512)
    # Under a GPU's async scheduling, the pool has to be short for longer before vLLM preempts.
    # Its tokens are forced, so that rounding can't send an answer another way. Logprobs are from before the bias.
    prefix, params = tokens(4 * C), sampling(40 if ON_GPU else 10, logit_bias={7: 100})
    prompts = {name: prefix + tokens(C - 4, name) for name in ("first", "sharing")}
    prompts |= {name: tokens(5 * C - 4, name) for name in ("aborted", "other")}
    references = {name: gpu_hit(engine, prompt, params) for name, prompt in prompts.items()}
    del references["aborted"]
    engine.forget()
    engine.counted()

    # Every request then joins the batch as soon as its load has begun.
    engine.kvlift._prefill_timer.first_step_seconds = lambda _: float("inf")
    late_layers.delay_layer(LAST_LAYER)
    waits = late_layers.record_waits()
    for name in ("aborted", "first", "sharing", "other"):
        engine.add(name, prompts[name], params)
    engine.step_until(lambda: connector_worker().overlap._reported)
    engine.abort("aborted")
    answers = engine.settle()

    counted = engine.counted()
    assert waits
    assert counted["loaded_tokens[host]"] == 2 * 4 * C
    assert counted["engine_tokens"] == 4 * C
    assert counted["num_preemptions"]
    assert answers.keys() == references.keys()
    # The model with windows has tied embeddings, and so comes to expect the token that is forced.
    num_unlikely = 1 if kind == "window" else params.max_tokens
    assert all(logprob < -1 for answer in answers.values() for _, logprob in answer[:num_unlikely])
    # Even in that mode, this model's bf16 logprobs round differently when a decode shares its step with a prefill.
    assert_close([answers[name] for name in references], references.values(), tolerance=0.05 if ON_GPU else 1e-3)
    if ON_GPU:
        # The first token is the one that is computed beside the load.
        assert [answers[name][0] for name in references] == [reference[0] for reference in references.values()]
    engine.assert_clean()
