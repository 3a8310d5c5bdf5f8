"""Many more examples than CI has time for, and invalid ones too."""

import pytest
from support.fuzz import FLAGS, fuzz, served


@pytest.mark.timeout(3600)
def test_no_body_brings_a_5xx_or_a_hang(launch, tiny_model, tmp_path, pytestconfig):
    server = launch(*FLAGS, model=tiny_model)
    seed, examples = pytestconfig.getoption("--fuzz-seed"), pytestconfig.getoption("--fuzz-examples")
    options = (f"--seed={seed}", f"--max-examples={examples}", "--phases=fuzzing", "--continue-on-failure")
    # A pause would hold every later request, so its route has a run of its own.
    fuzz(server, tmp_path, *options, "--exclude-path=/pause_generation", "--mode=positive", plausible=True)
    fuzz(server, tmp_path, *options, "--exclude-path=/pause_generation", "--mode=all", plausible=False)
    fuzz(server, tmp_path, *options, "--include-path=/pause_generation", "--mode=all", plausible=False)
    print("Answered with 200:", served(server))
