import json, re, pytest, torch
from pathlib import Path
from safetensors.torch import load_file, save_file
from model_executor.test_shards import PROMPTS
from model_executor.test_quantized import rewrite
from support.accuracy import *
import support.checkpoints as ck, support.quantized as q
from support.passes import Pass
from support.workers import *
from tokenizers import Tokenizer

@pytest.mark.parametrize("recipe", ["awq", "modelopt nvfp4", "w4a16"])
@pytest.mark.parametrize("k", ["gemma4", "qwen3_vl_moe"])
def test_one_by_one(tmp_path, k, recipe, monkeypatch):
    def split(folder, *a, **kw):
        f = ck.tiny_checkpoint(folder, *a, **kw); ch = {}
        for key, st in load_file(f/"model.safetensors", backend="pread").items():
            if m := re.fullmatch(r"(.*experts)\.(gate_up|down)_proj", key):
                ch[key] = None; names = m[2].split("_")
                for e, both in enumerate(st):
                    for n, h in zip(names, both.chunk(len(names))): ch[f"{m[1]}.{e}.{n}_proj.weight"] = h.clone()
        rewrite(f, ch); return f
    old = q._writer_of
    monkeypatch.setattr(q, "tiny_checkpoint", split); monkeypatch.setattr(q, "_writer_of", lambda r, key, w: None if "vis" in key else old(r, key, w))
    f = q.quantized_checkpoint(tmp_path, recipe, k)
    p = Pass(f, "reference"); assert any("experts" in n for n in p.source.encodings)
    torch.testing.assert_close(p(PROMPTS), Pass(f/"floats", "reference")(PROMPTS), atol=1e-3, rtol=0)

def test_vl_fp8_transposed(tmp_path, monkeypatch):
    old = q._writer_of
    monkeypatch.setattr(q, "_writer_of", lambda r, key, w: None if "vis" in key else old(r, key, w))
    f = q.quantized_checkpoint(tmp_path, "block fp8", "qwen3_vl_moe")
    print(json.loads((f/"config.json").read_text())["quantization_config"])
    want = Pass(f, "reference")(PROMPTS)
    rewrite(f, {n: t.mT.contiguous() for n, t in load_file(f/"model.safetensors", backend="pread").items() if ".experts." in n})
    torch.testing.assert_close(Pass(f, "reference")(PROMPTS), want, atol=1e-4, rtol=0)

HUB = Path.home()/".cache/huggingface/hub"
@pytest.mark.parametrize("name", ["HuggingFaceTB--SmolVLM-256M-Instruct", "ibm-granite--granite-3.1-1b-a400m-instruct"])
def test_real(name):
    [f] = (HUB/f"models--{name}/snapshots").iterdir()
    text = " ".join(f"On day {d}, the ledger showed {d * 37 % 101} free pages and nobody waited." for d in range(8))
    prompt = Tokenizer.from_file(str(f/"tokenizer.json")).encode(text).ids
    got = {}
    for dtype in ("float32", "auto"):
        w = load_worker(f, "cpu", dtype=dtype, max_total_tokens=1024); print(w.info.warnings, w.info.dtype)
        [o] = run_jobs(w, [Job(prompt, 1, Sampling(logprobs=True, top_logprobs=5), score_from=1)]); got[dtype] = o; del w
    exp = transformers_logprobs(f, prompt)
    for d, o in got.items():
        ids = torch.tensor([[t, *dict(x.top)] for t, x in zip(prompt[1:], o.prompt_logprobs)])
        ours = torch.tensor([[x.logprob, *dict(x.top).values()] for x in o.prompt_logprobs])
        e = (ours - exp.gather(1, ids)).abs(); print(name, d, len(prompt), "max", e.max().item(), "mean", e.mean().item())

def test_chat(launch):
    s = launch("--max-total-tokens", 2048, "--cpu-threads", 1, model="HuggingFaceTB/SmolVLM-256M-Instruct")
    print(s.log[-1500:])
    ask = lambda c: s.http.post("/v1/chat/completions", json={"messages": [{"role": "user", "content": c}], "max_tokens": 24, "temperature": 0})
    print(ask("What is the capital of France?").text)
    r = ask([{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}, {"type": "text", "text": "What?"}]); print(r.status_code, r.text)
    print(s.http.get("/model_info").text)
