"""`ledgerserve doctor`, and the errors of asking for a GPU that is not there."""

import gc
import os
import re
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from support.cuda import CUDA, HAS_GPU
from support.workers import load_worker

from ledgerserve.commands import main as commands
from ledgerserve.config.settings import Config
from ledgerserve.model_executor.backends.cpu import CpuBackend
from ledgerserve.model_executor.backends.cuda import opening
from ledgerserve.model_executor.backends.cuda.opening import check_base_gpu
from ledgerserve.model_executor.distributed.start import start_rank
from ledgerserve.model_executor.doctor import driver
from ledgerserve.model_executor.doctor.checks import speed
from ledgerserve.model_executor.doctor.context import DENSE
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.runtime import supervisor

no_gpu = pytest.mark.skipif(HAS_GPU, reason="there is a GPU")


@pytest.fixture
def run_doctor(monkeypatch, capsys):
    """Without the interpreter, which is slow, and whose checks the cuda back end's tests make."""
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    return lambda *checks: (commands.dispatch(["doctor", *checks], "ledgerserve"), capsys.readouterr().out)


@no_gpu
def test_the_doctor_says_what_it_found_and_checks_the_cpu(run_doctor):
    status, report = run_doctor()
    assert status == 0 and "FAILED" not in report, report
    for line in (
        r"packages: .*torch \d",
        "no GPU back end: ",
        "ok +cpu: attention:",
        "ok +cpu: hybrid, against reference",
    ):
        assert re.search(line, report), report


@no_gpu
def test_the_doctor_finds_a_wrong_kernel(run_doctor, monkeypatch):
    norm = CpuBackend.rms_norm
    monkeypatch.setattr(CpuBackend, "rms_norm", lambda self, x, weight, eps: norm(self, x, weight * 1.1, eps))
    status, report = run_doctor("operations", "generation")
    assert status == 1 and re.search("FAILED +cpu: embedding, norm", report) and re.search("FAILED +cpu: dense", report)
    with pytest.raises(ConfigError, match=r"no check sped\. Choose from .*speed"):
        run_doctor("sped")


@no_gpu
def test_the_doctor_reports_a_compilers_error_and_goes_on(run_doctor, monkeypatch):
    def too_large(*_):
        raise pytest.importorskip("triton.runtime.errors").OutOfResources(2**20, 2**17, "shared memory")

    monkeypatch.setattr(CpuBackend, "adapted", too_large)
    status, report = run_doctor("adapters", "copies")
    assert status == 1 and "FAILED could not finish: OutOfResources" in report and re.search("ok +cpu: copies", report)


@no_gpu
def test_a_check_that_kills_its_process_spoils_no_other(run_doctor, monkeypatch):
    monkeypatch.setattr(CpuBackend, "adapted", lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    status, report = run_doctor("adapters", "copies")
    assert status == 1 and "its process was ended by SIGKILL" in report and re.search("ok +cpu: copies", report)


@pytest.mark.parametrize(
    ("gib", "settings", "tokens"),
    [
        (80, {}, 8192),
        (24, {}, 2048),
        (80, {"device": "cpu"}, 512),
        (80, {"chunked_prefill_size": 512}, 512),
        (80, {"tp_size": 4, "dp_size": 4, "enable_dp_attention": True}, 2048),
    ],
)
def test_the_chunk_follows_the_card(monkeypatch, gib, settings, tokens):
    monkeypatch.setattr(opening, "cuda_obstacle", lambda config: None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(total_memory=gib << 30))
    assert opening.chunk_size(Config(**settings)) == tokens


def test_the_speed_check_runs_at_a_small_size(doctor):
    findings = speed.measure(doctor, CUDA.reference, DENSE, speed.Sizes(32, 4, 2**16, 32), torch.device("cpu"))
    report = "\n".join(f"{finding.subject}: {finding.text}" for finding in findings)
    assert re.search(r"decode at batch 1: [\d,.]+ tokens/s, .* times transformers' .*% of the bandwidth limit", report)
    assert re.search(r"prefill of 32 tokens: [\d,]+ tokens/s, .*% of the FLOP/s limit", report)


@pytest.mark.gpu
@pytest.mark.timeout(900)
def test_the_doctor_passes_on_a_gpu():
    command = [sys.executable, "-m", "ledgerserve", "doctor"]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"HF_HUB_OFFLINE": "1"}, check=False
    )
    assert done.returncode == 0 and "cuda, flashinfer: dense, graphs against eager" in done.stdout, done


@pytest.mark.gpu
def test_a_gpu_is_chosen_by_itself_and_its_pool_stays_within_the_share(tiny_model):
    free = torch.cuda.mem_get_info()[0]
    info = load_worker(tiny_model, mem_fraction_static=0.5, max_total_tokens=None).info
    assert (info.device, info.kernel_backend, info.steps_in_flight) == ("cuda", "cuda", 2)
    assert 0.4 * free < info.weight_bytes + 16 * info.kv_pages * info.kv_bytes_per_token <= 0.5 * free


