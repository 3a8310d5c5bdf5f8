"""What a server takes: its routes with their fields, and what holds when a setting or a field is left out."""

from compatibility.facts import literal

# /server_info gives these as the test set them, or as they were resolved for the machine and the model.
_NOT_DEFAULTS = {
    *("model_path", "tokenizer_path", "served_model_name", "port", "cpu_threads", "max_total_tokens", "context_length"),
    *("device", "dtype", "kv_cache_dtype", "kernel_backend", "kernel_detail", "attention_backend", "deterministic"),
    *("disable_overlap_schedule", "max_total_num_tokens", "max_req_input_len", "internal_states", "version", "status"),
    *("tool_call_parser", "reasoning_parser"),
}


def routes(server):
    spec = server.http.get("/openapi.json").json()
    schemas = spec["components"]["schemas"]
    for path, operations in spec["paths"].items():
        for method, operation in operations.items():
            yield (route := f"route {method.upper()} {path}")
            for parameter in operation.get("parameters", ()):
                name = f"{parameter['in']} {parameter['name']}"
                yield from fields(f"{route} {name}", parameter["schema"], schemas)
                if parameter.get("required"):
                    yield f"{route} requires {name}"
            if body := operation.get("requestBody"):
                yield from fields(f"{route} body $", body["content"]["application/json"]["schema"], schemas)


def fields(path, schema, schemas):
    """Schemas' names are left out: they are those of internal classes."""
    if "$ref" in schema:
        yield from fields(path, schemas[schema["$ref"].rpartition("/")[2]], schemas)
    yield path
    if kind := schema.get("type"):
        yield from (f"{path} takes {one}" for one in (("number", "integer") if kind == "number" else (kind,)))
    for choice in [schema["const"]] if "const" in schema else schema.get("enum", ()):
        yield f"{path} choice {literal(choice)}"
    if schema.get("default") is not None:
        yield f"{path} default {literal(schema['default'])}"
    yield from (f"{path} requires {name}" for name in schema.get("required", ()))
    inner = [(path, variant) for variant in (*schema.get("anyOf", ()), *schema.get("oneOf", ()))]
    inner += [(f"{path}.{name}", field) for name, field in schema.get("properties", {}).items()]
    inner += [(f"{path}[]", schema.get("items")), (f"{path}.*", schema.get("additionalProperties"))]
    for where, part in inner:
        if isinstance(part, dict):
            yield from fields(where, part, schemas)


def defaults(server):
    for name, value in server.http.get("/server_info").json().items():
        if name not in _NOT_DEFAULTS:
            yield f"setting {name} default {literal(value)}"
    reply = server.http.post("/v1/completions", json={"prompt": "Hi", "ignore_eos": True}).json()
    yield f"route POST /v1/completions default length {reply.get('usage', {}).get('completion_tokens')}"
    reply = server.http.post("/generate", json={"text": "Hi", "sampling_params": {"ignore_eos": True}}).json()
    yield f"route POST /generate default length {reply.get('meta_info', {}).get('completion_tokens')}"
