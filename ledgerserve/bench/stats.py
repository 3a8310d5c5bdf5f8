"""Turns a run into the result's keys. Only completed requests count; what was not measured is None, never zero."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from ledgerserve.bench.load import TimedReply, TimedRun
from ledgerserve.bench.tokenizer import BenchTokenizer, Message

METRICS = ("e2e_latency", "ttft", "tpot", "itl")
STATISTICS = ("mean", "median", "std", "p90", "p95", "p99")
GOODPUT_METRICS = ("ttft", "tpot", "e2el")


class _Measured:
    def __init__(self, reply: TimedReply, tokenizer: BenchTokenizer) -> None:
        self.reply, times = reply, reply.token_times_s
        self.prompt_tokens = reply.prompt_tokens or _prompt_tokens(reply, tokenizer)
        self.text_tokens = _prompt_tokens(reply, tokenizer) if reply.has_images else self.prompt_tokens
        self.retokenized = len(tokenizer.encode(reply.text))
        # Never the requested length: a server that stops early must not be credited with the rest.
        self.output_tokens = self.retokenized if reply.output_tokens is None else reply.output_tokens
        self.e2e_s = reply.ended_s - reply.sent_s
        self.ttft_s = times[0] - reply.sent_s if times else self.e2e_s
        has_pace = self.output_tokens > 1 and len(set(times)) > 1  # A reply that came in one piece shows none.
        self.tpot_s = (self.e2e_s - self.ttft_s) / (self.output_tokens - 1) if has_pace else None
        self.itls_s = [after - before for before, after in pairwise(times)] if has_pace else []


def summarize(
    run: TimedRun, tokenizer: BenchTokenizer, *, goodput_ms: dict[str, float] | None = None, details: bool = False
) -> dict[str, Any]:
    measured = [_Measured(reply, tokenizer) for reply in run.replies]
    done = [one for one in measured if one.reply.error is None]
    prompt_tokens, output_tokens = sum(one.prompt_tokens for one in done), sum(one.output_tokens for one in done)
    result = {
        "duration": run.duration_s,
        "completed": len(done),
        "failed": len(measured) - len(done),
        "total_input_tokens": prompt_tokens,
        "total_input_text_tokens": sum(one.text_tokens for one in done),
        "total_input_vision_tokens": sum(one.prompt_tokens - one.text_tokens for one in done),
        "total_output_tokens": output_tokens,
        "total_output_tokens_retokenized": sum(one.retokenized for one in done),
        "request_throughput": len(done) / run.duration_s,
        "input_throughput": prompt_tokens / run.duration_s,
        "output_throughput": output_tokens / run.duration_s,
        "total_throughput": (prompt_tokens + output_tokens) / run.duration_s,
        **_distribution("e2e_latency", [one.e2e_s for one in done]),
        **_distribution("ttft", [one.ttft_s for one in done]),
        **_distribution("tpot", [one.tpot_s for one in done if one.tpot_s is not None]),
        **_distribution("itl", [gap for one in done for gap in one.itls_s]),
        "concurrency": sum(one.e2e_s for one in done) / run.duration_s,
        "max_output_tokens_per_s": _peak_tokens_per_s(done, run.started_s),
        "max_concurrent_requests": _peak_concurrency(done),
    }
    if goodput_ms:
        result |= _goodput(done, len(measured), run.duration_s, goodput_ms)
    if details:
        result |= _details(measured)
    return result


def cache_report(run: TimedRun) -> dict[str, float] | None:
    """None if the server does not say how much of each prompt it had cached."""
    done = [reply for reply in run.replies if reply.error is None]
    prompt_tokens = sum(reply.prompt_tokens or 0 for reply in done)
    if not prompt_tokens or all(reply.cached_tokens is None for reply in done):
        return None
    cached = sum(reply.cached_tokens or 0 for reply in done)
    return {"total_prompt_tokens": prompt_tokens, "total_cached_tokens": cached, "hit_rate": cached / prompt_tokens}


def accept_length(server_info: dict[str, Any]) -> float | None:
    """Tokens for each verification of a draft, since the server's start. None unless it speculates."""
    match server_info:
        case {"decode": [dict(decode_server), *_]}:  # A router in front of prefill and decode servers.
            return accept_length(decode_server)
        case {"internal_states": [{"avg_spec_accept_length": int(length) | float(length)}, *_]}:
            return float(length)
    return None


def _prompt_tokens(reply: TimedReply, tokenizer: BenchTokenizer) -> int:
    if isinstance(reply.prompt, str):
        return len(tokenizer.encode(reply.prompt, special=True))
    return sum(len(tokenizer.encode(_text_of(item))) if isinstance(item, dict) else 1 for item in reply.prompt)


def _text_of(message: Message) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def _distribution(metric: str, values_s: Sequence[float]) -> dict[str, float | None]:
    keys = [f"{statistic}_{metric}_ms" for statistic in STATISTICS]
    if not values_s:
        return dict.fromkeys(keys)
    values = np.array(values_s) * 1000
    figures = [values.mean(), np.median(values), values.std(), *np.percentile(values, [90, 95, 99])]
    return dict(zip(keys, map(float, figures), strict=True))


def _peak_tokens_per_s(done: Sequence[_Measured], started_s: float) -> float:
    seconds: dict[int, float] = {}
    for one in done:
        times = one.reply.token_times_s or [one.reply.ended_s]
        for second, chunks in Counter(int(time - started_s) for time in times).items():
            seconds[second] = seconds.get(second, 0.0) + one.output_tokens * chunks / len(times)
    return max(seconds.values(), default=0.0)


def _peak_concurrency(done: Sequence[_Measured]) -> int:
    changes = sorted([(one.reply.sent_s, 1) for one in done] + [(one.reply.ended_s, -1) for one in done])
    return max(accumulate(change for _, change in changes), default=0)


def _goodput(done: Sequence[_Measured], sent: int, duration_s: float, limits_ms: dict[str, float]) -> dict[str, Any]:
    def meets(one: _Measured, metric: str) -> bool:
        value_s = {"ttft": one.ttft_s, "tpot": one.tpot_s, "e2el": one.e2e_s}[metric]
        return value_s is None or value_s * 1000 <= limits_ms[metric]

    good = sum(all(meets(one, metric) for metric in limits_ms) for one in done)
    return {
        "goodput_slos_ms": limits_ms,
        "request_goodput": good / duration_s,
        "slo_attainment": good / sent,
        "slo_attainment_by_metric": {metric: sum(meets(one, metric) for one in done) / sent for metric in limits_ms},
    }


def _details(measured: Sequence[_Measured]) -> dict[str, Any]:
    return {
        "input_lens": [one.prompt_tokens for one in measured],
        "output_lens": [0 if one.reply.error else one.output_tokens for one in measured],
        "ttfts": [None if one.reply.error else one.ttft_s for one in measured],
        "itls": [one.itls_s for one in measured],
        "generated_texts": [one.reply.text for one in measured],
        "errors": [one.reply.error or "" for one in measured],
    }
