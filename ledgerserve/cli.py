"""The `ledgerserve` command."""

from ledgerserve.runtime import commands


def main() -> int:
    return commands.run(commands.dispatch, "ledgerserve")
