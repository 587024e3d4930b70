"""What must not share KV doesn't, and what may does. Engines meet in a store that outlives them."""

import json
import os
import shutil
from itertools import islice

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.request import Request

from kvlift.engines.vllm.request import RequestKeys, VllmRequest
from tests.real_vllm.engine import C, Engine, assert_close, in_child, sampling
from tests.support.commands import kvlift, namespaces, reading
from tests.support.real_engines import tokens
from tests.support.waiting import eventually

PROMPT = tokens(4 * C + 1)


@in_child
def visit(model, settings, **options):
    """A new engine's hit on the prompt, and its answer."""
    engine = Engine(str(model), settings, **options)
    answer, counted = engine.replay(PROMPT)
    engine.assert_filled(len(PROMPT))
    return counted["loaded_tokens[host]"], answer


@pytest.mark.cpu
def test_other_weights_or_rope_at_the_same_path(models, shared, tmp_path):
    """Cases 5 and 19."""
    path = shutil.copytree(models["llama"], tmp_path / "model")
    assert visit(path, shared)[0] == 0
    assert visit(models["llama"], shared)[0] == 4 * C

    config = json.loads((path / "config.json").read_text())
    assert (
        visit(path, shared, hf_overrides={"rope_parameters": config["rope_parameters"] | {"rope_theta": 5e5}})[0] == 0
    )

    file = path / "model.safetensors"
    times, tensors = file.stat(), load_file(file)
    tensors["model.layers.0.self_attn.k_proj.weight"][3, 5] += 1
    save_file(tensors, file, {"format": "pt"})
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert visit(path, shared)[0] == 0
    first, *others = namespaces()
    assert [first["differs"][other["id"]] for other in others] == [["config.rope_parameters.rope_theta"], ["weights"]]


@pytest.mark.cpu
def test_another_split_or_block_size_misses_or_is_right(models, shared):
    """Case 6."""
    _, reference = visit(models["llama"], shared, dtype="float32")
    # A CPU's page has its own order within each head, so another block size can't share it.
    for options, expected_hit in [({"tensor_parallel_size": 2}, 4 * C), ({"block_size": 32}, 0)]:
        hit, answer = visit(models["llama"], shared, dtype="float32", **options)
        assert hit == expected_hit
        assert_close([answer], [reference])
    assert visit(models["llama"], shared)[0] == 0
    for difference in ("shard.ranks (2 against 1)", "shard.layers.page_order (", "dtype (torch.bfloat16 against"):
        assert difference in kvlift("stats")


@pytest.mark.each_release
@in_child
def test_an_operator_sees_each_request_and_no_salt(models):
    engine = Engine(models["llama"], {"log_requests": True})
    for prompt in (PROMPT, PROMPT + tokens(C + 9, seed=1)):
        engine.hit({"prompt_token_ids": prompt, "cache_salt": "tenant-7"})
    assert [line.split("' ")[1] for line in engine.log.splitlines() if "request=" in line] == [
        f"tokens={4 * C + 1} engine=0 matched=0 ended=absent",
        f"tokens={5 * C + 10} engine=0 matched={4 * C} host={4 * C} ended=absent",
    ]
    assert reading()["total"]["missed_tokens"] == {"absent": 5 * C, "tail": 11}
    assert reading()["total"]["hit_ratio"] == 4 * C / (9 * C + 11)
    eventually(lambda: reading()["total"]["tiers"]["host"]["read"]["mean_seconds"])
    (namespace,) = namespaces()
    clients = reading()["clients"]
    assert [(client["engine"], client["namespace"]) for client in clients] == [("vLLM", namespace["id"])] * 2
    assert clients[1]["role"] == "scheduler"
    assert "tenant-7" not in engine.log + str(namespace)


@pytest.mark.cpu
def test_what_follows_a_reset_stays_with_that_engine(models, shared):
    """Case 7."""

    @in_child
    def after_a_reset():
        engine = Engine(models["llama"], shared)
        assert engine.llm.reset_prefix_cache(reset_connector=True)
        assert engine.hit(PROMPT) == 0
        assert engine.hit(PROMPT) == 4 * C

    after_a_reset()
    after_a_reset()
    assert visit(models["llama"], shared)[0] == 0
    *reset, plain = namespaces()
    assert [plain["differs"][other["id"]] for other in reset] == [["epoch"]] * 2


@pytest.mark.cpu
@in_child
def test_salts_and_embeddings(models):
    """Case 4."""
    engine = Engine(models["llama"], enable_prompt_embeds=True)
    embeddings = [torch.randn(4 * C + 1, 256, generator=torch.manual_seed(seed)).bfloat16() for seed in range(2)]
    prompts = [{"prompt_token_ids": PROMPT, "cache_salt": salt} for salt in ("a", "b", "../a/b", "ä")]
    prompts += [PROMPT, *({"prompt_embeds": embedding} for embedding in embeddings)]
    assert [engine.hit(prompt) for prompt in prompts] == [0] * len(prompts)
    assert [engine.hit(prompt) for prompt in prompts] == [4 * C] * len(prompts)


def digests(ids, lookahead=0, run="", **options):
    request = Request("name", ids, sampling(), None, **options)
    prompt = VllmRequest(request, RequestKeys(request, run, None, None), C, lookahead, False, None, chunk_seconds=0)
    return [*islice(prompt.digests(""), prompt.final_tokens(len(ids)) // C)]


@pytest.mark.each_release
def test_images():
    """Case 3, on vLLM's own requests."""

    def with_image(identifier, run="one run"):
        image = MultiModalFeatureSpec(None, "image", identifier, PlaceholderRange(offset=C + 8, length=C))
        return digests(PROMPT, run=run, mm_features=[image])

    names = [f"{n % 10}{n // 100:062x}{n // 10 % 10}" for n in range(100_000)]
    found = [*map(with_image, names)]
    assert {chain[0] for chain in found} == {digests(PROMPT)[0]}
    assert len({digest for chain in found for digest in chain[1:]}) == 3 * len(names)
    assert with_image(names[0], "another run") == found[0]
    one, other = (with_image("a client's uuid", run) for run in ("one run", "another run"))
    assert [a == b for a, b in zip(one, other, strict=True)] == [True, False, False, False]


@pytest.mark.each_release
def test_hashes_are_fixed_and_cover_what_a_drafter_reads_ahead():
    """Case 19: the hashes depend on no seed, release or process."""
    assert digests([*range(2 * C)], cache_salt="salt")[1].hex() == "5bcf36c20c1d6dcb457761643ee102b3"
    one, other = ([*range(2 * C), last] for last in (1, 2))
    assert digests(one) == digests(other)
    assert [a == b for a, b in zip(digests(one, 1), digests(other, 1), strict=True)] == [True, False]
    assert len(digests(one[:-1], 1)) == 1


@pytest.mark.each_release
def test_a_drafters_kv_is_not_saved_under_a_token_that_was_cut_from_the_prompt():
    """NIXL cuts some models' prompts on a prefill engine. If it is listed after kvlift, they are hashed by then."""
    request = Request("name", tokens(2 * C + 1), sampling(), None)
    tracked = VllmRequest(request, RequestKeys(request, "", None, None), C, 1, False, None, chunk_seconds=0)
    assert tracked.final_tokens(2 * C) == 2 * C
    del request._all_token_ids[-1:]
    request.num_prompt_tokens -= 1
    request.append_output_token_ids(1)
    assert tracked.final_tokens(2 * C) == 2 * C - 1
