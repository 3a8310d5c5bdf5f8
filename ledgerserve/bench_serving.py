"""`python -m ledgerserve.bench_serving`: measures a running server."""

import sys

from ledgerserve.bench.cli import main

if __name__ == "__main__":
    sys.exit(main(prog="python -m ledgerserve.bench_serving"))
