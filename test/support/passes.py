"""Runs a model's forward pass, or a shard's, on a back end with no worker around it."""

import numpy as np
from msgspec.structs import replace

from ledgerserve.architectures.parts import Shard
from ledgerserve.architectures.reader import read_model_spec
from ledgerserve.config.settings import Config
from ledgerserve.model_executor.backends.choice import choose_backend
from ledgerserve.model_executor.backends.ops import Batch
from ledgerserve.model_executor.model_source import open_model

SLOTS, PAGES = 4, 8  # Sequence i has slot i, that many pages of its own and, unless told otherwise, state i.
WHOLE = Shard()


class Pass:
    def __init__(self, folder, backend, shard=WHOLE, collectives=None, hooks=None, **settings):
        config = Config(kernel_backend=backend, cpu_threads=1, **settings)
        self.spec = replace(read_model_spec(folder, config), shard=shard)
        self.backend, _ = choose_backend(config, self.spec)
        self.source = open_model(config, self.spec, folder)
        read = []
        self.model = self.source.load(self.backend, lambda done, total: read.append(done), collectives, hooks)
        self.bytes_read = read[-1]
        self.backend.allocate_kv(SLOTS * PAGES)
        if self.spec.state:
            self.backend.allocate_states(SLOTS)
        self._run = self.model.compile()

    def __call__(self, rows, start=0, *, states=None, fed=None):
        """Each row of tokens goes on from `start`. Gives logprobs for every token, or what the next stage is fed."""
        slots, counts = np.arange(len(rows), dtype=np.int32), np.array(list(map(len, rows)), np.int32)
        tokens = np.array([token for row in rows for token in row], np.int32)
        table = np.arange(SLOTS * PAGES, dtype=np.int32).reshape(1, SLOTS, PAGES)
        batch = Batch(tokens, slots, np.full_like(slots, start), counts, np.arange(len(tokens), dtype=np.int32), table)
        if self.spec.state:
            batch = batch._replace(states=slots if states is None else np.array(states, np.int32), kept=counts)
        hidden = self._run(batch._replace(fed=fed))
        if self.model.head is None or not rows:
            return hidden.clone()
        return self.backend.logits(hidden, self.model.head).log_softmax(1)
