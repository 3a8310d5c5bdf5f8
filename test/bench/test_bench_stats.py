"""The arithmetic of a result, on replies whose times are known."""

from xml.etree import ElementTree

import pytest

from ledgerserve.bench.load import TimedReply, TimedRun
from ledgerserve.bench.plot import sweep_svg
from ledgerserve.bench.stats import summarize
from ledgerserve.bench.tokenizer import BenchTokenizer

REPLIES = [
    TimedReply("a", 10.0, 10.7, [10.1, 10.2, 10.4, 10.7], ["day"], prompt_tokens=20, output_tokens=4),
    TimedReply("b", 10.5, 11.2, [11.0, 11.1, 11.2], ["day"], prompt_tokens=30, output_tokens=3),
    TimedReply("c", 11.3, 11.6, [11.6], ["day"], prompt_tokens=10, output_tokens=1),
    TimedReply("d", 10.0, 12.0, [10.1, 11.9], ["day"], prompt_tokens=99, output_tokens=2, error="cut"),
]


def test_rates_and_latencies_come_from_completed_requests_only():
    result = summarize(TimedRun(10.0, 2.0, REPLIES), BenchTokenizer.of_words())
    expected = {
        "completed": 3,
        "failed": 1,
        "request_throughput": 1.5,
        "concurrency": 0.85,
        "input_throughput": 30,
        "output_throughput": 4,
        "total_throughput": 34,
        "median_e2e_latency_ms": 700,
        "mean_ttft_ms": 300,
        "p90_ttft_ms": 460,
        "mean_tpot_ms": 150,
        "std_tpot_ms": 50,
        "mean_itl_ms": 160,
        "median_itl_ms": 100,
        "max_output_tokens_per_s": 4,
        "max_concurrent_requests": 2,
    }
    assert {key: result[key] for key in expected} == pytest.approx(expected)


def test_goodput_needs_every_limit_and_a_failure_meets_none():
    result = summarize(TimedRun(10.0, 2.0, REPLIES), BenchTokenizer.of_words(), goodput_ms={"ttft": 400, "tpot": 150})
    assert (result["request_goodput"], result["slo_attainment"]) == (0.5, 0.25)
    assert result["slo_attainment_by_metric"] == {"ttft": 0.5, "tpot": 0.5}


def test_a_reply_in_one_piece_has_no_pace():
    whole = TimedReply("a", 0.0, 1.0, [1.0] * 8, ["day"], prompt_tokens=1, output_tokens=8)
    result = summarize(TimedRun(0.0, 1.0, [whole]), BenchTokenizer.of_words())
    assert (result["mean_ttft_ms"], result["mean_tpot_ms"], result["mean_itl_ms"]) == (1000, None, None)


def test_the_plot_puts_points_on_their_gridlines_and_keeps_a_title_as_text():
    def result(rate, throughput, ttft_ms):
        unmeasured = {f"{s}_{m}_ms": None for s in ("median", "p99") for m in ("tpot", "e2e_latency")}
        ttft = {"median_ttft_ms": ttft_ms / 2, "p99_ttft_ms": ttft_ms}
        return {"request_rate": rate, "output_throughput": throughput, **ttft, **unmeasured}

    svg = ElementTree.fromstring(sweep_svg([result(1.0, 100, 2000), result(2.0, 300, 4000)], "<b>&"))
    assert svg.find("{*}text").text.startswith("<b>&")
    ttft, tpot, _ = svg.findall("{*}g")
    labels = {text.text: (float(text.get("x")), float(text.get("y"))) for text in ttft.findall("{*}text")}
    p99 = [tuple(map(float, point.split(","))) for point in ttft.findall("{*}polyline")[1].get("points").split()]
    for (x, y), (throughput, latency) in zip(p99, [("100", "2000"), ("300", "4000")], strict=True):
        assert (x, y) == pytest.approx((labels[throughput][0], labels[latency][1]), abs=5)
    assert "not measured" in "".join(tpot.itertext())
