"""Look at a measured step: its idle share, a picture, and a trace that Perfetto opens.

All ranks' times are seconds on one clock, with any origin. The step lasts from the first start to the last end.
A rank is busy where some span other than a wait covers it and no wait does, so spans may overlap or nest.
"""

import contextlib
import json
import math
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from pathlib import Path
from typing import NamedTuple

import torch

WAIT = "wait"


class Span(NamedTuple):
    """Something that a rank did. `name` is "F", "B", "W", "update", "wait" or any other word."""

    rank: int
    name: str
    stage: int | None
    microbatch: int | None
    start: float
    end: float


class Timeline:
    """Times one rank's work between `start` and `stop`."""

    def __init__(self, rank: int, device: torch.device) -> None:
        self.rank, self._device = rank, device
        self.is_recording = False
        self.spans: list[Span] = []

    def start(self) -> None:
        self.is_recording = True

    def stop(self) -> list[Span]:
        self.is_recording, spans, self.spans = False, self.spans, []
        return spans

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was_recording, self.is_recording = self.is_recording, False
        try:
            yield
        finally:
            self.is_recording = was_recording

    @contextlib.contextmanager
    def span(self, name: str, stage: int | None = None, microbatch: int | None = None) -> Iterator[None]:
        start = self._now() if self.is_recording else None
        yield
        if start is not None:
            self.spans.append(Span(self.rank, name, stage, microbatch, start, self._now()))

    def _now(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        return time.time()


def idle_share(spans: Iterable[Span]) -> float:
    """The part of all ranks' time spent in a wait or in no span at all. 0 if there are no spans."""
    rows, duration = _rows(spans)
    return sum(_idle_share(row, duration) for row in rows.values()) / len(rows) if rows else 0.0


def write_trace(spans: Iterable[Span], path: str | os.PathLike[str]) -> None:
    """Write Chrome trace JSON, with one row for each rank."""
    events: list[dict[str, object]] = [{"ph": "M", "name": "process_name", "pid": 1, "args": {"name": "pipeline"}}]
    for rank, row in _rows(spans)[0].items():
        where = {"pid": 1, "tid": rank + 1}  # viewers take thread 0 for the kernel's idle task
        events.append({"ph": "M", "name": "thread_name", **where, "args": {"name": f"rank {rank}"}})
        events.append({"ph": "M", "name": "thread_sort_index", **where, "args": {"sort_index": rank}})
        for span in row:
            # Whole microseconds, or rounding could make neighbours overlap, and a viewer drops such a slice.
            start, end = round(span.start * 1e6), round(span.end * 1e6)
            name = span.name if span.microbatch is None else f"{span.name} {span.microbatch}"
            times = {"ts": start, "dur": end - start}
            events.append({"ph": "X", "name": name, "cat": span.name, **where, **times, "args": _details(span)})
    _write(path, json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))


def write_picture(spans: Iterable[Span], path: str | os.PathLike[str], title: str = "Pipeline timeline") -> None:
    """Write a self-contained SVG with one row for each rank. A box shows its micro-batch where that fits."""
    spans = list(spans)
    rows, duration = _rows(spans)
    scale = _PLOT_WIDTH / duration if duration else 0.0
    bottom = _TOP + _ROW * len(rows)
    width, height = _LEFT + _PLOT_WIDTH + _RIGHT, bottom + 64
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        'font-family="sans-serif" font-size="12">',
        _box(0, 0, width, height, "#ffffff"),
        _text(_LEFT, 24, title, "start", size=16),
        _text(width - 12, 24, f"all ranks: {idle_share(spans):.1%} idle", "end"),
    ]
    for index, (rank, row) in enumerate(rows.items()):
        top = _TOP + _ROW * index
        parts.append(_text(_LEFT - 8, top + 19, f"rank {rank}", "end"))
        parts.extend(_draw_row(row, top, scale))
        parts.append(_text(width - 12, top + 19, f"{_idle_share(row, duration):.1%} idle", "end"))
    parts.extend(_draw_axis(duration, bottom))
    parts.extend(_draw_legend(rows.values(), bottom + 38))
    _write(path, "\n".join([*parts, "</svg>\n"]))


def _rows(spans: Iterable[Span]) -> tuple[dict[int, list[Span]], float]:
    """Each rank's spans, outer before inner and timed from the start of the step, and the step's duration."""
    ordered = sorted(spans, key=lambda span: (span.rank, span.start, -span.end))
    origin = min((span.start for span in ordered), default=0.0)
    rows: dict[int, list[Span]] = {}
    for span in ordered:
        if not -math.inf < span.start <= span.end < math.inf:
            raise ValueError(f"A span needs finite times and must not end before it starts, got {span}.")
        rows.setdefault(span.rank, []).append(span._replace(start=span.start - origin, end=span.end - origin))
    return rows, max((span.end for span in ordered), default=0.0) - origin


