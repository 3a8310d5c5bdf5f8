"""A start that cannot work ends with a few lines, the remedy and a non-zero status."""

import json
import shlex
import socket
import subprocess
import sys

import pytest
from support.checkpoints import tiny_checkpoint


def refused(*argv):
    command = [sys.executable, "-m", "ledgerserve", "serve", "--port", "0", *map(str, argv)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 2 and "Traceback" not in done.stderr and len(done.stderr.splitlines()) <= 4, done.stderr
    return done.stderr


@pytest.mark.parametrize(("name", "said"), [("not a/model name", "Check the spelling"), ("/no/such", "Check the path")])
def test_a_wrong_model_name(name, said):
    assert said in refused(name)


def test_an_unsupported_architecture(tmp_path):
    folder = tiny_checkpoint(tmp_path, architectures=["WhisperForConditionalGeneration"], model_type="whisper")
    assert "WhisperForConditionalGeneration" in refused(folder)


def test_a_busy_port(tiny_model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "pick another with --port" in refused(tiny_model, "--port", taken.getsockname()[1])


def test_too_small_a_budget(tiny_model):
    assert "--memory-budget" in refused(tiny_model, "--memory-budget", "100kB")


def test_the_summary_names_the_back_end_and_its_curl_line_works(server):
    assert "Back end  cpu" in server.log and "KV pool" in server.log
    _, url, _, _, _, body = shlex.split(next(line for line in server.log.splitlines() if line.startswith("curl ")))
    reply = server.http.post(url, json=json.loads(body) | {"max_tokens": 8, "temperature": 0})
    assert reply.json()["choices"][0]["message"]["content"].startswith("Hello")


def test_ranks_can_start_before_the_routes_are_imported():
    probe = "import sys, ledgerserve.commands.serve; print('fastapi' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", probe], text=True) == "False\n"
