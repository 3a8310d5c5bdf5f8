"""The files in deploy/ against a server that is started as they would. test/manual/test_deploy.py has outside tools."""

import json
import os
import re
import subprocess
import sys
import tomllib

import httpx
import pytest
from support.deploy import DEPLOY, alerts, dashboard_queries, instructions, pod
from support.server import wait_until

POD = pod()
(CONTAINER,) = POD["containers"]
CPU, CUDA = dict(instructions("cpu")), dict(instructions("cuda"))


@pytest.fixture(scope="module")
def deployed(launch_for_module, tiny_model, tmp_path_factory):
    """But on loopback, and with speculation, which the dashboard shows."""
    _, _, program, *arguments = json.loads(CPU["ENTRYPOINT"])
    arguments[arguments.index("0.0.0.0")] = "127.0.0.1"
    command = sys.executable, "-m", program, *arguments, str(tiny_model), *CONTAINER["args"][1:]
    env = os.environ | {one["name"]: one["name"].lower() for one in CONTAINER["env"]}
    flags = "--max-total-tokens", 256, "--cpu-threads", 1, "--speculative-algorithm", "NGRAM"
    return launch_for_module(*flags, model=None, command=command, env=env)


def test_the_images_agree_and_take_only_what_exists():
    root = DEPLOY.parent
    assert [CUDA[key] for key in ("ENTRYPOINT", "HEALTHCHECK", "USER")] == [
        CPU[key] for key in ("ENTRYPOINT", "HEALTHCHECK", "USER")
    ]
    assert int(CPU["EXPOSE"]) == CONTAINER["ports"][0]["containerPort"] == 30000
    extras = tomllib.loads((root / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    context = (root / ".dockerignore").read_text().split()
    for keyword, rest in instructions("cpu") + instructions("cuda"):
        for source in rest.split()[:-1] if keyword == "COPY" and "--from" not in rest else ():
            assert (root / source).exists() and f"!{source}" in context
        assert all(set(named.split(",")) <= set(extras) for named in re.findall(r"/src\[(.*?)]", rest))
        assert all(f"TORCH ?= {pin}\n" in (root / "Makefile").read_text() for pin in re.findall(r"torch==\S+", rest))


def test_the_dashboard_and_the_alerts_name_only_metrics_that_exist(deployed):
    named = set(re.findall(r"(?:sglang|ledgerserve):\w+", " ".join([*dashboard_queries(), *alerts().values()])))
    deployed.generate([5], max_new_tokens=1)
    assert len(named) > 20 and named <= set(re.findall(r"^[\w:]+", deployed.http.get("/metrics").text, re.MULTILINE))


def test_the_probes_need_no_key_and_their_times_fit_a_drain(deployed):
    def probe(kind):
        return httpx.get(deployed.url + CONTAINER[f"{kind}Probe"]["httpGet"]["path"]).status_code

    def patience_s(kind):
        return CONTAINER[f"{kind}Probe"]["periodSeconds"] * CONTAINER[f"{kind}Probe"]["failureThreshold"]

    settings = deployed.http.get("/server_info").json()
    drain_s = settings["drain_delay"] + settings["drain_timeout"]
    assert patience_s("readiness") < settings["drain_delay"] and patience_s("liveness") > settings["drain_timeout"]
    assert POD["terminationGracePeriodSeconds"] >= drain_s + 10
    assert httpx.get(f"{deployed.url}/v1/models").status_code == 401
    assert deployed.http.post("/flush_cache").status_code == 401
    assert [probe(kind) for kind in ("startup", "readiness", "liveness")] == [200] * 3
    _, *check = json.loads(CPU["HEALTHCHECK"].partition("CMD")[2].replace("http://127.0.0.1:30000", deployed.url))
    subprocess.run([sys.executable, *check], check=True)

    deployed.process.terminate()
    wait_until(lambda: probe("readiness") == 503)
    assert probe("liveness") == 200 and deployed.generate([5], max_new_tokens=1)
    assert deployed.process.wait(60) == 0
