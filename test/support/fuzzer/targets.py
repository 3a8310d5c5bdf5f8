"""The parsers' targets by name."""

from support.fuzzer.texts import gbnf, lark, replies, schemas, stops, tool_grammars
from support.fuzzer.wires import handshakes, http, kv_messages, kv_routes, node_messages, signatures, stored_entries

_TEXTS = replies, tool_grammars, schemas, gbnf, lark, stops
_WIRES = stored_entries, kv_messages, kv_routes, node_messages, handshakes, signatures, http
PARSERS = {target.__name__: target for target in (*_TEXTS, *_WIRES)}
