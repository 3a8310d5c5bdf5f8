"""The `ledgerserve` command."""

from ledgerserve.commands.main import dispatch, run


def main() -> int:
    return run(dispatch, "ledgerserve")
