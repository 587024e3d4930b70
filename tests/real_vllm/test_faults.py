"""Faults of other offloaders that need an engine of an unusual kind."""

import re
import sys
import threading
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import transformers
import vllm
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from kvlift.units import MIB
from tests.engines import stores
from tests.faulty import FaultyTier, serving
from tests.real_vllm.engine import VOCABULARY, C, Engine, assert_close, eventually, in_child, sampling, tokens
from tests.real_vllm.models import COMMON

# `models` makes pytest's folder before each test gets a TMPDIR of its own.
pytestmark = [pytest.mark.cpu, pytest.mark.usefixtures("models")]
PROMPT = tokens(4 * C + 1)
IMAGE = 2


@in_child
def write_llava(path):
    """An image takes 64 tokens."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 1}
    vision = transformers.CLIPVisionConfig(**sizes, image_size=32, patch_size=4)
    text = transformers.LlamaConfig(**COMMON | {"eos_token_id": 0}, architectures=["LlamaForCausalLM"])
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=IMAGE)
    transformers.LlavaForConditionalGeneration(config).bfloat16().save_pretrained(path)
    # As in published checkpoints, which is how vLLM reads them.
    tensors = load_file(file := path / "model.safetensors")
    save_file({re.sub("^vision_tower.", r"\g<0>vision_model.", name): own for name, own in tensors.items()}, file)
    words = WordLevel({"<image>" if n == IMAGE else f"w{n}": n for n in range(VOCABULARY)}, "w0")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(words), extra_special_tokens={"image_token": "<image>"}
    )
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
    transformers.LlavaProcessor(
        images, tokenizer, patch_size=4, vision_feature_select_strategy="default", num_additional_image_tokens=1
    ).save_pretrained(path)


@in_child
def test_two_images_behind_the_same_tokens(tmp_path):
    """Case 3, through a model that takes them."""
    # vLLM's LLaVA imports this for another vision tower, and it needs torchvision, which is built for CUDA.
    sys.modules["transformers.models.pixtral.image_processing_pixtral"] = Mock()
    from vllm.model_executor.models.llava import LlavaForConditionalGeneration

    vllm.ModelRegistry.register_model("LlavaForConditionalGeneration", LlavaForConditionalGeneration)
    write_llava(tmp_path)
    engine = Engine(str(tmp_path), skip_tokenizer_init=False)
    pixels = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
    changed = pixels.copy()
    changed[-1, -1, -1] ^= 1
    ids = [*PROMPT[: C + 8], IMAGE, *PROMPT[2 * C + 8 :]]
    first, near, other = (
        {"prompt_token_ids": ids, "multi_modal_data": {"image": Image.fromarray(own)}}
        for own in (pixels, changed, 255 - pixels)
    )
    reference = engine.assert_exact_hit(first, 4 * C)
    assert engine.hit(near) == engine.hit(other) == C
    assert engine.assert_exact_hit(other, 4 * C) != reference
    engine.assert_zeros_show(first, reference)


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
