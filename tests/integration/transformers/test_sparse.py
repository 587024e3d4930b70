import inspect
import json
import re
import sys

import pytest
import torch

from kvlift import LayoutError, UsageError, cli
from kvlift.engines.transformers import SparseModel, sparse_demo
from kvlift.sparse import PoolFull, Request, SparseKV
from tests.support import ROOT

MODELS = {"deepseek_v32": {}, "glm_moe_dsa": {"indexer_types": ["full", "shared", "full"]}}
GREEDY = {"max_new_tokens": 8, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}


def build(model_type, device, **options):
    model = sparse_demo.random_model(model_type, device, num_hidden_layers=3, **MODELS[model_type])
    return model, SparseModel(model, max_tokens=120, resident_size=48 * 3 * 160, page_tokens=4, **options)


def zero_the_host_before_each_resolve(monkeypatch):
    resolve = SparseKV.resolve
    monkeypatch.setattr(SparseKV, "resolve", lambda kv, *args: (kv._core.swapper.host.zero_(), resolve(kv, *args))[1])


@pytest.mark.parametrize("model_type", MODELS)
def test_a_padded_batch_gets_the_models_own_logits_from_host_rows(model_type, device, monkeypatch):
    model, sparse = build(model_type, device, max_requests=2)
    prompt = torch.randint(1, 512, (2, 90), device=device)
    mask = torch.ones_like(prompt)
    mask[1, :80] = 0  # Fewer tokens than the top-k takes.
    with sparse:
        found = sparse.generate(prompt, attention_mask=mask, **GREEDY)
        expected = model.generate(prompt, attention_mask=mask, **GREEDY)
        assert torch.equal(found.sequences, expected.sequences)
        torch.testing.assert_close(found.logits, expected.logits, atol=1e-4, rtol=0)
        assert sparse.kv.stats().misses > 50
        assert sparse.kv.stats().requests == 0
        zero_the_host_before_each_resolve(monkeypatch)
        assert not torch.equal(sparse.generate(prompt, attention_mask=mask, **GREEDY).sequences, expected.sequences)


def test_drafts_are_verified_as_a_union_and_rolled_back(device, monkeypatch):
    model, sparse = build("glm_moe_dsa", device, max_queries=4)
    # Every token is followed by some other, so prompt lookup always has a draft, which is then rejected.
    model.lm_head.weight.data[8:] = 0
    prompt, queries, resolve = torch.randint(1, 8, (1, 90), device=device), [], SparseKV.resolve
    monkeypatch.setattr(SparseKV, "resolve", lambda *args: queries.append(args[2].shape[1]) or resolve(*args))
    with sparse:
        found = sparse.generate(prompt, prompt_lookup_num_tokens=3, **GREEDY)
    assert torch.equal(found.sequences, model.generate(prompt, **GREEDY).sequences)
    assert queries.count(4) > 4


def test_a_request_that_fits_reads_nothing_from_the_host_and_a_full_batch_prefills_within_the_pages():
    model, sparse = build("deepseek_v32", "cpu", max_requests=5)
    with sparse:
        sparse.generate(torch.randint(1, 512, (1, 36)), **GREEDY)
        assert (sparse.kv.stats().spilled_pages, sparse.kv.stats().misses) == (0, 0)
        prompts = torch.randint(1, 512, (3, 30))
        assert torch.equal(sparse.generate(prompts, **GREEDY).sequences, model.generate(prompts, **GREEDY).sequences)


def test_what_it_cannot_do_is_refused_and_leaves_the_model_as_it_was():
    with pytest.raises(LayoutError, match="deepseek_v32 and glm_moe_dsa models, not Linear"):
        SparseModel(torch.nn.Linear(1, 1), max_tokens=1, resident_size="1MB")
    model, sparse = build("deepseek_v32", "cpu", max_requests=2)
    prompt = torch.randint(1, 512, (1, 20))
    expected = model.generate(prompt, **GREEDY).sequences
    with sparse:
        with pytest.raises(UsageError, match="no beam search"):
            sparse.generate(prompt, num_beams=2, max_new_tokens=3)
        with pytest.raises(UsageError, match="keeps the cache itself"):
            sparse.generate(prompt, use_cache=False)
        with pytest.raises(UsageError, match="a second sequence"):
            sparse.generate(prompt, guidance_scale=1.5, max_new_tokens=3)
        with pytest.raises(UsageError, match="no hidden states"):
            sparse.generate(prompt, output_hidden_states=True, **GREEDY)
        with pytest.raises(PoolFull, match="raise max_requests"):
            sparse.generate(prompt.repeat(3, 1), **GREEDY)
        with pytest.raises(UsageError, match="opened for 120 tokens"):
            sparse.generate(prompt.repeat(1, 6), **GREEDY)
        assert torch.equal(sparse.generate(prompt, **GREEDY).sequences, expected)
    assert torch.equal(model.generate(prompt, **GREEDY).sequences, expected)


def demo(monkeypatch, capsys, *flags):
    monkeypatch.setattr(sys, "argv", ["kvlift", "demo", "--sparse", *flags])
    with pytest.raises(SystemExit) as exit:
        cli.main()
    return exit.value.code, capsys.readouterr().out


def test_the_demo_is_identical_on_a_quarter_of_the_device_memory(device, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device == "cuda")
    status, output = demo(monkeypatch, capsys, "--json")
    report = json.loads(output)
    assert (status, report["identical"], report["device"] == "cpu") == (0, True, device == "cpu")
    assert 0 < report["device_bytes"] <= report["full_device_bytes"] / 4
    assert 0 < report["hot_hit_ratio"] < 1


def test_the_demo_fails_on_zeroed_host_rows(device, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device == "cuda")
    monkeypatch.setattr(sparse_demo, "PROMPT_TOKENS", 200)
    monkeypatch.setattr(sparse_demo, "NEW_TOKENS", 4)
    zero_the_host_before_each_resolve(monkeypatch)
    status, output = demo(monkeypatch, capsys)
    assert "the tokens differ" in status
    assert "randomly initialised" in output
    assert "leave --model and --disk out" in demo(monkeypatch, capsys, "--disk")[0]


def test_the_manual_runs_and_names_every_argument_and_call(device, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device == "cuda")
    page = (ROOT / "docs/sparse.md").read_text()
    in_transformers, direct = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec(in_transformers, names := {"model": sparse_demo.random_model("deepseek_v32", "cpu", num_hidden_layers=2)})
    assert names["output"].shape == (1, 408)
    exec(direct, names := {})
    assert names["found"][0, 3] == -1
    for name in [*inspect.signature(SparseKV).parameters, *vars(SparseKV), *vars(Request)]:
        assert name.startswith("_") or re.search(rf"`(kv\.|request\.)?{name}\b", page), name
