"""What decides the KV besides token ids is either in the key, as adapters are, or keeps a call out of the cache."""

import copy

import peft
import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText, GenerationConfig

from kvlift import LayoutError, UsageError
from tests import test_transformers_families as families
from tests.test_transformers import SHAPE, C, ids, tiny
from tests.test_transformers_families import MAIN, agree, assert_as_cold, left_padded, run, zero_on_restore

attach = families.attach

PROMPT = ids(2 * C + 1)
IMAGE = 127


def lora(*targets, **options):
    targets = list(targets or ["k_proj", "v_proj"])
    return peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=targets, init_lora_weights=False, **options)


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


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    """Two saved adapters, which act on different layers."""
    folder = tmp_path_factory.mktemp("adapters")
    for name, config in {"a": lora(), "b": lora("v_proj", "up_proj")}.items():
        peft.get_peft_model(tiny(), config).save_pretrained(folder / name)
    return folder


def test_each_adapter_has_its_own_kv_whatever_else_is_loaded(attach, adapters, monkeypatch):
    base = tiny()
    with attach(base) as cache:
        assert_misses_then_hits(base, cache)
    model = peft.PeftModel.from_pretrained(base, adapters / "a", "a")
    with attach(model) as cache:
        assert_misses_then_hits(model, cache)
        model.load_adapter(adapters / "b", "b")
        assert_as_cold(model, cache, 2 * C, PROMPT)
        model.set_adapter("b")
        assert_misses_then_hits(model, cache)
        with model.disable_adapter():
            assert_as_cold(model, cache, 2 * C, PROMPT)
        assert_uncached(model, cache, input_ids=PROMPT, adapter_names=["a"])

    other = tiny()  # The other order, and through Transformers' own interface.
    with attach(other) as cache:
        for name in "ba":
            other.load_adapter(str(adapters / name), name)
        for name in "ab":
            other.set_adapter(name)
            assert_as_cold(other.eval(), cache, 2 * C, PROMPT)
        zero_on_restore(monkeypatch, lambda _: True)
        assert not agree(run(cache.generate, PROMPT), run(other.generate, PROMPT))


def test_an_adapter_that_changes_under_its_name_misses(attach):
    model = peft.get_peft_model(tiny(seed=1), lora()).eval()
    layer = model.get_base_model().model.layers[0].self_attn.v_proj
    changes = [
        lambda: None,
        lambda: layer.lora_B["default"].weight.data.mul_(2),
        lambda: layer.set_scale("default", 0.5),
        model.merge_adapter,
    ]
    with attach(model) as cache:
        for change in changes:
            change()
            assert_misses_then_hits(model, cache)
        model.generation_config = GenerationConfig(num_beams=2)
        with pytest.raises(UsageError, match="num_beams"):
            cache.generate(PROMPT, max_new_tokens=1)


@pytest.mark.parametrize(
    ("config", "trained"),
    [
        (lora(use_dora=True), "lora_magnitude_vector"),
        (lora("embed_tokens"), "lora_embedding_B"),
        (lora(modules_to_save=["input_layernorm"]), "modules_to_save"),
        (peft.IA3Config(task_type="CAUSAL_LM"), "ia3_l"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_weight_of_an_adapter_is_in_the_key(attach, config, trained):
    model = peft.get_peft_model(tiny(seed=2), config).eval()
    with attach(model) as cache:
        assert_misses_then_hits(model, cache, salt=trained)
        next(weight for name, weight in model.named_parameters() if trained in name).data.mul_(2)
        assert_misses_then_hits(model, cache, salt=trained)
        with model.disable_adapter():
            assert_misses_then_hits(model, cache, salt=trained)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "prompt_tuning"),
        (peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "prefix_tuning"),
        (lora(alora_invocation_tokens=[5]), "ALora"),
    ],
)
def test_an_adapter_that_does_not_act_on_each_token_alone_is_refused(attach, config, named):
    with pytest.raises(LayoutError, match=named):
        attach(peft.get_peft_model(tiny(), config).eval())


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


def test_padding_runs_uncached_where_it_could_shift_positions(attach):
    model = tiny("bloom")
    with attach(model) as cache:
        assert_misses_then_hits(model, cache)
        assert_uncached(model, cache, **left_padded(PROMPT, ids(3)))


def gemma3():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = {
        "text_config": SHAPE | MAIN["gemma3_text"],
        "vision_config": vision | {"image_size": 8, "patch_size": 4},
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
