"""The page's pictures, as SVG. Their colours are classes of its style sheet."""

from __future__ import annotations

import math
from collections.abc import Iterator
from html import escape

from relit.faults.titles import headline
from relit.reports.history import History, Span
from relit.spec.quantities import format_bytes, format_seconds

_WIDTH, _LEFT, _RIGHT = 960, 92, 944
_LANE = 34
_LANES = {"workers": "workers", "load": "workers", "probe": "probes", "call": "calls", "folded": "calls"}
_TICKS_S = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200, 86400)
#: More lines than this cannot be told apart by colour.
COLOURED_RANKS = 8


def timeline(history: History) -> str:
    lanes = [lane for lane in ("workers", "probes", "calls") if any(_lane(s) == lane for s in history.spans)]
    bottom = 14 + _LANE * len(lanes)
    parts = list(_time_axis(history, 6, bottom))
    parts += [_text(_LEFT - 10, 33 + _LANE * at, lane, "end") for at, lane in enumerate(lanes)]
    marks = []
    for number, span in enumerate(history.spans):
        y, end = 18 + _LANE * lanes.index(_lane(span)), span.at + span.seconds
        title = f"<title>{escape(_title(span))}</title>"
        bars = [
            _bar(_x(history, start), _x(history, stop), y, kind)
            for start, stop, kind in _stretches(span)
            if stop > start or kind == "trained"
        ]
        parts.append(f"<g>{title}{''.join(bars)}</g>")
        if span.fault:
            mark = f'<path class="mark" d="M{_x(history, end):.1f} {y}l-5 -9h10z"/>'
            marks.append(f'<a href="#attempt-{number}">{title}{mark}</a>')
    return _svg("Timeline of attempts and faults", bottom + 26, [*parts, *marks])


def memory(history: History, column: int, label: str) -> str:
    """One line for each rank, of one column of the samples."""
    top, bottom = 12, 212
    tallest = 1.08 * max(1.0, *(row[column] for rows in history.memory.values() for row in rows))
    step = 2 ** math.ceil(math.log2(max(1.0, tallest / 5)))

    def y(size: float) -> float:
        return bottom - size / tallest * (bottom - top)

    parts = list(_time_axis(history, top, bottom))
    for size in range(0, int(tallest) + 1, step):
        parts += [
            _line(_LEFT, y(size), _RIGHT, y(size), "grid"),
            _text(_LEFT - 10, y(size) + 4, format_bytes(size), "end"),
        ]
    for span in history.spans:
        if span.fault and span.role == "call":
            at = _x(history, span.at + span.seconds)
            parts.append(_line(at, top, at, bottom, "fault"))
    for place, (rank, rows) in enumerate(sorted(history.memory.items())):
        points = [(_x(history, row[0]), y(row[column])) for row in rows if row[column]]
        path = " ".join(f"{px:.1f},{py:.1f}" for px, py in points)
        dots = "".join(
            f'<circle cx="{px:.1f}" cy="{py:.1f}" r="2"/>' for px, py in points * (len(points) < 60)
        )
        style = rank_style(place, len(history.memory))
        parts.append(
            f'<g class="rank {style}"><title>rank {rank}</title><polyline points="{path}"/>{dots}</g>'
        )
    return _svg(label, bottom + 26, parts)


def rank_style(place: int, ranks: int) -> str:
    return f"c{place if ranks <= COLOURED_RANKS else 0}"


def _stretches(span: Span) -> Iterator[tuple[float, float, str]]:
    end = span.at + span.seconds
    yield span.at - span.waited_s, span.at, "waited"
    if span.role == "call" and span.fault:
        if kept_s := span.shares["trained_s"]:
            yield span.at, span.at + kept_s, "trained"
        yield span.at + kept_s, end, "lost"
    else:
        yield (
            span.at,
            end,
            {"call": "trained", "probe": "probing", "folded": "folded"}.get(span.role, "starting"),
        )


def _title(span: Span) -> str:
    what = f"{span.count:,} × {span.label}" if span.count > 1 else span.label or span.role  # noqa: RUF001
    return f"{what}, {format_seconds(span.seconds)}: {headline(span.fault) if span.fault else span.ending}"


def _lane(span: Span) -> str:
    return _LANES.get(span.role, "calls")


def _time_axis(history: History, top: float, bottom: float) -> Iterator[str]:
    seconds = max(history.seconds, 1.0)
    step = next((each for each in _TICKS_S if seconds / each <= 10), 86400 * math.ceil(seconds / 864000))
    for tick in range(0, int(seconds) + 1, step):
        x = _x(history, history.began_at + tick)
        anchor = "end" if x > _RIGHT - 20 else "middle"
        yield _line(x, top, x, bottom, "grid") + _text(x, bottom + 18, format_seconds(tick), anchor)


def _x(history: History, at: float) -> float:
    return _LEFT + min(max((at - history.began_at) / max(history.seconds, 1.0), 0.0), 1.0) * (_RIGHT - _LEFT)


def _bar(left: float, right: float, y: float, kind: str) -> str:
    return f'<rect class="{kind}" x="{left:.1f}" y="{y}" width="{max(right - left, 2):.1f}" height="20"/>'


def _line(x1: float, y1: float, x2: float, y2: float, kind: str) -> str:
    return f'<line class="{kind}" x1="{x1:.1f}" y1="{y1:.1f}" x2="{x2:.1f}" y2="{y2:.1f}"/>'


def _text(x: float, y: float, words: str, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(words)}</text>'


def _svg(label: str, height: float, parts: list[str]) -> str:
    opening = f'<svg class="chart" viewBox="0 0 {_WIDTH} {height}" role="img" aria-label="{escape(label)}">'
    return f'<div class="scroll">{opening}{"".join(parts)}</svg></div>'
