"""`kvlift plan`."""

import gzip
import json
import subprocess
import sys
from contextlib import suppress
from functools import cache
from itertools import combinations, takewhile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from benchmarks.agent_plan import SentRequest, planned_hit_ratios, write_trace
from kvlift.cli import app
from kvlift.errors import UsageError
from kvlift.tools.plan.gpu_pool import GpuPool
from kvlift.tools.plan.model import read_model
from kvlift.tools.plan.optimum import optimum
from kvlift.tools.plan.replay import replay
from kvlift.tools.plan.trace import read_trace
from kvlift.units import GIB, KIB
from tests.support.trace_replay import planned
from tests.unit.test_eviction import prompts

LINES = '{"timestamp": 0, "hash_ids": [1, 2, 3]}\n{"timestamp": 5, "hash_ids": [1, 2, 4]}\n'
LLAMA = {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8, "hidden_size": 4096}
TRACE = prompts("rag", seconds=100, documents=50)
TREES = st.lists(
    st.text("ab", min_size=1, max_size=3).map(lambda text: [text[: n + 1].encode() for n in range(len(text))]),
    max_size=7,
)


@pytest.fixture
def trace(tmp_path):
    (path := tmp_path / "$[red]trace.jsonl").write_text("".join(json.dumps({"hash_ids": ids}) + "\n" for ids in TRACE))
    return path


def plan(*arguments):
    return CliRunner().invoke(app, ["plan", *map(str, arguments)], catch_exceptions=False)


def report(*arguments):
    return json.loads(plan(*arguments, "--json").stdout)


@given(TREES, st.integers(1, 6))
def test_lru_scores_the_stored_head_and_then_evicts_tails_first(requests, capacity):
    stored, hits = [], []
    for prefix in requests:
        hits.append(len([*takewhile(stored.__contains__, prefix)]))
        stored = [*dict.fromkeys(prefix + stored)][:capacity]
    assert [*replay(requests, capacity, "lru")] == hits


@settings(max_examples=50)
@given(TREES, st.integers(1, 3))
def test_no_choice_of_what_to_keep_beats_the_optimum(requests, capacity):
    @cache
    def best(number, stored):
        if number == len(requests):
            return 0
        choice = {*stored, *requests[number]}
        kept = combinations(sorted(choice), min(capacity, len(choice)))
        return len([*takewhile(stored.__contains__, requests[number])]) + max(
            best(number + 1, choice) for choice in kept
        )

    assert sum(optimum(requests, capacity)) == best(0, ())


def test_one_capacity_gives_the_default_policys_ratio_unless_another_is_named(trace):
    assert report(trace, "--capacity-blocks", 200)["hit_ratio"] == pytest.approx(planned(TRACE, 200))
    assert report(trace, "--capacity-blocks", 200, "--policy", "LRU")["hit_ratio"] == planned(TRACE, 200, "lru")
    whole = report(trace, "--capacity-blocks", 10**9)
    assert whole["hit_ratio"] == pytest.approx(whole["ceiling"])


def test_sizes_become_blocks_by_the_models_config(trace, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA), "utf-8-sig")
    flags = "--host-size", "4GB", "--disk-size", "16gb", "--policy", "lru", "--packing-ratio", 1.5
    host, disk = report(trace, "--model", tmp_path, *flags)["rows"]
    assert (host["capacity_blocks"], disk["capacity_blocks"], disk["capacity_bytes"]) == (64, 256, 16 * GIB)
    assert disk["packed_hit_ratios"] == {"lru": planned(TRACE, 384, "lru")}
    assert report(trace, "--token-size", "1MB", "--block-tokens", 64, *flags)["rows"] == [host, disk]


@given(TREES, st.integers(1, 4), st.integers(1, 4))
def test_by_lru_ram_adds_to_the_gpus_pool_and_a_disk_copies_it(requests, gpu_blocks, capacity):
    swap_blocks = min(capacity, gpu_blocks, max(map(len, requests), default=0))
    at_least = replay(requests, gpu_blocks + capacity - swap_blocks, "lru")
    at_most = replay(requests, gpu_blocks + capacity, "lru")
    hits = replay(requests, capacity, "lru", GpuPool(gpu_blocks))
    assert all(low <= hit <= high for low, hit, high in zip(at_least, hits, at_most, strict=True))
    as_the_larger = [*replay(requests, max(gpu_blocks, capacity), "lru")]
    assert [*replay(requests, capacity, "lru", GpuPool(gpu_blocks, is_exclusive=False))] == as_the_larger
    assert sum(replay(requests, capacity, "learned", GpuPool(gpu_blocks))) <= sum(
        optimum(requests, gpu_blocks + capacity)
    )


