"""A head's logits, against those of transformers' `MtpModel`."""

import torch
from support.workers import random_tokens

from ledgerserve.protocol.messages import SequenceRequest
from ledgerserve.protocol.sampling import Sampling

WORK = SequenceRequest(tokens=random_tokens(33), max_new_tokens=24, sampling=Sampling(temperature=2.0, seed=1))


def serve_and_listen(engine, sequence):
    """Gives the reply, and the head's logprobs for each of its proposals, in their order."""
    drafter, heard = engine.worker.drafter, []

    def listen(hidden):
        logits = type(drafter)._logits(drafter, hidden)
        heard.append(logits[0].log_softmax(0).cpu())
        return logits

    drafter._logits = listen
    return engine.serve(sequence)[0], heard


class Oracle:
    def __init__(self, folder):
        from transformers import AutoModelForCausalLM
        from transformers.modeling_layers import MtpModel

        self.target = target = AutoModelForCausalLM.from_pretrained(folder)
        config = target.config.get_text_config()
        qwen = config.model_type.startswith("qwen")
        config.num_mtp_layers, config.mtp_mlp_layer_types = 1, ["sparse"]
        config.mtp_layer_types = ["full_attention"] if qwen else (getattr(config, "layer_types", None) or [None])[-1:]
        if not qwen:
            target._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{config.num_hidden_layers}.*"]
        self.head = MtpModel.from_pretrained(target)
        self.head.layers[0].mtp_block.register_forward_hook(lambda _, __, y: y[0] if isinstance(y, tuple) else y)

    @torch.no_grad()
    def assert_heard(self, sequence, reply, heard, tolerance=0.01):
        """Each proposal is computed from the whole text, with no cache."""
        text, expected = [*sequence.tokens, *reply.tokens], []
        states = self.target.get_decoder()(torch.tensor([text]), use_cache=False).last_hidden_state
        for known, chain in reply.proposals.items():
            hidden = states[:, : known - 1]
            for depth in range(len(chain)):
                tokens = torch.tensor([[*text[1:known], *chain[:depth]]])
                positions = torch.arange(1, known + depth)[None]
                state = self.head.forward_layer(0, hidden, positions, None, input_ids=tokens)[:, -1:]
                expected.append(self.head.shared_head(state)[0, 0].log_softmax(0))
                hidden = torch.cat([hidden, state], dim=1)
        assert len(heard) >= sequence.max_new_tokens / 2
        torch.testing.assert_close(torch.stack(heard), torch.stack(expected), rtol=0, atol=tolerance)
