"""Checks with outside clients and data. README.md in this folder says how to run them."""

import os
from pathlib import Path

# Before the clients are imported: none of them may report to its maker.
os.environ.update(
    OPENAI_AGENTS_DISABLE_TRACING="1",
    LANGSMITH_TRACING="false",
    LANGCHAIN_TRACING_V2="false",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_DATASETS_OFFLINE="1",
    LITELLM_LOCAL_MODEL_COST_MAP="True",
    LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS="True",
)


def pytest_addoption(parser):
    parser.addoption("--openai-schema", type=Path, help="OpenAI's OpenAPI document, in JSON or YAML")
    parser.addoption("--codex", type=Path, help="the Codex program")
    parser.addoption("--claude", type=Path, help="the Claude Code program")
    parser.addoption("--llama-cpp", type=Path, help="llama.cpp's sources; its programs must be on PATH")
    parser.addoption("--models", type=Path, help="a folder of folders, each with a published config.json")
    parser.addoption("--sglang", type=Path, help="SGLang's wheel, unzipped")
    parser.addoption("--launch-commands", type=Path, help="JSON lines, each with the `args` of a command for SGLang")
    parser.addoption("--fuzz-seed", type=int, default=1, help="of the first example. The others count up from it")
    parser.addoption("--fuzz-examples", type=int, help="for each route or target")