@pytest.mark.parametrize(("ram_blocks", "hits"), [(6, [2, 2, 2, 2]), (4, [2, 0, 2, 0])])
def test_a_swap_needs_room_for_both_contexts(ram_blocks, hits):
    """Four contexts take turns, and the pool holds two. RAM for only the other two loses one at each hit."""
    contexts = [[f"{name}{block}".encode().rjust(48) for block in range(2)] for name in "abcd"]
    assert [*replay(contexts * 2, ram_blocks, "lru", GpuPool(4))] == [0, 0, 0, 0, *hits]


def test_the_gpus_pool_and_the_store_are_reported_together_and_each_alone(trace):
    flags = "--token-size", "2KB", "--gpu-size", "80MB", "--host-size", "80MB", "--policy", "lru"
    found = report(trace, *flags, "--disk-size", "200MB", "--packing-ratio", 1.5)
    host, disk = found["rows"]
    gpu_ratio = planned(TRACE, 80, "lru")
    assert (found["gpu_blocks"], found["gpu_hit_ratio"]) == (80, gpu_ratio)
    # An eighth of the pool is in RAM too, and the pool isn't packed.
    assert GpuPool(80).droppable_blocks == 70
    assert host["hit_ratios"] == {"lru": planned(TRACE, 80, "lru", GpuPool(80))}
    assert host["packed_hit_ratios"] == {"lru": planned(TRACE, 120, "lru", GpuPool(80))}
    assert planned(TRACE, 70 + 70, "lru") < host["hit_ratios"]["lru"] < planned(TRACE, 70 + 80, "lru")
    assert disk["hit_ratios"] == {"lru": planned(TRACE, 200, "lru")}
    store_ratio = host["store_hit_ratios"]["lru"]
    assert 0.05 < store_ratio == host["hit_ratios"]["lru"] - gpu_ratio
    store_part, both = plan(trace, *flags).stdout.split("Both together")
    assert f"serve {gpu_ratio:.1%}" in store_part
    assert f"{store_ratio:.1%}" in store_part
    assert f"{store_ratio + gpu_ratio:.1%}" in both


def test_the_agent_benchmarks_plan_is_that_of_its_trace(trace):
    requests = [SentRequest(name, 640 * turn, 1) for turn in range(1, 6) for name in "abcd"]
    write_trace(trace, requests, token_bytes=16)
    found = report(trace, "--gpu-blocks", 70, "--host-size", "60KB")
    planned_ratios = planned_hit_ratios(requests, len(requests), 70 * 64, 60 * 64, "learned")
    assert 0 < planned_ratios["pool"] == found["gpu_hit_ratio"]
    assert 0 < planned_ratios["host"] == pytest.approx(found["rows"][0]["store_hit_ratios"]["learned"])


def test_a_recorded_trace_knows_the_size_of_its_blocks(trace):
    trace.write_text(LINES.replace("}", ', "block_bytes": 1024}'))
    assert report(trace, "--host-size", "2KB")["rows"][0]["capacity_blocks"] == 2
    with pytest.raises(UsageError, match="give --block-tokens"):
        plan(trace, "--token-size", "1KB")


def test_a_sweep_is_shown_and_drawn(trace, tmp_path):
    trace.write_text("".join(trace.read_text().splitlines(keepends=True)[:30]))
    lines = plan(trace, "--token-size", "128KB", "--plot", tmp_path / "chart.svg").stdout.splitlines()
    rows = [[float(cell[:-1]) for cell in line.split()[3:]] for line in lines if "iB" in line]
    assert len(rows) == 7
    assert all(max(row[:2]) <= row[2] <= row[5] for row in rows)
    assert rows[0][1] < rows[-1][1]
    assert any(row[1] < row[4] for row in rows)
    assert all(text in (tmp_path / "chart.svg").read_text() for text in ("$[red]trace", "lru, packed", "16.00 GiB"))


