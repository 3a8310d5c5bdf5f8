"""`ledgerserve migrate-cache`: lets servers find the disk tier's entries that release 0.1.0 stored."""

import os
from pathlib import Path

from ledgerserve.commands.flags import Parser
from ledgerserve.kv_transfer.disk_store import USAGE, has_entries
from ledgerserve.kv_transfer.migration import add_to_note, find_install
from ledgerserve.protocol.errors import ConfigError


def main(argv: list[str], prog: str) -> int:
    parser = Parser(prog, "Keep the disk tier's entries of release 0.1.0 as hits. No entry is changed.")
    parser.add_argument("folder", metavar="DIR", help="the --hicache-storage-dir")
    about = "the old virtual environment, the folder that holds its ledgerserve package, or its _kernels.abi3.so"
    parser.add_argument("--from", dest="old", required=True, metavar="OLD", help=about)
    about = "the version that it ran with, as `pip show torch` gives it (default: the one in OLD, or else here)"
    parser.add_argument("--torch", metavar="VERSION", help=about)
    given = parser.parse(argv)
    folder, old = (Path(os.path.expanduser(given[name])).absolute() for name in ("folder", "old"))
    try:
        if not ((folder / USAGE).exists() or has_entries(folder)):
            raise ConfigError(f"{folder} holds no disk tier. Name the servers' --hicache-storage-dir.")
        install = find_install(old, given["torch"])
    except OSError as error:
        raise ConfigError(f"Cannot read {error.filename}: {error.strerror}. Run this as the server's user.") from error
    add_to_note(folder, install)
    print(
        f"Servers that start from now on also find the entries in {folder} that were stored with library "
        f"{install.library} and torch {install.torch}."
    )
    return 0