def _covered(ordered: Iterable[Span]) -> float:
    total = reached = 0.0
    for span in ordered:
        total += max(span.end - max(span.start, reached), 0.0)
        reached = max(reached, span.end)
    return total


def _idle_share(row: Sequence[Span], duration: float) -> float:
    busy = _covered(row) - _covered(span for span in row if span.name == WAIT)
    return max(1 - busy / duration, 0.0) if duration else 0.0


def _details(span: Span) -> dict[str, int]:
    pairs = (("stage", span.stage), ("microbatch", span.microbatch))
    return {key: value for key, value in pairs if value is not None}


def _write(path: str | os.PathLike[str], text: str) -> None:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, encoding="utf-8")


_LEFT, _PLOT_WIDTH, _RIGHT, _TOP, _ROW, _BAR = 70, 1040, 90, 40, 34, 30
_DIGIT_WIDTH = 7
_IDLE = "#eeeeee"
_LABELS = {"F": "forward", "B": "backward", "W": "weight gradient"}
# A rank's stages take turns in the two shades.
_SHADES = {
    "F": ("#56a0dc", "#b0d5f2"),
    "B": ("#f0962d", "#fad3a0"),
    "W": ("#3fb68b", "#aee3cf"),
    "update": ("#c98bbd", "#c98bbd"),
    WAIT: (_IDLE, _IDLE),
}
_OTHER_SHADES = ("#aaaaaa", "#aaaaaa")


def _box(x: float, y: float, width: float, height: float, fill: str, tip: str = "") -> str:
    shape = f'<rect x="{x:.2f}" y="{y:.2f}" width="{width:.2f}" height="{height:.2f}" fill="{fill}"'
    return f"{shape}><title>{escape(tip)}</title></rect>" if tip else f"{shape}/>"


def _text(x: float, y: float, text: str, anchor: str = "middle", size: int = 12) -> str:
    return f'<text x="{x:.2f}" y="{y:.2f}" text-anchor="{anchor}" font-size="{size}">{escape(text)}</text>'


def _stages(row: Sequence[Span]) -> list[int]:
    return sorted({span.stage for span in row if span.stage is not None})


def _draw_row(row: Sequence[Span], top: float, scale: float) -> Iterator[str]:
    yield _box(_LEFT, top, _PLOT_WIDTH, _BAR, _IDLE)
    turns: dict[int | None, int] = {stage: index % 2 for index, stage in enumerate(_stages(row))}
    for span in row:
        left, width = _LEFT + span.start * scale, (span.end - span.start) * scale
        details = [f"{key} {value}" for key, value in _details(span).items()]
        tip = ", ".join([span.name, *details, f"{(span.end - span.start) * 1e3:.3f} ms"])
        fill = _SHADES.get(span.name, _OTHER_SHADES)[turns.get(span.stage, 0)]
        yield _box(left, top, width - min(1.0, width / 4), _BAR, fill, tip)
        if span.microbatch is not None and span.name != WAIT and width > _DIGIT_WIDTH * len(str(span.microbatch)):
            yield _text(left + width / 2, top + 19, str(span.microbatch), size=11)


def _draw_axis(duration: float, top: float) -> Iterator[str]:
    if not duration:
        return
    power = 10.0 ** math.floor(math.log10(duration / 10))
    step = next(power * factor for factor in (1, 2, 5, 10) if duration / (power * factor) <= 12)
    unit, per_second = ("s", 1.0) if duration >= 2 else ("ms", 1e3)
    yield _box(_LEFT, top, _PLOT_WIDTH, 1, "#555555")
    for index in range(int(duration / step + 1e-9) + 1):
        x = _LEFT + _PLOT_WIDTH * index * step / duration
        yield _box(x, top, 1, 5, "#555555")
        yield _text(x, top + 19, f"{index * step * per_second:g} {unit}")


def _draw_legend(rows: Iterable[Sequence[Span]], top: float) -> Iterator[str]:
    rows = list(rows)
    names = {span.name for row in rows for span in row} - {WAIT}
    x = _LEFT
    for name in [*(name for name in _SHADES if name in names), *sorted(names - _SHADES.keys()), WAIT]:
        label = "idle" if name == WAIT else _LABELS.get(name, name)
        yield _box(x, top, 14, 14, _SHADES.get(name, _OTHER_SHADES)[0])
        yield _text(x + 20, top + 12, label, "start")
        x += 40 + _DIGIT_WIDTH * len(label)
    shades = " A rank's stages alternate between dark and light." if any(len(_stages(row)) > 1 for row in rows) else ""
    yield _text(x, top + 12, f"Numbers are micro-batches.{shades}", "start")
