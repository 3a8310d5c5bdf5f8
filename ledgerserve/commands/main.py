"""The commands. Each imports what it needs only once its flags are sound, so that help and mistakes are quick."""

import sys
from collections.abc import Callable

from ledgerserve.commands.flags import Parser, add_model, add_settings, configs_from_flags
from ledgerserve.protocol.errors import ConfigError, LedgerserveError
from ledgerserve.protocol.version import VERSION

Command = Callable[[list[str], str], int]  # Takes the arguments and its own name, and gives the exit status.


def serve(argv: list[str], prog: str) -> int:
    """Serve a model over HTTP."""
    parser = Parser(prog, "Serve a model over HTTP, or several.", usage="%(prog)s MODEL [MODEL ...] [flags]")
    add_model(parser, several=True)
    add_settings(parser)
    configs = configs_from_flags(parser.parse(argv))
    from ledgerserve.commands.serve import serve

    return serve(configs)


def chat(argv: list[str], prog: str) -> int:
    """Talk to a model in the terminal."""
    from ledgerserve.commands.chat import main

    return main(argv, prog)


def bench(argv: list[str], prog: str) -> int:
    """Measure any OpenAI-compatible server under load."""
    from ledgerserve.bench.cli import main

    return main(argv, prog)


def simulate(argv: list[str], prog: str) -> int:
    """Replay a request trace on a simulated pool, to plan capacity."""
    from ledgerserve.commands.simulate import main

    return main(argv, prog)


def doctor(argv: list[str], prog: str) -> int:
    """Check that this machine's back ends compute correctly."""
    from ledgerserve.commands.doctor import main

    return main(argv, prog)


def migrate_cache(argv: list[str], prog: str) -> int:
    """Keep the disk tier's entries of release 0.1.0 as hits."""
    from ledgerserve.commands.migrate_cache import main

    return main(argv, prog)


COMMANDS: dict[str, Command] = {
    command.__name__.replace("_", "-"): command for command in (serve, chat, bench, simulate, doctor, migrate_cache)
}


def dispatch(argv: list[str], prog: str) -> int:
    if argv and argv[0] in COMMANDS:
        return COMMANDS[argv[0]](argv[1:], f"{prog} {argv[0]}")
    if argv == ["--version"]:
        print(f"ledgerserve {VERSION}")
    elif not argv or argv[0] in ("-h", "--help"):
        print(f"usage: {prog} COMMAND [flags]\n")
        print("\n".join(f"  {name:15}{command.__doc__}" for name, command in COMMANDS.items()))
        print(f"\n`{prog} COMMAND --help` lists a command's flags, and `{prog} --version` gives the version.")
    else:
        raise ConfigError(f"There is no command {argv[0]}. Choose from {', '.join(COMMANDS)}.")
    return 0


def run(command: Command, prog: str) -> int:
    """Runs a command on the process's arguments. Only a bug ends in a traceback."""
    try:
        return command(sys.argv[1:], prog)
    except LedgerserveError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
    except KeyboardInterrupt:
        return 130
