"""Stored keys stay as released, and a call whose input they can't name stays out of the cache."""

import copy

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from kvlift.engines.transformers.identity import _modules_and_tensors
from tests.integration.transformers import test_families as families
from tests.integration.transformers.test_families import MAIN, assert_as_cold, left_padded, run
from tests.integration.transformers.test_prefix_cache import HYBRID, SHAPE, C, ids, tiny

attach = families.attach

PROMPT = ids(2 * C + 1)
IMAGE = 127


def assert_misses_then_hits(model, cache, **arguments):
    assert_as_cold(model, cache, 0, PROMPT, **arguments)
    assert_as_cold(model, cache, 2 * C, PROMPT, **arguments)


def assert_uncached(model, cache, **arguments):
    before = cache.stats()
    ours = run(cache.generate, **arguments)
    after = cache.stats()
    assert (cache.last.tokens, after.uncached_calls) == (0, before.uncached_calls + 1)
    assert (after.lookups, after.saved_chunks) == (before.lookups, before.saved_chunks)
    assert all(map(torch.equal, ours, run(model.generate, **arguments)))
    return ours


def test_the_names_of_stored_chunks_are_those_of_the_first_release(attach):
    model = tiny("gemma3_text", sliding_window=18, layer_types=HYBRID, tie_word_embeddings=True)
    with attach(model) as cache:
        spaces = [shard.space.hex() for shard in cache._cache._layout.shards]
    assert spaces == ["5788c619f2636972c0311ced30ba20aa", "0297edef32231455dd8f341164fce52d"]
    # The rest of a key has Transformers' version in it, so only the order of what it digests can be pinned.
    modules, tensors = _modules_and_tensors(model)
    assert [*modules.values()] == list(model.modules())
    assert list(tensors) == [name for name, _ in (*model.named_parameters(), *model.named_buffers())]


def test_inputs_that_token_ids_do_not_name_run_uncached(attach):
    model, ones = tiny(seed=3), torch.ones_like(PROMPT)
    calls = [
        {"inputs_embeds": torch.randn(1, 2 * C + 1, 32)},
        {"input_ids": PROMPT, "inputs_embeds": torch.randn(1, 2 * C + 1, 32)},
        {"input_ids": PROMPT, "position_ids": 2 * torch.arange(2 * C + 1)[None]},
        {"input_ids": PROMPT, "attention_mask": ones.index_fill(1, torch.tensor([3]), 0)},
        {"input_ids": PROMPT, "attention_mask": ones.index_fill(1, torch.tensor([2 * C]), 0)},
    ]
    with attach(model) as cache:
        assert_misses_then_hits(model, cache)
        for arguments in calls:
            assert_uncached(model, cache, **arguments)
        assert_as_cold(model, cache, 2 * C, PROMPT)


VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def test_padding_runs_uncached_where_it_could_shift_positions(attach):
    model = tiny("bloom")
    with attach(model) as cache:
        assert_misses_then_hits(model, cache)
        assert_uncached(model, cache, **left_padded(PROMPT, ids(3)))


def test_a_model_that_misreads_a_filled_cache_runs_uncached(attach):
    model = tiny("git", vision_config=VISION)
    with attach(model) as cache:
        assert_uncached(model, cache, input_ids=PROMPT)


def gemma3():
    config = {
        "text_config": SHAPE | MAIN["gemma3_text"],
        "vision_config": VISION | {"image_size": 8, "patch_size": 4},
        "mm_tokens_per_image": 4,
        "image_token_index": IMAGE,
    }
    return config, "token_type_ids", lambda: {"pixel_values": torch.randn(1, 3, 8, 8)}


def qwen3_5():
    vision = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 32}
    config = {
        "text_config": SHAPE | MAIN["qwen3_5_text"],
        "vision_config": vision | {"patch_size": 2, "temporal_patch_size": 1},
        "image_token_id": IMAGE,
    }
    grid = torch.tensor([[1, 4, 4]])
    return config, "mm_token_type_ids", lambda: {"pixel_values": torch.randn(16, 12), "image_grid_thw": grid}


@pytest.mark.parametrize("family", [gemma3, qwen3_5])
def test_images_run_uncached_and_text_between_them_hits(attach, family):
    config, marks, image = family()
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(family.__name__, **copy.deepcopy(config)))
    for weight in model.eval().parameters():
        if not weight.any():  # Gemma's projection of images starts as zeros.
            weight.data.normal_(std=0.2)
    text = PROMPT.clamp(max=IMAGE - 1)
    pictured = text.index_fill(1, torch.arange(2, 6), IMAGE)
    images, logits = [image(), image()], []
    with attach(model) as cache:
        for restored, inputs in zip((0, 2 * C), images, strict=True):
            inputs |= {"input_ids": pictured, marks: pictured.eq(IMAGE).long()}
            logits.append(assert_uncached(model, cache, **inputs)[1])
            assert_as_cold(model, cache, restored, text, **{marks: torch.zeros_like(text)})
        batch = left_padded(text, text[:, : C + 1])
        assert_as_cold(model, cache, 3 * C, **batch, **{marks: torch.zeros_like(batch["input_ids"])})
    assert not torch.equal(*logits)
