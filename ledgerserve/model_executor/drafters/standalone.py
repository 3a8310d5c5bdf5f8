"""A smaller model with the same tokenizer. Its KV lies under the target's page ids, and it has a cursor of its own."""

from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from ledgerserve.architectures.draft import draft_config, read_draft_spec
from ledgerserve.architectures.files import tokenizer_json
from ledgerserve.architectures.gguf.header import read_header
from ledgerserve.architectures.gguf.names import is_gguf
from ledgerserve.architectures.gguf.vocabulary import Vocabulary
from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.config.settings import Config
from ledgerserve.model_executor.backends.ops import Batch, Ints, RunPass
from ledgerserve.model_executor.drafters.base import Proposals
from ledgerserve.model_executor.drafters.chain import ChainDrafter
from ledgerserve.model_executor.memory_plan import Needs, step_bytes
from ledgerserve.model_executor.model import Model
from ledgerserve.model_executor.model_source import ModelSource
from ledgerserve.model_executor.sampling.sampler import Sampler
from ledgerserve.model_executor.slots import Slots
from ledgerserve.model_executor.weights.checkpoint import Progress
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.protocol.step import StepPlan


class StandaloneDrafter(ChainDrafter):
    _model: Model[Any, Any]
    _run: RunPass

    def __init__(self, config: Config, target: ModelSpec, folder: Path, tokenizer_folder: Path) -> None:
        config, spec = draft_config(config), read_draft_spec(folder, config)
        _check_tokenizers(tokenizer_folder, folder)
        super().__init__(config, target, msgspec.structs.replace(spec, context_length=target.context_length))
        self._source, self._own_vocab_size = ModelSource(config, spec, folder), spec.vocab_size
        weight_bytes = self._source.weight_bytes(self.backend)
        self.needs = Needs(weight_bytes, step_bytes(config, spec), self.backend.kv_bytes_per_token)
        self.warnings = []
        if spec.context_length < target.context_length:
            self.warnings.append(
                f"The draft model was made for {spec.context_length} tokens, and the context is "
                f"{target.context_length}. Beyond its length, few of its proposals may be accepted."
            )

    def load(self, target: Model[Any, Any], progress: Progress) -> int:
        self._model = model = self._source.load(self.backend, progress)
        self.warnings += [f"In the draft model: {warning}" for warning in self._source.warnings]
        assert model.forward is not None
        return self.backend.measure_step(model.forward, model.head, self._slice_rows) or 0

    def reload(self) -> None:
        self._source.load(self.backend, lambda done, total: None)

    def start(self, pages: int, slots: Slots, sampler: Sampler) -> None:
        super().start(pages, slots, sampler)
        self._run = self._model.compile()

    def propose(self, plan: StepPlan) -> Proposals:
        rows = [(plan.slots[draft.row], draft.start, draft.count) for draft in plan.drafts]
        batch = self._slots.batch_of(*np.array(rows, np.int32).T.copy())
        outputs = batch.outputs[[draft.depth > 0 for draft in plan.drafts]]
        return self._chain(plan, self._forward(batch._replace(outputs=outputs)))

    def _advance(self, batch: Batch, continued: Ints) -> Tensor:
        return self._forward(batch)

    def _forward(self, batch: Batch) -> Tensor:
        if self._own_vocab_size < self._vocab_size:  # The target's padding, which has no text.
            batch = batch._replace(tokens=np.minimum(batch.tokens, self._own_vocab_size - 1))
        return self._run(batch)

    def _logits(self, hidden: Tensor) -> Tensor:
        logits, missing = self.backend.logits(hidden, self._model.head), self._vocab_size - self._own_vocab_size
        return torch.nn.functional.pad(logits, (0, missing), value=-torch.inf) if missing else logits


class _AddedToken(msgspec.Struct):
    id: int
    content: str


class _Pieces(msgspec.Struct):
    vocab: dict[str, int] | list[tuple[str, float]]


class _TokenizerFile(msgspec.Struct):
    model: _Pieces
    added_tokens: list[_AddedToken] = []


def _check_tokenizers(target_folder: Path, draft_folder: Path) -> None:
    if target_folder.resolve() == draft_folder.resolve():
        return
    target, draft = _vocabulary(target_folder), _vocabulary(draft_folder)
    if differing := sorted(token for token in target.keys() | draft.keys() if target.get(token) != draft.get(token)):
        token = differing[0]
        raise ConfigError(
            f"Its tokenizer is not that of --model-path: {len(differing)} ids differ, such as {token}, which is "
            f"{target.get(token)!r} for the model and {draft.get(token)!r} for the draft. Choose a draft of the same "
            "family."
        )


def _vocabulary(folder: Path) -> dict[int, str]:
    if is_gguf(folder):
        return Vocabulary.of(read_header(folder)).texts()
    path = folder / "tokenizer.json"
    try:
        file = msgspec.json.decode(tokenizer_json(folder), type=_TokenizerFile)
    except (OSError, ValueError) as error:
        raise ConfigError(f"The tokenizers cannot be compared without {path}: {error}. Add that file.") from error
    vocab = file.model.vocab
    pieces = vocab.items() if isinstance(vocab, dict) else ((text, token) for token, (text, _) in enumerate(vocab))
    return {token: text for text, token in pieces} | {added.id: added.content for added in file.added_tokens}
