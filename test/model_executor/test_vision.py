"""Vision towers and images in the model, under the real scheduler."""

import functools
import itertools
import json
import math
from contextlib import ExitStack, closing

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.cuda import CUDA
from support.images import SEEING, expected_logprobs, picture, prompt_of, seeing_checkpoint, vision_of
from support.local import DECODE, PREFILL, Local, hand_over, new_kv_transfer
from support.workers import random_tokens

from ledgerserve.config.settings import MediaLimits, MediaProcessing
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.protocol.maintenance import PARTS, Release, Restore

CAT, DOG = picture(70, 45), picture(30, 50, seed=1)
BEFORE, BETWEEN, AFTER = random_tokens(19), random_tokens(3, seed=1), random_tokens(9, seed=2)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    def make(model_type):
        return seeing_checkpoint(tmp_path_factory.mktemp("seeing"), model_type)

    return functools.cache(make)


@pytest.fixture
def start():
    with ExitStack() as stack:
        yield lambda folder, **settings: stack.enter_context(closing(Local(folder, **settings)))


def ask(server, prompt, new_tokens=8, **fields):
    return server.generate(prompt[0], new_tokens, images=prompt[1], **fields)


def assert_as_in_transformers(server, folder, *pictures, new_tokens=6):
    prompt = prompt_of(folder, BEFORE, *(part for one in pictures for part in (one, BETWEEN)))
    tokens, logprobs = ask(server, prompt, new_tokens).bits
    assert logprobs == pytest.approx(expected_logprobs(folder, prompt[0], tokens, list(pictures)), abs=1e-3)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("model_type", SEEING)
def test_each_family_agrees_with_transformers(start, folders, model_type, backend):
    server = start(folders(model_type), kernel_backend=backend, chunked_prefill_size=27)
    assert_as_in_transformers(server, folders(model_type), CAT, DOG)


@pytest.mark.parametrize("model_type", ["gemma3", "qwen2_5_vl", "qwen3_vl"])
def test_and_on_the_cuda_back_end(start, folders, model_type):
    on_cuda = {name: getattr(CUDA.config, name) for name in ("device", "kernel_backend", "attention_backend")}
    server = start(folders(model_type), max_running_requests=1, **on_cuda)
    assert_as_in_transformers(server, folders(model_type), picture(32, 16), new_tokens=2)


@pytest.mark.parametrize("model_type", ["idefics3", "gemma3", "qwen3_vl", "qwen3_5"])
def test_chunks_hits_company_retraction_and_drafts_change_no_bit(start, folders, model_type):
    folder = folders(model_type)
    prompt, other = prompt_of(folder, BEFORE, CAT, BETWEEN, DOG, AFTER), prompt_of(folder, BEFORE, DOG, AFTER)
    whole = start(folder, chunked_prefill_size=-1, disable_radix_cache=True)
    expected, of_text = ask(whole, prompt, 40).bits, whole.generate(BEFORE, 20).bits
    server = start(folder, chunked_prefill_size=7, speculative_algorithm="NGRAM", speculative_num_steps=3)
    assert ask(server, other).started.cached_tokens == 0
    text, first = server.submit(BEFORE, 20), server.submit(prompt[0], 40, images=prompt[1])
    while not (first.tokens or first.finished):
        server.pause("retract")
        server.resume()
    server.pause("retract")
    server.resume()
    assert (first.bits, text.bits) == (expected, of_text)
    assert first.started.cached_tokens <= len(BEFORE)
    last = prompt[1][-1]
    cut = prompt[0][: last.end] + BETWEEN[:1], prompt[1]  # The page with its question begins inside the image.
    second = ask(server, cut)
    assert second.bits == ask(whole, cut).bits
    assert model_type == "qwen3_5" or last.position < second.started.cached_tokens <= last.end


@pytest.mark.parametrize("model_type", ["idefics3", "gemma3", "qwen2_5_vl", "qwen3_vl"])
def test_no_cut_into_stages_changes_a_bit(start, folders, monkeypatch, model_type):
    server, prompt = start(folders(model_type)), prompt_of(folders(model_type), BEFORE, picture(9, 7), CAT, AFTER)
    replies = []
    for seconds in 0, math.inf:  # For each step: one stage, and all.
        monkeypatch.setattr("ledgerserve.scheduler.scheduler.UNPACED_S", seconds)
        server.flush()
        replies.append(ask(server, prompt).bits)
    assert replies[0] == replies[1]


def test_the_models_own_head_drafts_after_an_image_as_well_as_after_text(start, tmp_path):
    folder = seeing_checkpoint(tmp_path, "qwen3_5", mtp="trained")
    prompt = prompt_of(folder, BEFORE, CAT, AFTER)
    drafted = ask(start(folder, speculative_algorithm="NEXTN", speculative_num_steps=2), prompt, 30)
    assert drafted.bits == ask(start(folder), prompt, 30).bits
    assert drafted.finished.acceptance.accepted > 8


