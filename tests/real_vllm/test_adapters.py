"""LoRA adapters are keyed by the files that the workers really read."""

import pytest
from vllm.lora.request import LoRARequest

from tests.real_vllm.engine import C, Engine, in_child, sampling
from tests.real_vllm.models import write_adapter
from tests.support.real_engines import tokens

pytestmark = pytest.mark.cpu
PROMPT = tokens(4 * C + 1)


class TrainersRequest(LoRARequest):
    """Trainers subclass it to pass tensors."""


@pytest.fixture
def start(models, shared, tmp_path):
    """Starts an engine that has loaded the adapters of these names, with ids in that order."""

    def start(*names, **options):
        engine = Engine(models["llama"], shared, enable_lora=True, max_lora_rank=8, max_cpu_loras=8, **options)
        adapters = {name: LoRARequest(name, number, str(tmp_path / name)) for number, name in enumerate(names, 1)}
        for adapter in adapters.values():
            engine.frontend.add_lora(adapter)
        return engine, adapters

    return start


def test_adapters_share_only_with_the_same_files_and_settings(start, tmp_path):
    """Cases 1, 2 and 4."""
    for seed, name in enumerate(["a", "b", "c", "bc"]):
        write_adapter(tmp_path / name, seed)

    @in_child
    def first():
        engine, adapters = start("a", "b", "c", "bc")
        reference = engine.assert_exact_hit(PROMPT, 4 * C, lora_request=adapters["a"])
        assert engine.hit(PROMPT, lora_request=adapters["b"]) == engine.hit(PROMPT) == 0
        for salt, name in (("ab", "c"), ("a", "bc")):
            assert engine.hit({"prompt_token_ids": PROMPT, "cache_salt": salt}, lora_request=adapters[name]) == 0
        return reference

    @in_child
    def with_other_target_modules():
        engine, adapters = start("a", lora_target_modules=["qkv_proj"])
        assert engine.hit(PROMPT, lora_request=adapters["a"]) == 0
        assert engine.hit(PROMPT) == 4 * C

    @in_child
    def updating(reference):
        engine, adapters = start("b", "a")
        adapter = {"lora_request": adapters["a"]}
        answer, counted = engine.replay(PROMPT, **adapter)
        assert (answer, counted["loaded_tokens[host]"]) == (reference, 4 * C)

        (tmp_path / "a" / "eval.json").write_text("{}")
        assert engine.hit(PROMPT, **adapter) == 4 * C

        # New files, then requests that the workers serve with the old weights, then the reload.
        write_adapter(tmp_path / "a", 9)
        assert [engine.hit(PROMPT, **adapter) for _ in range(2)] == [0, 0]
        engine.frontend.add_lora(LoRARequest("a", 2, str(tmp_path / "a"), load_inplace=True))
        assert engine.hit(PROMPT, **adapter) == 0
        new = engine.assert_exact_hit(PROMPT, 4 * C, **adapter)
        assert new != reference

        engine.llm.collective_rpc(lambda worker: worker.add_lora(TrainersRequest("a", 2, str(tmp_path / "a"))))
        assert engine.hit(PROMPT, **adapter) == 0
        return new

    @in_child
    def after_the_update(new):
        engine, adapters = start("a")
        answer, counted = engine.replay(PROMPT, lora_request=adapters["a"])
        assert (answer, counted["loaded_tokens[host]"]) == (new, 4 * C)
        engine.assert_zeros_show(PROMPT, new, lora_request=adapters["a"])

    reference = first()
    with_other_target_modules()
    after_the_update(updating(reference))


@in_child
def test_weights_that_are_not_those_of_the_path_are_not_stored(start, tmp_path):
    for seed, name in enumerate(["v1", "v2"]):
        write_adapter(tmp_path / name, seed)
    (link := tmp_path / "current").symlink_to("v1")
    engine, _ = start()

    # The link is switched between the request's arrival and the step in which the worker loads the adapter.
    request = LoRARequest("current", 2, str(link))
    engine.frontend.add_request("switched", {"prompt_token_ids": PROMPT}, sampling(), lora_request=request)
    link.unlink()
    link.symlink_to("v2")
    engine.settle()
    assert engine.workers("stored_keys") == [[]]

    # vLLM goes on serving the weights that it has under that id.
    engine.answer(PROMPT, lora_request=request)
    assert engine.workers("stored_keys") == [[]]

    # Calls into the workers load tensors under a new id, and another path under a known one.
    v1, v2 = str(tmp_path / "v1"), str(tmp_path / "v2")
    engine.frontend.add_lora(LoRARequest("known", 5, v1))
    for unseen in (TrainersRequest("new", 4, v1), LoRARequest("known", 5, v2, load_inplace=True)):
        engine.llm.collective_rpc(lambda worker, request: worker.add_lora(request), args=(unseen,))
    engine.answer([5])
    for name, number in (("new", 4), ("known", 5)):
        engine.answer(PROMPT, lora_request=LoRARequest(name, number, v1))
    assert engine.workers("stored_keys") == [[]]

    engine.assert_exact_hit(PROMPT, 4 * C, lora_request=LoRARequest("other", 3, str(tmp_path / "v1")))
