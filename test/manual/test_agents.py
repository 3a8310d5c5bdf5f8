"""Codex and Claude Code through turns that call a tool, against a model that recites the call. Needs root.

All run in a network namespace with only loopback. An agent gets a scratch home folder and none of our environment.
"""

import json
import os
import shutil
import subprocess

import pytest
from support.scripted import TEMPLATE, scripted_checkpoint
from support.server import COMMAND

PATCH = "*** Begin Patch\n*** Add File: made.txt\n+by a patch\n*** End Patch\n"
# The character that ends the prompt, which is the user's last, and the call that follows it.
CALLS = {
    "!": {"name": "exec_command", "arguments": {"cmd": "echo by a command > made.txt"}},
    "?": {"name": "apply_patch", "arguments": {"input": PATCH}},
    ";": {"name": "goals__get_goal", "arguments": {}},
    "%": {"name": "Bash", "arguments": {"command": "echo by a command > made.txt"}},
}
ANSWER = "All is done."
ENDING = (
    "{% set last = messages | rejectattr('role', 'in', ['system', 'developer']) | list | last %}"
    "{% if add_generation_prompt %}{{ '=' if last.role == 'tool' else last.content[-1] }}{% endif %}"
)
CONFIG = """
model_provider = "ledgerserve"
model_context_window = 131072
check_for_update_on_startup = false

[model_providers.ledgerserve]
name = "ledgerserve"
base_url = "{url}/v1"
wire_api = "responses"

[analytics]
enabled = false

[feedback]
enabled = false
"""
ISOLATED = "unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"


@pytest.fixture(scope="module")
def isolated(request, launch_for_module, tmp_path_factory):
    if not (request.config.getoption("--codex") or request.config.getoption("--claude")):
        pytest.skip("give --codex or --claude")
    scripts = {end: [f"\n<tool_call>{json.dumps(call)}</tool_call>"] for end, call in CALLS.items()}
    scripts["="] = [ANSWER]
    model = scripted_checkpoint(
        tmp_path_factory.mktemp("model"), scripts, TEMPLATE + ENDING, max_position_embeddings=2**17
    )
    return launch_for_module("--max-total-tokens", "256k", model=model, command=(*ISOLATED, *COMMAND))


@pytest.fixture
def run(request, isolated, tmp_path):
    """Gives the JSON lines that an agent prints."""
    namespace = f"/proc/{isolated.process.pid}/ns/net"
    assert os.readlink(namespace) != os.readlink("/proc/self/ns/net")

    def run(option, flags, prompt, **settings):
        if not (path := request.config.getoption(option)):
            pytest.skip(f"give {option}")
        # npm's launcher may be a script that would look for node on the PATH.
        program = [shutil.which("node"), path.resolve()] if path.resolve().suffix == ".js" else [path.resolve()]
        done = subprocess.run(
            [shutil.which("nsenter"), f"--net={namespace}", *program, *flags],
            input=prompt,
            env={"HOME": str(tmp_path), **settings},
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=300,
        )
        print(done.stdout, done.stderr[-2000:])
        return [json.loads(line) for line in done.stdout.splitlines()]

    return run


@pytest.fixture
def codex(run, isolated, tmp_path):
    (tmp_path / ".codex").mkdir()
    (tmp_path / ".codex/config.toml").write_text(CONFIG.format(url=isolated.url))
    flags = "exec", "--json", "--skip-git-repo-check", "--sandbox", "danger-full-access", "--model"
    return lambda model, prompt: run("--codex", [*flags, model, "-"], prompt)


@pytest.fixture
def claude(run, isolated):
    settings = {
        "ANTHROPIC_BASE_URL": isolated.url,
        "ANTHROPIC_AUTH_TOKEN": "none",
        "ANTHROPIC_MODEL": "local",
        "ANTHROPIC_DEFAULT_HAIKU_MODEL": "local",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": "131072",
        "PATH": os.defpath,
    }
    flags = "--print", "--output-format", "json", "--permission-mode", "acceptEdits", "--allowedTools", "Bash"
    return lambda prompt: run("--claude", flags, prompt, **settings)[-1]


def assert_answered(events):
    *_, answer, end = events
    assert (answer["item"]["text"], end["type"]) == (ANSWER, "turn.completed")
    # Two requests, the second of which finds the first one's prompt in the cache.
    assert end["usage"]["cached_input_tokens"] > 0.48 * end["usage"]["input_tokens"]


def test_a_function_is_called(codex, tmp_path):
    assert_answered(codex("local", "Make a file!"))
    assert (tmp_path / "made.txt").read_text() == "by a command\n"


def test_a_custom_tool_with_a_grammar_is_called(codex, tmp_path):
    assert_answered(codex("gpt-5.5", "Can you make a file?"))  # Codex offers apply_patch only to models that it knows.
    assert (tmp_path / "made.txt").read_text() == "by a patch\n"


def test_a_tool_in_a_namespace_is_called(codex, tmp_path):
    assert_answered(codex("local", "Look at the goal;"))
    (log,) = tmp_path.glob(".codex/sessions/**/*.jsonl")
    items = [json.loads(line)["payload"] for line in log.read_text().splitlines()]
    (result,) = [item for item in items if item.get("type") == "function_call_output"]
    assert json.loads(result["output"])["goal"] is None


def test_an_overflow_is_recognised(codex):
    assert "ran out of room" in codex("local", "long " * 80_000)[-1]["error"]["message"]


def test_claude_code_calls_a_tool(claude, tmp_path):
    result = claude("Make a file%")
    assert (result["result"], (tmp_path / "made.txt").read_text()) == (ANSWER, "by a command\n")
    assert result["modelUsage"]["local"]["contextWindow"] == 131072
    assert result["usage"]["cache_read_input_tokens"] > 0.9 * result["usage"]["input_tokens"]


def test_claude_code_recognises_an_overflow(claude):
    assert claude("Q" * 100_000)["result"].startswith("Prompt is too long")
