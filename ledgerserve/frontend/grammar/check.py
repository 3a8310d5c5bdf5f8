"""A script that compiles Lark grammars, and says what is wrong with each. It ends when its input does.

A request is a line of JSON, [grammar, CPU seconds allowed], and so is its answer, [fault or "", CPU seconds used].
"""

import json
import os
import re
import resource
import signal
import sys
import threading
import time
from queue import SimpleQueue

from llguidance import LLMatcher, LLTokenizer

# Less than the worker's threads have, so a grammar that compiles here cannot overflow a stack there.
STACK_BYTES = 2**20
MEMORY_BYTES = 2**31
FAULT_LINES, FAULT_LINE_CHARS = 8, 300  # A fault quotes the grammar, and the server remembers thousands of them.


def find_fault(lark: str, tokenizer: LLTokenizer) -> str:
    matcher = LLMatcher(tokenizer, re.sub(r"<\[\d+\]>", "<[0]>", lark), log_level=0)
    matcher.compute_bitmask()
    fault = "\n".join(line[:FAULT_LINE_CHARS].rstrip() for line in matcher.get_error().split("\n")[:FAULT_LINES])
    return "no output can match it." if fault.startswith("NoExtension") else fault


def answer(requests: SimpleQueue[bytes]) -> None:
    # The model's vocabulary takes a second to load. This one lacks the ids of its markers, so they are replaced.
    tokenizer = LLTokenizer("byte")
    while True:
        (lark, limit_s), began = json.loads(requests.get()), time.process_time()
        signal.setitimer(signal.ITIMER_PROF, limit_s)  # Counts CPU time, and ends the process.
        fault = find_fault(lark, tokenizer)
        signal.setitimer(signal.ITIMER_PROF, 0)
        sys.stdout.write(json.dumps([fault, time.process_time() - began]) + "\n")
        sys.stdout.flush()


def die(failure: threading.ExceptHookArgs) -> None:
    if not isinstance(failure.exc_value, ConnectionError):
        threading.__excepthook__(failure)
    os._exit(1)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the server, which still finishes its requests.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux" and resource.getrlimit(resource.RLIMIT_DATA)[0] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    threading.stack_size(STACK_BYTES)
    threading.excepthook = die
    requests: SimpleQueue[bytes] = SimpleQueue()
    threading.Thread(target=answer, args=(requests,)).start()
    try:
        for line in sys.stdin.buffer:  # Read during a compilation too, to notice that the server has gone.
            requests.put(line)
    finally:
        os._exit(0)


if __name__ == "__main__":
    main()
