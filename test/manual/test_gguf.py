"""GGUF files as llama.cpp's own tools make them, and token ids as it gives them."""

import json
import random
import shutil
import subprocess
import sys

import gguf
import pytest
import regex
import sentencepiece
import torch
from support.accuracy import small_worker, transformers_logprobs
from support.checkpoints import TINY, real_checkpoint, tiny_checkpoint
from support.gguf_files import rewritten
from support.mtp import WORK, Oracle, serve_and_listen
from support.speculation import Engine
from support.workers import Job, random_tokens, run_job

from ledgerserve.architectures.files import tokenizer_json
from ledgerserve.architectures.gguf.splitting import SPLITTINGS
from ledgerserve.config.settings import Config
from ledgerserve.frontend.tokenizer import Tokenizer
from ledgerserve.protocol.sampling import Sampling

pytestmark = pytest.mark.timeout(1800)

PROMPT, SCORED = random_tokens(70), tuple(range(512))
SIZES = {"hidden_size": 256, "intermediate_size": 512}
EXPERTS = {"moe_intermediate_size": 256, "shared_expert_intermediate_size": 256, "norm_topk_prob": True}
DELTA_NET = {"linear_num_value_heads": 6, "linear_value_head_dim": 128}
GRANITE = {"mamba_d_head": 64, "mamba_expand": 2, "shared_intermediate_size": 256}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SHORT = {"original_max_position_embeddings": 32}
UNTRUNCATED_YARN = {"rope_type": "yarn", "factor": 4.0, "truncate": False} | SHORT
GLM = {"norm_topk_prob": True, "partial_rotary_factor": 0.5}
LLAMA4 = {"num_hidden_layers": 4, "no_rope_layer_interval": 4, "interleave_moe_layer_step": 2}
LLAMA4 |= {"attention_chunk_size": 8192, "floor_scale": 8192, "intermediate_size_mlp": 256}
EVERY_EXPERT = {"n_routed_experts": 4, "num_experts_per_tok": 4, "n_group": 1, "topk_group": 1}  # So no near-ties.
NEMOTRON = EVERY_EXPERT | {"mamba_head_dim": 64, "n_shared_experts": 1, "norm_topk_prob": True}
BYTE_LEVEL = "qwen3_", "glm4", "minimax", "gpt_oss", "llama4", "nemotron", "deepseek", "glm_moe", "mistral4"
LONGROPE = {"type": "longrope", "short_factor": [1 + at / 9 for at in range(24)], "long_factor": [*range(1, 25)]}
GEMMA = {"query_pre_attn_scalar": 32, "rope_theta": 10000.0, "tie_word_embeddings": True}  # What the files imply.
GEMMA3 = GEMMA | {"num_hidden_layers": 6, "sliding_window_pattern": 6, "rope_local_base_freq": 10000.0}
GEMMA4 = {"vocab_size": 32000, "num_kv_shared_layers": 0}
LATENT = {"moe_intermediate_size": 256, "n_shared_experts": 1, "norm_topk_prob": True, "routed_scaling_factor": 1.5}
LATENT |= {"kv_lora_rank": 256, "num_experts_per_tok": 8, "n_group": 1, "topk_group": 1}
YARN = {"rope_type": "yarn", "factor": 128.0, "mscale": 1.0, "mscale_all_dim": 1.0, "rope_theta": 5000.0} | SHORT
MISTRAL4 = (
    TINY["mistral4"] | LATENT | {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.1}, "text_type": "mistral4"}
)
MODELS = {  # The model type, its config.json, and flags for the converter.
    "llama 3": ("llama", {"rope_scaling": LLAMA3 | SHORT, "tie_word_embeddings": True}),
    "llama, fused": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 32}, "--fuse-qkv"),
    "mistral": ("mistral", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
    "qwen2": ("qwen2", {"rope_scaling": {"rope_type": "yarn", "factor": 4.0} | SHORT}),
    "qwen3": ("qwen3", {}, "--split-max-tensors", "9", "--no-tensor-first-split"),
    "qwen3_moe": ("qwen3_moe", {"moe_intermediate_size": 256, "norm_topk_prob": True}),
    "mixtral": ("mixtral", {"sliding_window": None}),
    "glm4_moe": ("glm4_moe", {"moe_intermediate_size": 256, "n_shared_experts": 1, "first_k_dense_replace": 1} | GLM),
    "minimax_m2": ("minimax_m2", {}),
    "gpt_oss": ("gpt_oss", {"swiglu_limit": 7.0, "swiglu_alpha": 1.702, "rope_scaling": UNTRUNCATED_YARN}),
    "llama4": ("llama4", LLAMA4 | {"rope_scaling": LLAMA3 | SHORT}),
    "nemotron_h": ("nemotron_h", NEMOTRON | {"hybrid_override_pattern": "M-*M-"}),
    "nemotron_h, experts": ("nemotron_h", NEMOTRON | {"hybrid_override_pattern": "ME*ME", "moe_latent_size": 128}),
    "deepseek_v2": ("deepseek_v2", LATENT | {"norm_topk_prob": False, "q_lora_rank": 96}),
    "deepseek_v3": (
        "deepseek_v3",
        LATENT | {"n_group": 4, "topk_group": 3, "num_experts_per_tok": 3, "scoring_func": "sigmoid"},
    ),
    # The converter of DeepSeek V3.2 asks for `add_bos_token`, which transformers 5 drops beside a tokenizer.json.
    "glm4_moe_lite": ("glm4_moe_lite", LATENT),
    "glm_moe_dsa": ("glm_moe_dsa", LATENT | {"indexer_types": ["full", "shared", "full"]}),
    "mistral4": ("mistral3", MISTRAL4),
    "qwen3_next": ("qwen3_next", EXPERTS | DELTA_NET | {"mlp_only_layers": []}, "--no-mtp"),
    "qwen3_5": ("qwen3_5", DELTA_NET | {"mtp_num_hidden_layers": 1}),
    "qwen3_5_moe": ("qwen3_5_moe", EXPERTS | DELTA_NET, "--no-mtp", "--fuse-gate-up-exps"),
    "granite": ("granitemoehybrid", GRANITE),
    "granite, dense": (
        "granitemoehybrid",
        GRANITE | {"num_local_experts": 0, "num_experts_per_tok": 0, "intermediate_size": 256},
    ),
    "granite, no mamba": (
        "granitemoehybrid",
        GRANITE | {"layer_types": ["attention"] * 3, "position_embedding_type": "rope"},
    ),
    "mamba2": ("mamba2", {"head_dim": 64}),
    "granite 3": ("granite", {}),
    "granite moe": ("granitemoe", {"intermediate_size": 256, "num_local_experts": 2}),
    "gemma 2": ("gemma2", GEMMA),
    "gemma 3": ("gemma3", GEMMA3),
    "gemma 3, text": ("gemma3_text", GEMMA3 | {"attention_bias": False}),
    "gemma 4": ("gemma4", GEMMA4 | {"moe_intermediate_size": 256, "top_k_experts": 6, "num_experts_per_tok": 6}),
    "gemma 4, small": ("gemma4_text", GEMMA4 | {"num_kv_shared_layers": 2, "vocab_size_per_layer_input": 32000}),
    "gemma 4, unified": ("gemma4_unified", GEMMA4),
    "phi-3": ("phi3", {"rope_scaling": LONGROPE, "original_max_position_embeddings": 80}),
    "ministral 3": ("ministral3", {}),
    "mistral 3": ("mistral3", {}),
    "qwen2.5-vl": ("qwen2_5_vl", {"rope_scaling": {"type": "mrope", "mrope_section": [8, 12, 12]}}),
    "qwen3-vl": ("qwen3_vl", {}),
}
RECIPES = "Q2_K Q3_K_M Q4_0 Q4_1 Q5_0 Q5_1 Q5_K_M Q6_K Q8_0 IQ4_NL IQ4_XS IQ3_S TQ2_0 MXFP4_MOE F16 BF16"
PIECES = (
    *("the", "The", "HTTPServer", "camelCase", "don't", "I'LL", "we'Ve", "'s", "'ſ", "naïve", "ÉCOLE", "e\u0301"),
    *("Привет", "мирМир", "你好", "世界", "カタカナ", "ひらがな", "한국어", "नमस्ते", "مرحبا", "สวัสดี", "ქართული"),
    *(
        "1",
        "42",
        "1234567",
        "3.14",
        "٣٤",
        "½",
        "Ⅳ",
        "🙂",
        "👨‍👩‍👧",
        "€",
        "“",
        "—",
        "…",
        "。",
        "，",
        "▁",
        "\x01",
        "\x7f",
    ),
    *(" ", " ", " ", " ", "  ", " " * 7, " " * 35, "\n", "\n\n", "\r\n", "\t", "\u00a0", "\u3000", "\u2028", "\x85"),
    *(".", ",", "!?", "(", ")", "{", "}", "/", "//", "://", "_", "-", "+=", "$", "`", "~", "\\", '"', "<", ">", "|"),
    *("<s>", "</s>", "<unk>", "<|endoftext|>", "<|im_start|>", "<|end|>", "<|user|>", "<|eot_id|>"),
)
TEXT = "".join(random.Random(0).choices(PIECES, k=20000))


