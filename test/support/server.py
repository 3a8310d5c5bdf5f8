"""Real servers for tests: separate processes on a free loopback port."""

import contextlib
import json
import re
import subprocess
import sys
import time
from pathlib import Path

import httpx
import psutil

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
START_TIMEOUT_S = 240
COMMAND = sys.executable, "-m", "ledgerserve.launch_server"


def wait_until(condition, timeout_s=60, what="the condition"):
    """Gives the first true value of `condition()`."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{what} did not come about in {timeout_s} s"
        time.sleep(0.02)
    return value


class Server:
    """`http` is a client with the server's base URL, and with its API key if it has one."""

    def __init__(self, log_path: Path, model, *flags, env=None, wait=True, command=COMMAND, verify=True):
        flags = [str(flag) for flag in flags]
        command = [*command, *(("--model-path", str(model)) if model else ()), "--port", "0", *flags]
        self.model, self._log_path, self.http, self._verify = str(model), log_path, None, verify
        self._key = flags[flags.index("--api-key") + 1] if "--api-key" in flags else None
        self._key = self._key or (env or {}).get("LEDGERSERVE_API_KEY")
        with log_path.open("wb") as log:
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=env)
        if wait:
            self.wait_for_start()

    def wait_for_start(self):
        try:
            self.url = wait_until(self._announced_url, START_TIMEOUT_S, "the start")
        except BaseException:
            self.stop()
            raise
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        self.http = httpx.Client(base_url=self.url, timeout=240, headers=headers, verify=self._verify)
        return self

    def _announced_url(self):
        assert self.process.poll() is None, f"the server exited:\n{self.log}"
        found = re.search(r"URL +(\S+)\n", self.log)
        return found and found[1]

    @property
    def log(self):
        return self._log_path.read_text(errors="replace")

    def rank(self, number):
        """A rank's process, or None before it has started."""
        for child in psutil.Process(self.process.pid).children():
            with contextlib.suppress(psutil.NoSuchProcess):
                if "ledgerserve.runtime.rank_main" in (words := child.cmdline()) and words[-1] == str(number):
                    return child
        return None

    def scheduler(self):
        return self.rank(0)

    def ledger(self):
        return self.http.get("/ledger").json()["ranks"]

    def stats(self):
        """Of the first DP rank, but `running` and `waiting` count those of all."""
        ranks = self.ledger()
        return ranks[0] | {state: sum(stats[state] for stats in ranks) for state in ("running", "waiting")}

    def wait_for(self, condition):
        """Gives the first books that meet the condition."""
        return wait_until(lambda: condition(stats := self.stats()) and stats, what="a state of the books")

    def generate(self, prompt, lora_path=None, **sampling_params):
        """One reply of /generate, with logprobs. Greedy unless told otherwise."""
        field = "text" if isinstance(prompt, str) else "input_ids"
        body = {field: prompt, "sampling_params": {"temperature": 0, **sampling_params}, "return_logprob": True}
        reply = self.http.post("/generate", json=body | ({"lora_path": lora_path} if lora_path else {}))
        assert reply.status_code == 200, reply.text
        return reply.json()

    def events(self, route, body):
        """The JSON events of a streamed reply, as they come. Closing the generator hangs up."""
        with self.http.stream("POST", route, json={**body, "stream": True}) as reply:
            assert reply.status_code == 200, reply.read()
            for line in reply.iter_lines():
                if line.startswith("data: ") and line != "data: [DONE]":
                    yield json.loads(line[6:])

    def assert_balanced(self):
        """Waits for all work to end. Then nothing may be held or promised."""

        def idle():
            ranks = self.ledger()
            return not any(stats["running"] + stats["waiting"] for stats in ranks) and ranks

        for stats in wait_until(idle, what="the end of all work"):
            for pool in stats["pools"].values():
                assert pool["held"] == pool["committed"] == 0, stats
                assert pool["free"] + pool["cached"] == pool["capacity"], stats

    def stop(self):
        if self.http is not None:
            self.http.close()
        self.process.kill()
        self.process.wait()
