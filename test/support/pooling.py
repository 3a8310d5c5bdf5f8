"""Tiny encoders, the files of sentence-transformers, and a real scheduler and worker to run them in this process."""

import json
import time
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from support.workers import Inbox, make_worker

from ledgerserve.architectures.reader import read_model_spec
from ledgerserve.config.settings import Config
from ledgerserve.protocol.messages import Finished, Pooled, SequenceRequest, Submit
from ledgerserve.protocol.sampling import Pool
from ledgerserve.scheduler.loop import StepLoop
from ledgerserve.scheduler.scheduler import Scheduler

_SIZES = {
    "vocab_size": 300,
    "hidden_size": 48,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "max_position_embeddings": 200,
}


def tiny_encoder(folder, architecture="BertModel", **overrides):
    """Gives the transformers model that it has saved."""
    import transformers

    kind = getattr(transformers, architecture)
    model, generator = kind(kind.config_class(**_SIZES | overrides)).eval(), torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        weight.data = noise / weight.shape[1] ** 0.5 if weight.dim() == 2 else 0.3 * noise + ("Norm.weight" in name)
    model.save_pretrained(folder)
    return model


def as_base_model(folder, architecture, **tensors):
    """Takes a `tiny_checkpoint`'s head away, and saves the rest as transformers saves a base model or a classifier."""
    weights = load_file(folder / "model.safetensors")
    del weights["lm_head.weight"]
    named = weights | tensors if tensors else {name.removeprefix("model."): one for name, one in weights.items()}
    save_file(named, folder / "model.safetensors")
    edit_json(folder / "config.json", architectures=[architecture])
    return folder


def edit_json(path, **keys):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | keys))


def add_modules(folder, *stages):
    """Each stage is its kind and its config. Gives the weights of the dense ones."""
    modules, weights = [{"path": "", "type": "sentence_transformers.models.Transformer"}], []
    for number, (kind, config) in enumerate(stages, 1):
        modules.append({"path": (path := f"{number}_{kind}"), "type": f"sentence_transformers.models.{kind}"})
        if config:
            edit_json(folder / path / "config.json", **config)
        if kind == "Dense":
            generator = torch.Generator().manual_seed(number)
            own, other = torch.randn(2, config["out_features"], config["in_features"], generator=generator) / 8
            weights.append({"linear.weight": own, "linear.bias": own[:, 0].clone()})
            weights[-1] |= {"residual.weight": other} if config.get("use_residual") else {}
            save_file({name: one.clone() for name, one in weights[-1].items()}, folder / path / "model.safetensors")
    (folder / "modules.json").write_text(json.dumps(modules))
    return weights


class Pooling:
    def __init__(self, folder, backend="cpu", **settings):
        config = Config(**{"kernel_backend": backend, "cpu_threads": 1, "max_running_requests": 8} | settings)
        self.spec, self.worker = read_model_spec(Path(folder), config), make_worker(folder, config)
        self.scheduler = Scheduler(config, self.worker.info.pools, self.spec.context_length)
        self.inbox = Inbox([])
        self.loop = StepLoop(self.scheduler, self.worker, self.inbox, time.monotonic, depth=2)

    def submit(self, prompts, first=0, types=None, dimensions=None):
        self.inbox.events, whole = [], self.spec.is_bidirectional
        for id, tokens in enumerate(prompts):
            start = len(tokens) - 1 if self.spec.pooling.modes == ("lasttoken",) else first
            pool = Pool(start, whole, bytes(types[id]) if types else b"", dimensions)
            self.inbox.commands.append(Submit(id, SequenceRequest(tokens=tokens, max_new_tokens=0, pool=pool)))

    def finish(self):
        """Gives the vectors in the order of the prompts."""
        while self.inbox.commands or self.scheduler.requests or not self.loop.idle:
            self.loop.turn()
        assert all(event.reason == "length" for event in self.events(Finished)), self.events(Finished)
        return torch.stack(
            [torch.frombuffer(bytearray(one.values), dtype=torch.float32) for one in self.events(Pooled)]
        )

    def run(self, prompts, **options):
        self.submit(prompts, **options)
        return self.finish()

    def events(self, kind):
        return sorted((event for event in self.inbox.events if isinstance(event, kind)), key=lambda event: event.id)
