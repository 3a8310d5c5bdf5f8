"""`make record-release`: writes records/VERSION.txt, which every later version is held to."""

import contextlib
import itertools
import sys
import tempfile
from pathlib import Path

from compatibility import commands, facts
from compatibility.collect import PLAIN_FLAGS, collect
from support.checkpoints import tiny_checkpoint
from support.server import Server


def offered():
    with contextlib.ExitStack() as stack:
        folder, numbers = Path(stack.enter_context(tempfile.TemporaryDirectory())), itertools.count()

        def launch(*flags, model, **options):
            server = Server(folder / f"{next(numbers)}.log", model, *flags, **options)
            stack.callback(server.stop)
            return server

        return collect(launch(*PLAIN_FLAGS, model=tiny_checkpoint(folder / "tiny")), launch, folder)


if __name__ == "__main__":
    path = facts.RECORDS / f"{commands.version()}.txt"
    if path.exists():
        sys.exit(f"{path.name} exists, and a release's record is never rewritten. Raise the version first.")
    facts.write(path, offered())
    print(f"Wrote {path}")
