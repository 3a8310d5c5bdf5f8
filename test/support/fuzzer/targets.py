"""The parsers' targets by name."""

from support.fuzzer import texts, wires

PARSERS = {
    target.__name__: target
    for target in (
        *(texts.replies, texts.response_templates, texts.custom_inputs, texts.tool_grammars),
        *(texts.schemas, texts.gbnf, texts.lark, texts.stops),
        *(wires.stored_entries, wires.kv_messages, wires.kv_routes, wires.node_messages),
        *(wires.handshakes, wires.signatures, wires.http),
    )
}
