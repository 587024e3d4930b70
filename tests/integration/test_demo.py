"""The command line, its demo and the manual's example, as a user runs them."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace

import pytest

from kvlift.cli import main
from kvlift.engines.transformers import demo
from tests.support import ROOT

REPORT = demo.DemoReport(
    model="[bold]org/name[/nothing]",
    device="cpu",
    dtype="float32",
    question="Who?",
    answer="\x1b[2JMarta :smile:",
    prompt_tokens=2100,
    restored_tokens=2048,
    restored_by_tier={"host": 2048},
    ttft_cold_s=3.0,
    ttft_restored_s=0.25,
    speedup=12.0,
    identical=True,
)


def python(*arguments, **environment):
    command = [sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, check=False)


def tiny_model(path):
    """The demo's own takes most of a minute, so only `make test-install` runs that."""
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    LlamaForCausalLM(LlamaConfig(**sizes, vocab_size=len(tokenizer), max_position_embeddings=8192)).save_pretrained(
        path
    )
    tokenizer.save_pretrained(path)
    return path


@pytest.fixture
def kvlift(monkeypatch):
    """Runs the command in this process, and returns what it gave to sys.exit."""
    monkeypatch.setattr(os, "environ", os.environ.copy())

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["kvlift", *arguments])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code

    return run


def test_a_model_answers_identically_from_restored_kv(tmp_path):
    result = python("-m", "kvlift.cli", "demo", "--json", "--model", tiny_model(tmp_path))
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert report["identical"] is True
    assert report["restored_tokens"] >= 2000
    assert report["restored_by_tier"] == {"host": report["restored_tokens"]}
    assert "Answering cold" in result.stderr
    assert report["speedup"] == pytest.approx(report["ttft_cold_s"] / report["ttft_restored_s"])


def test_the_manuals_example_prints_what_the_manual_says(capsys):
    page = (ROOT / "docs/transformers.md").read_text()
    code, printed = (re.search(rf"```{kind}\n(.*?)```", page, re.DOTALL)[1] for kind in ("python", "text"))
    exec(code, {})
    assert capsys.readouterr().out == printed


def test_help_imports_no_torch():
    result = python("-X", "importtime", "-m", "kvlift.cli", "--help")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "demo" in result.stdout
    assert "typer" in imported
    assert not imported & {"torch", "transformers"}


def test_an_unknown_model_is_one_clear_line():
    result = python("-m", "kvlift.cli", "demo", "--json", "--model", "[red]no\x1b[0m", HF_HUB_OFFLINE="1")
    *progress, error = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (1, "")
    assert progress == [r"Loading [red]no\x1b[0m ..."]
    assert error.startswith(r"kvlift: can't load the model '[red]no\x1b[0m'")
    assert "\x1b" not in error


def test_a_missing_extra_says_what_to_install(kvlift, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert kvlift("demo") == "kvlift: the demo needs Transformers: pip install transformers"


def test_the_table_shows_text_without_obeying_it(kvlift, monkeypatch, capsys):
    monkeypatch.setattr(demo, "run", lambda *_, **__: REPORT)
    assert kvlift("demo") == 0
    table = capsys.readouterr().out
    for text in ("[bold]org/name[/nothing]", r"\x1b[2JMarta :smile:", "2,048 of 2,100", "250 ms (12.0x"):
        assert text in table
    assert os.environ["HF_HUB_DISABLE_TELEMETRY"] == "1"


@pytest.mark.parametrize(
    ("change", "error"), [({"identical": False}, "differs"), ({"restored_tokens": 0}, "nothing was restored")]
)
def test_a_failed_demo_reports_and_exits_non_zero(kvlift, monkeypatch, capsys, change, error):
    monkeypatch.setattr(demo, "run", lambda *_, **__: replace(REPORT, **change))
    assert error in kvlift("demo", "--json")
    assert json.loads(capsys.readouterr().out).items() >= change.items()
