import re
import socket
import subprocess
import sys


def chat(typed, *flags):
    command = [sys.executable, "-m", "ledgerserve", "chat", "--temperature", "0", *map(str, flags)]
    return subprocess.run(command, input=typed, capture_output=True, text=True, timeout=240)


def test_it_remembers_the_conversation_until_cleared(server):
    typed = "My name is Zelda.\n\nWhat is my name?\n/clear\nWhat is my name?\n"
    done = chat(typed, "--url", server.url + "/v1/", "--max-tokens", 10)

    def answer(*texts):
        messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
        reply = server.http.post(
            "/v1/chat/completions", json={"messages": messages, "temperature": 0, "max_tokens": 10}
        )
        return reply.json()["choices"][0]["message"]["content"]

    first = answer("My name is Zelda.")
    answers = first, answer("My name is Zelda.", first, "What is my name?"), answer("What is my name?")
    assert answers[1] != answers[2] and done.stdout == "".join(f"{text}\n" for text in answers)


def test_it_loads_a_model_itself_and_prints_no_control_codes(tiny_model):
    done = chat("Hello\n", tiny_model, "--max-tokens", 200, "--cpu-threads", 1)
    assert done.returncode == 0 and done.stdout.strip(), done.stderr
    assert not any(character < " " for character in done.stdout if character not in "\n\t")


def test_no_server_and_a_refusal_are_explained(tiny_server):
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        done = chat("Hello\n", "--url", f"127.0.0.1:{bound.getsockname()[1]}")
    assert done.returncode == 1 and "ledgerserve serve MODEL" in done.stderr and "Traceback" not in done.stderr
    done = chat("Hello\n", "--url", tiny_server.url, "--max-tokens", -1)
    assert done.returncode == 1 and "max_tokens" in done.stderr


def test_a_prompt_and_a_message_of_several_lines_are_one_turn_each(tiny_server):
    flags, messages = (
        ("--url", tiny_server.url, "--max-tokens", 9),
        [{"role": "user", "content": "Sum up:\n\n  a\n/clear"}],
    )
    reply = tiny_server.http.post(
        "/v1/chat/completions", json={"messages": messages, "temperature": 0, "max_tokens": 9}
    )
    expected = (
        "".join(c for c in reply.json()["choices"][0]["message"]["content"] if c.isprintable() or c in "\n\t") + "\n"
    )
    done = chat("", "Sum up:\n\n  a\n/clear", *flags)
    assert done.stdout == expected and re.fullmatch(r"\[\d tokens, [\d.]+ tokens/s, .*\]\n", done.stderr)
    assert chat("\ufeff  a\n/clear\n", *flags, "Sum", "up:").stdout == expected
    typed = chat('\ufeff"""Sum up:\r\n\r\n  a\r\n/clear\r\n"""\r\n/help\n/bye\nMore\n', *flags).stdout
    assert typed.startswith(expected) and "/clear" in typed and typed.endswith("Stops an answer\n")


def test_its_help_lists_its_own_flags_first():
    shown = chat("", "--help").stdout
    assert max(map(shown.index, ("--prompt", "--system", "--max-tokens"))) < shown.index("--model-path")