@pytest.fixture(scope="module")
def sources(request):
    folder = request.config.getoption("--llama-cpp")
    assert folder and shutil.which("llama-quantize"), "Give --llama-cpp, and put llama.cpp's programs on PATH."
    return folder


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace", check=False)
    if "unknown pre-tokenizer type" in done.stderr:
        pytest.skip("This build of llama.cpp is older than the rule.")
    assert done.returncode == 0, done.stderr[-600:]
    return done.stdout


def convert(sources, folder, kind, config, *flags):
    """The converter takes a byte-level tokenizer only if it knows it, and for Qwen's later families no other kind."""
    byte_level = config.get("text_type", kind).startswith(BYTE_LEVEL)
    size = 151936 if "qwen3_5" in kind else 49152 if byte_level else 512
    tiny_checkpoint(folder, kind, **SIZES | {"vocab_size": size, "tie_word_embeddings": size > 512} | config)
    if "qwen3_5" in kind:
        (folder / "tokenizer.json").write_text(tokenizer_json(sources / "models/ggml-vocab-qwen35.gguf"), "utf-8")
    elif "gemma4" in kind:  # Its own is of the same form, and eight times as long.
        (folder / "tokenizer.json").write_text(tokenizer_json(sources / "models/ggml-vocab-llama-spm.gguf"), "utf-8")
    elif byte_level:
        text = (real_checkpoint() / "tokenizer.json").read_text("utf-8")
        for old, new in {"<repo_name>": "[gMASK]", "<reponame>": "<|user|>", "<file_sep>": "<|observation|>"}.items():
            text = text.replace(old, new)  # GLM's converter looks for these.
        (folder / "tokenizer.json").write_text(text, "utf-8")
    else:
        (folder / "tokenizer.json").unlink()
        options = {"model_type": "bpe", "vocab_size": 512, "byte_fallback": True, "minloglevel": 2}
        lines = iter(TEXT.split("\n"))
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_prefix=folder / "tokenizer", **options)
    converter = sources / "convert_hf_to_gguf.py"
    run(sys.executable, converter, folder, "--outtype=f32", f"--outfile={folder}/F.gguf", *flags)
    return min(folder.glob("F*.gguf"))


