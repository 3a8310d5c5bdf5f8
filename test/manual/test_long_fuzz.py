"""Many more examples than CI has time for, and invalid ones too."""

import pytest
from support.fuzz import FLAGS, fuzz, served
from support.fuzzer.bodies import bodies_of
from support.fuzzer.engine import Resident, run
from support.fuzzer.targets import PARSERS


@pytest.mark.timeout(0)
@pytest.mark.parametrize("name", [*PARSERS, "bodies"])
def test_target(name, request, pytestconfig):
    seed, examples = pytestconfig.getoption("--fuzz-seed"), pytestconfig.getoption("--fuzz-examples") or 10_000
    if name in PARSERS:
        outcomes = run(PARSERS[name], seed, examples)
    else:
        server = request.getfixturevalue("tiny_server")
        outcomes = run(bodies_of(server), seed, examples, Resident(server))
        server.assert_balanced()
        assert "Traceback" not in server.log
    print(f"Accepted {outcomes[True]}, and refused {outcomes[False]}.")


@pytest.mark.timeout(3600)
def test_no_body_brings_a_5xx_or_a_hang(launch, tiny_model, tmp_path, pytestconfig):
    server = launch(*FLAGS, model=tiny_model)
    seed, examples = pytestconfig.getoption("--fuzz-seed"), pytestconfig.getoption("--fuzz-examples") or 100
    options = (f"--seed={seed}", f"--max-examples={examples}", "--phases=fuzzing", "--continue-on-failure")
    # A pause would hold every later request, so its route has a run of its own.
    fuzz(server, tmp_path, *options, "--exclude-path=/pause_generation", "--mode=positive", plausible=True)
    fuzz(server, tmp_path, *options, "--exclude-path=/pause_generation", "--mode=all", plausible=False)
    fuzz(server, tmp_path, *options, "--include-path=/pause_generation", "--mode=all", plausible=False)
    print("Answered with 200:", served(server))