@pytest.mark.skipif(sys.platform != "linux", reason="Triton exists only for Linux")
@no_gpu
@pytest.mark.parametrize(
    ("settings", "interpret", "message"),
    [
        ({"device": "cuda"}, "0", "NVIDIA GPU.*--device cpu"),
        ({"kernel_backend": "cuda"}, "0", "NVIDIA GPU.*--device cpu"),
        ({"device": "cuda", "kernel_backend": "cpu"}, "0", "--device cuda cannot go with --kernel-backend cpu"),
        ({"device": "cpu", "kernel_backend": "cuda"}, "0", "TRITON_INTERPRET=1"),
        ({"device": "cpu", "attention_backend": "flashinfer"}, "1", "flashinfer needs a GPU"),
        ({"device": "cpu", "kernel_backend": "cuda", "dtype": "bfloat16"}, "1", "--dtype float32"),
        ({"device": "cpu", "kernel_backend": "cuda", "quantization": "int8"}, "1", "int8 needs the cpu back end"),
        ({"device": "cpu", "kernel_backend": "cuda", "kv_cache_dtype": "int16"}, "1", "int16 cannot go with --dtype"),
    ],
    ids=str,
)
def test_what_cannot_run_is_refused(tiny_model, monkeypatch, settings, interpret, message):
    monkeypatch.setenv("TRITON_INTERPRET", interpret)
    with pytest.raises(ConfigError, match=message):
        load_worker(tiny_model, **settings)


@no_gpu
@pytest.mark.parametrize("device", ["auto", "cpu"])
def test_a_gpus_attention_changes_nothing_on_a_cpu(tiny_model, monkeypatch, device):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    info = load_worker(tiny_model, device=device, attention_backend="triton").info
    assert (info.kernel_backend, info.warnings) == ("cpu", ["--attention-backend triton changes nothing on a CPU."])


@no_gpu
def test_a_missing_extra_is_named(tiny_model, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(ConfigError, match=r"pip install '\.\[cuda\]'"):
        load_worker(tiny_model, "cuda", device="cpu")


@no_gpu
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "none can be used"),
        ({"tp_size": 2}, "none can be used"),
        ({"device": "cpu"}, "cannot go with --device cpu"),
        ({"kernel_backend": "reference"}, "cannot go with --kernel-backend reference"),
    ],
    ids=str,
)
def test_a_gpu_number_is_refused_on_a_cpu(settings, message):
    check_base_gpu(Config(**settings))
    with pytest.raises(ConfigError, match=f"--base-gpu-id 1 picks a GPU, and {message}"):
        start_rank(Config(base_gpu_id=1, **settings), None, None, None, 0, "", None, None)


@no_gpu
def test_the_doctor_refuses_a_gpu_number_too(run_doctor):
    with pytest.raises(ConfigError, match="--base-gpu-id 1 picks a GPU"):
        run_doctor("--base-gpu-id", "1")


def test_a_cpu_says_which_flags_change_nothing(tiny_model):
    info = load_worker(tiny_model, "reference", disable_cuda_graph=True, disable_overlap_schedule=True).info
    for flag in ("--disable-cuda-graph", "--disable-overlap-schedule"):
        assert f"{flag} changes nothing on a CPU." in info.warnings


def test_a_start_on_a_gpu_is_given_time_to_build(tmp_path, monkeypatch):
    monkeypatch.setattr(supervisor, "GPU_DRIVERS", [tmp_path / "driver"])
    assert supervisor.start_patience(Config()) == (300, "the disk")
    (tmp_path / "driver").touch()
    seconds, cause = supervisor.start_patience(Config())
    assert seconds == 1800 and "kernels" in cause
    assert supervisor.start_patience(Config(watchdog_timeout=4000))[0] == 4000
    assert supervisor.start_patience(Config(device="cpu")) == (300, "the disk")


@pytest.fixture
def claimed_gpu(monkeypatch):
    """Torch says that there is a card, but there is no driver."""
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    for name, answer in {"is_available": True, "device_count": 1, "get_device_capability": (9, 0)}.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)


@pytest.mark.skipif(sys.platform != "linux", reason="Triton exists only for Linux")
@no_gpu
def test_a_triton_that_cannot_launch_is_a_clear_error(tiny_model, claimed_gpu):
    with pytest.raises(ConfigError, match=r"(?s)Triton cannot build its launcher.*install gcc"):
        load_worker(tiny_model, device="cuda")


@pytest.mark.gpu
def test_graphs_outlive_those_of_an_older_worker(doctor):
    setup, model = CUDA.but(dtype="bfloat16"), DENSE | {"hidden_size": 4096, "intermediate_size": 14336}
    older, newer = doctor.worker(setup, model), doctor.worker(setup, model)
    expected = driver.generate(older, driver.mixed_jobs())
    del older
    gc.collect()
    torch.cuda.empty_cache()
    assert driver.generate(newer, driver.mixed_jobs()) == expected


@pytest.mark.gpu
def test_the_memory_of_steps_is_never_offered_to_the_pools(doctor):
    backend = doctor.worker(CUDA, DENSE | {"vocab_size": 128256}).backend
    before, free = backend.available_bytes(), torch.cuda.mem_get_info()[0]
    torch.cuda.empty_cache()
    assert torch.cuda.mem_get_info()[0] > free + 2**27 and backend.available_bytes() < before + 2**25
