"""The target for request bodies. It starts from valid requests, which go further than those made from a spec."""

import json
import re
import time

import httpx
from support.dialects import strict_json
from support.fuzzer import mutations
from support.fuzzer.engine import HANG_S, Hang
from support.fuzzer.texts import GBNF, SCHEMA_WORDS, SCHEMAS

SERVER_FAULTS = r'"(?:server_error|api_error)"'  # How the dialects name a 500 once a stream has begun.
SCHEMA, TEXT, RULE = SCHEMAS[1], {"type": "text", "text": "Hi"}, 'start: "a" start?'
SAMPLING = {"temperature": 0.7, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "frequency_penalty": 0.5}
SAMPLING |= {"repetition_penalty": 1.1, "logit_bias": {"40": 2.0}, "stop": ["ab"], "stop_regex": r"\d{2}"}
CHAT = {
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [TEXT], "name": "a"},
        {
            "role": "assistant",
            "reasoning_content": "Hm.",
            "tool_calls": [{"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"code": "1"}'}}],
        },
        {"role": "tool", "tool_call_id": "1", "content": "Done."},
    ],
    "tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA, "strict": True}}],
    "chat_template_kwargs": {"enable_thinking": True},
}
MESSAGES = {
    "system": [TEXT],
    "messages": [
        {"role": "user", "content": [{"type": "document", "source": {"type": "text", "data": "A"}, "title": "B"}]},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Hm.", "signature": ""},
                {"type": "tool_use", "id": "1", "name": "f", "input": {"code": "1"}},
            ],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [TEXT], "is_error": True}]},
    ],
    "tools": [{"name": "f", "input_schema": SCHEMA}],
    "tool_choice": {"type": "tool", "name": "f"},
    "thinking": {"type": "enabled"},
    "context_management": {
        "edits": [
            {"type": "clear_thinking_20251015", "keep": {"type": "thinking_turns", "value": 1}},
            {"type": "clear_tool_uses_20250919", "trigger": {"type": "tool_uses", "value": 1}},
        ]
    },
}
RESPONSES = {
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
        {"type": "function_call", "call_id": "1", "name": "f", "namespace": "n", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "Done."},
        {"type": "shell_call", "call_id": "2", "action": {"commands": ["true"]}},
        {"type": "shell_call_output", "call_id": "2", "output": [{"stdout": "", "outcome": {"exit_code": 0}}]},
    ],
    "tools": [
        {"type": "namespace", "name": "n", "tools": [{"type": "function", "name": "f", "parameters": SCHEMA}]},
        {
            "type": "custom",
            "name": "g",
            "format": {"type": "grammar", "syntax": "lark", "definition": RULE},
        },
    ],
    "tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [{"type": "custom", "name": "g"}]},
}
ASKED = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3}
FORMAT = {"type": "json_schema", "schema": SCHEMAS[0]}
NATIVE = {"max_new_tokens": 3, "min_new_tokens": 1, "sampling_seed": 1, "stop_token_ids": [2]}
SCORES = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2, "token_ids_logprob": [1, 2]}
VALID = [
    ("/v1/chat/completions", CHAT | {"max_tokens": 3, "tool_choice": "required", "parallel_tool_calls": False}),
    ("/v1/chat/completions", ASKED | SAMPLING | {"n": 2, "seed": 1, "logprobs": True, "top_logprobs": 2}),
    ("/v1/chat/completions", ASKED | {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}),
    ("/v1/completions", SAMPLING | {"prompt": ["Hi", "é"], "max_tokens": 3, "echo": True, "logprobs": 2, "rid": "a"}),
    ("/v1/completions", {"prompt": [[5, 6]], "max_tokens": 3, "ebnf": GBNF, "priority": 1, "cache_salt": "a"}),
    ("/v1/responses", RESPONSES | {"max_output_tokens": 3, "metadata": {"a": "b"}}),
    ("/v1/responses", {"input": "Hi", "max_output_tokens": 3, "top_logprobs": 1, "text": {"format": FORMAT}}),
    ("/v1/messages", MESSAGES | {"max_tokens": 3}),
    ("/v1/messages", ASKED | {"stop_sequences": ["ab"], "output_config": {"format": FORMAT, "effort": "low"}}),
    ("/v1/messages/count_tokens", MESSAGES),
    ("/generate", SCORES | {"text": "Hi", "sampling_params": SAMPLING | NATIVE, "return_text_in_logprobs": True}),
    ("/generate", {"input_ids": [[5], [6]], "rid": ["a", "b"], "sampling_params": [NATIVE | {"regex": "a+"}, NATIVE]}),
    ("/v1/score", {"query": "Hi", "items": ["a", "é"], "label_token_ids": [1, 2], "apply_softmax": True}),
    ("/v1/score", {"query": [5], "items": [[6]], "label_token_ids": [[1]], "return_token_logprobs": True}),
    ("/tokenize", CHAT),
    ("/v1/tokenize", {"prompt": ["Hi", ""], "add_special_tokens": False}),
    ("/detokenize", {"tokens": [[5, 200], []], "skip_special_tokens": False}),
    ("/v1/detokenize", {"tokens": [5, 200]}),
    ("/api/chat", {"messages": [{"role": "user", "content": "Hi"}], "format": "json", "options": {"num_predict": 3}}),
    ("/api/generate", {"prompt": "Hi", "system": "a", "logprobs": True, "options": {"num_predict": 3, "stop": ["é"]}}),
    ("/api/show", {"model": "a"}),
    ("/configure_logging", {"log_requests": False, "log_requests_level": 1, "log_requests_format": "json"}),
    ("/update_weight_version", {"new_version": "a", "abort_all_requests": False}),
    ("/begin_weight_update", {}),
    ("/end_weight_update", {}),
    # No group has been made, and these are no tensors, so the weights stay.
    ("/update_weights_from_distributed", {"names": ["a"], "dtypes": ["float32"], "shapes": [[2]], "group_name": "a"}),
    ("/update_weights_from_tensor", {"serialized_named_tensors": ["YQ=="], "load_format": "safetensors"}),
    ("/destroy_weights_update_group", {"group_name": "a"}),
    ("/abort_request", {"rid": "a", "abort_all": False}),
    ("/pause_generation", {"mode": "retract"}),
    ("/release_memory_occupation", {"tags": ["kv_cache"]}),
    ("/resume_memory_occupation", {"tags": ["kv_cache", "weights"]}),
    ("/memory_budget", {"budget_bytes": 2**30}),
    ("/phase_flip", {"direction": "pp_to_tp"}),
    # Without --enable-lora these are refused before their path is looked up.
    *((f"{at}/load_lora_adapter", {"lora_name": "a", "lora_path": "/none", "pinned": True}) for at in ("", "/v1")),
    *((f"{at}/unload_lora_adapter", {"lora_name": "a"}) for at in ("", "/v1")),
]