def test_the_disk_gives_a_prompt_back_only_to_its_own_image(start, folders, tmp_path):
    folder = folders("qwen2_5_vl")
    cat, dog = (prompt_of(folder, BEFORE, picture(seed=seed), AFTER) for seed in (0, 1))
    assert cat[0] == dog[0]
    on_disk = {"hicache_storage_backend": "file", "hicache_storage_dir": str(tmp_path)}
    expected = ask(start(folder, **on_disk), cat).bits
    assert ask(start(folder, **on_disk), dog).started.from_storage == 16
    again = ask(start(folder, **on_disk), cat)
    assert (again.bits, again.started.from_storage) == (expected, (len(cat[0]) - 1) // 16 * 16)


def test_a_pair_hands_over_a_prompt_that_is_cut_inside_an_image_but_not_for_another_image(start, folders):
    folder = folders("qwen3_vl")
    (tokens, cat), (_, dog) = (prompt_of(folder, BEFORE, picture(seed=seed)) for seed in (0, 1))
    prefill, decode = start(folder, **PREFILL), start(folder, **DECODE)
    _, reply = hand_over(prefill, decode, tokens, 8, images=cat)
    assert reply.bits == ask(start(folder), (tokens, cat)).bits and decode.pages_moved("receive") > 1
    transfer = new_kv_transfer(prefill)
    prefill.submit(tokens, 1, images=cat, kv_transfer=transfer)
    assert "different prompts" in decode.submit(tokens, 8, images=dog, kv_transfer=transfer).error


def test_the_tower_sleeps_and_wakes_with_the_model(start, folders):
    server, prompt = start(folders("qwen3_vl")), prompt_of(folders("qwen3_vl"), BEFORE, CAT, AFTER)
    expected = ask(server, prompt).bits
    server.maintain(Release(PARTS))
    assert server.report.stats.pools["image"].cached == 0
    server.maintain(Restore(PARTS))
    assert ask(server, prompt).bits == expected


def test_the_towers_weights_and_results_are_in_the_memory_plan(start, folders):
    folder = folders("qwen3_vl")
    seeing, blind = start(folder).worker.info, start(folder, limit_mm_data_per_request=MediaLimits(0)).worker.info
    assert blind.tower is None and "--limit-mm-data-per-request" in blind.no_tower
    assert seeing.weight_bytes - blind.weight_bytes > seeing.tower.capacity * 3 * 64 * 4


def test_a_budget_that_suffices_for_text_still_starts_and_wakes_without_the_tower(start, folders):
    folder, flags = folders("qwen3_5"), {"max_mamba_cache_size": 4}
    blind = start(folder, limit_mm_data_per_request=MediaLimits(0), **flags)
    info, expected = blind.worker.info, blind.generate(BEFORE).bits
    flags["memory_budget"] = blind.worker.backend.constant_bytes() + info.pools.times(info.unit_bytes(16)) + 2**19
    server = start(folder, **flags)
    assert server.worker.info.tower is None and any("does not fit" in one for one in server.worker.info.warnings)
    server.maintain(Release(PARTS))
    server.maintain(Restore(PARTS))
    assert server.generate(BEFORE).bits == expected
    with pytest.raises(ConfigError, match="--memory-budget"):
        start(folder, enable_multimodal=True, **flags)


@pytest.mark.parametrize("failing_call", [0, 2])
def test_a_tower_that_runs_out_of_memory_fails_only_those_with_that_image(start, folders, monkeypatch, failing_call):
    server, prompt = start(folders("qwen3_vl")), prompt_of(folders("qwen3_vl"), BEFORE, CAT, AFTER)
    expected, of_text = ask(server, prompt).bits, server.generate(AFTER, 40).bits
    server.flush()
    calls, clone = itertools.count(), torch.Tensor.clone

    def refused_once(tensor):
        return torch.empty(2**60, dtype=torch.uint8) if next(calls) == failing_call else clone(tensor)

    monkeypatch.setattr(torch.Tensor, "clone", refused_once)
    server.pause()
    text, pictured = server.submit(AFTER, 40), server.submit(prompt[0], images=prompt[1])
    server.resume()
    assert "ran out of memory for an image" in pictured.error and text.bits == of_text
    assert ask(server, prompt).bits == expected


def test_a_checkpoint_without_its_tower_serves_text_and_says_why_it_takes_no_images(start, tmp_path):
    folder = seeing_checkpoint(tmp_path, "qwen2_5_vl")
    expected, path = start(folder).generate(BEFORE).bits, folder / "model.safetensors"
    save_file({name: weight.clone() for name, weight in load_file(path).items() if "merger" not in name}, path)
    server = start(folder)
    assert server.generate(BEFORE).bits == expected and "visual.merger" in server.worker.info.no_tower
    with pytest.raises(ConfigError, match=r"--enable-multimodal.*visual\.merger"):
        start(folder, enable_multimodal=True)


def test_what_the_image_processor_may_be_told(folders):
    def told(model_type, **settings):
        return vision_of(folders(model_type), mm_process_config=MediaProcessing(settings))

    assert told("qwen3_vl", max_pixels=64 * 3000).most_tokens == 3000
    assert told("idefics3", do_image_splitting=False).preparation.settings["do_image_splitting"] is False
    with pytest.raises(ConfigError, match=r"--mm-process-config.*max_pixels"):
        told("gemma3", max_pixels=5)
    with pytest.raises(ConfigError, match="--disaggregation-mode"):
        vision_of(folders("gemma3"), enable_multimodal=True, **DECODE)


def test_a_large_picture_is_limited_to_4096_tokens_unless_the_flag_says_more(tmp_path):
    folder = seeing_checkpoint(tmp_path, "qwen2_vl", max_position_embeddings=2**15)
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": {"max_pixels": 64 * 16384}}))
    assert vision_of(folder).preparation.settings["size"]["longest_edge"] == 64 * 4096
