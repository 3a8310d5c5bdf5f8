"""Checkpoints that are broken, unusual or not there at all, and the choice of back end."""

import json
import math
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.checkpoints import TINY, tiny_checkpoint
from support.workers import Job, load_worker, random_tokens, run_job

import ledgerserve
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.protocol.sampling import Sampling

JOB = Job(random_tokens(20), 8, Sampling(logprobs=True))
UP = "model.layers.1.mlp.up_proj.weight"


def rewrite(path, changes):
    weights = load_file(path, backend="pread") | changes
    save_file({name: tensor for name, tensor in weights.items() if tensor is not None}, path)


def replace_with(make):
    return lambda path: (path.unlink(), make(path))


DAMAGE = {
    "no file": (lambda path: path.rename(path.with_name("pytorch_model.bin")), "no .safetensors.*--load-format dummy"),
    "empty": (lambda path: path.write_bytes(b""), "model.safetensors is cut short"),
    "cut short": (lambda path: path.write_bytes(path.read_bytes()[:-1]), "model.safetensors is cut short.*again"),
    "a web page": (lambda path: path.write_text("<html>Not found</html>"), "model.safetensors is cut short or damaged"),
    "lfs pointer": (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
    "broken link": (replace_with(lambda path: path.symlink_to("gone")), "model.safetensors is missing"),
    "a folder": (replace_with(Path.mkdir), "Cannot read.*Is a directory"),
    "tensor missing": (lambda path: rewrite(path, {UP: None}), f"lacks 1 of the 21 tensors.*{UP}"),
    "head missing": (lambda path: rewrite(path, {"lm_head.weight": None}), "lacks 1 of.*lm_head"),
    "wrong shape": (lambda path: rewrite(path, {UP: torch.zeros(64, 160)}), r"\[64, 160\].*calls for \[160, 64\]"),
    "integers": (lambda path: rewrite(path, {UP: torch.zeros(160, 64, dtype=torch.int8)}), "stored as I8"),
    "stray bias": (lambda path: rewrite(path, {UP.replace("weight", "bias"): torch.ones(160)}), "no place for.*bias"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_weights_are_refused_before_any_are_loaded(tmp_path, damage):
    harm, message = DAMAGE[damage]
    harm(tiny_checkpoint(tmp_path) / "model.safetensors")
    with pytest.raises(ConfigError, match=message):
        load_worker(tmp_path, progress=lambda done, total: pytest.fail("loading began"))


def test_a_missing_shard_is_named(tmp_path):
    (tiny_checkpoint(tmp_path, shards=3) / "model-00002-of-00003.safetensors").unlink()
    with pytest.raises(ConfigError, match=r"model-00002-of-00003\.safetensors is missing"):
        load_worker(tmp_path)


@pytest.mark.parametrize(
    ("index", "message"), [("{", "not valid JSON"), ("[]", "JSON object"), ("{}", "no weight_map")]
)
def test_a_damaged_index_is_named(tmp_path, index, message):
    (tiny_checkpoint(tmp_path, shards=2) / "model.safetensors.index.json").write_text(index)
    with pytest.raises(ConfigError, match=f"index.json.*{message}"):
        load_worker(tmp_path)


def test_shards_load_beside_other_files_and_without_their_index(tmp_path, tiny_model):
    expected = run_job(load_worker(tiny_model), JOB)
    folder = tiny_checkpoint(tmp_path / "my model é", shards=3)
    (folder / "._model-00001-of-00003.safetensors").write_text("Left by a Mac.")
    (folder / "consolidated.safetensors").write_text("A second copy in another layout.")
    assert run_job(load_worker(folder), JOB) == expected
    (folder / "consolidated.safetensors").unlink()
    (folder / "model.safetensors.index.json").unlink()
    assert run_job(load_worker(folder), JOB) == expected


def test_unused_tensors_give_a_warning_unless_they_are_rotary_tables(tmp_path):
    path = tiny_checkpoint(tmp_path) / "model.safetensors"
    rewrite(path, {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)})
    assert load_worker(tmp_path, "reference").info.warnings == []
    rewrite(path, {"value_head.weight": torch.ones(8)})
    assert "value_head.weight" in load_worker(tmp_path, "reference").info.warnings[0]


def test_progress_rises_to_its_total(tiny_model):
    seen = []
    load_worker(tiny_model, progress=lambda *both: seen.append(both))
    total = sum(tensor.nbytes for tensor in load_file(tiny_model / "model.safetensors").values())
    assert seen == sorted(set(seen)) and seen[-1] == (total, total)


@pytest.mark.parametrize("dtype", ["bfloat16", "half"])
def test_dtype_narrows_a_float32_checkpoint_but_for_its_norms(tmp_path, tiny_model, dtype):
    narrow, wide = load_worker(tiny_model, dtype=dtype), load_worker(tiny_model)
    norms = {name: one for name, one in load_file(tiny_model / "model.safetensors").items() if "norm" in name}
    rewrite(tiny_checkpoint(tmp_path, torch_dtype=narrow.info.dtype) / "model.safetensors", norms)
    saved_narrow = load_worker(tmp_path)
    assert run_job(narrow, JOB) == run_job(saved_narrow, JOB) != run_job(wide, JOB)
    assert narrow.info.weight_bytes < 0.55 * wide.info.weight_bytes


@pytest.mark.parametrize("architecture", TINY)
def test_dummy_weights_need_no_file_and_follow_the_seed(tmp_path, architecture):
    (tiny_checkpoint(tmp_path, architecture) / "model.safetensors").unlink()
    layers = {"num_hidden_layers": 24, "layer_types": None, "hybrid_override_pattern": "ME*-" * 6}
    pools = {"max_total_tokens": None, "memory_budget": 2**26}  # Not every family has KV.
    deep = pools | {"load_format": "dummy", "dtype": "float16", "json_model_override_args": layers}
    first, again, other = (run_job(load_worker(tmp_path, random_seed=seed, **deep), JOB) for seed in (1, 1, 2))
    assert first == again != other
    assert len(first.logprobs) == 8 and all(math.isfinite(one.logprob) for one in first.logprobs)


@pytest.mark.parametrize(
    "setting", [{"quantization": "int8"}, {"cpu_isa": "portable"}, {"enable_deterministic_inference": True}], ids=str
)
def test_reference_refuses_what_it_would_ignore(tiny_model, setting):
    with pytest.raises(ConfigError, match=f"--{next(iter(setting)).replace('_', '-')}.*needs the cpu back end"):
        load_worker(tiny_model, "reference", **setting)


def test_reference_stores_kv_as_asked_or_refuses(tiny_model):
    wide, narrow = load_worker(tiny_model, "reference"), load_worker(tiny_model, "reference", kv_cache_dtype="bf16")
    assert (narrow.info.kv_cache_dtype, 2 * narrow.info.kv_bytes_per_token) == (
        "bfloat16",
        wide.info.kv_bytes_per_token,
    )
    exact, rounded = (run_job(worker, JOB).logprobs[0].logprob for worker in (wide, narrow))
    assert 0 < abs(exact - rounded) < 0.1
    with pytest.raises(ConfigError, match="--kv-cache-dtype fp8_e4m3 cannot go with --kernel-backend reference"):
        load_worker(tiny_model, "reference", kv_cache_dtype="fp8_e4m3")


def test_the_default_is_the_cpu_back_end(tiny_model):
    info = load_worker(tiny_model).info
    assert (info.kernel_backend, info.deterministic, info.warnings) == ("cpu", True, [])


WITHOUT_KERNELS = """
import json, pathlib, sys
from support.workers import Job, load_worker, run_job
from ledgerserve.protocol.errors import ConfigError

folder, refusals = pathlib.Path(sys.argv[1]), []
for settings in ({"backend": "cpu"}, {"quantization": "int8"}):
    try:
        load_worker(folder, **settings)
    except ConfigError as error:
        refusals.append(str(error))
worker = load_worker(folder)
tokens = run_job(worker, Job([5, 6], 4)).tokens
print(json.dumps([worker.info.kernel_backend, worker.info.warnings, refusals, tokens, "transformers" in sys.modules]))
"""


def test_an_install_without_the_kernels_runs_on_reference_and_says_so(tmp_path, tiny_model):
    shutil.copytree(Path(ledgerserve.__file__).parent, tmp_path / "ledgerserve", ignore=shutil.ignore_patterns("*.so"))
    shutil.copytree(Path(__file__).parents[1] / "support", tmp_path / "support")
    output = subprocess.check_output([sys.executable, "-c", WITHOUT_KERNELS, tiny_model], cwd=tmp_path)
    backend, warnings, refusals, tokens, imported_transformers = json.loads(output)
    assert backend == "reference" and "Running on the reference back end" in warnings[0]
    assert len(refusals) == 2 and "--quantization int8" in refusals[1]
    assert tokens == run_job(load_worker(tiny_model), Job([5, 6], 4)).tokens
    assert not imported_transformers
