"""A script that compiles the Lark grammar on its input, and prints what is wrong with it, if anything."""

import re
import resource
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLMatcher, LLTokenizer

# Less than the worker's threads have, so a grammar that compiles here cannot overflow a stack there.
STACK_BYTES = 2**20
MEMORY_BYTES = 2**31


def find_fault(lark: str) -> str:
    # The model's vocabulary takes a second to load, and the byte vocabulary lacks the ids of its markers.
    matcher = LLMatcher(LLTokenizer("byte"), re.sub(r"<\[\d+\]>", "<[0]>", lark), log_level=0)
    matcher.compute_bitmask()
    fault = matcher.get_error()
    return "no output can match it." if fault.startswith("NoExtension") else fault


if __name__ == "__main__":
    signal.alarm(int(sys.argv[1]) + 1)  # In case the server dies first.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux" and resource.getrlimit(resource.RLIMIT_DATA)[0] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    threading.stack_size(STACK_BYTES)
    fault = ThreadPoolExecutor(1).submit(find_fault, sys.stdin.buffer.read().decode()).result()
    sys.stdout.buffer.write(fault.encode())
