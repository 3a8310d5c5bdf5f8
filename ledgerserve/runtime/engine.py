"""`Engine`: the server without HTTP, for batches from Python."""

import asyncio
import atexit
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping
from typing import Any, Literal, Self, overload

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

from ledgerserve.config.parse import FIELDS, make_config
from ledgerserve.config.settings import NETWORK
from ledgerserve.frontend.body import convert
from ledgerserve.frontend.grammar.checker import end_idle_checkers
from ledgerserve.protocol import control
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.runtime.background import Background
from ledgerserve.runtime.stack import running_models
from ledgerserve.server.admin.memory import OccupationRequest
from ledgerserve.server.native.generate import GenerateRequest, Json, Replies, SamplingParams, start

Prompts = str | list[str] | None
Params = Json | list[Json] | None

# The caller already holds its whole batch, so a bound on the queue would protect nothing.
_DEFAULTS = {"max_queued_requests": 2**31 - 1, "max_queued_tokens": 2**31 - 1}
_ONLY_FOR_SERVERS = (
    *("host", "port", "drain_timeout", "log_level", "tenant_dwell"),
    *("drain_delay", "stream_keep_alive", "tokenizer_worker_num"),
    *(name for name, field in FIELDS.items() if field.metadata["group"] == NETWORK),
    *("api_key", "api_key_file", "admin_api_key", "admin_api_key_file"),
)
_BUCKET_BYTES = 64 << 20


