"""The replies of the routes that describe a server or command it."""

from compatibility.generation import bodies
from compatibility.replies import ask

_HIDDEN = "/", "/openapi.json"
_OPEN = "/health", "/health_generate", "/ready", "/metrics"
_READS = "/v1/models", "/model_info", "/server_info", "/v1/loads", "/get_load", "/ledger", "/memory_budget", "/tenants"


def reads(server, case):
    for route in (*_HIDDEN, *_OPEN, *_READS, f"/v1/models/{server.model}"):
        yield from ask(server, case, route, method="GET")


def older_names(server, case):
    for route in ("/get_model_info", "/get_server_info"):
        yield from ask(server, case, route, method="GET")


def without_a_key(server):
    for route in _OPEN:
        yield from ask(server, "wrong key", route, method="GET", headers={"Authorization": "Bearer wrong"})


def controls(server, case, **named):
    for method in ("GET", "POST"):
        yield from ask(server, case, "/flush_cache", method=method, params={"timeout": 30})
        yield from ask(server, case, "/release_memory_occupation", method=method, params=named)
        yield from ask(server, case, "/resume_memory_occupation", method=method, params=named)
    yield from ask(server, case, "/abort_request", {"rid": "none"})
    yield from ask(server, case, "/pause_generation")
    yield from ask(server, case, "/continue_generation")
    budget = server.http.get("/memory_budget").json().get("budget_bytes")
    yield from ask(server, case, "/memory_budget", {"budget_bytes": budget})
    yield from ask(server, f"{case}, refused", "/memory_budget", {"budget_bytes": 1})
    update = "/update_weights_from_disk"
    yield from ask(server, case, update, {"model_path": server.model, **named})
    yield from ask(server, f"{case}, refused", update, {"model_path": f"{server.model}/config.json", **named})


def naming(server):
    """A model is chosen in the body or in the query, which /openapi.json does not say."""
    for route, body in bodies(1).items():
        # Only the status: what a random model says decides the other facts.
        yield next(ask(server, "model in the body", route, body | {"model": server.model}))
        yield next(ask(server, "model in the query", route, body, params={"model": server.model}))
        yield from ask(server, "no model named", route, body)
        yield from ask(server, "unknown model", route, body | {"model": "none"})
    ranks = server.http.get("/ledger", params={"model": server.model}).json().get("ranks", ())
    yield f"reply GET /ledger (model in the query) lists {len(ranks)} rank"
