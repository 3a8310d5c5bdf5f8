"""The flags of the load generator. Where SGLang's bench_serving has the feature, its name and default are kept."""

import json
import re
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser, ArgumentTypeError, Namespace
from datetime import datetime
from math import inf
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ledgerserve.bench.datasets import ADAPTER_DISTRIBUTIONS, DATASET_NAMES, TRACES
from ledgerserve.bench.dialects import BACKENDS
from ledgerserve.bench.images import resolution
from ledgerserve.bench.stats import GOODPUT_METRICS
from ledgerserve.bench.traces import MAX_TOKENS
from ledgerserve.config.parse import number_flag
from ledgerserve.config.settings import flag_of
from ledgerserve.protocol.errors import ConfigError

_COUNT = number_flag(int, 1, MAX_TOKENS, f"a whole number from 1 to {MAX_TOKENS}")
_WHOLE = number_flag(int, 0, 2**63, "a whole number, 0 or more")
_PORT = number_flag(int, 1, 65535, "a port from 1 to 65535")
_POSITIVE = number_flag(float, 1e-9, 1e9, "a number above 0")
_NOT_NEGATIVE = number_flag(float, 0, 1e9, "a number, 0 or more")
_ABOVE_ONE = number_flag(float, 1 + 1e-9, 1e9, "a number above 1")
_SHARE = number_flag(float, 0, 1, "a number from 0 to 1")
_POSITIVE_SHARE = number_flag(float, 1e-9, 1, "a number above 0 and at most 1")
_RATE = number_flag(float, 1e-9, inf, "a rate above 0, or inf")


def _rates(text: str) -> list[float]:
    return [_RATE(rate) for rate in text.strip(",").split(",")]


def _goodput_limit(text: str) -> tuple[str, float]:
    metric, _, limit = text.partition(":")
    if metric not in GOODPUT_METRICS or not limit:
        raise ArgumentTypeError(f"{text!r} is not ttft:MS, tpot:MS or e2el:MS")
    return metric, _POSITIVE(limit)


def _header(text: str) -> tuple[str, str]:
    if not (match := re.fullmatch(r"([\w-]+)[=:] *([^\r\n\0]*)", text, re.ASCII)):
        raise ArgumentTypeError("a header is written NAME=VALUE, on one line")
    return match[1], match[2]


def _body_fields(text: str) -> dict[str, Any]:
    try:
        fields = json.loads(text)
    except ValueError:
        fields = None
    if not isinstance(fields, dict) or not isinstance(fields.get("sampling_params", {}), dict):
        raise ArgumentTypeError(f'{text!r} is not a JSON object like {{"sampling_params": {{"top_k": 40}}}}')
    return fields


class _HelpFormatter(ArgumentDefaultsHelpFormatter):
    def _get_help_string(self, action: Any) -> str | None:
        return super()._get_help_string(action) if action.default else str(action.help)


def _add_server_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("server").add_argument
    add("--backend", choices=BACKENDS, default="sglang", metavar="NAME", help=f"one of {', '.join(BACKENDS)}")
    add("--base-url", metavar="URL", help="in place of --host and --port")
    add("--host", default="127.0.0.1", help="the server's address")
    add("--port", type=_PORT, help="(default: 30000; 8000 for vllm, 23333 for lmdeploy)")
    add("--model", help="(default: the first that the server lists)")
    add("--served-model-name", metavar="NAME", help="the name in requests, where it differs from --model")
    add("--tokenizer", metavar="MODEL", help="a folder or hub name (default: the server's)")
    add("--header", type=_header, nargs="+", action="extend", default=[], metavar="NAME=VALUE", help="for each request")
    add("--ready-check-timeout-sec", type=_NOT_NEGATIVE, default=60, metavar="S", help="how long to wait for its start")
    add("--request-timeout", type=_POSITIVE, default=3600, metavar="S", help="the silence after which a request fails")


def _add_load_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("load")
    add, add_rate = group.add_argument, group.add_mutually_exclusive_group().add_argument
    add("--num-prompts", type=_COUNT, default=1000, metavar="N", help="generated-shared-prefix has its own counts")
    add_rate("--request-rate", type=_RATE, metavar="RATE", help="Poisson arrivals/s (default: inf, or a trace's times)")
    add_rate("--sweep", type=_rates, nargs="+", metavar="RATE", help="run once at each rate, and plot the results")
    add("--max-concurrency", type=_COUNT, metavar="N", help="the most requests open at once")
    add("--warmup-requests", type=_WHOLE, default=1, metavar="N", help="short requests before the timed run")
    add("--flush-cache", action="store_true", help="empty the server's prefix cache before each run")
    add("--flush-cache-timeout", type=_NOT_NEGATIVE, default=60, metavar="S", help="how long it may wait to be idle")
    add("--seed", type=_WHOLE, default=42, help="for prompts and arrivals")


