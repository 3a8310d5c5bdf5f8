"""`ledgerserve bench`: find the server, make the requests, run them, report."""

import os
import resource
from argparse import Namespace
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import uvloop
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn

from ledgerserve.bench import report
from ledgerserve.bench.args import parse_args
from ledgerserve.bench.datasets import BenchConversation, Dataset, Records, with_poisson_arrivals
from ledgerserve.bench.dialects import BACKENDS, RequestFormat
from ledgerserve.bench.images import make_images
from ledgerserve.bench.load import LoadGenerator, TimedRun, open_session
from ledgerserve.bench.plot import sweep_svg
from ledgerserve.bench.stats import accept_length, cache_report, summarize
from ledgerserve.bench.target import Target
from ledgerserve.bench.tokenizer import BenchTokenizer
from ledgerserve.config.secrets import variable_of
from ledgerserve.protocol.errors import ConfigError

_WARMUP_TOKENS = 32
_ECHOED_FLAGS = (
    *("tag", "backend", "dataset_name", "max_concurrency", "sharegpt_output_len"),
    *("random_input_len", "random_output_len", "random_range_ratio"),
)


def main(argv: list[str] | None = None, prog: str | None = None) -> int:
    """Returns 0 if every request completed, 1 if any failed, and 2 if the run could not be made."""
    try:
        args = parse_args(argv, prog)
        # Each open request is a file, and the usual soft limit is below the default of 1,000 at once.
        with suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        results = uvloop.run(_benchmark(args))
    except (ConfigError, OSError) as error:
        _note(f"Error: {error}")
        return 2
    except KeyboardInterrupt:
        _note("Interrupted.")
        return 130
    return int(any(result["failed"] for result in results))


@dataclass(frozen=True)
class _Bench:
    args: Namespace
    target: Target
    generator: LoadGenerator
    tokenizer: BenchTokenizer

    async def warm_up(self) -> None:
        """With prompts of its own: one from the data set would be a cache hit in the timed run."""
        args, rng = self.args, np.random.default_rng([self.args.seed, 4])
        for _ in range(args.warmup_requests):
            prompt = self.tokenizer.decode(self.tokenizer.random_words(rng, _WARMUP_TOKENS))
            images = make_images(args, rng, rng) if args.dataset_name == "image" else ()
            tokens, adapter = min(args.random_output_len, _WARMUP_TOKENS), next(iter(args.lora_name), None)
            run = await self.generator.run([BenchConversation(prompt, tokens, images=images, adapter=adapter)])
            # A failure of any other kind belongs to the measurement, which will count its like.
            if (error := run.replies[0].error) and error.startswith("HTTP 4"):
                raise ConfigError(
                    f"The server refused the warm-up request to {BACKENDS[self.args.backend].route} ({error}). Check "
                    "--model and the request flags; a server with only OpenAI's routes needs --backend openai."
                )
            if error:
                _note(f"A warm-up request failed: {error}")

    async def measure(self, dataset: Dataset, rate: float | None) -> dict[str, Any]:
        args = self.args
        if args.flush_cache:
            route, admin = BACKENDS[args.backend].flush_route, _key_header(args, "admin_api_key")
            await self.target.flush_cache(route, args.flush_cache_timeout, admin)
        conversations = dataset.conversations
        if rate is not None:
            conversations = with_poisson_arrivals(conversations, rate, args.seed)
        async with self._profiling() if args.profile else nullcontext():
            run = await self._run(conversations)
        server_info = await self.target.info("server_info")
        result = {
            **{name: vars(args)[name] for name in _ECHOED_FLAGS},
            "request_rate": rate or "trace",
            "skipped": dataset.skipped,
            **summarize(run, self.tokenizer, goodput_ms=args.goodput, details=args.output_details),
            "accept_length": accept_length(server_info),
            **({"cache_report": cache_report(run)} if args.cache_report else {}),
            "server_info": server_info or None,
        }
        report.append_result(args.output_file, result)
        report.print_result(_console(), result)
        report.print_failures(_console(), run)
        return result

    @asynccontextmanager
    async def _profiling(self) -> AsyncIterator[None]:
        args, admin = self.args, _key_header(self.args, "admin_api_key")
        fields = {name: vars(args)[f"profile_{name}"] for name in ("activities", "start_step", "output_dir")}
        fields |= {"num_steps": args.profile_steps, "profile_prefix": args.profile_prefix}
        named = {"model": name} if (name := args.served_model_name or args.model) else {}

        async def stop(target: Target) -> None:
            try:
                await target.profile("/stop_profile", named, admin)
            except ConfigError as error:
                # SGLang refuses it once the profile has ended by itself. The run still counts.
                _note(str(error))

        async with AsyncExitStack() as started:
            for target in map(self.target.at, args.profile_urls or [args.base_url]):
                _note(await target.profile("/start_profile", fields | named, admin))
                started.push_async_callback(stop, target)
            yield

    async def _run(self, conversations: list[BenchConversation]) -> TimedRun:
        columns = ("Requests", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn())
        console = Console(stderr=True)
        with Progress(*columns, console=console, refresh_per_second=1, disable=self.args.disable_tqdm) as progress:
            bar = progress.add_task("", total=sum(1 + len(one.follow_ups) for one in conversations))
            return await self.generator.run(conversations, self.args.max_concurrency, lambda _: progress.advance(bar))


