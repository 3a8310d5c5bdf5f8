"""sentence-transformers or ONNX Runtime, in-process. It runs in the peers' environment, and answers lines of JSON."""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from importlib import import_module
from typing import Any

Embed = Callable[[list[str]], Any]


def sentence_transformers(folder: str, threads: int) -> Embed:
    import_module("torch").set_num_threads(threads)
    model = import_module("sentence_transformers").SentenceTransformer(folder, device="cpu")
    return lambda texts: model.encode(texts, batch_size=len(texts))


def onnx_runtime(folder: str, threads: int, graph: str, bits: int) -> Embed:
    """With its own optimizer's fused attention, and for 8 bits its dynamic quantization."""
    numpy, runtime = import_module("numpy"), import_module("onnxruntime")
    runtime.disable_telemetry_events()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = threads
    with tempfile.TemporaryDirectory() as scratch:
        path = f"{scratch}/model.onnx"
        import_module("onnxruntime.transformers.optimizer").optimize_model(graph, "bert").save_model_to_file(path)
        if bits == 8:
            floats = {"DefaultTensorType": import_module("onnx").TensorProto.FLOAT}
            quantize = import_module("onnxruntime.quantization").quantize_dynamic
            quantize(path, f"{path}.8", per_channel=True, extra_options=floats)
        session = runtime.InferenceSession(f"{path}.8" if bits == 8 else path, options)
    tokenizer = import_module("tokenizers").Tokenizer.from_file(f"{folder}/tokenizer.json")
    tokenizer.no_truncation()
    tokenizer.enable_padding()

    def embed(texts: list[str]) -> Any:
        rows = [(one.ids, one.attention_mask, one.type_ids) for one in tokenizer.encode_batch_fast(texts)]
        ids, mask, types = numpy.array(rows).transpose(1, 0, 2)
        states = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": types})[0]
        sums = (mask[:, None].astype("float32") @ states)[:, 0]
        return sums / numpy.linalg.norm(sums, axis=1, keepdims=True)

    return embed


def main() -> None:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = os.environ["HF_HUB_OFFLINE"] = "1"
    replies, sys.stdout = sys.stdout, sys.stderr
    settings = json.loads(sys.argv[1])
    embed = (onnx_runtime if "graph" in settings else sentence_transformers)(**settings)
    for line in sys.stdin:
        batches, started = json.loads(line), time.perf_counter()
        vectors = [embed(batch) for batch in batches]
        print(json.dumps([time.perf_counter() - started, vectors[0][0].tolist()]), file=replies, flush=True)


if __name__ == "__main__":
    main()
