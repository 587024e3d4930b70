"""Prompts with images, through a model that takes them."""

import re
import sys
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

from tests.real_vllm.engine import VOCABULARY, C, Engine, in_child
from tests.real_vllm.models import COMMON
from tests.support.real_engines import tokens

# `models` makes pytest's folder before each test gets a TMPDIR of its own.
pytestmark = [pytest.mark.cpu, pytest.mark.usefixtures("models")]
IMAGE = 2
PIXELS = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)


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
    save_file({re.sub("^vision_tower.", r"\g<0>vision_model.", name): tensor for name, tensor in tensors.items()}, file)
    words = WordLevel({"<image>" if n == IMAGE else f"w{n}": n for n in range(VOCABULARY)}, "w0")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(words), extra_special_tokens={"image_token": "<image>"}
    )
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
    transformers.LlavaProcessor(
        images, tokenizer, patch_size=4, vision_feature_select_strategy="default", num_additional_image_tokens=1
    ).save_pretrained(path)


def start_llava(path, settings=(), **options):
    # vLLM's LLaVA imports this for another vision tower, and it needs torchvision, which is built for CUDA.
    sys.modules["transformers.models.pixtral.image_processing_pixtral"] = Mock()
    from vllm.model_executor.models.llava import LlavaForConditionalGeneration

    vllm.ModelRegistry.register_model("LlavaForConditionalGeneration", LlavaForConditionalGeneration)
    return Engine(str(path), settings, skip_tokenizer_init=False, **options)


def with_image(pixels, uuid=None, **more):
    """Four chunks and a token. The image starts in the second chunk."""
    text = tokens(4 * C + 1)
    prompt = {"prompt_token_ids": [*text[: C + 8], IMAGE, *text[2 * C + 8 :]], **more}
    prompt["multi_modal_data"] = {"image": Image.fromarray(pixels)}
    return prompt | ({"multi_modal_uuids": {"image": [uuid]}} if uuid else {})


@in_child
def test_two_images_behind_the_same_tokens_and_new_weights_behind_the_same_image(tmp_path):
    """Case 3."""
    write_llava(tmp_path)
    engine = start_llava(tmp_path)
    media = engine.frontend.vllm_config.model_config.multimodal_config
    assert (media.enable_mm_embeds, media.allow_missing_mm_embeddings) == (False, False)

    changed = PIXELS.copy()
    changed[-1, -1, -1] ^= 1
    first, near, other = map(with_image, (PIXELS, changed, 255 - PIXELS))
    reference = engine.assert_exact_hit(first, 4 * C)
    assert engine.hit(near) == engine.hit(other) == C
    assert engine.assert_exact_hit(other, 4 * C) != reference
    engine.assert_zeros_show(first, reference)

    # vLLM keeps the old encoder's outputs through a reset of its prefix cache.
    engine.llm.apply_model(lambda model: model.multi_modal_projector.linear_2.bias.data.add_(1).shape)
    assert [engine.hit(first), engine.hit(first)] == [0, 0]
    assert "reset_encoder_cache()" in engine.log
    engine.frontend.reset_encoder_cache()
    assert engine.hit(first) == 0
    assert engine.assert_exact_hit(first, 4 * C) != reference


def test_with_vllms_own_caches_off_images_are_still_told_apart(shared, tmp_path):
    write_llava(tmp_path)
    options = {"mm_processor_kwargs": {"do_convert_rgb": True}}
    # vLLM hashes a uuid with the options. The second one looks like such a hash by itself.
    uuids = [("photo", options), ("a" * 64, {}), ("photo", {})]

    @in_child
    def visit(pixels):
        engine = start_llava(tmp_path, shared, enable_prefix_caching=False, mm_processor_cache_gb=0)
        prompts = [with_image(pixels), with_image(PIXELS // 2)]
        prompts += [with_image(pixels, uuid, **more) for uuid, more in uuids]
        return [engine.hit(prompt) for prompt in prompts], [engine.hit(prompt) for prompt in prompts]

    assert visit(PIXELS) == ([0, C, C, C, C], [4 * C] * 5)
    assert visit(255 - PIXELS) == ([C, 4 * C, C, C, C], [4 * C] * 5)
