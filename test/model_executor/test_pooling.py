"""Encoders, and decoders that embed or classify: against transformers, and the same bits however they are run."""

import pytest
import torch
from support.checkpoints import tiny_checkpoint
from support.cuda import CUDA
from support.operations import assert_same_bits, randn
from support.pooling import Pooling, add_modules, as_base_model, edit_json, tiny_encoder
from support.workers import random_tokens
from torch.nn import functional

from ledgerserve.protocol.messages import Finished, Started

MODES = ["lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"]
ON_CUDA = {"device": CUDA.config.device, "attention_backend": "triton", "disable_cuda_graph": True}
PROMPTS = [random_tokens(count, count) for count in (70, 3, 150, 17)]
PROMPTS[3][5] = 1  # RoBERTa's padding, which its positions skip.


def pooled(states, mode, first=0):
    weights, own = torch.arange(1.0, len(states) + 1)[first:, None], states[first:]
    return {
        "cls": own[0],
        "lasttoken": own[-1],
        "max": own.amax(0),
        "mean": own.mean(0),
        "mean_sqrt_len_tokens": own.sum(0) / len(own) ** 0.5,
        "weightedmean": (own * weights).sum(0) / weights.sum(),
    }[mode]


@torch.no_grad()
def run_transformers(model, prompts, types=None):
    """The last hidden states or the logits, of each prompt alone."""
    given = [{"token_type_ids": torch.tensor([one])} for one in types] if types else [{}] * len(prompts)
    return [model(torch.tensor([ids]), **more)[0][0] for ids, more in zip(prompts, given, strict=True)]


def of_transformers(folder, kind="AutoModel"):
    import transformers

    return getattr(transformers, kind).from_pretrained(folder, dtype=torch.float32)


def assert_close(ours, expected, limit=2e-4):
    torch.testing.assert_close(ours, torch.stack(list(expected)), rtol=0, atol=limit)


