"""What a running store's policy learns from each kind of client, and the trace that it records."""

import json
from collections import Counter
from contextlib import closing

import pytest

from kvlift.errors import ConfigError
from kvlift.store import uses
from kvlift.store.trace_recorder import TraceRecorder
from kvlift.store.uses import QUIET_SECONDS, UseTracker
from kvlift.tools.plan.trace import read_trace
from tests.support.kv import Pool
from tests.support.trace_replay import by_cache, by_linker, by_scheduler, planned
from tests.support.waiting import eventually
from tests.unit.test_eviction import prompts

CAPACITY = 300
TRACE = prompts("rag", seconds=170, documents=150, max_per_prompt=1)
BLOCKS = sum(map(len, TRACE))


def shape(requests):
    """Ids replaced by the order in which they first appear."""
    ids = {}
    return [[ids.setdefault(block, len(ids)) for block in request] for request in requests]


def recorded(path, least=0):
    """An engine's store may still be writing when its last client has gone."""
    eventually(lambda: path.read_text().count("\n") >= least)
    return [json.loads(line)["hash_ids"] for line in path.read_text().splitlines()]


@pytest.mark.parametrize("eviction", ["learned", "lru"])
def test_a_cache_gets_the_planners_hits_and_records_its_trace(tmp_path, eviction):
    hits = by_cache(TRACE, CAPACITY, groups=2, eviction=eviction, trace_path=(path := tmp_path / "trace.jsonl"))
    assert planned(TRACE, CAPACITY) > planned(TRACE, CAPACITY, "lru") + 0.025
    assert hits == {"host": pytest.approx(BLOCKS * planned(TRACE, CAPACITY, eviction), abs=BLOCKS / 100)}
    assert shape(recorded(path)) == shape(TRACE)
    assert read_trace(path).block_bytes == 2 * 16 * 2 * 4
    assert path.stat().st_mode & 0o777 == 0o600


def test_the_disk_gets_them_too(tmp_path):
    hits = by_cache(TRACE, CAPACITY, pages=8, disk=tmp_path)
    assert hits["disk"] > hits["host"] / 2
    assert hits.total() / BLOCKS == pytest.approx(planned(TRACE, CAPACITY), abs=0.01)


def test_each_of_vllms_requests_counts_once_and_whole(tmp_path):
    hits = by_scheduler(TRACE, CAPACITY, batch=1, trace_path=(path := tmp_path / "trace.jsonl"))
    assert hits["host"] / BLOCKS == pytest.approx(planned(TRACE, CAPACITY), abs=0.01)
    assert shape(recorded(path, len(TRACE))) == shape(TRACE)


def test_so_do_those_that_overlap(tmp_path):
    by_scheduler(TRACE[:40], CAPACITY, batch=4, trace_path=(path := tmp_path / "trace.jsonl"))
    assert Counter(map(len, recorded(path, 40))) == Counter(map(len, TRACE[:40]))


def test_each_of_sglangs_requests_counts_once_for_each_rank(tmp_path):
    answered = [[*prompt, 10**6 + number] for number, prompt in enumerate(TRACE[:40])]
    by_linker(answered, CAPACITY, trace_path=(path := tmp_path / "trace.jsonl"))
    assert shape(recorded(path, 80)[::2]) == shape(recorded(path)[1::2]) == shape(answered)


class Calls(UseTracker):
    def __init__(self):
        self.now, self.counted = 0.0, []
        super().__init__(lambda: self.now, self.counted.append)


def keys(chunks, space=0):
    return [bytes([space] * 16) + chunk.to_bytes(16) for chunk in chunks]


def test_a_load_that_no_save_follows_counts_after_a_while_however_often_it_is_repeated():
    calls = Calls()
    for calls.now in (0, QUIET_SECONDS - 1):
        calls.on_load(keys(range(5)), keys(range(3)))
    assert not calls.counted
    calls.now += 2
    calls.on_finish(keys([9]))
    assert calls.counted == [keys(range(3)), keys([9])]


def test_the_touches_of_a_client_that_reports_no_end_count_as_one_though_its_window_moves():
    calls = Calls()
    for end in (2, 4, 6):
        calls.on_touch(last := keys(range(end)) + keys([end - 1], space=1), None)
    calls.count_due()
    assert calls.counted == [last]


def test_open_prefixes_are_bounded():
    calls = Calls()
    for number in range(uses.MAX_OPEN + 2):
        calls.on_touch(keys([number]), None)
    assert calls.counted == [keys([0]), keys([1])]


def test_a_recorded_block_has_its_windows_and_two_models_share_no_ids(tmp_path):
    with closing(TraceRecorder(path := tmp_path / "trace.jsonl", 1 << 20)) as recorder:
        for space in (0, 2):
            recorder.add(keys(range(4), space) + keys([3], space + 1), lambda key: 100)
    first, second = recorded(path)
    assert not {*first} & {*second}
    assert read_trace(path).block_bytes == 200


def test_traces_share_no_ids_and_stop_at_their_size(tmp_path, caplog):
    path = tmp_path / "trace.jsonl"
    for requests in (1, 100):
        with closing(TraceRecorder(path, 1000)) as recorder:
            for _ in range(requests):
                recorder.add(keys(range(2)), len)
    first, second, *rest = recorded(path)
    assert not {*first} & {*second}
    assert rest == [second] * len(rest)
    assert 900 < path.stat().st_size <= 1000
    assert caplog.text.count("reached trace_size") == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"eviction": "arc"}, 'eviction.*"learned" or "lru"'),
        ({"trace_path": "missing/trace.jsonl"}, "trace_path: can't write.*No such file"),
        ({"trace_path": "/dev/null"}, "trace_path: .* is not a regular file"),
    ],
)
def test_bad_settings_are_refused_at_start(tmp_path, monkeypatch, settings, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match=message):
        Pool().cache(**settings)
