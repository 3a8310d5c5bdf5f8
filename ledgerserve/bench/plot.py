"""Draws a sweep's latency against its throughput as SVG, so that a plot needs no plotting package."""

from collections.abc import Iterator, Sequence
from html import escape
from math import ceil, floor, log10
from typing import Any

_PANELS = {"ttft": "Time to first token", "tpot": "Time per output token", "e2e_latency": "End-to-end latency"}
_LINES = {"median": "#0072b2", "p99": "#d55e00"}
_PANEL_WIDTH, _HEIGHT = 400, 380
_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 370, 80, 320


def sweep_svg(results: Sequence[dict[str, Any]], title: str) -> str:
    width = _PANEL_WIDTH * len(_PANELS)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{_HEIGHT}" viewBox="0 0 {width} {_HEIGHT}" '
        'font-family="sans-serif" font-size="12" text-anchor="middle">',
        '<rect width="100%" height="100%" fill="white"/>',
        _text(width / 2, 26, f"{title} (points are labelled with the offered requests/s)", 'font-size="15"'),
    ]
    for index, metric in enumerate(_PANELS):
        parts += [f'<g transform="translate({index * _PANEL_WIDTH})">', *_panel(results, metric), "</g>"]
    return "\n".join([*parts, "</svg>\n"])


def _panel(results: Sequence[dict[str, Any]], metric: str) -> Iterator[str]:
    middle = (_LEFT + _RIGHT) / 2
    yield _text(middle, _TOP - 24, f"{_PANELS[metric]} (ms)", 'font-weight="bold"')
    measured = [result for result in results if result[f"p99_{metric}_ms"] is not None]
    if not measured:
        yield _text(middle, _HEIGHT / 2, "not measured")
        return
    x_ticks = _ticks(max(result["output_throughput"] for result in measured))
    y_ticks = _ticks(max(result[f"p99_{metric}_ms"] for result in measured))

    def x(throughput: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * throughput / x_ticks[-1], 1)

    def y(latency_ms: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * latency_ms / y_ticks[-1], 1)

    for tick in x_ticks:
        yield f'<path d="M{x(tick)} {_TOP}V{_BOTTOM}" stroke="#ddd"/>' + _text(x(tick), _BOTTOM + 18, f"{tick:g}")
    for tick in y_ticks:
        yield f'<path d="M{_LEFT} {y(tick)}H{_RIGHT}" stroke="#ddd"/>'
        yield _text(_LEFT - 8, y(tick) + 4, f"{tick:g}", 'text-anchor="end"')
    yield _text(middle, _BOTTOM + 40, "Output tokens/s")
    for index, (statistic, colour) in enumerate(_LINES.items()):
        points = [(x(result["output_throughput"]), y(result[f"{statistic}_{metric}_ms"])) for result in measured]
        yield f'<polyline points="{" ".join(f"{a},{b}" for a, b in points)}" fill="none" stroke="{colour}"/>'
        yield from (f'<circle cx="{a}" cy="{b}" r="3.5" fill="{colour}"/>' for a, b in points)
        yield _text(middle - 30 + 60 * index, _TOP - 7, statistic, f'fill="{colour}"')
    for result in measured:
        position = x(result["output_throughput"]) - 7, y(result[f"p99_{metric}_ms"]) - 5
        yield _text(*position, str(result["request_rate"]).removesuffix(".0"), 'text-anchor="end"')


def _ticks(most: float) -> list[float]:
    """Round values from 0 to just past `most`."""
    most = most * 1.05 or 1.0
    unit = 10.0 ** floor(log10(most / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if most / (unit * factor) <= 6)
    return [step * i for i in range(ceil(most / step) + 1)]


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x}" y="{y}" {attributes}>{escape(text)}</text>'
