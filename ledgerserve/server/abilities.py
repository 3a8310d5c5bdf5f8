"""What each served model can do, and the answer to a request that asks another kind of model."""

from collections.abc import Collection, Sequence
from typing import Literal

from starlette.types import ASGIApp, Receive, Scope, Send

from ledgerserve.architectures.spec import Task
from ledgerserve.frontend.frontend import Frontend
from ledgerserve.protocol.errors import RequestError

Ability = Task | Literal["rerank"]

_ADAPTER_PATHS = [f"{prefix}/{verb}_lora_adapter" for prefix in ("", "/v1") for verb in ("load", "unload")]
# A route takes a model with any of these. What /v1/score needs depends on its body.
_NEEDS: dict[str, tuple[Ability, ...]] = {
    **dict.fromkeys(("/generate", "/v1/completions", "/v1/chat/completions", "/v1/responses"), ("generate",)),
    **dict.fromkeys(("/v1/messages", "/v1/messages/count_tokens", "/api/chat", "/api/generate"), ("generate",)),
    **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), ("rerank",)),
    **dict.fromkeys(("/v1/embeddings", "/api/embed", "/api/embeddings"), ("embed",)),
    "/v1/classify": ("classify",),
    "/encode": ("embed", "classify"),
    "/classify": ("classify", "embed"),
    "/score": ("rerank", "embed"),
}
_KINDS: dict[Ability, str] = {
    "generate": "a chat model, without --is-embedding",
    "embed": "an embedding model, or a decoder with --is-embedding",
    "classify": "a model that ends in ForSequenceClassification",
    "rerank": "a cross-encoder with one label, or Qwen3-Reranker with its --chat-template",
}
_ASKS_YES_OR_NO = 'answer can only be "yes" or "no"'  # SGLang too knows Qwen3-Reranker's template by this.


def abilities_of(frontend: Frontend) -> list[Ability]:
    task, pooling = frontend.spec.task, frontend.spec.pooling
    reranks = len(pooling.labels) == 1 if pooling else _ASKS_YES_OR_NO in (frontend.tokenizer.chat_template() or "")
    return [task, "rerank"] if reranks else [task]


class Abilities:
    """Of a server's models."""

    def __init__(self, served: Sequence[Frontend]) -> None:
        self._by_name = {one.config.model_name: abilities_of(one) for one in served}
        self.models_by_path = {path: self._able(needs) for path, needs in _NEEDS.items()}
        if with_lora := [one.config.model_name for one in served if one.config.enable_lora]:
            self.models_by_path |= dict.fromkeys(_ADAPTER_PATHS, with_lora)

    def require(self, model: str, needs: Sequence[Ability], hint: str = "") -> None:
        if model in (able := self._able(needs)):
            return
        remedy = f"No model here can. Serve {_KINDS[needs[0]]}."
        if able:
            remedy = f"Set `model` to {' or '.join(map(repr, able))}, which can."
        can, cannot = " and ".join(self._by_name[model]), " or ".join(needs)
        raise RequestError(f"The model {model!r} can {can} text, and cannot {cannot} it. {remedy}{hint}", "model")

    def guarding(self, model: str, app: ASGIApp) -> ASGIApp:
        """The model's app, without the routes that it cannot serve."""

        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            # A route's pattern also matches its path with a line feed at the end.
            if scope.get("method") in ("POST", "PUT") and (needs := _NEEDS.get(scope["path"].removesuffix("\n"))):
                self.require(model, needs)
            await app(scope, receive, send)

        return guarded

    def _able(self, needs: Collection[Ability]) -> list[str]:
        return [name for name, own in self._by_name.items() if any(need in own for need in needs)]
