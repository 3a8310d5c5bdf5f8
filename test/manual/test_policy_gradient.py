"""A small real run: transformers trains SmolLM2-135M to write digits, we sample, and the weights come over gloo."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from statistics import mean

import torch
from support.checkpoints import real_checkpoint
from support.trainer import Trainer, buckets
from support.workers import random_tokens
from transformers import AutoModelForCausalLM

PROMPTS = ["The answer is", "Then I saw", "It was in", "She counted the"]  # Three tokens each, so none is padded.
STEPS, SAMPLES, NEW_TOKENS, LEARNING_RATE, SEED = 8, 6, 6, 5e-5, 1
MOST_OTHER_REQUESTS = 400


def reward_of(reply):
    """The share of its tokens that are digits, each of which is a token by itself."""
    return sum(map(str.isdecimal, reply["text"])) / NEW_TOKENS


def roll_out(server, step):
    sampling = {"max_new_tokens": NEW_TOKENS, "ignore_eos": True, "n": SAMPLES, "sampling_seed": SEED * 1000 + step}
    body = {"text": PROMPTS, "sampling_params": sampling, "return_logprob": True, "return_prompt_token_ids": True}
    replies = server.http.post("/generate", json=body).raise_for_status().json()
    assert {span["version"] for reply in replies for span in reply["meta_info"]["weight_versions"]} == {str(step)}
    return replies


def learn(model, optimizer, replies):
    """One step of REINFORCE, against each prompt's mean. Gives how far the server's logprobs are from the trainer's."""
    rewards = torch.tensor(list(map(reward_of, replies))).view(len(PROMPTS), SAMPLES)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-3)
    tokens = torch.tensor([reply["prompt_token_ids"] + reply["output_ids"] for reply in replies])
    logits = model(tokens[:, :-1], logits_to_keep=NEW_TOKENS).logits
    logprobs = logits.log_softmax(-1).gather(2, tokens[:, -NEW_TOKENS:, None])[..., 0]
    optimizer.zero_grad()
    (-advantages.view(-1, 1) * logprobs).mean().backward()
    optimizer.step()
    served = torch.tensor([[entry[0] for entry in reply["meta_info"]["output_token_logprobs"]] for reply in replies])
    return (served - logprobs).abs().mean().item()


@contextmanager
def other_requests(server, count):
    """Keeps so many open meanwhile, in the same batches as the rollouts."""
    done = threading.Event()

    def ask(client):
        for number in range(MOST_OTHER_REQUESTS):
            if not done.is_set():
                server.generate(random_tokens(5 + 20 * client, seed=number), max_new_tokens=30, ignore_eos=True)

    with ThreadPoolExecutor() as threads:
        asking = [threads.submit(ask, client) for client in range(count)]
        try:
            if count:
                server.wait_for(lambda stats: stats["running"] == count)
            yield
        finally:
            done.set()
    for one in asking:
        one.result()


def train(server, load):
    """Gives each step's mean reward, and the logprobs of its rollouts."""
    torch.set_num_threads(1)
    model = AutoModelForCausalLM.from_pretrained(real_checkpoint(), dtype=torch.float32)
    optimizer, curve = torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True), []
    with Trainer(server.http) as trainer:
        for step in range(STEPS):
            with other_requests(server, load):
                replies = roll_out(server, step)
            gap = learn(model, optimizer, replies)
            curve.append(
                (mean(map(reward_of, replies)), [one["meta_info"]["output_token_logprobs"] for one in replies])
            )
            print(f"load {load}, step {step}: reward {curve[-1][0]:.4f}, logprobs {gap:.3f} from the trainer's")
            assert gap < 0.01
            for bucket in buckets(model.state_dict(), 50):
                trainer.send(bucket, weight_version=str(step + 1))
    return curve


def test_the_reward_rises_and_does_not_depend_on_load(launch):
    flags = "--weight-version", 0, "--dtype", "float32"  # Rounding to 16 bits would lose most of so small a step.
    idle = train(launch(*flags, "--cpu-threads", 2), load=0)
    busy = train(launch(*flags, "--cpu-threads", 1, "--chunked-prefill-size", 16), load=3)
    assert idle[-1][0] > idle[0][0] + 0.3
    assert busy == idle
