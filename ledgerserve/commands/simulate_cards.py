"""The part of `ledgerserve simulate` that says whether a phase flip would pay on the user's cards."""

import argparse
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ledgerserve.config.parse import number_flag
from ledgerserve.config.settings import Config
from ledgerserve.config.topology import numbers_in
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.simulator.cards import Cards
from ledgerserve.simulator.executor import Link
from ledgerserve.simulator.planner import Forecast

_WORTH_IT = 1.05
_POSITIVE = number_flag(float, 1e-9, 1e9, "a number from 1e-9 to 1e9")
_NUMBERS = {
    "link_gb_s": (4.0, "GB a second that a card can send to another"),
    "link_latency_us": (10.0, "of one message"),
    "layers": (32, "the model's"),
    "hidden_size": (4096, "the model's"),
    "weights_gb": (16.0, "the model's size"),
    "kv_token_kib": (128.0, "a token's KV"),
}
_TITLES = {"tp": "TP", "pp": "PP", "flip": "Phase flip"}


def add_card_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "with --tp-size, to compare TP, PP and the phase flip (the step cost is one card's)"
    )
    speeds = "each card's speed, as a multiple of that card's (default: all 1)"
    group.add_argument("--card-speeds", type=_speeds, metavar="X,X", help=speeds)
    for name, (default, meaning) in _NUMBERS.items():
        kind = _POSITIVE if isinstance(default, float) else number_flag(int, 1, 10**6, "a whole number up to a million")
        group.add_argument(_flag(name), type=kind, metavar="N", help=f"{meaning} (default: {default:g})")


def read_cards(given: Mapping[str, Any], config: Config) -> Cards | None:
    """None for one card."""
    count = config.topology.tp_size
    if count == 1:
        if name := next((name for name in ("card_speeds", *_NUMBERS) if given.get(name) is not None), None):
            raise ConfigError(f"{_flag(name)} is for several cards. Give their number with --tp-size.")
        return None
    if len(speeds := given.get("card_speeds") or (1.0,) * count) != count:
        raise ConfigError(f"--card-speeds has {len(speeds)} numbers, and --tp-size is {count}. Give one for each card.")
    if config.rank_tp_ratio == "auto":
        raise ConfigError("--rank-tp-ratio auto goes by the cards' memory, which is not simulated. Give the shares.")
    shares = speeds if config.rank_tp_ratio == "auto-performance" else numbers_in(config.rank_tp_ratio) or (1,) * count
    rate, latency, layers, hidden, weights, kv = (given.get(name) or usual for name, (usual, _) in _NUMBERS.items())
    if layers < count:
        raise ConfigError(f"--layers {layers} cannot make a pipeline of --tp-size {count}. Give the model's number.")
    link, page_bytes = Link(rate * 1e9, latency * 1e-6), int(kv * 1024 * config.page_size)
    return Cards(speeds, shares, link, int(layers), int(hidden), max(int(weights * 1e9), 1), page_bytes)


def layouts_of(config: Config) -> dict[str, Config]:
    """The three ways to serve on its TP ranks."""
    fixed = replace(config, enable_phase_flip=False, rank_tp_ratio=None)
    return {
        "tp": fixed,
        "pp": replace(fixed, tp_size=1, pp_size=config.topology.tp_size),
        "flip": replace(fixed, enable_phase_flip=True),
    }


def comparison(forecasts: Mapping[str, Forecast]) -> str:
    """A trace with time to spare ends when its last request does, so the verdict goes by the mean request."""
    heads = "Duration", "First token", "Later token", "In all", "Flips"
    lines = [f"{'Simulated seconds':22}" + "".join(f"{head:>12}" for head in heads)]
    for name, one in forecasts.items():
        medians = (f"{part['p50']:12,.3f}" if part else " " * 12 for part in (one.ttft_s, one.tpot_s))
        lines.append(
            f"{_TITLES[name]:22}{one.duration_s:12,.1f}{''.join(medians)}{one.mean_e2e_s:12,.3f}{one.flips:12,}"
        )
    means = {name: one.mean_e2e_s or 0.0 for name, one in forecasts.items()}
    fixed = min("tp", "pp", key=means.__getitem__)
    gain = means[fixed] / means["flip"]
    if gain >= _WORTH_IT:
        verdict = f"The phase flip would pay: the mean request ends {gain:.2f} times as soon as with {_TITLES[fixed]}."
    else:
        verdict = f"The phase flip would not pay. Serve in {_TITLES[fixed]} alone."
    return "\n".join([*lines, "Tokens are medians, and requests in all are means.", "", verdict])


def _speeds(text: str) -> tuple[float, ...]:
    return tuple(map(_POSITIVE, text.split(",")))


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