def with_adapters(base, folder):
    """Valid bodies for a server that has the adapters a and b, and is offline, so that no path reaches the hub."""
    return [
        ("/v1/chat/completions", ASKED | {"model": f"{base}:a", "n": 2}),
        ("/v1/completions", {"model": "b", "prompt": ["Hi", "é"], "max_tokens": 3, "lora_path": ["a", None]}),
        ("/v1/messages", ASKED | {"model": "a"}),
        ("/generate", {"text": ["Hi", "é", "a"], "lora_path": ["a", "b", "c"], "sampling_params": NATIVE}),
        ("/v1/score", {"query": "Hi", "items": ["a"], "label_token_ids": [1], "lora_path": "b"}),
        ("/load_lora_adapter", {"lora_name": "c", "lora_path": str(folder), "pinned": False, "load_inplace": True}),
        ("/unload_lora_adapter", {"lora_name": "c"}),
    ]


def bodies_of(server, valid_bodies=VALID):
    """The target for this server. It undoes what an admin route has done, so the server may be a shared one."""
    spec = server.http.get("/openapi.json").json()["components"]["schemas"]
    fields = [field for schema in spec.values() for field in schema.get("properties", {}).items()]
    # A KV transfer is the one thing in a body that could make a server call out.
    listed = [(name, one) for name, schema in fields if "bootstrap" not in name for one in _values(schema)]
    donors, budget = mutations.members([body for _, body in valid_bodies]), server.http.get("/memory_budget").json()
    words = [*SCHEMA_WORDS, *(one for _, one in listed + donors if isinstance(one, str))]
    logging = server.http.get("/configure_logging").json()
    undoing = {
        "/pause_generation": ("/continue_generation", {}),
        "/release_memory_occupation": ("/resume_memory_occupation", {}),
        "/memory_budget": ("/memory_budget", {"budget_bytes": budget["budget_bytes"]}),
        "/configure_logging": ("/configure_logging", logging),
        "/update_weight_version": ("/update_weight_version", {"new_version": "default"}),
        "/begin_weight_update": ("/end_weight_update", {}),
    }

    def bodies(rng):
        route, valid = rng.choice(valid_bodies)
        body = mutations.value(rng, valid | {"stream": rng.random() < 0.4}, rng.choice([donors, listed]), words)
        data = mutations.json_bytes(rng, body)
        try:
            with server.http.stream("POST", route, content=data, timeout=HANG_S) as reply:
                _check(reply, _read(server, reply))
        except (AssertionError, ValueError, Hang, httpx.TransportError) as error:
            error.add_note(f"{route} {data[:4000]}\n{server.log[-3000:]}")
            raise
        if route in undoing and reply.is_success:
            server.http.post(undoing[route][0], json=undoing[route][1]).raise_for_status()
        return reply.is_success

    return bodies


def _read(server, reply):
    """The server keeps a waiting reply alive with blank bytes. A body may also ask for minutes of tokens."""
    pieces, pools, deadline_s = [], None, time.monotonic() + HANG_S
    for piece in reply.iter_bytes():
        pieces.append(piece)
        if time.monotonic() > deadline_s:
            if pools == (pools := server.stats()["pools"]):
                raise Hang(f"the reply has not ended, and no page has moved for {HANG_S} s")
            deadline_s = time.monotonic() + HANG_S
    return b"".join(pieces).decode()


def _check(reply, text):
    assert reply.status_code < 500, text
    kind = reply.headers.get("content-type", "")
    if kind.startswith("application/json"):
        strict_json(text)
    elif kind.startswith("text/event-stream"):
        events = [strict_json(line[6:]) for line in text.split("\n") if line.startswith("data: {")]
        failure = json.dumps(events[-1].get("error") or events[-1].get("response", {}).get("error"))
        assert not re.search(SERVER_FAULTS, failure), failure


def _values(schema):
    """Some that a field of the spec may take."""
    by_type = {"boolean": [True, False], "integer": [0, 2], "number": [0.5], "string": ["", "a"], "array": [[]]}
    for option in schema.get("anyOf", [schema]):
        yield from option.get("enum") or by_type.get(option.get("type"), [{}])
        yield from (option[bound] for bound in ("minimum", "maximum") if bound in option)
