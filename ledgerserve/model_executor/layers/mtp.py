"""A model's own head for multi-token prediction: one more layer, fed a token and the hidden state before it."""

from typing import Generic

from ledgerserve.architectures.mtp import FINAL_NORM, HIDDEN_NORM, MTP_LAYER, PROJECTION, TOKEN_NORM
from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.model_executor.backends.ops import A, M, Ops
from ledgerserve.model_executor.layers.collectives import Collectives
from ledgerserve.model_executor.layers.context import LayerContext
from ledgerserve.model_executor.layers.decoder import Decoder, DecoderLayer, places_in_pools
from ledgerserve.model_executor.weights.checkpoint import HEAD
from ledgerserve.model_executor.weights.loader import Loader, TensorSlice


class MtpHead(Generic[M]):
    """Both passes start from `Batch.fed`, on a back end that holds the KV of `ModelSpec.mtp_head`."""

    def __init__(self, target: ModelSpec, load: Loader[M], decoder: Decoder[M]) -> None:
        """`decoder` is the target's first stage, which has the head for logits only if it is also the last."""
        spec, hidden = target.mtp_head, target.hidden_size
        # No state comes before position 0.
        context = LayerContext(load, hidden, spec.shard, first_position=1, axes=spec.rotary_axes)
        self._embedding, self._width, self._eps = decoder.embedding, hidden, spec.final_norm.eps
        self.logits = decoder.embedding if spec.tied_head else decoder.head
        if not spec.tied_head and target.own_layers.stop < len(target.layers):
            self.logits = load.matrix(TensorSlice(HEAD, (spec.vocab_size, hidden)))
        self._of_token, self._of_hidden = (
            load.matrix(TensorSlice(f"{PROJECTION}.weight", (hidden, 2 * hidden), [half], axis=1))
            for half in (range(hidden), range(hidden, 2 * hidden))
        )
        self._token_norm, self._hidden_norm, self._norm = (
            context.norm(spec.final_norm, module) for module in (TOKEN_NORM, HIDDEN_NORM, FINAL_NORM)
        )
        self._layer = DecoderLayer(spec, context, 0, MTP_LAYER).holding(spec.shard, places_in_pools(spec), flips=False)

    def store(self, ops: Ops[A, M], collectives: Collectives | None) -> A:
        """Only writes KV, so it needs no MLP, and nothing of other attention groups."""
        return self._layer.mix(ops, self._input(ops), collectives, outputs_only=True)[0]

    def forward(self, ops: Ops[A, M], collectives: Collectives | None) -> A:
        """Gives each token's state, which is both what `logits` reads and what the next token is fed."""
        x = self._layer.forward(ops, self._input(ops), collectives, outputs_only=False)
        return ops.rms_norm(x, self._norm, self._eps)

    def _input(self, ops: Ops[A, M]) -> A:
        assert self._embedding is not None
        x = ops.linear(ops.rms_norm(ops.embed(self._embedding), self._token_norm, self._eps), self._of_token)
        return ops.linear(ops.rms_norm(ops.fed(self._width), self._hidden_norm, self._eps), self._of_hidden, x)
