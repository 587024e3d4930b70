"""A tiny Gemma 3 with random weights."""

import base64
import io

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import (
    AutoModelForImageTextToText,
    AutoTokenizer,
    Gemma3Config,
    Gemma3ImageProcessorPil,
    Gemma3Processor,
)

from tests.real_sglang.client import clear_salt, report, zero_store
from tests.real_sglang.server import Server, forked
from tests.support.engines import SIZES

IMAGE_SIZE, IMAGE_TOKENS = 112, 64
TEXT = "<start_of_image>" + " one two three four" * 20


def write_gemma(path, tokenizer_path):
    marks = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_path, extra_special_tokens=marks)
    text = SIZES | {"vocab_size": len(tokenizer), "head_dim": 64, "layer_types": ["full_attention"] * 2}
    vision = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": IMAGE_SIZE, "patch_size": 14, "vision_use_head": False}
    ids = {f"{mark}_index": tokenizer.convert_tokens_to_ids(token) for mark, token in marks.items()}
    config = Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=IMAGE_TOKENS, **ids)
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config)
    # It starts as zeros, which would hide the image.
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    model.save_pretrained(path)
    # SGLang expects the names that the published checkpoints have.
    weights = load_file(file := path / "model.safetensors")
    old, new = "vision_tower.", "vision_tower.vision_model."
    save_file({name.replace(old, new): tensor.clone() for name, tensor in weights.items()}, file)
    images = Gemma3ImageProcessorPil(size={"height": IMAGE_SIZE, "width": IMAGE_SIZE})
    Gemma3Processor(images, tokenizer, image_seq_length=IMAGE_TOKENS).save_pretrained(path)


def image(colour):
    Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE), colour).save(png := io.BytesIO(), "png")
    return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"


@pytest.mark.each_release
def test_an_image_is_named_by_its_pixels_whatever_the_client_calls_it(tmp_path, smollm2):
    (writer := forked(lambda: write_gemma(tmp_path, smollm2))).join()
    assert writer.exitcode == 0
    with Server(tmp_path, "--page-size", 16, "--enable-multimodal", "--mm-attention-backend", "sdpa") as server:

        def ask(colour):
            sampling = {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True}
            request = {
                "text": TEXT,
                "image_data": image(colour),
                "mm_hashes": ["01"],
                "cache_salt": "tenant",
            }
            info = server.post("generate", **request, sampling_params=sampling, return_logprob=True).json()["meta_info"]
            return info["cached_tokens"], [logprob for logprob, *_ in info["output_token_logprobs"]]

        _, red = ask("red")
        server.flush()
        cached, blue = ask("blue")
        assert cached == 0
        assert blue != pytest.approx(red, abs=1e-4)
        server.flush()
        assert ask("red") == (128, pytest.approx(red, abs=1e-4))
        server.expect(host=128)
        zero_store()
        server.flush()
        assert ask("red")[1] != pytest.approx(red, abs=1e-4)
        # SGLang mixes images into its salt, but the tenant is the client's.
        assert report()["chunks"] == clear_salt("tenant") == 4