class Engine:
    """Loads a model in a child process. Settings are the flags of `ledgerserve serve`, with underscores.

        with Engine("HuggingFaceTB/SmolLM2-135M-Instruct") as engine:
            replies = engine.generate(["The sky is", "1, 2, 3,"], {"temperature": 0, "max_new_tokens": 16})

    Threads and event loops may share one engine. What a user can mend is raised as `LedgerserveError`.
    """

    def __init__(self, model_path: str, **settings: Any) -> None:
        for name in settings.keys() & _ONLY_FOR_SERVERS:
            raise ConfigError(f"{name} is a setting of the HTTP server, and an Engine has none. Leave it out.")
        config = make_config({**_DEFAULTS, **settings, "model_path": model_path}, ["cluster_secret"])
        self._background = Background(lambda: running_models([config], bounded=False))
        self._frontend = self._background.value[0].frontend
        atexit.register(self.shutdown)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def shutdown(self) -> None:
        """Ends the child process. Requests that are still open raise."""
        atexit.unregister(self.shutdown)
        self._background.close()
        end_idle_checkers()

    @overload
    def generate(
        self, prompt: Prompts = None, sampling_params: Params = None, *, stream: Literal[True], **fields: Any
    ) -> Generator[Json, None, None]: ...

    @overload
    def generate(self, prompt: Prompts = None, sampling_params: Params = None, **fields: Any) -> Any: ...

    def generate(self, prompt: Prompts = None, sampling_params: Params = None, **fields: Any) -> Any:
        """Takes the fields of /generate, and gives its reply: a dict, or a list of them for a batch or `n` above 1.

        With `stream=True` it gives an iterator of replies; closing that aborts the request. A batch shows a progress
        bar on a terminal, which `progress=True` or `False` overrides.
        """
        progress = fields.pop("progress", None)
        body = _request(prompt, sampling_params, fields)
        if not body.stream:
            return self._background.call(self._whole(body, progress))
        pull = self._pull(self._background.call(start(self._frontend, body)))
        next(pull)
        return pull

    async def async_generate(self, prompt: Prompts = None, sampling_params: Params = None, **fields: Any) -> Any:
        """`generate`, to await. With `stream=True` the result is an asynchronous iterator."""
        progress = fields.pop("progress", None)
        body = _request(prompt, sampling_params, fields)
        if not body.stream:
            return await asyncio.wrap_future(self._background.submit(self._whole(body, progress)))
        pull = self._pull_async(await asyncio.wrap_future(self._background.submit(start(self._frontend, body))))
        await anext(pull)
        return pull

    def update_weights_from_disk(self, model_path: str, *, weight_version: str | None = None) -> None:
        """Loads other weights of the same model, once the open requests have ended."""
        self._admin(control.UpdateWeights(str(model_path), weight_version, abort=False, flush=True, keep_pause=False))

    def update_weights_from_tensor(
        self, named_tensors: Mapping[str, Any] | Iterable[tuple[str, Any]], *, weight_version: str | None = None
    ) -> None:
        """Takes torch tensors under their checkpoint's names, as `state_dict()` has them. The others stay."""
        from safetensors.torch import save  # Only a caller who has tensors has imported torch.

        def send(*, last: bool) -> None:
            source = control.Safetensors(save(bucket))
            self._admin(control.UpdateTensors(source, weight_version, abort=False, flush=True, last=last))
            bucket.clear()

        bucket: dict[str, Any] = {}
        for name, tensor in named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors:
            if sum(one.nbytes for one in bucket.values()) > _BUCKET_BYTES:
                send(last=False)
            bucket[name] = tensor.detach().to("cpu", copy=True).contiguous()  # Tied ones may not share their memory.
        send(last=True)

    def release_memory_occupation(self, tags: list[str] | None = None) -> None:
        """Gives back the memory of "weights", "kv_cache" or both."""
        self._admin(control.ReleaseMemory(convert({"tags": tags}, OccupationRequest).parts, None))

    def resume_memory_occupation(self, tags: list[str] | None = None) -> None:
        """Takes it again. If the weights came as tensors, requests wait until all those have come anew."""
        self._admin(control.RestoreMemory(convert({"tags": tags}, OccupationRequest).parts, None))

    def _admin(self, command: control.Admin[Any]) -> None:
        self._background.call(self._frontend.controller.admin(command))

    async def _whole(self, body: GenerateRequest, progress: bool | None) -> Json | list[Json]:
        replies = await start(self._frontend, body)
        total, console = len(replies.stream.choices), Console(stderr=True)
        if not (total > 1 and console.is_terminal if progress is None else progress):
            return await replies.whole()
        ended = []
        columns = *Progress.get_default_columns(), MofNCompleteColumn(), TimeElapsedColumn()
        with Progress(*columns, console=console, redirect_stdout=False, redirect_stderr=False) as bar:
            task = bar.add_task("Generating", total=total)
            async for reply in replies:
                ended.append(reply)
                bar.advance(task)
        if "index" not in ended[0]:
            return ended[0]
        by_index = {reply.pop("index"): reply for reply in ended}
        return [by_index[index] for index in range(total)]

    def _pull(self, replies: Replies) -> Generator[Json, None, None]:
        source = aiter(replies)
        try:
            yield {}  # Taken at once: closing a generator that never began would skip the `finally`.
            while reply := self._background.call(_next(source)):
                yield reply
        finally:
            self._background.call_soon(replies.stream.close)

    async def _pull_async(self, replies: Replies) -> AsyncGenerator[Json, None]:
        source = aiter(replies)
        try:
            yield {}
            while reply := await asyncio.wrap_future(self._background.submit(_next(source))):
                yield reply
        finally:
            self._background.call_soon(replies.stream.close)


async def _next(source: AsyncGenerator[Json, None]) -> Json | None:
    return await anext(source, None)


def _request(prompt: Prompts, sampling_params: Params, fields: Json) -> GenerateRequest:
    # Over HTTP unknown fields are ignored, because routers add some. Here one can only be a typing mistake.
    for name in fields.keys() - (set(GenerateRequest.__struct_fields__) - {"text"}):
        raise TypeError(f"generate() got an unexpected keyword argument {name!r}")
    for params in sampling_params if isinstance(sampling_params, list) else [sampling_params]:
        for name in params.keys() - SamplingParams.__struct_fields__ if isinstance(params, dict) else ():
            raise TypeError(f"sampling_params has no field {name!r}")
    return convert({"text": prompt, "sampling_params": sampling_params, **fields}, GenerateRequest)
