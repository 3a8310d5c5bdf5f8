"""The cuda back end where tests can reach it: on a GPU if there is one, and else under Triton's interpreter."""

import zlib
from contextlib import contextmanager
from functools import partial
from unittest import mock

import torch
from support.encodings import ENCODINGS, random_quantized

from ledgerserve.config.settings import Config
from ledgerserve.model_executor import loading
from ledgerserve.model_executor.doctor.context import Setup
from ledgerserve.model_executor.drafters import chain
from ledgerserve.model_executor.weights.checkpoint import RandomWeights

HAS_GPU = torch.cuda.is_available()
# The interpreter's time goes by the number of programs, and wide heads make many.
NARROW = {"head_dim": 16}
CUDA = Setup(
    "cuda",
    Config(
        device="cuda" if HAS_GPU else "cpu",
        attention_backend="triton",
        kernel_backend="cuda",
        dtype="float32",
        load_format="dummy",
        max_running_requests=4,
        max_total_tokens=2048,
        cpu_threads=1,
    ),
)


class RandomQuantizedWeights(RandomWeights):
    """Mixes encodings, as a GGUF file does."""

    def has(self, name):
        return ".experts." in name

    def encoding(self, name):
        chosen = {"embed_tokens": "iq4_xs", "lm_head": "fp8 by row", "v_proj": "q6_k", "_proj.": "q4_k"}
        return next((ENCODINGS[one] for part, one in chosen.items() if part in name), None)

    def read(self, name, shape, *, lazily):
        if encoding := self.encoding(name):
            return random_quantized(encoding, *shape, zlib.crc32(name.encode()))
        return super().read(name, shape, lazily=lazily)


def backend_on(device, config, spec):
    """On a device that the flags do not offer, or with settings that they refuse for it. Also gives its warnings."""
    from ledgerserve.model_executor.backends.cuda.proving import proved_backend

    return proved_backend(config, spec, device)


@contextmanager
def running_on(device):
    """Workers that are made meanwhile get such back ends, for their drafts too."""
    choose = partial(backend_on, device)
    with mock.patch.object(loading, "choose_backend", choose), mock.patch.object(chain, "choose_backend", choose):
        yield


def worker_on(device, doctor, setup, model):
    with running_on(device):
        return doctor.worker(setup, model)


def assert_passed(findings):
    findings = list(findings)
    assert findings and all(finding.passed for finding in findings), findings
