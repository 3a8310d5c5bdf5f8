"""Runs schemathesis against a server's own OpenAPI spec."""

import json
import subprocess
import sys
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

# A short context keeps the largest request that the spec allows far below the time limit.
FLAGS = ("--context-length", 512, "--allow-auto-truncate", "--max-total-tokens", "64k", "--cpu-threads", 1)
HANG_S = 60

TEXT = {"type": "string", "minLength": 1}
SCHEMAS = [{}, {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}]
# A field's values, or their schema. No values leaves it out, and `Struct.field` makes it required.
PLAUSIBLE = {
    **dict.fromkeys(("routed_dp_rank", "data_parallel_rank", "beam_width", "input_ids", "ebnf", "json_schema"), ()),
    **dict.fromkeys(("structured_outputs", "guided_json", "guided_regex", "guided_grammar", "grammar"), ()),
    **dict.fromkeys(("guided_choice", "n_cmpl", "repeat_last_n", "add_generation_prompt", "context_management"), ()),
    **dict.fromkeys(("functions", "function_call", "prefix", "partial", "guided_json_object", "random_seed"), ()),
    **dict.fromkeys(("ResponsesBody.response_format", "MessagesBody.response_format"), ()),
    **dict.fromkeys(("CountTokensBody.response_format", "ChatPart.thinking"), ()),
    **dict.fromkeys(("lora_path", "return_routed_experts"), ()),
    **dict.fromkeys(("min_tokens", "min_new_tokens", "n"), (None, 1, 3)),
    **dict.fromkeys(("ResponsesBody.n", "MessagesBody.n", "CountTokensBody.n", "custom"), ()),
    **dict.fromkeys(("stop_token_ids", "token_ids_logprob"), (None, [], [2, 324])),
    **dict.fromkeys(("parameters", "input_schema", "schema"), SCHEMAS),
    **dict.fromkeys(
        ("GenerateRequest.text", "Part.text", "ChatPart.text", "TextBlock.text", "ContentBlock.text"), TEXT
    ),
    **dict.fromkeys(("Item.content", "Item.output", "ChatMessage.content"), TEXT),
    **dict.fromkeys(("Part.type", "ChatPart.type", "TextBlock.type", "ContentBlock.type"), ("text",)),
    "Item.type": ["message", "reasoning", "function_call", "function_call_output"],
    "Item.role": ["system", "developer", "user", "assistant"],
    "ResponsesTool.type": ["function", "custom", "local_shell", "shell", "apply_patch", "tool_search"],
    "ClientTool.type": ["custom", "bash_20250124"],
    "ChatTool.type": ["function"],
    "name": ["f", "g", "h"],
    "call_id": TEXT,
    "logit_bias": [None, {"2": -100}, {"324": 100, "40": 100}],
    "regex": [None, None, "[a-z]+"],
    "stop_regex": [None, "e.", ["^a", r"\d$"]],
    "top_k": [None, -1, 1, 2**31 - 1],
    "seed": [None, 0, 2**64 - 1],
    "sampling_seed": [None, -1],
}


def narrow(name, schema):
    """Nearly every body that is merely valid is refused at the door. These reach templates, grammars and the engine."""
    if name == "Error" or "properties" not in schema:
        return
    kind, properties, required = name.rpartition(".")[2], schema["properties"], set(schema.get("required", ()))
    for field, allowed in list(properties.items()):
        key = f"{kind}.{field}" if f"{kind}.{field}" in PLAUSIBLE else field
        if allowed.get("description", "").startswith("Not supported") or PLAUSIBLE.get(key) == ():
            del properties[field]
        elif key in PLAUSIBLE:
            properties[field] = PLAUSIBLE[key] if isinstance(PLAUSIBLE[key], dict) else {"enum": PLAUSIBLE[key]}
            required |= {field} if key != field or field in ("name", "call_id") else set()
        elif (kind, field) in (("Turn", "content"), ("ChatTool", "function"), ("ChatToolCall", "function")):
            properties[field] = {"allOf": [allowed, {"not": {"type": "null"}}]}
            required.add(field)
        elif field in ("messages", "input") and kind not in ("ContentBlock", "Item"):
            properties[field] = {"allOf": [allowed, {"type": "array", "minItems": 1}]}
            required.add(field)
    schema["required"], schema["additionalProperties"] = sorted(required), False


def fuzz(server, folder, *options, plausible):
    """Fails on a 5xx, a hang, a reply that the spec does not describe, or books that do not balance afterwards."""
    spec = server.http.get("/openapi.json").json()
    # These would leave no room for later requests, as they should, or ask the hub for made-up models.
    del spec["paths"]["/release_memory_occupation"], spec["paths"]["/update_weights_from_disk"]
    del spec["paths"]["/load_lora_adapter"], spec["paths"]["/v1/load_lora_adapter"]
    del spec["paths"]["/memory_budget"]["post"]
    del spec["paths"]["/start_profile"]  # It would make folders anywhere.
    del spec["paths"]["/init_weights_update_group"]  # It would dial any port of this machine.
    if plausible:
        for name, schema in spec["components"]["schemas"].items():
            narrow(name, schema)
    (folder / "openapi.json").write_text(json.dumps(spec))
    command = [
        *(Path(sys.executable).with_name("schemathesis"), "run", "openapi.json", "--url", server.url, *options),
        "--checks=not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance",
        *(f"--request-timeout={HANG_S}", "--generation-database=none", "--suppress-health-check=all", "--no-shrink"),
    ]
    run = subprocess.run(list(map(str, command)), cwd=folder, capture_output=True, text=True)
    print(run.stdout, run.stderr)
    assert run.returncode == 0
    server.http.post("/continue_generation", json={}).raise_for_status()
    assert server.generate("Hello", max_new_tokens=2, ignore_eos=True)["meta_info"]["completion_tokens"] == 2
    server.assert_balanced()
    assert "Traceback" not in server.log


def served(server):
    """How many POSTs to each route were answered with 200."""
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return {
        sample.labels["endpoint"]: int(sample.value)
        for family in families
        for sample in family.samples
        if sample.name == "sglang:http_responses_total"
        and (sample.labels["method"], sample.labels["status_code"]) == ("POST", "200")
    }
