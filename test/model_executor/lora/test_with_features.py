"""Adapters under the real scheduler, with speculation, images and pooling."""

import shutil
from contextlib import closing

import pytest
import torch
from peft import PeftModel
from support.adapters import EVERYTHING, WITH_SLOTS, base_of, random_adapter, registered
from support.checkpoints import tiny_checkpoint
from support.images import expected_logprobs, picture, prompt_of, seeing_checkpoint
from support.local import Local
from support.pooling import Pooling, tiny_encoder
from support.speculation import Engine, blurred_copy
from support.workers import random_tokens

from ledgerserve.protocol.errors import ConfigError
from ledgerserve.protocol.messages import SequenceRequest
from ledgerserve.protocol.sampling import Sampling, pack_biases


def merged(folder, model, adapter):
    shutil.copytree(model, folder)
    PeftModel.from_pretrained(base_of(model), adapter).merge_and_unload().save_pretrained(folder)
    return folder


@pytest.mark.parametrize(("algorithm", "stages"), [("NGRAM", 1), ("STANDALONE", 1), ("NEXTN", 1), ("NEXTN", 2)])
def test_speculation_changes_no_bit(tmp_path, algorithm, stages):
    """Drafters propose without the adapter. With two tokens to choose from, they are often right."""
    hybrid = {"architecture": "qwen3_5_text", "mtp": "random", "tie_word_embeddings": algorithm == "NEXTN"}
    model = tiny_checkpoint(tmp_path / "model", **{} if algorithm == "STANDALONE" else hybrid)  # A draft has no state.
    adapter = registered(random_adapter(tmp_path / "adapter", model, target_modules=EVERYTHING), model)
    draft = blurred_copy(model, tmp_path / "draft") if algorithm == "STANDALONE" else None
    sampling = Sampling(temperature=1.0, seed=1, logprobs=True, logit_bias=pack_biases({5: 20.0, 6: 20.0}))
    work = [
        SequenceRequest(tokens=random_tokens(20), max_new_tokens=24, sampling=sampling, adapter=one)
        for one in (adapter, None, adapter)
    ]
    expected = Engine(model, **WITH_SLOTS).serve(*work)
    with Engine(model, algorithm, draft, steps=3, pp_size=stages, **WITH_SLOTS) as engine:
        replies = engine.serve(*work)
    assert replies == expected and replies[0] != replies[1]
    assert any(tokens[0] == replies[0].tokens[known - 20] for known, tokens in replies[0].proposals.items() if tokens)


def test_images(tmp_path):
    model, image = seeing_checkpoint(tmp_path / "model", "qwen3_vl"), picture()
    adapter = random_adapter(tmp_path / "adapter", model, target_modules=EVERYTHING)
    prompt, images = prompt_of(model, random_tokens(9), image, random_tokens(5))
    with closing(Local(model, **WITH_SLOTS)) as server:
        tokens, logprobs = server.generate(prompt, 4, images=images, adapter=registered(adapter, model)).bits
    whole = merged(tmp_path / "merged", model, adapter)
    assert logprobs == pytest.approx(expected_logprobs(whole, prompt, tokens, [image]), abs=1e-3)


def test_a_decoder_that_embeds(tmp_path):
    model, prompts = tiny_checkpoint(tmp_path / "model"), [random_tokens(20)] * 2
    adapter = random_adapter(tmp_path / "adapter", model)
    whole = merged(tmp_path / "merged", model, adapter)
    plain, expected = (Pooling(one, is_embedding=True).run(prompts[:1]) for one in (model, whole))
    pooling = Pooling(model, is_embedding=True, **WITH_SLOTS)
    pooling.submit(prompts)
    pooling.inbox.commands[1].sequence.adapter = registered(adapter, model)
    torch.testing.assert_close(pooling.finish(), torch.cat([plain, expected]), rtol=0, atol=1e-4)
    assert (plain - expected).abs().max() > 0.05


def test_an_encoder_is_refused(tmp_path):
    tiny_encoder(tmp_path)
    with pytest.raises(ConfigError, match="--enable-lora cannot go with BertModel, which is an encoder"):
        Pooling(tmp_path, **WITH_SLOTS)
