"""`ledgerserve simulate`: the planner's flags and its report."""

import dataclasses
import json
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from ledgerserve.bench.traces import read_trace
from ledgerserve.commands.flags import Parser, add_settings
from ledgerserve.commands.simulate_cards import add_card_flags, comparison, layouts_of, read_cards
from ledgerserve.config.parse import make_config, number_flag
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.scheduler.pacing import StepCost
from ledgerserve.simulator.planner import PERCENTILES, Forecast, replay

DEFAULT_POOL_TOKENS = 400_000
MAX_PAGES = 2**24  # The audit lists every page.
# Worked out, not measured: 8 billion 16-bit weights and 128 KiB of KV a token, at 2.8 TB/s and 600 TFLOP/s.
DEFAULT_COST = StepCost(per_step=6e-3, per_token=27e-6, per_context_token=47e-9, per_pair=0.9e-9)

_POSITIVE = number_flag(float, 1e-9, 1e9, "a number from 1e-9 to 1e9")
_SETTINGS = (
    "context_length",
    "max_total_tokens",
    "page_size",
    "disable_radix_cache",
    "chunked_prefill_size",
    "target_itl_ms",
    "max_running_requests",
    "admission",
    "schedule_policy",
    "schedule_aging_timeout",
    "tp_size",
    "rank_tp_ratio",
    "enable_phase_flip",
)
_COSTS = {
    "per_step": ("--step-ms", 1e-3, "of any step: reading the weights"),
    "per_token": ("--token-us", 1e-6, "of each token computed"),
    "per_context_token": ("--context-token-ns", 1e-9, "of reading one token's KV"),
    "per_pair": ("--pair-ns", 1e-9, "of attention between two tokens"),
}


def main(argv: list[str], prog: str) -> int:
    given = _parser(prog).parse(argv)
    config = make_config({"max_total_tokens": DEFAULT_POOL_TOKENS} | {n: given[n] for n in _SETTINGS if n in given})
    assert config.max_total_tokens is not None
    pages = config.max_total_tokens // config.page_size
    if pages > MAX_PAGES:
        raise ConfigError(
            f"The simulator takes {MAX_PAGES} pages at most. Lower --max-total-tokens or raise --page-size."
        )
    cost = StepCost(**{name: given[name] * unit for name, (_, unit, _) in _COSTS.items()})
    trace = [dataclasses.replace(r, arrival_s=r.arrival_s / given["speedup"]) for r in read_trace(given["trace"])]
    context, cards = config.context_length or config.max_total_tokens, read_cards(given, config)
    configs, console = layouts_of(config) if cards else {"tp": config}, Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task, costs = bar.add_task("Replaying", total=len(trace) * len(configs)), cards.layouts(cost) if cards else cost
        forecasts = {
            name: replay(trace, one, context, costs, lambda: bar.advance(task)) for name, one in configs.items()
        }
    forecast = forecasts["flip" if config.enable_phase_flip else "tp"]
    if not forecast.completed:
        raise ConfigError(
            f"No request of {given['trace']} fits in {min(context, pages * config.page_size)} tokens. "
            "Raise --max-total-tokens or --context-length."
        )
    if given["json"]:
        others = {"layouts": {name: dataclasses.asdict(one) for name, one in forecasts.items()}} if cards else {}
        print(json.dumps(dataclasses.asdict(forecast) | others, indent=2))
    else:
        print(_table(forecast, pages * config.page_size, trace[-1].arrival_s))
        print(f"\n{comparison(forecasts)}\n" if cards else "", end="")
    return 0


def _parser(prog: str) -> Parser:
    about = f"Replay a request trace through the real scheduler. The pool defaults to {DEFAULT_POOL_TOKENS:,} tokens."
    parser = Parser(prog, about, usage="%(prog)s --trace FILE [flags]")
    parser.add_argument("--trace", type=Path, required=True, metavar="FILE", help="Mooncake JSON lines or an Azure CSV")
    parser.add_argument("--speedup", type=_POSITIVE, default=1.0, metavar="X", help="arrivals come X times as fast")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    costs = parser.add_argument_group("step cost (the defaults are estimates for an 8B model on an H100)")
    for name, (flag, unit, meaning) in _COSTS.items():
        default = dataclasses.asdict(DEFAULT_COST)[name] / unit
        help = f"the cost {meaning} (default: {default:g})"
        costs.add_argument(flag, dest=name, type=_POSITIVE, default=default, metavar="TIME", help=help)
    add_card_flags(parser)
    add_settings(parser, _SETTINGS)
    return parser


def _table(forecast: Forecast, pool_tokens: int, last_arrival_s: float) -> str:
    lines = [
        f"Requests      {forecast.completed:,} completed, {forecast.too_large:,} too large for the pool or context",
        f"Duration      {forecast.duration_s:,.1f} s; the last request arrived at {last_arrival_s:,.1f} s",
        f"Output        {forecast.output_tokens_per_s:,.1f} tokens/s",
        f"Hit rate      {forecast.hit_rate:.1%} of prompt tokens",
        f"Retractions   {forecast.retractions:,}",
        f"Pool held     mean {forecast.mean_held:.1%}, peak {forecast.peak_held:.1%} of {pool_tokens:,} tokens",
        f"Queue         peak {forecast.peak_waiting:,} requests",
        "",
        f"{'Seconds':22}" + "".join(f"{f'p{rank}':>12}" for rank in PERCENTILES),
    ]
    latencies = {"To the first token": forecast.ttft_s, "Per later token": forecast.tpot_s, "In all": forecast.e2e_s}
    for name, percentiles in latencies.items():
        if percentiles:
            lines.append(f"{name:22}" + "".join(f"{seconds:12,.3f}" for seconds in percentiles.values()))
    return "\n".join(lines)
