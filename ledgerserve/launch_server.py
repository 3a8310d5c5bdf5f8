"""`python -m ledgerserve.launch_server`: `ledgerserve serve`, as SGLang's launch scripts spell it."""

from ledgerserve.commands.main import run, serve

if __name__ == "__main__":
    raise SystemExit(run(serve, "python -m ledgerserve.launch_server"))
