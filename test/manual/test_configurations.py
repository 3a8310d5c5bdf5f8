"""Published configurations, shrunk and with dummy weights: each starts a server and answers a chat."""

import json
import shutil

import pytest
from support.checkpoints import VOCAB_SIZE, tiny_checkpoint

from ledgerserve.architectures.files import read_json_object
from ledgerserve.architectures.reader import read_model_spec
from ledgerserve.architectures.spec import check_model
from ledgerserve.config.settings import Config
from ledgerserve.protocol.errors import ConfigError

LAYERS, HEADS = 6, 4  # Enough layers for one of each kind. Heads keep their size.
AT_MOST = {  # Widths stay multiples of 128, for quantized groups.
    256: "intermediate_size intermediate_size_mlp shared_intermediate_size",
    128: "moe_intermediate_size shared_expert_intermediate_size moe_shared_expert_intermediate_size",
    16: "num_experts num_local_experts n_routed_experts",
    8: "mamba_num_heads",
    4: "linear_num_value_heads index_n_heads",
    2: "linear_num_key_heads n_groups mamba_n_groups",
    1: "num_global_key_value_heads",
    3: "num_kv_shared_layers",
}


def pytest_generate_tests(metafunc):
    models = metafunc.config.getoption("--models")
    folders = sorted(path.parent for path in models.glob("*/config.json")) if models else []
    metafunc.parametrize("published", folders, ids=lambda folder: folder.name)


def shrunk(config):
    small = {key: value for key, value in config.items() if not key.endswith("_token_id")}
    small |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    if "text_config" in config:
        return small | {"text_config": shrunk(config["text_config"])}
    layers, heads = config["num_hidden_layers"], config.get("num_attention_heads")
    for key, value in config.items():
        is_by_layer = isinstance(value, list) and ("layer" in key or key.endswith(("_types", "_ratios")))
        if key == "hybrid_override_pattern" or (is_by_layer and len(value) >= layers):
            small[key] = value[:LAYERS]
    for most, keys in AT_MOST.items():
        small |= {key: min(config[key], most) for key in keys.split() if config.get(key)}
    small |= {"num_hidden_layers": LAYERS, "hidden_size": 256, "vocab_size": VOCAB_SIZE}
    if heads:
        small |= {"num_attention_heads": HEADS}
        small |= {"num_key_value_heads": HEADS if config.get("num_key_value_heads", heads) == heads else 2}
        if not config.keys() & {"head_dim", "kv_lora_rank"}:
            small["hidden_size"] = HEADS * config["hidden_size"] // heads
    if "mamba_expand" in config:
        small["mamba_n_heads"] = config["mamba_expand"] * small["hidden_size"] // config["mamba_d_head"]
    return small


def test_it_answers(published, tmp_path, launch):
    """A model that is refused at its full size is an expected failure, with the reason."""
    try:
        check_model(Config(), read_model_spec(published, Config()))
    except ConfigError as error:
        pytest.xfail(str(error))
    folder = tiny_checkpoint(tmp_path / "model")  # For its tokenizer.
    (folder / "model.safetensors").unlink()
    for name in ("chat_template.jinja", "hf_quant_config.json"):
        if (published / name).exists():
            shutil.copy(published / name, folder)
    (folder / "config.json").write_text(json.dumps(shrunk(read_json_object(published / "config.json"))))
    server = launch("--load-format", "dummy", "--max-total-tokens", 4096, "--cpu-threads", 1, model=folder)
    body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8, "ignore_eos": True}
    reply = server.http.post("/v1/chat/completions", json=body)
    assert reply.status_code == 200 and reply.json()["usage"]["completion_tokens"] == 8, reply.text
    info = server.http.get("/server_info").json()
    print(f"{published.name}: {info['model_impl']}, {info['weight_format']}")
