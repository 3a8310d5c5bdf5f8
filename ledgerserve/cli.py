"""The `ledgerserve` command."""

from ledgerserve.commands import main as commands


def main() -> int:
    return commands.run(commands.dispatch, "ledgerserve")
