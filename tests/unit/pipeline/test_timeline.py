import json
from xml.etree import ElementTree

import pytest

from lightning_pp.pipeline.timeline import Span, idle_share, write_picture, write_trace

SPANS = [
    Span(1, "wait", 1, 7, 100.0, 101.0),
    Span(1, "F", 1, 7, 101.0, 102.0),
    Span(0, "F", 0, 7, 100.0, 101.0),
    Span(0, "update", None, None, 102.0, 104.0),
]


def texts(path):
    return [element.text for element in ElementTree.parse(path).iter("{http://www.w3.org/2000/svg}text")]


def test_waits_and_gaps_are_idle():
    assert idle_share(SPANS) == 0.5


def test_nested_spans_count_once_and_a_wait_inside_work_is_idle():
    spans = [Span(0, "B", 0, 0, 0, 4), Span(0, "send", 0, 0, 1, 2), Span(0, "wait", None, None, 2, 3)]
    assert idle_share(spans) == 0.25


def test_trace(tmp_path):
    path = tmp_path / "new" / "trace.json"
    write_trace(iter(SPANS), path)
    events = json.loads(path.read_text())["traceEvents"]
    rows = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    assert [(rows[e["tid"]], e["name"], e["ts"], e["dur"]) for e in events if e["ph"] == "X"] == [
        ("rank 0", "F 7", 0, 1e6),
        ("rank 0", "update", 2e6, 2e6),
        ("rank 1", "wait 7", 0, 1e6),
        ("rank 1", "F 7", 1e6, 1e6),
    ]


def test_picture(tmp_path):
    write_picture(iter(SPANS), tmp_path / "step.svg", title="a < b & c")
    shown = texts(tmp_path / "step.svg")
    assert {"a < b & c", "rank 0", "25.0% idle", "rank 1", "75.0% idle", "forward", "update", "4 s"} <= set(shown)
    assert shown.count("7") == 2


@pytest.mark.parametrize("spans", [[], [Span(0, "F", 0, 0, 1.0, 1.0)]])
def test_a_step_of_no_duration(spans, tmp_path):
    assert idle_share(spans) == 0
    write_trace(spans, tmp_path / "trace.json")
    write_picture(spans, tmp_path / "step.svg")
    assert "Pipeline timeline" in texts(tmp_path / "step.svg")


def test_a_span_that_ends_before_it_starts_is_refused():
    with pytest.raises(ValueError, match="must not end before"):
        idle_share([Span(0, "F", 0, 0, 2.0, 1.0)])
