"""A folder that transformers loads is served, with the same bits as the plain one. The others are told why not."""

import json
import os
import shutil

import pytest
import tokenizers
import torch
from safetensors.torch import load_file, save_file
from support.checkpoints import tiny_checkpoint
from support.workers import Job, load_worker, random_tokens, run_job
from transformers import AutoModel

from ledgerserve.architectures.reader import read_model_spec
from ledgerserve.config.settings import Config
from ledgerserve.frontend.tokenizer import Tokenizer
from ledgerserve.kv_transfer.storage_key import weights_digest
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.protocol.sampling import Sampling

JOB = Job(random_tokens(20), 4, Sampling(logprobs=True))
SINGLE, INDEX, PICKLE = "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin"


def configure(folder, **keys):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


def take(folder):
    weights = load_file(folder / SINGLE, backend="pread")
    (folder / SINGLE).unlink()
    return weights


def shard(folder, save, pattern, index=None):
    weights = take(folder)
    files = {name: pattern.format(i % 2 + 1) for i, name in enumerate(weights)}
    for file in set(files.values()):
        save({name: weights[name] for name in weights if files[name] == file}, folder / file)
    if index:
        (folder / index).write_text(json.dumps({"metadata": {}, "weight_map": files}))


def stale_index(folder):
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": {"a": "model-00001-of-00009.safetensors"}}))


def resharded(folder):
    shard(folder, save_file, "model-0000{}-of-00002.safetensors")
    (folder / "consolidated.safetensors").write_text("A second copy in another layout.")
    stale_index(folder)


def named_file(folder):
    (folder / SINGLE).rename(folder / "tuned.safetensors")
    (folder / SINGLE).write_text("Other weights.")
    configure(folder, transformers_weights="tuned.safetensors")


def named_index(folder):
    shard(folder, save_file, "tuned-{}.safetensors", "tuned.safetensors.index.json")
    (folder / SINGLE).write_text("Other weights.")
    configure(folder, transformers_weights="tuned.safetensors.index.json")


def pickled(folder, **options):
    torch.save(take(folder), folder / PICKLE, **options)


def rewritten(change):
    return lambda folder: save_file(dict(change(*item) for item in take(folder).items()), folder / SINGLE)


def in_float64(folder):
    rewritten(lambda name, tensor: (name, tensor.double()))(folder)
    configure(folder, torch_dtype="float64")


def stray_norm(folder):
    save_file(take(folder) | {"norm.weight": torch.zeros(64)}, folder / SINGLE)


def leftovers(*names):
    return {f"model.layers.0.self_attn.{name}": torch.ones(1) for name in names}


VARIANTS = {
    "FSDP": lambda folder: configure(folder, architectures=["FSDPLlamaForCausalLM"]),
    "an old spelling": lambda folder: configure(folder, architectures=["LLaMAForCausalLM"]),
    "another family's name": lambda folder: configure(folder, architectures=["Qwen2ForCausalLM"]),
    "a name that is no list": lambda folder: configure(folder, architectures="LlamaForCausalLM"),
    "a type of its own": lambda folder: configure(folder, model_type="novel"),
    "no generation_config": lambda folder: (folder / "generation_config.json").unlink(),
    "a stale index": stale_index,
    "a stale index and new shards": resharded,
    "a stale index and another name": lambda folder: (
        (folder / SINGLE).rename(folder / "w.safetensors"),
        stale_index(folder),
    ),
    "a named file": named_file,
    "a named index": named_index,
    "a named file that is gone": lambda folder: configure(folder, transformers_weights="gone.safetensors"),
    "a pickle": pickled,
    "an old pickle": lambda folder: pickled(folder, _use_new_zipfile_serialization=False),
    "pickled shards": lambda folder: shard(folder, torch.save, "pytorch_model-{}.bin", f"{PICKLE}.index.json"),
    "a pickle and a stale index": lambda folder: (pickled(folder), stale_index(folder)),
    "a pickle and an adapter": lambda folder: (pickled(folder), (folder / "adapter_model.safetensors").touch()),
    "no prefix": rewritten(lambda name, tensor: (name.removeprefix("model."), tensor)),
    "a wrapper's prefix": rewritten(lambda name, tensor: (f"model.{name}", tensor)),
    "a stray tensor with a base model's name": stray_norm,
    "float64": in_float64,
    "double": lambda folder: configure(folder, torch_dtype="double"),
    "what trainers leave in a layer": lambda folder: save_file(
        take(folder) | leftovers("masked_bias", "core_attention._extra_state", "k_scale"), folder / SINGLE
    ),
    "a pickle with more than tensors": lambda folder: torch.save(take(folder) | {"step": 3}, folder / PICKLE),
    "a pickle and an optimizer": lambda folder: (pickled(folder), (folder / "optimizer.safetensors").touch()),
}


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


@pytest.fixture(scope="module")
def expected(tiny_model):
    return run_job(load_worker(tiny_model), JOB)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_gives_the_same_bits(folder, expected, variant):
    VARIANTS[variant](folder)
    assert run_job(load_worker(folder), JOB) == expected


