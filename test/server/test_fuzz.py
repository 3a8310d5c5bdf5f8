from support.fuzz import FLAGS, fuzz, served


def test_bodies_made_from_our_own_spec_bring_no_5xx_and_no_hang(launch, tiny_model, tmp_path):
    server = launch(*FLAGS, model=tiny_model)
    # A pause would hold every later request, as it should.
    routes = ("--exclude-path=/pause_generation", "--exclude-method=PUT")
    fuzz(server, tmp_path, *routes, "--seed=0", "--phases=fuzzing", "--mode=positive", "-n10", plausible=True)
    assert served(server).keys() >= {"/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"}
