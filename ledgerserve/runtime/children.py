"""Starting our own modules as child processes, which end when their parent does."""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Collection

_PR_SET_PDEATHSIG = 1


def start_child(
    module: str, *arguments: object, stdin: int = subprocess.DEVNULL, pass_fds: Collection[int] = ()
) -> subprocess.Popen[bytes]:
    # The child must import what we imported, not a checkout that happens to be the working directory.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    command = [sys.executable, "-P", "-m", module, *map(str, arguments)]
    return subprocess.Popen(command, stdin=stdin, pass_fds=pass_fds, env=environment)


def leave_signals_to_parent() -> None:
    """For the child. On Linux it is killed when its parent ends, even if it is frozen."""
    # A terminal or a service manager signals the whole group, but the parent drains first, and needs us for that.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def how_it_ended(status: int) -> str:
    if status == -signal.SIGKILL:
        return "was killed. If memory ran out, lower --memory-budget"
    return f"ended with status {status}. The log has the cause" if status >= 0 else f"died of signal {-status}"