@pytest.mark.parametrize("variant", ["FSDP", "a named file", "a pickle", "no prefix"])
def test_a_variant_also_runs_on_transformers_code(folder, expected, variant):
    VARIANTS[variant](folder)
    assert run_job(load_worker(folder, model_impl="transformers"), JOB).tokens == expected.tokens


@pytest.mark.parametrize("family", ["qwen3", "mamba2"])
def test_a_base_model_with_a_tied_head(tmp_path, family):
    whole = tiny_checkpoint(tmp_path / "whole", family, tie_word_embeddings=True)
    AutoModel.from_pretrained(whole).save_pretrained(base := shutil.copytree(whole, tmp_path / "base"))
    assert "CausalLM" not in (base / "config.json").read_text()
    first, second = (load_worker(one, max_total_tokens=None, memory_budget=2**26) for one in (base, whole))
    assert run_job(first, JOB) == run_job(second, JOB)


def test_the_text_model_of_one_that_sees_images_runs_on_transformers_code(folder, expected):
    text = json.loads((folder / "config.json").read_text()) | {"model_type": "emu3_text_model", "pad_token_id": 0}
    whole = {"architectures": ["Emu3ForConditionalGeneration"], "model_type": "emu3", "text_config": text}
    (folder / "config.json").write_text(json.dumps(whole))  # Its text model is a Llama.
    assert run_job(load_worker(folder), JOB).tokens == expected.tokens


def test_a_tokenizer_without_tokenizer_json(folder):
    expected = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    expected.model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    text = "The ledger counts every page."
    assert Tokenizer(Config(), folder).encode(text, add_special_tokens=False) == expected.encode(text).ids


def test_a_chat_template_that_only_the_processor_has(folder):
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    (folder / "chat_template.json").write_text('{"chat_template": "{{ messages }}"}', encoding="utf-8-sig")
    assert Tokenizer(Config(), folder).chat_template() == "{{ messages }}"


def test_the_type_wins_over_a_name_of_ours(folder):
    configure(folder, model_type="granite", residual_multiplier=0.3)
    assert read_model_spec(folder, Config()).architecture == "GraniteForCausalLM"


def test_code_that_is_not_run_gives_a_warning(folder):
    configure(folder, architectures=["NovelForCausalLM"], auto_map={"AutoModelForCausalLM": "novel.NovelForCausalLM"})
    assert "NovelForCausalLM is not run" in read_model_spec(folder, Config()).warnings[0]


def test_the_storage_key_follows_the_files_that_are_read(folder):
    before = weights_digest(Config(), folder)
    named_file(folder)
    assert weights_digest(Config(), folder) == before


@pytest.mark.parametrize(
    ("name", "model_type", "said"),
    [
        ("FSDPLlamaForTokenClassification", "llama", "classifies"),
        ("Qwen2ForProcessRewardModel", "qwen2", "scores"),
        ("LlamaBiModel", "llama", "embeds"),
        ("GemmaForSequenceClassification", "gemma", "for embedding or classifying"),
        ("ElectraModel", "electra", "is an encoder"),
        ("BartForConditionalGeneration", "bart", "needs one"),
        ("NovelForCausalLM", "novel", "`model_type` novel"),
    ],
)
def test_a_model_that_does_not_generate(folder, name, model_type, said):
    configure(folder, architectures=[name], model_type=model_type, tie_word_embeddings=True)
    with pytest.raises(ConfigError, match=f"{name} is not supported.*{said}"):
        read_model_spec(folder, Config())


REFUSED = {
    "without its head": rewritten(lambda name, tensor: (name.replace("lm_head", "score"), tensor)),
    "holds an adapter": lambda folder: (folder / "config.json").rename(folder / "adapter_config.json"),
    "inside the model's folder": lambda folder: configure(folder, transformers_weights="../other.safetensors"),
    "lacks gone.safetensors": lambda folder: (take(folder), configure(folder, transformers_weights="gone.safetensors")),
    "00009.safetensors is missing": lambda folder: (take(folder), stale_index(folder)),
    "no .safetensors files and no pytorch_model.bin": take,
    "more than tensors": lambda folder: torch.save(take(folder) | {"code": os.getpid}, folder / PICKLE),
    "other than named tensors": lambda folder: torch.save({"model": take(folder)}, folder / PICKLE),
    "is damaged": lambda folder: (pickled(folder), os.truncate(folder / PICKLE, 5000)),
}


@pytest.mark.parametrize("said", REFUSED)
def test_a_refusal_gives_the_true_reason(folder, said):
    REFUSED[said](folder)
    with pytest.raises(ConfigError, match=said):
        load_worker(folder)


def test_pickles_can_be_ruled_out(folder):
    pickled(folder)
    with pytest.raises(ConfigError, match="--load-format safetensors rules out"):
        load_worker(folder, load_format="safetensors")
