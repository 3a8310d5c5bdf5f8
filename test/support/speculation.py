"""The real scheduler, loop and worker in one process, and drafts for tiny checkpoints."""

import itertools
import json
import shutil
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

import torch
from safetensors.torch import load_file, save_file
from support.checkpoints import VOCAB_SIZE
from support.threads import group_of_threads
from support.workers import make_worker

from ledgerserve.config.settings import Config
from ledgerserve.model_executor.drafters.base import known_tokens
from ledgerserve.protocol.messages import Finished, PromptScores, Started, Submit, Token
from ledgerserve.scheduler.adder import promise_prompt
from ledgerserve.scheduler.loop import StepLoop
from ledgerserve.scheduler.scheduler import Scheduler
from ledgerserve.simulator.executor import Clock
from ledgerserve.simulator.world import ScriptedMailbox, turns


@dataclass
class Reply:
    """Equal if a client could not tell them apart."""

    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    ending: tuple = ()
    finished: Finished = field(default=None, compare=False)
    cached: int = field(default=0, compare=False)
    # Each verified row's proposals, by how many tokens were known.
    proposals: dict = field(default_factory=dict, compare=False)


class Engine(ExitStack):
    """`in_flight` is the loop's depth. Each `serve` finds the cache that the last one left.

    With several ranks, it must be used in a `with` statement, which ends them.
    """

    def __init__(self, folder, algorithm=None, draft=None, *, steps=None, in_flight=1, **settings):
        settings = {"cpu_threads": 1, "max_running_requests": 16, "max_total_tokens": 4096} | settings
        self.config = Config(
            speculative_algorithm=algorithm,
            speculative_draft_model_path=draft and str(draft),
            speculative_num_steps=steps,
            **settings,
        )
        super().__init__()
        stages = self.config.topology.stages
        if self.config.topology.ranks == 1:
            self.worker = self._executor = make_worker(folder, self.config)
            info = self.worker.info
        else:
            self.ranks, self._executor = self.enter_context(group_of_threads(self.config, folder))
            self.worker, _, info, _ = self.ranks[0]
        self._in_flight = max(in_flight, stages)
        self.scheduler = Scheduler(self.config, info.pools, 4096, window=info.window, tower=info.tower, stages=stages)
        self.scheduler.promise = partial(promise_prompt, headroom_tokens=1)  # So short answers get retracted too.
        self._ids, self._replies, self.most_drafting_steps = itertools.count(), {}, 0
        if algorithm:
            self._propose, self.worker.drafter.propose = self.worker.drafter.propose, self._listen_in

    def serve(self, *sequences):
        submits = [Submit(next(self._ids), sequence) for sequence in sequences]
        self._replies = {submit.id: Reply() for submit in submits}
        mailbox = ScriptedMailbox([(0.0, submit) for submit in submits], Clock(), self._hear)
        loop = StepLoop(self.scheduler, self._executor, mailbox, lambda: 0.0, self._in_flight, **self._loop_parts())
        for turn in turns(loop, self.scheduler, mailbox):
            assert turn < 20_000
            mailbox.injected += self._commands()
        assert all(pool.held == pool.committed == 0 for pool in self.scheduler.stats().pools.values())
        return list(self._replies.values())

    def _loop_parts(self):
        return {}

    def _commands(self):
        """For the next turn."""
        return []

    def _listen_in(self, plan):
        proposals, drafting = self._propose(plan), sum(bool(step.plan.drafts) for step in self.scheduler.in_flight)
        self.most_drafting_steps = max(self.most_drafting_steps, drafting)
        for row, tokens in proposals.items():
            request = self.scheduler.in_flight[-1].runs[row].request
            self._replies[request.id].proposals[known_tokens(plan, row)] = tokens
        return proposals

    def _hear(self, report):
        for event in report.events:
            reply = self._replies[event.id]
            match event:
                case Started():
                    reply.cached = event.cached_tokens
                case PromptScores():
                    reply.prompt_logprobs += event.logprobs
                case Token():
                    reply.tokens.append(event.token)
                    reply.logprobs.append(event.logprobs)
                case Finished():
                    reply.ending, reply.finished = (event.reason, event.message), event


def totals(replies):
    """Proposed and accepted."""
    counts = [reply.finished.acceptance for reply in replies]
    return sum(count.proposed for count in counts), sum(count.accepted for count in counts)


def blurred_copy(source, folder, *, vocab_size=VOCAB_SIZE, **config_changes):
    """A draft that agrees with `source` about half of the time."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    generator, weights = torch.Generator().manual_seed(1), load_file(source / "model.safetensors")
    weights = {name: w + 0.1 * w.std() * torch.randn(w.shape, generator=generator) for name, w in weights.items()}
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        weights[name] = weights[name].repeat(2, 1)[:vocab_size].clone()
    save_file(weights, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": vocab_size} | config_changes))
    return folder


def tiny_head(folder, *, layer_ids=None, hidden=64, own_embedding=False, pickled=False, **config_changes):
    """A random EAGLE3 head for a `tiny_checkpoint`, with the files and names of a published one."""
    folder.mkdir(parents=True, exist_ok=True)
    generator, proposable = torch.Generator().manual_seed(2), 250
    config = {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "vocab_size": VOCAB_SIZE,
        "draft_vocab_size": proposable,
        "hidden_size": hidden,
        "intermediate_size": 96,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 64,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1000.0,
        "torch_dtype": "float16",
    }
    if layer_ids:
        config["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": layer_ids}
    (folder / "config.json").write_text(json.dumps(config | config_changes))
    shapes = {
        "fc": (hidden, 3 * 64),
        "lm_head": (proposable, hidden),
        "midlayer.self_attn.q_proj": (64, 2 * hidden),
        "midlayer.self_attn.k_proj": (32, 2 * hidden),
        "midlayer.self_attn.v_proj": (32, 2 * hidden),
        "midlayer.self_attn.o_proj": (hidden, 64),
        "midlayer.mlp.gate_proj": (96, hidden),
        "midlayer.mlp.up_proj": (96, hidden),
        "midlayer.mlp.down_proj": (hidden, 96),
    } | ({"embed_tokens": (VOCAB_SIZE, hidden)} if own_embedding else {})
    # Attention is made strong, so that a single wrong entry of the draft KV changes proposals.
    gains = {name: 4.0 if "o_proj" in name else 1.5 if "self_attn" in name else 1.0 for name in shapes}
    weights = {
        f"{name}.weight": torch.randn(shape, generator=generator) * gains[name] / shape[1] ** 0.5
        for name, shape in shapes.items()
    }
    for name in ("midlayer.hidden_norm", "midlayer.input_layernorm", "midlayer.post_attention_layernorm", "norm"):
        weights[f"{name}.weight"] = torch.rand(hidden, generator=generator) + 0.5
    ids = torch.randperm(VOCAB_SIZE, generator=generator)[:proposable].sort().values
    weights |= {"d2t": ids - torch.arange(proposable), "t2d": torch.isin(torch.arange(VOCAB_SIZE), ids)}
    if pickled:
        torch.save(weights, folder / "pytorch_model.bin")
    else:
        save_file(weights, folder / "model.safetensors")
    return folder
