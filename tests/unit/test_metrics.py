import re
from dataclasses import fields

import msgspec
import prometheus_client
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvlift import metrics
from kvlift.metrics import METRICS, MetricsRecorder, PrometheusExporter
from kvlift.sparse import SparseStats
from tests.support import ROOT

records = st.lists(
    st.sampled_from(sorted(METRICS)).flatmap(
        lambda name: st.tuples(st.just(name), st.integers(1, 9), *[st.sampled_from("ab")] * len(METRICS[name].labels))
    )
)


def recorded(records):
    recorder = MetricsRecorder()
    for record in records:
        recorder.record(*record)
    return recorder.take()


@given(records, records)
def test_merging_two_ranks_readings_is_like_recording_both(first, second):
    merged = recorded(first)
    metrics.merge(merged, msgspec.msgpack.decode(msgspec.msgpack.encode(recorded(second))))
    assert merged == recorded(first + second)


def test_what_is_not_declared_is_an_error():
    with pytest.raises(KeyError, match="'lodaed_tokens' is not declared"):
        MetricsRecorder().record("lodaed_tokens", 1, "host")
    for labels in ((), ("host", "more")):
        with pytest.raises(ValueError, match="has the labels"):
            MetricsRecorder().record("loaded_tokens", 1, *labels)
    with pytest.raises(KeyError):
        metrics.merge({}, {"other": {"": 1}})


def test_an_idle_recorder_has_nothing_to_say():
    recorder = MetricsRecorder()
    for expected in ({"chunks": {"": 0}}, {}):
        recorder.record("chunks", 0)
        recorder.record("errors", 0)
        assert recorder.take() == expected


def test_the_log_line_and_prometheus():
    readings = recorded(
        [("chunks", 9), ("chunks", 4), ("loaded_tokens", 64, "host"), ("loaded_tokens", 64, "host")]
        + [("transfer_seconds", seconds, "load") for seconds in (0.002, 0.02)]
    )
    assert metrics.summary(readings) == {"loaded_tokens[host]": 128, "transfer_seconds[load]": 0.011, "chunks": 4}

    registry = prometheus_client.CollectorRegistry()
    classes = {
        kind: lambda kind=kind, **options: getattr(prometheus_client, kind.title())(registry=registry, **options)
        for kind in ("counter", "gauge", "histogram")
    }
    exporter = PrometheusExporter("x_", classes, ["engine"])
    for _ in range(2):
        exporter.observe(readings, "0")
    value = registry.get_sample_value
    assert value("x_loaded_tokens_total", {"engine": "0", "tier": "host"}) == 256
    assert value("x_chunks", {"engine": "0"}) == 4
    assert value("x_transfer_seconds_bucket", {"engine": "0", "direction": "load", "le": "0.0025"}) == 2


def test_the_manual_has_the_declared_table_and_every_reason():
    page = (ROOT / "docs/metrics.md").read_text()
    assert metrics.markdown_table() in page
    assert metrics.markdown_table(metrics.SPARSE_METRICS) in page
    assert {f"sparse_{field.name}" for field in fields(SparseStats)} == metrics.SPARSE_METRICS.keys()
    source = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    for reason in re.findall(r"^\| `(\w+)` \| [A-Z]", page, re.MULTILINE):
        assert f'"{reason}"' in source
