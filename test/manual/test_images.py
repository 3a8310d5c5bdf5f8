"""Images against transformers: on SmolVLM's real weights, and over several ranks."""

import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from PIL import Image, ImageDraw
from support.images import data_url, expected_logprobs, picture, prompt_of, seeing_checkpoint
from transformers import AutoModelForImageTextToText, AutoProcessor

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SERVE = sys.executable, "-m", "ledgerserve", "serve"


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(("dtype", "tolerance"), [("auto", 0.05), ("float32", 0.002)])
def test_it_reads_a_sign_as_transformers_does(launch, dtype, tolerance):
    sign, question = Image.new("RGB", (800, 190), "white"), {"type": "text", "text": "What word is written here?"}
    ImageDraw.Draw(sign).text((150, 20), "LEDGER", fill="red", font_size=130)
    server = launch("--dtype", dtype, model=MODEL)
    content = [{"type": "image_url", "image_url": {"url": data_url(sign)}}, question]
    reply = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none").chat.completions.create(
        model=MODEL, messages=[{"role": "user", "content": content}], temperature=0, max_tokens=8, logprobs=True
    )
    assert "ledger" in reply.choices[0].message.content.lower()

    processor, messages = (
        AutoProcessor.from_pretrained(MODEL),
        [{"role": "user", "content": [{"type": "image"}, question]}],
    )
    inputs = processor(
        text=processor.apply_chat_template(messages, add_generation_prompt=True), images=[sign], return_tensors="pt"
    )
    assert reply.usage.prompt_tokens == inputs["input_ids"].shape[1]
    network = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    output = network.generate(
        **inputs, do_sample=False, max_new_tokens=8, output_logits=True, return_dict_in_generate=True
    )
    expected = [logits.log_softmax(1).max().item() for logits in output.logits]
    ours = [token.logprob for token in reply.choices[0].logprobs.content]
    print(reply.choices[0].message.content, "differs by", max(abs(a - b) for a, b in zip(ours, expected, strict=False)))
    assert ours == pytest.approx(expected[: len(ours)], abs=tolerance) and len(ours) >= len(expected) - 1


def test_a_model_without_a_tower_names_the_one_beside_it(launch, tmp_path, tiny_model):
    folder = seeing_checkpoint(tmp_path, "idefics3")
    server = launch(folder, tiny_model, "--memory-budget", "64MiB", model=folder, command=SERVE)
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": data_url(picture())}]}]
    for model, expected in ((tiny_model, f"Set `model` to '{folder}'"), (folder, "choices")):
        body = {"model": str(model), "messages": messages, "max_tokens": 1}
        assert expected in server.http.post("/v1/chat/completions", json=body).text


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("model_type", "flags"),
    [
        ("qwen3_vl", "--pp-size 2 --speculative-algorithm NGRAM"),
        ("gemma3", "--pp-size 2 --tp-size 2"),
        ("qwen2_5_vl", "--tp-size 2 --dp-size 2 --enable-dp-attention --target-itl-ms 1"),
        ("idefics3", "--dp-size 2 --enable-hierarchical-cache --hicache-size 0.01"),
    ],
)
def test_several_ranks(launch, tmp_path, model_type, flags):
    folder = seeing_checkpoint(tmp_path, model_type, num_hidden_layers=4)
    server = launch(*flags.split(), "--max-total-tokens", 2048, "--chunked-prefill-size", 11, model=folder)
    pictures = [picture(seed=seed) for seed in range(4)]
    prompts = [prompt_of(folder, list(range(3, 20)), one, [7, 8, 9])[0] for one in pictures]

    def ask(prompt, image):
        body = {"input_ids": prompt, "image_data": data_url(image), "return_logprob": True}
        return server.http.post(
            "/generate", json=body | {"sampling_params": {"temperature": 0, "max_new_tokens": 8}}
        ).json()

    with ThreadPoolExecutor(4) as threads:
        for prompt, image, reply in zip(prompts, pictures, threads.map(ask, prompts, pictures), strict=True):
            ours = [entry[0] for entry in reply["meta_info"]["output_token_logprobs"]]
            assert ours == pytest.approx(expected_logprobs(folder, prompt, reply["output_ids"], [image]), abs=1e-3)
    server.assert_balanced()