def logprobs(path, **settings):
    job = Job(PROMPT, 0, Sampling(logprobs=True, token_ids_logprob=SCORED), score_from=1)
    outcome = run_job(small_worker(path, "cpu", **settings), job, chunk=33)
    return torch.tensor([one.of_token_ids for one in outcome.prompt_logprobs])


def assert_quantized_matches(whole, recipe):
    """Against the same file, widened by the gguf package."""
    run("llama-quantize", whole, quantized := whole.with_name(f"{recipe}.gguf"), recipe, 1)

    def widened(tensor):
        return gguf.dequantize(tensor.data, tensor.tensor_type), gguf.GGMLQuantizationType.F32

    dense = {"json_model_override_args": {"index_topk": len(PROMPT)}}  # Or rounding would change an indexer's choice.
    expected = logprobs(rewritten(quantized, whole.with_name("widened.gguf"), tensor=widened), **dense)
    torch.testing.assert_close(logprobs(quantized, **dense), expected, atol=0.25, rtol=0)


@pytest.mark.parametrize("name", MODELS)
def test_each_family_matches_transformers(sources, tmp_path, name):
    path = convert(sources, tmp_path, *MODELS[name])
    torch.testing.assert_close(logprobs(path), transformers_logprobs(tmp_path, PROMPT)[:, SCORED], atol=2e-3, rtol=0)
    assert_quantized_matches(path, "Q4_K_M")


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_next", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa"])
def test_each_mtp_head_matches_transformers(sources, tmp_path, name):
    kind, config, *_ = MODELS[name]
    engine = Engine(convert(sources, tmp_path, kind, config | {"mtp": "random"}), "NEXTN", steps=2)
    Oracle(tmp_path).assert_heard(WORK, *serve_and_listen(engine, WORK))


