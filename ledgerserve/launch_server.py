"""`python -m ledgerserve.launch_server`: `ledgerserve serve`, as SGLang's launch scripts spell it."""

from ledgerserve.commands import main as commands

if __name__ == "__main__":
    raise SystemExit(commands.run(commands.serve, "python -m ledgerserve.launch_server"))
