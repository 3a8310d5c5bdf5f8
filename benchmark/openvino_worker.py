"""Runs in OpenVINO's own environment: reads one workload per line of stdin, and answers with its time and lengths.

OpenVINO GenAI has no server in its package, so it is timed in-process: it pays for no HTTP and no detokenizing.
"""

import json
import sys
import time
from collections import deque
from itertools import count
from typing import Any

import openvino_genai as genai  # type: ignore[import-not-found]

_request_ids = count()


def run(pipeline: Any, prompts: list[str], output_tokens: int, concurrency: int) -> dict[str, Any]:
    config = genai.GenerationConfig(max_new_tokens=output_tokens, ignore_eos=True, apply_chat_template=False)
    tokenizer = pipeline.get_tokenizer()
    waiting = deque(prompts)
    running: dict[int, tuple[Any, int]] = {}
    lengths = []
    started = time.perf_counter()
    while waiting or running:
        while waiting and len(running) < concurrency:
            request_id, ids = next(_request_ids), tokenizer.encode(waiting.popleft()).input_ids
            running[request_id] = pipeline.add_request(request_id, ids, config), ids.size
        pipeline.step()
        for request_id, (handle, prompt_tokens) in list(running.items()):
            if handle.get_status() != genai.GenerationStatus.RUNNING:
                lengths.append((prompt_tokens, sum(len(output.generated_ids) for output in handle.read_all())))
                del running[request_id]
    return {"duration_s": time.perf_counter() - started, "lengths": lengths}


def main() -> None:
    model, properties = sys.argv[1], json.loads(sys.argv[2])
    scheduler = genai.SchedulerConfig()
    scheduler.enable_prefix_caching = True
    scheduler.max_num_batched_tokens = 512
    scheduler.cache_size = 1  # GB, which holds the open requests of every workload.
    pipeline = genai.ContinuousBatchingPipeline(model, scheduler, "CPU", properties)
    for line in sys.stdin:
        print(json.dumps(run(pipeline, **json.loads(line))), flush=True)


if __name__ == "__main__":
    main()
