"""A few examples of each of the fuzzer's targets. test/manual/test_long_fuzz.py runs many."""

import pytest
from support.fuzzer.bodies import VALID, bodies_of
from support.fuzzer.engine import Resident, run
from support.fuzzer.targets import PARSERS


@pytest.mark.parametrize("name", PARSERS)
def test_a_parser_raises_only_its_own_errors(name):
    outcomes = run(PARSERS[name], seed=0, examples=60)
    assert outcomes[True] and outcomes[False]


def test_a_body_brings_no_5xx(tiny_server):
    outcomes = run(bodies_of(tiny_server), seed=0, examples=150, memory=Resident(tiny_server))
    assert min(outcomes[True], outcomes[False]) > 40


def test_every_route_with_a_body_is_fuzzed_from_a_valid_one(tiny_server):
    paths = tiny_server.http.get("/openapi.json").json()["paths"]
    routes = {path: methods["post"] for path, methods in paths.items() if "requestBody" in methods.get("post", ())}
    # Mutated, these would look a path up on the hub, dial an address, and write to any folder.
    reaching_out = {"/update_weights_from_disk", "/init_weights_update_group", "/start_profile"}
    assert routes.keys() - dict(VALID).keys() == reaching_out
    for route, body in VALID:
        if routes[route]["tags"] != ["admin"]:
            assert (reply := tiny_server.http.post(route, json=body)).is_success, reply.text
