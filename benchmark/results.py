"""Turns the rates of a comparison into a table, a chart and a JSON file."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmark.engines import DRAFTING_PEER, OURS
from benchmark.harness import median_and_range, table
from benchmark.limits import Machine
from benchmark.workloads import Workload

_COLOURS = {OURS: "#0072b2", "llama.cpp": "#e69f00", "openvino": "#999999", DRAFTING_PEER: "#d55e00"}


@dataclass
class Row:
    """One workload on one model and width. `rates` holds each engine's tokens/s, round by round."""

    model: str
    bits: int
    workload: Workload
    limit: float
    rates: dict[str, list[float]] = field(default_factory=dict)
    settings: dict[str, str] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return f"{self.model}, {self.bits}-bit, {self.workload.name}"

    @property
    def faster_peer(self) -> str | None:
        """Of those that do not draft."""
        peers = [name for name in self.rates if name not in (OURS, DRAFTING_PEER)]
        return max(peers, key=lambda name: median(self.rates[name]), default=None)

    def ratio(self, peer: str) -> float:
        return median(self.rates[OURS]) / median(self.rates[peer])

    def ratio_and_range(self, peer: str) -> str:
        by_round = [ours / theirs for ours, theirs in zip(self.rates[OURS], self.rates[peer], strict=True)]
        return f"{self.ratio(peer):.2f}x ({min(by_round):.2f} to {max(by_round):.2f})"


def read_results(folder: Path) -> tuple[Machine, list[Row]]:
    saved = json.loads((folder / "compare.json").read_text())
    rows = [Row(**row | {"workload": Workload(**row["workload"])}) for row in saved["rows"]]
    return Machine(**saved["machine"]), rows


def write_results(folder: Path, machine: Machine, rows: Sequence[Row]) -> None:
    everything = {"machine": asdict(machine), "rows": [asdict(row) for row in rows]}
    (folder / "compare.json").write_text(json.dumps(everything, indent=1) + "\n")
    (folder / "compare.md").write_text(markdown(machine, rows))
    # Text stays text, and the same rates give the same file.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": OURS}):
        chart(machine, rows).savefig(folder / "compare.svg", metadata={"Date": None})


def markdown(machine: Machine, rows: Sequence[Row]) -> str:
    names, rounds = _engines(rows), len(rows[0].rates[OURS])
    header = ["Workload", *names, "To the faster peer", "Limit (our share)"]
    lines = [
        f"{machine.describe()}.\n",
        f"Output tokens/s (prefill: all tokens/s), as the median and range of {rounds} round{'s' * (rounds > 1)}.\n",
        table(header, [_cells(row, names) for row in rows]),
        table(["Engine", "Settings", "Used for"], _settings(rows)),
    ]
    shapes = {f"- {row.model}, {row.workload.name}: {row.workload.describe()}\n": None for row in rows}
    return "\n".join(lines) + "\n" + "".join(shapes)


def _engines(rows: Sequence[Row]) -> list[str]:
    return [name for name in _COLOURS if any(name in row.rates for row in rows)]


def _cells(row: Row, names: Sequence[str]) -> list[str]:
    ours, ratio = row.rates[OURS], row.ratio_and_range(peer) if (peer := row.faster_peer) else "-"
    digits = int(median(ours) < 100)
    rates = [median_and_range(row.rates[name], digits) if name in row.rates else "not run" for name in names]
    share = "-" if row.workload.drafted else f"{row.limit:.0f} ({median(ours) / row.limit:.0%})"
    return [row.label, *rates, ratio, share]


def _settings(rows: Sequence[Row]) -> list[list[str]]:
    uses: dict[tuple[str, str], dict[str, None]] = {}
    for row in rows:
        for pair in row.settings.items():
            uses.setdefault(pair, {})[row.workload.name] = None
    return [[name, settings, ", ".join(workloads)] for (name, settings), workloads in sorted(uses.items())]


def chart(machine: Machine, rows: Sequence[Row]) -> Figure:
    """A panel for each row, with a scale of its own: the workloads' rates differ a hundredfold."""
    columns = min(len(rows), 4)
    lines = -(-len(rows) // columns)
    figure = Figure(figsize=(max(3 * columns, 7), 1.5 * lines + 0.5), layout="constrained")
    figure.suptitle(f"Tokens/s, median and range. {machine.processor}, {machine.threads} threads", fontsize=10)
    for index, row in enumerate(rows):
        _panel(figure.add_subplot(lines, columns, index + 1), row, _engines(rows), with_names=index % columns == 0)
    return figure


def _panel(axes: Axes, row: Row, names: Sequence[str], *, with_names: bool) -> None:
    for position, name in enumerate(names):
        if not (rates := row.rates.get(name)):
            axes.text(0, position, " not run", va="center", fontsize=9, color="#666666")
            continue
        middle = median(rates)
        axes.barh(position, middle, xerr=[[middle - min(rates)], [max(rates) - middle]], color=_COLOURS[name])
        axes.text(max(rates), position, f" {middle:.{int(middle < 100)}f}", va="center", fontsize=9)
    ratio = f": {row.ratio(peer):.2f}x" if (peer := row.faster_peer) else ""
    axes.set_title(row.label + ratio, fontsize=9, loc="left")
    axes.set_xlim(0, 1.25 * max(map(max, row.rates.values())))
    axes.set_xticks([])
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.tick_params(left=False, labelleft=with_names, labelsize=9)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
