"""One rank's process. It loads its share of the model, then schedules or obeys until it is killed."""

import contextlib
import gc
import os
import queue
import sys
import threading
import time
import traceback

import msgspec

from ledgerserve.protocol.errors import ConfigError, UnavailableError
from ledgerserve.protocol.messages import Loading, Refused
from ledgerserve.runtime.children import leave_signals_to_parent
from ledgerserve.transport.channel import Failed, RankEnd

# A rank that loses touch with another holds its complaint back, so that the other's death is named as the cause.
COMPLAINT_DELAY_S = 1.0


def main(channel_fd: int, rank: int) -> None:
    launches = _live_with_parent()
    threading.excepthook = _die_of
    channel = RankEnd(channel_fd)
    channel.send(Loading(0, 0))
    gc.disable()  # Collections would slow the imports, and find next to nothing.
    # Imported before the launch is read, so that torch loads while the parent fetches the model.
    from ledgerserve.runtime.launch import Launch
    from ledgerserve.runtime.rank import run_rank

    gc.freeze()
    gc.enable()
    launch = msgspec.json.decode(launches.get(), type=Launch)
    try:
        run_rank(launch, rank, channel)
    except ConfigError as error:
        channel.send(Refused(str(error)))
    except UnavailableError as error:
        time.sleep(COMPLAINT_DELAY_S)
        channel.send(Failed(f"{launch.config.topology.describe(rank)} cannot go on. {error}"))
    threading.Event().wait()  # Exiting could overtake the message. The parent ends this process.


def _live_with_parent() -> "queue.SimpleQueue[bytes]":
    """Makes this process end when its parent does, however that happens. Gives the lines of standard input.

    That is a socket, and an empty line is a ping, which goes back.
    """
    leave_signals_to_parent()
    lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def read_until_parent_ends() -> None:
        with contextlib.suppress(ConnectionError), open(0, "rb", closefd=False) as stdin:
            for line in stdin:
                if line == b"\n":
                    os.write(0, line)
                else:
                    lines.put(line)
        os._exit(1)

    threading.Thread(target=read_until_parent_ends, daemon=True).start()
    return lines


def _die_of(failure: threading.ExceptHookArgs) -> None:
    """A rank that has lost a thread would look healthy, and would not be."""
    traceback.print_exception(failure.exc_value)
    os._exit(1)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
