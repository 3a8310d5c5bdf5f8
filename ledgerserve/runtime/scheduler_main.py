"""The scheduler process: it loads the model, says that it is ready, and turns the step loop until it is killed."""

import ctypes
import gc
import os
import queue
import signal
import sys
import threading
import time
from pathlib import Path

import msgspec

from ledgerserve.protocol.config import Config
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.protocol.messages import Loading, Ready, Refused
from ledgerserve.protocol.model_spec import ModelSpec
from ledgerserve.runtime.mailbox import ChannelMailbox
from ledgerserve.scheduler.loop import StepLoop
from ledgerserve.scheduler.pacing import measure_step_cost
from ledgerserve.scheduler.scheduler import Scheduler
from ledgerserve.transport.channel import SchedulerEnd

_PR_SET_PDEATHSIG = 1


class Launch(msgspec.Struct):
    """One line of JSON on standard input. It holds keys, which `ps` would show if they were arguments."""

    config: Config
    spec: ModelSpec
    model_folder: str
    tokenizer_folder: str


def main(address: str) -> None:
    launches = _live_with_parent()
    channel = SchedulerEnd(address)
    channel.send(Loading(0, 0))
    # Imported before the launch is read, so that torch loads while the parent fetches the model.
    from ledgerserve.model_executor.worker import Worker

    launch = msgspec.json.decode(launches.get(), type=Launch)
    config, context = launch.config, launch.spec.context_length
    try:
        folders = Path(launch.model_folder), Path(launch.tokenizer_folder)
        worker = Worker(config, launch.spec, *folders, lambda done, total: channel.send(Loading(done, total)))
    except ConfigError as error:
        channel.send(Refused(str(error)))
        threading.Event().wait()  # Exiting could overtake the message. The parent ends this process.
        return
    cost = None
    if config.target_itl_ms is not None:
        max_tokens = min(context, worker.info.kv_pages * config.page_size)
        cost = measure_step_cost(
            worker, max_tokens=max_tokens, chunk_tokens=config.chunk_tokens(context), page_size=config.page_size
        )
    scheduler = Scheduler(config, worker.info.kv_pages, context, cost, state_slots=worker.info.state_slots)
    mailbox = ChannelMailbox(channel, worker.grammars.compile)
    loop = StepLoop(scheduler, worker, mailbox, time.monotonic, worker.info.steps_in_flight)
    gc.freeze()  # A full collection would otherwise walk all of torch's objects in the middle of a step.
    channel.send(Ready(worker.info, scheduler.books()))
    while True:
        loop.turn()


def _live_with_parent() -> "queue.SimpleQueue[bytes]":
    """Makes this process end when its parent does, however that happens. Gives the lines of standard input."""
    # A terminal or a service manager signals the whole group, but the parent drains first, and needs us for that.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # Works even if this process is frozen.
    lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def read_until_parent_ends() -> None:
        with open(0, "rb", closefd=False) as stdin:
            for line in stdin:
                lines.put(line)
        os._exit(1)

    threading.Thread(target=read_until_parent_ends, daemon=True).start()
    return lines


if __name__ == "__main__":
    main(sys.argv[1])
