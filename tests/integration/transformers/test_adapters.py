"""PEFT adapters are in the key, against real PEFT."""

import pytest
from transformers import GenerationConfig

from kvlift import LayoutError, UsageError
from tests.integration.transformers import test_families as families
from tests.integration.transformers.test_families import agree, assert_as_cold, run, zero_on_restore
from tests.integration.transformers.test_keys import PROMPT, assert_misses_then_hits, assert_uncached
from tests.integration.transformers.test_prefix_cache import C, tiny

peft = pytest.importorskip("peft")  # The GPU machine collects this file too.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
attach = families.attach


def lora(*targets, **options):
    targets = list(targets or ["k_proj", "v_proj"])
    return peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=targets, init_lora_weights=False, **options)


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