@pytest.mark.parametrize(
    ("architecture", "backend"),
    [
        ("BertForSequenceClassification", "reference"),
        ("BertForSequenceClassification", "cpu"),
        ("BertForSequenceClassification", "cuda"),
        ("RobertaForSequenceClassification", "cpu"),
        ("XLMRobertaForSequenceClassification", "cpu"),
    ],
)
def test_classifiers_with_token_types(tmp_path, architecture, backend):
    model = tiny_encoder(tmp_path, architecture, id2label={0: "no", 1: "perhaps", 2: "yes"})
    prompts = PROMPTS[1::2] if backend == "cuda" else PROMPTS
    types = [[int(at > len(ids) // 3) for at in range(len(ids))] for ids in prompts]
    rig = Pooling(tmp_path, backend, dtype="float32", **ON_CUDA if backend == "cuda" else {})
    assert (rig.spec.task, rig.spec.pooling.labels) == ("classify", ("no", "perhaps", "yes"))
    assert_close(rig.run(prompts, types=types), run_transformers(model, prompts, types))
    assert not rig.worker.info.warnings and not rig.worker.info.has_kv


@pytest.mark.parametrize("architecture", ["BertModel", "BertForMaskedLM", "XLMRobertaModel"])
def test_an_encoder_without_any_files_takes_the_mean(tmp_path, architecture):
    states = run_transformers(tiny_encoder(tmp_path, architecture).base_model, PROMPTS)
    rig = Pooling(tmp_path)
    assert (rig.spec.dtype, rig.spec.context_length) == ("float16", 198 if "Roberta" in architecture else 200)
    assert_close(rig.run(PROMPTS), (one.mean(0) for one in states), 0.01)
    assert not rig.worker.info.warnings


@pytest.mark.parametrize("modes", [MODES, *([mode] for mode in MODES[:2])], ids=["all", *MODES[:2]])
def test_every_mode_leaves_out_a_prompt(tmp_path, modes):
    states = run_transformers(tiny_encoder(tmp_path), PROMPTS)
    add_modules(tmp_path, ("Pooling", {"pooling_mode": modes, "include_prompt": False}))
    expected = (torch.cat([pooled(one, mode, 2) for mode in modes]) for one in states)
    assert_close(Pooling(tmp_path, dtype="float32").run(PROMPTS, first=2), expected)


def test_stages_and_fewer_dimensions(tmp_path):
    states = run_transformers(tiny_encoder(tmp_path), PROMPTS)
    plain = {"activation_function": "torch.nn.modules.linear.Identity", "use_residual": True}
    first, second = add_modules(
        tmp_path,
        ("Pooling", {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}),
        ("Dense", {"in_features": 96, "out_features": 40}),
        ("Normalize", {}),
        ("Dropout", {"dropout": 0.5}),
        ("Dense", {"in_features": 40, "out_features": 20} | plain),
        ("Normalize", {}),
    )
    x = torch.stack([torch.cat([one[0], one.mean(0)]) for one in states])
    x = functional.normalize(functional.linear(x, first["linear.weight"], first["linear.bias"]).tanh())
    x = functional.linear(x, second["linear.weight"] + second["residual.weight"], second["linear.bias"])
    rig = Pooling(tmp_path, dtype="float32")
    assert_close(rig.run(PROMPTS), functional.normalize(x))
    assert_close(rig.run(PROMPTS, dimensions=7), functional.normalize(x[:, :7]))


@pytest.mark.parametrize("settings", [{}, {"dtype": "float32"}, {"quantization": "int8"}], ids=str)
def test_an_encoder_gives_the_same_bits_alone_and_in_any_batch(tmp_path, settings):
    tiny_encoder(tmp_path)
    add_modules(tmp_path, ("Pooling", {"pooling_mode": MODES}), ("Dense", {"in_features": 288, "out_features": 40}))
    alone, prompts = Pooling(tmp_path, chunked_prefill_size=16, **settings), PROMPTS * 4
    expected = torch.cat([alone.run([ids]) for ids in prompts])
    assert not any(event.cached_tokens for event in alone.events(Started)) and not alone.scheduler.ledger.cached
    together = Pooling(tmp_path, cpu_threads=2, chunked_prefill_size=2000, max_running_requests=16, **settings)
    assert_same_bits(together.run(prompts), expected)
    assert together.scheduler.report().steps == 1
    assert_same_bits(alone.run(prompts), expected)


@pytest.mark.parametrize(("model_type", "base"), [("qwen3", "Qwen3Model"), ("mistral", "MistralModel")])
def test_a_base_decoder_gives_its_last_token_normalized(tmp_path, model_type, base):
    states = run_transformers(of_transformers(as_base_model(tiny_checkpoint(tmp_path, model_type), base)), PROMPTS)
    rig = Pooling(tmp_path, is_embedding=True, max_total_tokens=1024, chunked_prefill_size=32)
    expected = rig.run(PROMPTS)
    assert_close(expected, (functional.normalize(one[-1], dim=0) for one in states))
    assert_same_bits(rig.run(PROMPTS), expected)
    assert [event.cached_tokens for event in rig.events(Started)] == [64, 0, 144, 16]


@pytest.mark.parametrize("model_type", ["qwen2", "qwen3_next"])
def test_a_decoder_pools_every_row_under_chunks_hits_and_retraction(tmp_path, model_type):
    prompts = [[*PROMPTS[0][:40], *ids] for ids in PROMPTS]
    states = run_transformers(of_transformers(tiny_checkpoint(tmp_path, model_type)), prompts)
    add_modules(tmp_path, ("Pooling", {"pooling_mode": MODES}))
    settings = {"is_embedding": True, "max_total_tokens": 1024}
    expected = Pooling(tmp_path, disable_radix_cache=True, **settings).run(prompts, first=35)
    assert_close(expected, (torch.cat([pooled(one, mode, 35) for mode in MODES]) for one in states), 2e-3)
    rig = Pooling(tmp_path, chunked_prefill_size=23, **settings)
    rig.submit(prompts, first=35)
    for _ in range(5):
        rig.loop.turn()
    rig.scheduler.retract_all()
    assert_same_bits(rig.finish(), expected)
    assert any(event.retractions for event in rig.events(Finished))
    assert_same_bits(rig.run(prompts, first=35), expected)
    assert [event.cached_tokens for event in rig.events(Started)] == [32] * 4


def test_a_decoder_that_attends_in_both_directions(tmp_path):
    causal = run_transformers(of_transformers(tiny_checkpoint(tmp_path, "qwen2")), PROMPTS)
    edit_json(tmp_path / "config.json", is_causal=False)
    add_modules(tmp_path, ("Pooling", {"pooling_mode": "mean"}))
    states, rig = run_transformers(of_transformers(tmp_path), PROMPTS), Pooling(tmp_path, is_embedding=True)
    assert not torch.allclose(states[0][0], causal[0][0], atol=0.1) and not rig.worker.info.has_kv
    assert_close(rig.run(PROMPTS), (one.mean(0) for one in states))


def test_a_decoder_that_classifies(tmp_path):
    as_base_model(tiny_checkpoint(tmp_path), "LlamaForSequenceClassification", **{"score.weight": randn(2, 64) / 8})
    expected = run_transformers(of_transformers(tmp_path, "AutoModelForSequenceClassification"), PROMPTS)
    assert_close(Pooling(tmp_path, max_total_tokens=1024).run(PROMPTS), expected)


def test_a_brief_step_is_reported_only_after_it(tmp_path):
    tiny_encoder(tmp_path)
    for prompt, told in (PROMPTS[1], []), (PROMPTS[2], [Started(0, 0)]):
        rig = Pooling(tmp_path)
        rig.submit([prompt])
        rig.loop.turn()
        assert rig.inbox.events == told and len(rig.finish()) == 1


def test_a_result_that_is_not_finite_fails_only_its_own_sequence(tmp_path):
    model = tiny_encoder(tmp_path)
    model.embeddings.word_embeddings.weight.data[2] = torch.nan
    model.save_pretrained(tmp_path)
    rig = Pooling(tmp_path)
    with pytest.raises(AssertionError, match="not finite"):
        rig.run([PROMPTS[0], [5, 2, 7], PROMPTS[1]])
    assert [event.reason for event in rig.events(Finished)] == ["length", "error", "length"]
