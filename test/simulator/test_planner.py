import json

import pytest

from ledgerserve.commands.main import dispatch
from ledgerserve.protocol.errors import ConfigError


def simulate(tmp_path, capsys, records, *flags):
    keys = "timestamp", "input_length", "output_length", "hash_ids"
    (path := tmp_path / "t.jsonl").write_text("\n".join(json.dumps(dict(zip(keys, r, strict=True))) for r in records))
    assert dispatch(["simulate", "--trace", str(path), *flags], "ledgerserve") == 0
    return capsys.readouterr().out


def test_the_planner_gives_the_figures_that_arithmetic_does(tmp_path, capsys):
    records = [(0, 1024, 11, [1, 2]), (20_000, 1024, 11, [1, 3]), (30_000, 5000, 1, list(range(10)))]
    costs = "--step-ms", "100", "--token-us", "1000", "--context-token-ns", "1e-9", "--pair-ns", "1e-9"
    flags = "--max-total-tokens", "2048", "--speedup", "2", *costs
    forecast = json.loads(simulate(tmp_path, capsys, records, *flags, "--json"))
    assert (forecast["completed"], forecast["too_large"], forecast["hit_rate"]) == (2, 1, 0.25)
    assert forecast["ttft_s"]["p50"] == pytest.approx((2 * 0.612 + 0.612) / 2)
    assert forecast["tpot_s"]["p99"] == pytest.approx(0.101)
    assert (forecast["duration_s"], forecast["peak_held"]) == (15, 1040 / 2048)
    assert "25.0% of prompt tokens" in simulate(tmp_path, capsys, records, *flags)


def test_the_planner_says_when_nothing_fits(tmp_path, capsys):
    with pytest.raises(ConfigError, match="Raise --max-total-tokens"):
        simulate(tmp_path, capsys, [(0, 600, 1, [])], "--max-total-tokens", "512")


def test_it_says_whether_a_flip_would_pay_on_these_cards(tmp_path, capsys):
    records = [(60_000 * at, 30_000, 500, []) for at in range(2)]
    cards = "--tp-size", "3", "--card-speeds", "2,1,1", "--rank-tp-ratio", "2,1,1", "--step-ms", "100"
    assert "The phase flip would pay" in simulate(tmp_path, capsys, records, *cards, "--link-gb-s", "2")
    assert "would not pay. Serve in TP alone" in simulate(tmp_path, capsys, records, *cards, "--link-gb-s", "400")
    found = json.loads(simulate(tmp_path, capsys, records, *cards, "--link-gb-s", "2", "--enable-phase-flip", "--json"))
    tp, pp = (found["layouts"][name] for name in ("tp", "pp"))
    assert (
        found["flips"] == 4
        and tp["ttft_s"]["p50"] > 3 * pp["ttft_s"]["p50"]
        and tp["tpot_s"]["p50"] < pp["tpot_s"]["p50"]
    )
    with pytest.raises(ConfigError, match=r"--link-gb-s is for several cards.*--tp-size"):
        simulate(tmp_path, capsys, records, "--link-gb-s", "2")
