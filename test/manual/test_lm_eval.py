"""lm-eval scores a local task the same through us as through transformers."""

import json

import lm_eval
import pytest
from lm_eval.tasks import TaskManager
from support.checkpoints import real_checkpoint

QUESTIONS = [
    ("The capital of Norway is", ["Oslo", "Bergen", "a kind of fish"]),
    ("Water freezes at", ["zero degrees Celsius", "noon", "100 °C"]),
    ("The opposite of 'early' is", ["late", "soon", "早い"]),
    ("def add(a, b):\n    return", ["a + b", "a - b", "None"]),
    ("A ledger is a book in which a merchant writes down every sale. " * 6 + "It holds", ["sales", "poems", "🌧"]),
]
TOLERANCE = 1e-3


def likelihoods(task, model, /, **model_args):
    manager = TaskManager(include_defaults=False)
    results = lm_eval.simple_evaluate(model, model_args, tasks=[task.copy()], task_manager=manager, bootstrap_iters=0)
    samples = sorted(results["samples"][task["task"]], key=lambda sample: sample["doc_id"])
    return [score for sample in samples for score in sample["filtered_resps"]]


def test_log_likelihoods_equal_those_of_transformers_cold_and_cached(launch, tmp_path):
    data, model = tmp_path / "questions.jsonl", str(real_checkpoint())
    data.write_text("\n".join(json.dumps({"text": text, "choices": choices}) for text, choices in QUESTIONS))
    task = {
        "task": "questions",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }
    server = launch("--dtype", "float32")
    remote = {"base_url": f"{server.url}/v1/completions", "model": model, "batch_size": 4}
    cold, warm = (likelihoods(task, "local-completions", **remote) for _ in range(2))
    expected = likelihoods(task, "hf", pretrained=model, dtype="float32", device="cpu")

    print("largest difference:", max(abs(ours[0] - theirs[0]) for ours, theirs in zip(cold, expected, strict=True)))
    assert len(cold) == 15 and cold == warm
    assert [score for score, _ in cold] == pytest.approx([score for score, _ in expected], abs=TOLERANCE)
    assert [is_greedy for _, is_greedy in cold] == [is_greedy for _, is_greedy in expected]
    server.assert_balanced()