def _add_request_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("requests").add_argument
    add("--disable-stream", action="store_true", help="ask for whole replies")
    add("--disable-ignore-eos", action="store_true", help="let the model stop early")
    add("--temperature", type=_NOT_NEGATIVE, default=0.0, metavar="T", help="(default: 0, greedy)")
    add("--top-p", type=_POSITIVE_SHARE, default=1.0, metavar="P", help="nucleus sampling")
    add("--extra-request-body", type=_body_fields, default={}, metavar="JSON", help="fields laid over each request")
    add("--apply-chat-template", action="store_true", help="wrap prompts in the template, as chat back ends always do")
    add("--tokenize-prompt", action="store_true", help="send token ids, not text")
    add("--return-logprob", action="store_true", help="ask for the logprobs of the output")
    add(
        "--lora-name",
        nargs="*",
        default=[],
        metavar="NAME",
        help="adapters that the server has; each request takes one",
    )
    add(
        "--lora-request-distribution",
        choices=ADAPTER_DISTRIBUTIONS,
        default="uniform",
        help="at random, in turn, or unevenly",
    )
    add("--lora-zipf-alpha", type=_ABOVE_ONE, default=1.5, metavar="X", help="skewed: each gets X times the next's")


def _add_data_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("data").add_argument
    add("--dataset-name", choices=DATASET_NAMES, help="(default: random; sharegpt if a path is given)")
    add("--dataset-path", type=Path, metavar="FILE", help="a ShareGPT file, Mooncake trace or Azure trace")
    add("--random-input-len", type=_COUNT, default=1024, metavar="N", help="the most tokens in a prompt")
    add("--random-output-len", type=_COUNT, default=1024, metavar="N", help="the most tokens asked for")
    add("--random-range-ratio", type=_SHARE, default=0.0, metavar="R", help="lengths are R x N to N (default: 0)")
    add("--sharegpt-output-len", type=_COUNT, metavar="N", help="(default: the length of the recorded answer)")
    add("--sharegpt-context-len", type=_COUNT, metavar="N", help="skip a file's longer requests (default: the model's)")
    add("--gsp-num-groups", type=_COUNT, default=64, metavar="N", help="distinct shared prefixes")
    add("--gsp-prompts-per-group", type=_COUNT, default=16, metavar="N", help="conversations on each prefix")
    add("--gsp-system-prompt-len", type=_COUNT, default=2048, metavar="N", help="tokens in a prefix")
    add("--gsp-question-len", type=_COUNT, default=128, metavar="N", help="tokens in a question")
    add("--gsp-output-len", type=_COUNT, default=256, metavar="N", help="tokens in an answer")
    add("--gsp-range-ratio", type=_SHARE, default=1.0, metavar="R", help="lengths are R x N to N")
    add("--gsp-num-turns", type=_COUNT, default=1, metavar="N", help="questions in a conversation")
    add("--gsp-ordered", action="store_true", help="send group after group, not shuffled")
    add("--image-count", type=_COUNT, default=1, metavar="N", help="images in a request")
    add("--random-image-count", action="store_true", help="from 1 to --image-count")
    about_size = "4k, 1080p, 720p, 360p, HEIGHTxWIDTH or random:HxW-HxW"
    add("--image-resolution", type=resolution, default="1080p", metavar="SIZE", help=about_size)
    add("--image-format", choices=("jpeg", "png"), default="jpeg", help="of the files")
    add("--image-content", choices=("random", "blank"), default="random", help="blank ones are alike, so are cached")
    slowdown = ("--mooncake-slowdown-factor", "--trace-slowdown-factor")
    add(*slowdown, type=_NOT_NEGATIVE, default=1.0, metavar="X", help="multiplies a trace's times")
    add("--trace-length-scale", type=_POSITIVE_SHARE, default=1.0, metavar="X", help="shrinks a trace's lengths")


def _add_output_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("output").add_argument
    add("--output-file", type=Path, metavar="FILE", help="gets a JSON line per run (default: BACKEND_MMDD_DATA.jsonl)")
    add("--output-details", action="store_true", help="add each request's lengths, times, text and error")
    add("--plot", type=Path, metavar="FILE.svg", help="latency against throughput (a sweep's default: by the output)")
    add("--tag", help="a label for the result")
    add("--cache-report", action="store_true", help="report the share of prompt tokens that were cached")
    add("--goodput", type=_goodput_limit, nargs="+", metavar="METRIC:MS", help="limits on ttft, tpot and e2el")
    add("--disable-tqdm", action="store_true", help="show no progress bar")


def _add_profile_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("profile").add_argument
    add("--profile", action="store_true", help="have the server record a trace of the timed run")
    add("--profile-activities", choices=("CPU", "GPU"), nargs="+", help="(default: both)")
    add("--profile-start-step", type=_WHOLE, metavar="N", help="steps to skip first")
    add("--profile-steps", "--profile-num-steps", type=_COUNT, metavar="N", help="(default: the server's)")
    add("--profile-output-dir", metavar="DIR", help="on the server (default: its temporary folder)")
    add("--profile-prefix", metavar="NAME", help="of the files")
    servers = "--profile-prefill-url", "--profile-decode-url"
    add(*servers, nargs="+", action="extend", dest="profile_urls", metavar="URL", help="the servers behind a router")


