"""SmolLM2-135M with an adapter that PEFT has really trained, and with a random one, against PEFT in float32."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from support.adapters import EVERYTHING, base_of, peft_logprobs, random_adapter
from support.checkpoints import real_checkpoint
from tokenizers import Tokenizer

pytestmark = pytest.mark.timeout(1800)

QUESTION = "Q: How many pages are free on day {}?\nA:"


def lesson(day):
    return QUESTION.format(day) + f" Arr, the ledger be showin' {day} of 'em, matey!\n"


def train(folder, model, tokenizer):
    torch.manual_seed(0)
    patterns = {"rank_pattern": {"k_proj": 4}, "alpha_pattern": {"down_proj": 4}}
    config = LoraConfig(
        r=16, lora_alpha=8, use_rslora=True, target_modules=EVERYTHING, task_type="CAUSAL_LM", **patterns
    )
    adapted = get_peft_model(base_of(model), config)
    optimizer = torch.optim.AdamW([weight for weight in adapted.parameters() if weight.requires_grad], lr=5e-4)
    for step in range(25):
        ids = torch.tensor([tokenizer.encode(lesson(10 + 3 * step + row)).ids for row in range(2)])
        adapted(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    adapted.save_pretrained(folder)
    return folder


def test_logprobs(tmp_path, launch):
    model = real_checkpoint()
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    trained = train(tmp_path / "trained", model, tokenizer)
    random = random_adapter(tmp_path / "random", model, r=16, lora_alpha=32, target_modules=EVERYTHING)
    server = launch("--lora-paths", f"trained={trained}", f"random={random}", "--max-total-tokens", 2048, model=model)
    prompt = tokenizer.encode("The capital of France is Paris, which lies on the Seine.\n" + QUESTION.format(97)).ids
    body = {"input_ids": [prompt] * 3, "lora_path": ["trained", "random", None], "logprob_start_len": 0}
    body |= {"sampling_params": {"temperature": 0, "max_new_tokens": 40, "ignore_eos": True}}
    *replies, base = server.http.post("/generate", json=body | {"return_logprob": True, "top_logprobs_num": 5}).json()
    assert "matey" in replies[0]["text"] and "matey" not in base["text"]
    for reply, adapter in zip(replies, (trained, random), strict=True):
        meta, expected = reply["meta_info"], peft_logprobs(model, adapter, prompt + reply["output_ids"])
        actual = meta["input_token_logprobs"][1:] + meta["output_token_logprobs"]
        likeliest = meta["input_top_logprobs"][1:] + meta["output_top_logprobs"]
        rows = zip(actual, likeliest, expected, strict=True)
        errors = [abs(logprob - float(row[token])) for own, top, row in rows for logprob, token, _ in (own, *top)]
        pairs = zip(meta["input_token_logprobs"][1:], base["meta_info"]["input_token_logprobs"][1:], strict=True)
        change = max(abs(ours[0] - of_base[0]) for ours, of_base in pairs)
        print(f"{adapter.name}: off by at most {max(errors):.4f}, where the adapter changes up to {change:.1f}")
        assert max(errors) < 0.1 < 1 < change