@pytest.mark.parametrize(
    ("config", "size"),
    [
        (LLAMA, 128 * KIB),
        ({"text_config": LLAMA | {"head_dim": 256, "layer_types": ["sliding_attention"]}}, 256 * KIB),
        ({"num_hidden_layers": 61, "kv_lora_rank": 512, "qk_rope_head_dim": 64}, 61 * 576 * 2),
        ({"n_layer": 12, "n_head": 12, "n_embd": 768, "torch_dtype": "float32"}, 72 * KIB),
        (LLAMA | {"layer_types": ["linear_attention"]}, None),
        (LLAMA | {"v_head_dim": 64}, 96 * KIB),
        (LLAMA | {"cross_attention_layers": [3]}, None),
        (LLAMA | {"num_hidden_layers": -1}, None),
        ([], None),
        (LLAMA | {"model_type": "llama", "vocab_size": 9}, 128 * KIB),
        ({"model_type": "llava", "text_config": LLAMA}, 128 * KIB),
        ({"model_type": "gemma3", "text_config": LLAMA}, None),
        ({"model_type": "mllama", "text_config": LLAMA | {"model_type": "llama"}}, None),
        (LLAMA | {"model_type": "next_years"}, None),
        (LLAMA | {"architectures": ["MiniMaxM3ForCausalLM"]}, None),
        (LLAMA | {"model_type": "llama", "sparse_attention_config": {"sparse_index_dim": 128}}, None),
        (LLAMA | {"quantization_config": {"kv_cache_quant_algo": "FP8"}}, 64 * KIB),
        (LLAMA | {"quantization_config": {"kv_cache_scheme": {"type": "float", "num_bits": 8}}}, 64 * KIB),
        (LLAMA | {"quantization_config": {"quant_method": "fp8", "kv_cache_scheme": None}}, 128 * KIB),
        (LLAMA | {"quantization_config": {"kv_cache_quant_algo": "NVFP4"}}, None),
    ],
)
def test_a_tokens_size_is_read_or_asked_for(tmp_path, config, size):
    (path := tmp_path / "model.json").write_text(json.dumps(config))
    if size:
        assert read_model(path).token_bytes == size
    else:
        with pytest.raises(UsageError, match="give --token-size"):
            read_model(path)


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + LINES.replace("\n", "\r\n"),
        "\n \n" + LINES.replace("\n", "\r\r").rstrip(),
        LINES.replace("hash_ids", "Hash_IDs").replace("[1, 2, 4]", '["1", 2.0, "f00d"]').replace("5", '"5"'),
        LINES + '{"hash_ids": [], "timestamp": null}\n',
    ],
)
def test_a_trace_is_read_as_people_save_it(tmp_path, saved):
    (clean := tmp_path / "clean").write_text(LINES)
    (other := tmp_path / "other").write_bytes(saved.encode())
    assert read_trace(other) == read_trace(clean)
    assert read_trace(other).ceiling == pytest.approx(2 / 6)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LINES.encode() + b'\n{"hash_ids": [1, 2', "line 4: it is not valid JSON"),
        (LINES.encode() + b'{"hash_ids": [1.5]}', "line 3: 1.5 is among its hash_ids"),
        (b'{"hash_ids": [true]}', "line 1: true is among"),
        (b'{"input_length": 5}', "line 1: it has no list of hash_ids"),
        (b'[{"hash_ids": [1]}]', "line 1: it is not a JSON object"),
        (b"[" * 100_000, "line 1: it is not valid JSON"),
        (LINES.encode("utf-16"), "line 1: it is not UTF-8"),
        (gzip.compress(LINES.encode(), mtime=0), "line 1: it is not UTF-8 text; unpack"),
        (b"\n", "names no blocks"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named(tmp_path, content, message):
    (path := tmp_path / "trace").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        read_trace(path)


def test_any_file_is_read_or_refused(tmp_path):
    values = st.recursive(st.none() | st.floats() | st.integers() | st.text(max_size=3), st.lists, max_leaves=4)
    lines = st.dictionaries(st.sampled_from(["hash_ids", "timestamp", "block_bytes"]), values).map(json.dumps)

    @given(st.lists(lines.map(str.encode) | st.binary(), max_size=3))
    def check(content):
        (path := tmp_path / "trace").write_bytes(b"\n".join(content))
        with suppress(UsageError):
            assert 0 <= read_trace(path).ceiling < 1

    check()


def test_what_may_surprise_is_said(trace):
    trace.write_text(LINES + '{"timestamp": 1, "hash_ids": [7, 7]}')
    assert [line[:26] for line in plan(trace, "--json").stderr.splitlines()] == [
        "kvlift: at line 3 time goe",
        "kvlift: at line 3 an id fo",
    ]


def write_lines(trace, *lines):
    trace.write_text("".join(json.dumps(line) + "\n" for line in lines))


def test_an_id_after_another_prefix_is_another_block(trace):
    write_lines(trace, *({"hash_ids": ids} for ids in ([0, 1, 7, 8], [0, 2, 7, 8], [0, 2, 7, 9], [7, 8])))
    found = report(trace, "--capacity-blocks", 100)
    assert (found["unique_blocks"], found["hit_ratio"]) == (10, 4 / 14)
    # A store's own ids are chained, and its line may hold only a window's end of a prefix.
    write_lines(trace, *({"hash_ids": ids, "block_bytes": 1} for ids in ([0, 1, 2], [1, 2])))
    assert report(trace)["unique_blocks"] == 3


@pytest.mark.parametrize(
    ("fields", "tokens"),
    [
        ([{"input_length": 16 * 40 - 3}], 16),
        ([{"input_length": "643"}], 16),
        ([{"block_size": 64}], 64),
        ([{"input_length": 512 * 40 - 100}], 512),
        ([{"input_length": 256 * 40}], "show 250 to 262 tokens a block: give --block-tokens"),
        ([{"input_length": 640}, {"input_length": 6400}], "no one number of tokens a block: give --block-tokens"),
    ],
)
def test_a_blocks_tokens_are_those_that_the_trace_shows(trace, fields, tokens):
    write_lines(trace, *({"hash_ids": [*range(40)], **line} for line in fields))
    if isinstance(tokens, int):
        assert report(trace, "--token-size", 1)["block_bytes"] == tokens
    else:
        with pytest.raises(UsageError, match=tokens):
            plan(trace, "--token-size", 1)
    assert "--block-tokens is 7, but" in plan(trace, "--token-size", 1, "--block-tokens", 7, "--json").stderr


def test_fp8_that_a_file_beside_the_config_asks_for_counts_and_packs_as_fp8(trace, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"kv_cache_quant_algo": "FP8"}}))
    trace.write_text(LINES)
    assert report(trace, "--model", tmp_path, "--block-tokens", 1)["block_bytes"] == 64 * KIB
    assert "1.26 times" in " ".join(plan(trace, "--model", tmp_path).stdout.split())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--policy", "arc"], "learned, lru, optimum"),
        (["--host-size", "8GB"], "needs --model or --token-size"),
        (["--host-size", "8", "--token-size", "1KB"], "one block takes 512.00 KiB"),
        (["--gpu-size", "8GB"], "--gpu-size needs --model or --token-size"),
        (["--gpu-size", "lots"], "--gpu-size: "),
        (["--gpu-size", "8GB", "--gpu-blocks", "5"], "not both"),
        (["--token-size", "0"], "--token-size: write a size"),
        (["--token-size", ""], "--token-size: write a size"),
        (["--model", "~nobody9/x"], "name a config.json"),
        (["--packing-ratio", "nan"], "from 1 to 100"),
        (["--model", "org/name"], "name a config.json"),
        (["--plot", "chart.txt"], "must end in"),
        (["--plot", "missing/chart.svg"], "no folder"),
    ],
)
def test_bad_flags_are_refused(trace, flags, message):
    with pytest.raises(UsageError, match=message):
        plan(trace, *flags)


def test_progress_goes_to_a_log_and_no_torch_is_imported(trace):
    script = "import sys, kvlift.cli as cli; sys.modules['torch'] = None; cli.plan.LOG_SECONDS = 0; cli.main()"
    command = [sys.executable, "-c", script, "plan", trace, "--capacity-blocks=9", "--capacity-blocks=99", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Replaying: " in done.stderr
    assert len(json.loads(done.stdout)["rows"]) == 2