def parse_args(argv: list[str] | None, prog: str | None = None) -> Namespace:
    """The flags, with every default that depends on another flag filled in."""
    parser = ArgumentParser(
        prog=prog,
        usage="%(prog)s [options]",
        description="Measure the throughput and latency of a running ledgerserve, SGLang or OpenAI-compatible server.",
        epilog="Example: %(prog)s --num-prompts 32 --random-input-len 128 --random-output-len 64 --max-concurrency 16",
        formatter_class=_HelpFormatter,
    )
    groups = _add_server_flags, _add_load_flags, _add_request_flags, _add_data_flags, _add_output_flags
    for add_flags in (*groups, _add_profile_flags):
        add_flags(parser)
    args = parser.parse_args(argv)
    args.dataset_name = args.dataset_name or ("sharegpt" if args.dataset_path else "random")
    args.base_url = _base_url(args)
    args.apply_chat_template |= args.dataset_name == "image"
    args.goodput = dict(args.goodput or ())
    # A rate of None replays a trace at its own times.
    rate = args.request_rate or (None if args.dataset_name in TRACES else inf)
    args.rates = [rate for rates in args.sweep for rate in rates] if args.sweep else [rate]
    args.output_file = args.output_file or Path(f"{args.backend}_{datetime.now():%m%d}_{args.dataset_name}.jsonl")
    _check(args)
    _check_kind_of_load(args, parser)
    args.plot = args.plot or (args.output_file.with_suffix(".svg") if args.sweep else None)
    return args


def _base_url(args: Namespace) -> str:
    host = f"[{args.host.strip('[]')}]" if ":" in args.host else args.host
    url: str = args.base_url or f"{host}:{args.port or BACKENDS[args.backend].port}"
    url = url if "://" in url else f"http://{url}"
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise ConfigError(f"{url!r} is not a server's address. Give one like --base-url http://127.0.0.1:30000.")
    return url.rstrip("/").removesuffix("/v1")


def _check_kind_of_load(args: Namespace, parser: ArgumentParser) -> None:
    """No flag is ignored because it is for another kind."""
    route, shows_images = BACKENDS[args.backend].route, args.dataset_name == "image"
    embeds, defaults = route == "/v1/embeddings", vars(parser.parse_args([]))
    for applies, pattern, needed in (
        (args.profile, "profile_.*", "--profile"),
        (shows_images, "(random_)?image_.*", "--dataset-name image"),
        (args.lora_name, "lora_request_distribution", "--lora-name"),
        (args.lora_request_distribution == "skewed", "lora_zipf_alpha", "--lora-request-distribution skewed"),
        (not embeds, "temperature|top_p|return_logprob|gsp_num_turns", "a --backend that generates"),
    ):
        for name in (name for name in defaults if not applies and re.fullmatch(pattern, name)):
            if vars(args)[name] != defaults[name]:
                flag = "--profile-prefill-url" if name == "profile_urls" else flag_of(name)
                raise ConfigError(f"{flag} does nothing without {needed}. Give that, or leave it out.")
    if shows_images and (args.tokenize_prompt or route not in ("/generate", "/v1/chat/completions")):
        raise ConfigError("--dataset-name image needs --backend sglang or a chat back end, and no --tokenize-prompt.")
    if embeds and "tpot" in args.goodput:
        raise ConfigError(f"--goodput tpot needs output tokens, and --backend {args.backend} has none. Give e2el.")


def _check(args: Namespace) -> None:
    if args.dataset_name in ("sharegpt", *TRACES) and not args.dataset_path:
        raise ConfigError(f"--dataset-name {args.dataset_name} reads a file, and downloads none. Give --dataset-path.")
    if args.dataset_name in ("random-ids", "generated-shared-prefix", "image") and args.dataset_path:
        raise ConfigError(f"--dataset-name {args.dataset_name} reads no file. Leave out --dataset-path.")
    if args.tokenize_prompt and BACKENDS[args.backend].route == "/v1/chat/completions":
        raise ConfigError(f"--backend {args.backend} takes messages, not token ids. Leave out --tokenize-prompt.")
    if args.disable_stream and "tpot" in args.goodput:
        raise ConfigError("--goodput tpot needs the times of a stream. Leave out --disable-stream.")
    if args.plot and args.plot.suffix.lower() != ".svg":
        raise ConfigError(f"--plot writes SVG. Name the file {args.plot.stem}.svg.")
    for path in filter(None, (args.output_file, args.plot)):
        if path.is_dir() or not path.parent.is_dir():
            raise ConfigError(f"Cannot write {path}. Name a file in a folder that exists.")
