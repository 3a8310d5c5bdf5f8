"""What clients see of a real server that speculates."""

import pytest
from support.same_bits import alone, assert_same, make_load, together


@pytest.fixture(scope="module")
def speculating(launch_for_module, tiny_model):
    flags = ["--speculative-algorithm", "STANDALONE", "--speculative-draft-model-path", tiny_model]
    flags += ["--speculative-num-steps", 7, "--chunked-prefill-size", 64, "--max-total-tokens", 640]
    return launch_for_module(*flags, "--cpu-threads", 1, model=tiny_model)


def test_the_same_bits_and_acceptance_everywhere(speculating, tiny_server):
    replies = together(speculating, make_load())
    assert_same(replies, alone(tiny_server, make_load()))
    speculating.assert_balanced()
    for meta in (reply["meta_info"] for reply in replies):
        assert meta["spec_accept_rate"] == 1 and 4 < meta["spec_accept_length"] <= 8 and meta["spec_verify_ct"] > 3
    assert "spec_verify_ct" not in tiny_server.generate([5, 6])["meta_info"]
    assert speculating.http.get("/server_info").json()["internal_states"][0]["avg_spec_accept_length"] > 4
    assert "sglang:spec_accept_rate" in speculating.http.get("/metrics").text


@pytest.mark.parametrize("limit", [3, 4, 5, 40])
def test_a_stop_string_and_the_limit_inside_one_accepted_run(speculating, tiny_server, limit):
    letters = {str(token): 50 for token in range(67, 93)}
    body = {"prompt": [5, 6, 7], "temperature": 1.5, "seed": 1, "logit_bias": letters, "logprobs": 1}
    text = tiny_server.http.post("/v1/completions", json=body).json()["choices"][0]["text"]
    body |= {"stop": text[2:4], "max_tokens": limit}
    got, expected = (server.http.post("/v1/completions", json=body).json() for server in (speculating, tiny_server))
    assert (got["choices"], got["usage"]) == (expected["choices"], expected["usage"])
    assert got["choices"][0]["finish_reason"] == ("length" if limit < 4 else "stop")
    assert got["usage"]["completion_tokens"] == min(limit, 4)