async def _benchmark(args: Namespace) -> list[dict[str, Any]]:
    results = []
    records = Records.read(args)
    if len(args.rates) > 1 and records.chats and not args.flush_cache:
        _note("Every rate sends the same chats. Without --flush-cache, later rates may find them in the cache.")
    async with open_session(_headers(args), args.request_timeout) as session:
        target = Target(session, args.base_url)
        _note(f"Connecting to {args.base_url} ...")
        model = _choose_model(args, await target.models(args.ready_check_timeout_sec))
        tokenizer = await _find_tokenizer(args, target, model)
        request_format = _request_format(args, model["id"], tokenizer, await target.info("server_info"))
        bench = _Bench(args, target, LoadGenerator(session, args.base_url, request_format), tokenizer)
        for index, rate in enumerate(args.rates):
            dataset = Dataset(args, records, tokenizer, model.get("max_model_len"), run=index)
            if index == 0:
                if dataset.skipped:
                    _note(f"Skipping {dataset.skipped} requests that are nearly empty or longer than the context.")
                await bench.warm_up()
            results.append(await bench.measure(dataset, rate))
    if args.sweep:
        report.print_sweep(_console(), results)
    _note(f"Results were appended to {args.output_file}")
    if args.plot:
        args.plot.write_text(sweep_svg(results, report.printable(f"{model['id']}, {args.dataset_name}")), "utf-8")
        _note(f"The plot is in {args.plot}")
    return results


def _headers(args: Namespace) -> dict[str, str]:
    ours = _key_header(args, "api_key")
    return (ours or _bearer("OPENAI_API_KEY")) | {name.lower(): value for name, value in args.header}


def _key_header(args: Namespace, name: str) -> dict[str, str]:
    """The other back ends may be somebody else's servers, which must not see our keys."""
    return _bearer(variable_of(name)) if args.backend.startswith("sglang") else {}


def _bearer(variable: str) -> dict[str, str]:
    return {"authorization": f"Bearer {key}"} if (key := os.environ.get(variable, "").strip()) else {}


def _choose_model(args: Namespace, listed: list[dict[str, Any]]) -> dict[str, Any]:
    if name := args.served_model_name or args.model:
        return next((model for model in listed if model["id"] == name), {"id": name})
    if not listed:
        raise ConfigError(f"{args.base_url}/v1/models lists no model. Correct --base-url, or name one with --model.")
    return listed[0]


async def _find_tokenizer(args: Namespace, target: Target, model: dict[str, Any]) -> BenchTokenizer:
    if args.tokenizer:
        return BenchTokenizer.load(args.tokenizer)
    info = await target.info("model_info")
    name = info.get("tokenizer_path") or info.get("model_path") or args.model or model.get("root") or model["id"]
    try:
        return BenchTokenizer.load(str(name))
    except ConfigError as error:
        renders = args.apply_chat_template and BACKENDS[args.backend].route != "/v1/chat/completions"
        if args.tokenize_prompt or renders:
            raise
        _note(f"{error} Until then, lengths that the server does not report are counted in words.")
        return BenchTokenizer.of_words()


def _request_format(args: Namespace, model: str, tokenizer: BenchTokenizer, info: dict[str, Any]) -> RequestFormat:
    return RequestFormat(
        route=BACKENDS[args.backend].route,
        model=model,
        tokenizer=tokenizer,
        stream=not args.disable_stream,
        ignore_eos=not args.disable_ignore_eos,
        temperature=args.temperature,
        top_p=args.top_p,
        return_logprob=args.return_logprob,
        apply_chat_template=args.apply_chat_template,
        tokenize_prompt=args.tokenize_prompt,
        cumulative_text=not info.get("incremental_streaming_output"),
        extra_body=args.extra_request_body,
    )


def _console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def _note(text: str) -> None:
    _console(stderr=True).print(report.printable(text), soft_wrap=True)