@pytest.fixture(scope="module")
def granite(sources, tmp_path_factory):
    """Every token goes to all of its experts, or rounding could change the choice."""
    config = GRANITE | {"num_local_experts": 2, "intermediate_size": 256}
    return convert(sources, tmp_path_factory.mktemp("granite"), "granitemoehybrid", config)


@pytest.mark.parametrize("recipe", RECIPES.split())
def test_each_recipe(granite, recipe):
    assert_quantized_matches(granite, recipe)


def test_the_ids_of_a_converted_sentencepiece_model(granite, tmp_path):
    assert_same_ids(granite, tmp_path / "text")


def assert_same_ids(path, text_file, text=TEXT):
    text_file.write_bytes(text.encode())
    theirs = json.loads(run("llama-tokenize", "-m", path, "-f", text_file, "--ids", "--no-escape"))
    tokenizer = Tokenizer(Config(), path)
    ours = tokenizer.encode(text)
    at = next((at for at, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), min(len(ours), len(theirs)))
    near = ([tokenizer.token_text(token) for token in ids[max(at - 3, 0) : at + 6]] for ids in (ours, theirs))
    assert (same := ours == theirs), (same, *near)


VOCABULARIES = (
    "aquila baichuan command-r deepseek-coder deepseek-llm falcon gemma-4 gpt-2 gpt-neox llama-bpe llama-spm mpt "
    "phi-3 qwen2 qwen35 refact starcoder"
)


@pytest.mark.parametrize("name", VOCABULARIES.split())
def test_the_ids_of_each_vocabulary(sources, tmp_path, name):
    """After Phi-3's special tokens llama.cpp drops only ASCII spaces. We drop all kinds, as transformers does."""
    text = regex.sub(r"[^\S \t\r\n]", "", TEXT) if name == "phi-3" else TEXT
    assert_same_ids(sources / f"models/ggml-vocab-{name}.gguf", tmp_path / "text", text)


@pytest.mark.parametrize("rule", {splitting: name for name, splitting in reversed(SPLITTINGS.items())}.values())
def test_the_ids_of_each_splitting_rule(sources, tmp_path, rule):
    """On a vocabulary with long tokens in many scripts, so that a cut in another place gives other ids."""
    source = sources / "models/ggml-vocab-llama-bpe.gguf"
    path = rewritten(source, tmp_path / "vocabulary.gguf", {"tokenizer.ggml.pre": rule})
    # Build 9222 takes no mark for a letter in the rules with cases, and no tilde for a symbol. Later ones do.
    mended = {"gpt-4o": r"\p{M}", "tekken": r"\p{M}", "deepseek-v3": "~"}
    assert_same_ids(path, tmp_path / "text", regex.sub(mended[rule], "", TEXT) if rule in mended else TEXT)
