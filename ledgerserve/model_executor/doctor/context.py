"""What checks share: the back ends that this machine can run, and small models with random weights."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, Self

from ledgerserve.architectures.reader import read_model_spec
from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.config.settings import Config
from ledgerserve.model_executor.backends.base import Backend, BackendUnavailableError
from ledgerserve.model_executor.backends.choice import choose_backend
from ledgerserve.model_executor.backends.cpu.native import library
from ledgerserve.model_executor.backends.cuda.opening import check_base_gpu, cuda_obstacle
from ledgerserve.model_executor.backends.trials.trial import Operation, Trial, worst_row
from ledgerserve.model_executor.worker import Worker

VOCAB_SIZE = 500
# Heads are as wide as the 8B model's, so that FlashInfer builds its kernels once for both.
_SMALL = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 1024,
}
# As config.json would describe them.
DENSE = _SMALL | {"architectures": ["LlamaForCausalLM"]}
HYBRID = _SMALL | {
    "architectures": ["Qwen3NextForCausalLM"],
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 48,
    "linear_conv_kernel_dim": 4,
    "mlp_only_layers": [0, 1],
}
_LIMITS, _FP8_LIMIT = {"float32": 1e-4, "float16": 5e-3, "bfloat16": 3e-2}, 0.15
_SETTINGS = Config(load_format="dummy", max_running_requests=4, max_total_tokens=2048, cpu_threads=1)


class Finding(NamedTuple):
    subject: str
    text: str
    passed: bool | None = None  # None for a fact that is neither good nor bad.


def same_bits(subject: str, same: bool) -> Finding:
    return Finding(subject, "the same bits" if same else "tokens or logprobs differ", same)


def given_up(subject: str, failed: Mapping[Any, str]) -> Finding | None:
    text = "; ".join(f"{path} failed its trial: {reason}" for path, reason in failed.items())
    return Finding(subject, text, passed=False) if failed else None


@dataclass(frozen=True)
class Setup:
    """One way to run models here."""

    name: str
    config: Config

    def but(self, **settings: Any) -> "Setup":
        return Setup(self.name, replace(self.config, **settings))

    @property
    def reference(self) -> "Setup":
        """The same weights on the reference back end."""
        return Setup("reference", replace(_SETTINGS, kernel_backend="reference", dtype=self.config.dtype))


def find_setups(gpu: int) -> tuple[list[Setup], list[Finding]]:
    """Also says why the others are missing."""
    setups, missing = [], []
    try:
        library()
        setups.append(Setup("cpu", replace(_SETTINGS, kernel_backend="cpu", dtype="bfloat16")))
    except BackendUnavailableError as error:
        missing.append(Finding("no cpu back end", str(error)))
    cuda = replace(_SETTINGS, kernel_backend="cuda", dtype="bfloat16", base_gpu_id=gpu, attention_backend="triton")
    check_base_gpu(cuda)
    if obstacle := cuda_obstacle(cuda):
        missing.append(Finding("no GPU back end", obstacle))
    else:
        setups.append(Setup("cuda, triton", cuda))
        if find_spec("flashinfer"):
            setups.append(Setup("cuda, flashinfer", replace(cuda, attention_backend="flashinfer")))
        else:
            missing.append(Finding("no FlashInfer", "Run `pip install '.[cuda]'` in a clone."))
    if not cuda_obstacle(interpreted := replace(cuda, device="cpu", dtype="float32")):
        setups.append(Setup("cuda, interpreted", interpreted))
    return setups or [Setup("", _SETTINGS).reference], missing


class DoctorContext:
    def __init__(self, folder: Path, setups: list[Setup]) -> None:
        self._folder, self.setups = folder, setups
        self._models: list[dict[str, Any]] = []

    @property
    def cuda_setups(self) -> list[Setup]:
        return [setup for setup in self.setups if setup.config.kernel_backend == "cuda"]

    def folder(self, model: dict[str, Any]) -> Path:
        """Holds the model's config.json, and no weights."""
        if model not in self._models:
            self._models.append(model)
        folder = self._folder / str(self._models.index(model))
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(model))
        return folder

    def spec(self, setup: Setup, model: dict[str, Any]) -> ModelSpec:
        return read_model_spec(self.folder(model), setup.config)

    def backend(self, setup: Setup, model: dict[str, Any]) -> Backend[Any, Any]:
        return choose_backend(setup.config, self.spec(setup, model))[0]

    def worker(self, setup: Setup, model: dict[str, Any]) -> Worker:
        folder, draft = self.folder(model), setup.config.speculative_draft_model_path
        spec, draft_folder = self.spec(setup, model), Path(draft) if draft else None
        return Worker(setup.config, spec, folder, folder, lambda done, total: None, draft_folder=draft_folder)

    def compare(self, setup: Setup, operation: Operation, model: dict[str, Any] = HYBRID) -> Finding:
        """Against `reference`. A fast path that was given up at start does not pass for the plain one."""
        backend, spec = self.backend(setup, model), self.spec(setup, model)
        ours = operation(Trial(backend, spec, setup.config.page_size))
        error = worst_row(ours, operation(Trial(self.backend(setup.reference, model), spec)))
        limit = _FP8_LIMIT if backend.kv_dtype == "fp8_e4m3" else _LIMITS[spec.dtype]
        text = f"the worst row is off by {error:.1e} of its size; {limit:g} is allowed"
        return given_up(setup.name, backend.fast_paths()[1]) or Finding(setup.name, text, error < limit)

    def each_model(self, check: Callable[[Self, Setup, dict[str, Any]], Iterator[Finding]]) -> Iterator[Finding]:
        for setup in self.setups:
            for name, model in (("dense", DENSE), ("hybrid", HYBRID)):
                for finding in check(self, setup, model):
                    yield finding._replace(subject=f"{setup.name}: {name}, {finding.subject}")
