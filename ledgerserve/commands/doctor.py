"""`ledgerserve doctor`: says what this machine has, and whether each back end computes correctly on it."""

import time

from ledgerserve.commands.flags import Parser, add_settings
from ledgerserve.config.parse import make_config
from ledgerserve.protocol.errors import ConfigError

_VERDICTS = {True: "ok", False: "FAILED", None: ""}


def main(argv: list[str], prog: str) -> int:
    parser = Parser(prog, "Check this machine's back ends, offline and with random weights. Exits with 1 if one fails.")
    parser.add_argument("checks", nargs="*", metavar="CHECK", help="run only these, such as operations or speed")
    add_settings(parser, ["base_gpu_id"])
    flags = parser.parse(argv)
    names, started = flags.pop("checks"), time.monotonic()
    config = make_config(flags)
    from ledgerserve.model_executor.doctor.runner import CHECKS, examine

    if unknown := [name for name in names if name not in CHECKS]:
        raise ConfigError(f"There is no check {unknown[0]}. Choose from {', '.join(CHECKS)}.")
    last, verdicts = None, []
    for heading, finding in examine(names or CHECKS, config.base_gpu_id):
        if heading != last:
            print(last := heading)
        print(f"  {_VERDICTS[finding.passed]:7}{finding.subject}: {finding.text}", flush=True)
        verdicts.append(finding.passed)
    print(f"{verdicts.count(True)} passed and {verdicts.count(False)} failed in {time.monotonic() - started:.0f} s.")
    return int(False in verdicts)
