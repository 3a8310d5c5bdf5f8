"""The commands. Each imports what it needs only once its flags are sound, so that help and mistakes are quick."""

import pkgutil
import sys
from collections.abc import Callable

from ledgerserve.commands.flags import SglangParser, add_model, add_settings, configs_from_flags
from ledgerserve.protocol.errors import ConfigError, LedgerserveError
from ledgerserve.protocol.version import VERSION

Command = Callable[[list[str], str], int]  # Takes the arguments and its own name, and gives the exit status.

# Where in the package each `Command` is, and what it does.
COMMANDS = {
    "serve": ("commands.main:serve", "Serve a model over HTTP."),
    "chat": ("commands.chat:main", "Talk to a model in the terminal."),
    "bench": ("bench.cli:main", "Measure any OpenAI-compatible server under load."),
    "simulate": ("commands.simulate:main", "Replay a request trace on a simulated pool, to plan capacity."),
    "doctor": ("commands.doctor:main", "Check that this machine's back ends compute correctly."),
    "migrate-cache": ("commands.migrate_cache:main", "Keep the disk tier's entries of release 0.1.0 as hits."),
}


def serve(argv: list[str], prog: str) -> int:
    about = "Serve a model over HTTP, or several. SGLang's other flags are accepted with a notice, or refused by name."
    parser = SglangParser(prog, about, usage="%(prog)s MODEL [MODEL ...] [flags]")
    add_model(parser, several=True)
    about = "print the memory plan without fetching the weights; the exit status is 1 if the model does not fit"
    parser.add_argument("--dry-run", action="store_true", help=about)
    add_settings(parser)
    configs = configs_from_flags(given := parser.parse(argv))
    if given["dry_run"]:
        from ledgerserve.commands.dry_run import dry_run

        return dry_run(configs)
    from ledgerserve.commands.serve import serve

    return serve(configs)


def dispatch(argv: list[str], prog: str) -> int:
    if argv and argv[0] in COMMANDS:
        command: Command = pkgutil.resolve_name(f"ledgerserve.{COMMANDS[argv[0]][0]}")
        return command(argv[1:], f"{prog} {argv[0]}")
    if argv == ["--version"]:
        print(f"ledgerserve {VERSION}")
    elif not argv or argv[0] in ("-h", "--help"):
        print(f"usage: {prog} COMMAND [flags]\n")
        print("\n".join(f"  {name:15}{about}" for name, (_, about) in COMMANDS.items()))
        print(f"\n`{prog} COMMAND --help` lists a command's flags, and `{prog} --version` gives the version.")
    else:
        raise ConfigError(f"There is no command {argv[0]}. Choose from {', '.join(COMMANDS)}.")
    return 0


def run(command: Command, prog: str) -> int:
    """Runs a command on the process's arguments. Only a bug ends in a traceback."""
    try:
        return command(sys.argv[1:], prog)
    except LedgerserveError as error:
        print(f"error: {error}".replace("\n", "\n       "), file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
    except KeyboardInterrupt:
        return 130
