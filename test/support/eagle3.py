"""An EAGLE3 head as a plain forward pass that keeps nothing, over transformers' model of the target."""

import torch
from safetensors.torch import load_file
from support.checkpoints import VOCAB_SIZE
from support.workers import random_tokens
from torch.nn import functional

from ledgerserve.model_executor.backends.base import noise_keys, noise_stream
from ledgerserve.model_executor.backends.reference import gumbel_noise
from ledgerserve.protocol.messages import SequenceRequest
from ledgerserve.protocol.sampling import Sampling

# Hot enough for a random head to be right now and then, and cool enough for its logits to matter.
WORK = SequenceRequest(tokens=random_tokens(33), max_new_tokens=60, sampling=Sampling(temperature=2.0, seed=1))


class PlainHead:
    """As its authors write it: entry i pairs the hidden states of position i with token i + 1."""

    def __init__(self, target, head, layers):
        from transformers import AutoModelForCausalLM

        self.target, self.layers = AutoModelForCausalLM.from_pretrained(target), layers
        safe = head / "model.safetensors"
        self.weights = load_file(safe) if safe.exists() else torch.load(head / "pytorch_model.bin")
        self.embedding = self.weights.get("embed_tokens.weight", self.target.get_input_embeddings().weight)

    def linear(self, name, x):
        return x @ self.weights[f"{name}.weight"].T

    def norm(self, name, x):
        return functional.rms_norm(x, x.shape[-1:], self.weights[f"{name}.weight"], 1e-5)

    def layer(self, tokens, hidden):
        token_half = self.norm("midlayer.input_layernorm", self.embedding[tokens])
        x = torch.cat([token_half, self.norm("midlayer.hidden_norm", hidden)], dim=1)
        q, k, v = (self.linear(f"midlayer.self_attn.{n}_proj", x).unflatten(1, (-1, 16)).transpose(0, 1) for n in "qkv")
        angles = (torch.arange(len(x))[:, None] / 1000.0 ** (torch.arange(8) / 8)).repeat(1, 2)
        q, k = (y * angles.cos() + torch.cat([-y[..., 8:], y[..., :8]], dim=-1) * angles.sin() for y in (q, k))
        mixed = functional.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=True, enable_gqa=True)[0]
        hidden = hidden + self.linear("midlayer.self_attn.o_proj", mixed.transpose(0, 1).flatten(1))
        x = self.norm("midlayer.post_attention_layernorm", hidden)
        gate, up = self.linear("midlayer.mlp.gate_proj", x), self.linear("midlayer.mlp.up_proj", x)
        return hidden + self.linear("midlayer.mlp.down_proj", functional.silu(gate) * up)

    def draw(self, state, sampling, position):
        ids = self.weights["d2t"] + torch.arange(len(self.weights["d2t"]))
        stream = torch.tensor([noise_stream(sampling.seed, 0)], dtype=torch.uint64).numpy()
        noise = gumbel_noise(noise_keys(stream, torch.tensor([position]).numpy())[0], VOCAB_SIZE)
        return int(ids[(self.linear("lm_head", self.norm("norm", state)) / sampling.temperature + noise[ids]).argmax()])

    @torch.no_grad()
    def assert_proposed(self, sequence, reply):
        text = [*sequence.tokens, *reply.tokens]
        inputs = self.target(torch.tensor([text]), output_hidden_states=True, use_cache=False).hidden_states
        fused = self.linear("fc", torch.cat([inputs[layer][0] for layer in self.layers], dim=1))
        assert len(reply.proposals) >= sequence.max_new_tokens / 4
        for known, chain in reply.proposals.items():
            tokens, hidden = text[:known], fused[: known - 1]
            for _ in chain:
                state = self.layer(tokens[1:], hidden)[-1:]
                tokens, hidden = (
                    [*tokens, self.draw(state[0], sequence.sampling, len(tokens))],
                    torch.cat([hidden, state]),
                )
            assert chain == tokens[known:], known
