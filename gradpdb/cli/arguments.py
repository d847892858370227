"""Read the options, and tell them from the program's own."""

import argparse
from collections.abc import Sequence
from typing import NoReturn

from ..runtime.flags import Settings, add_settings

_USAGE = """\
%(prog)s [options] (script.py | -m module) [args ...]
       %(prog)s [options] --open FILE"""

_DESCRIPTION = """\
Run a Python program. When its backward pass fails, or a NaN stops it, say
which forward line is to blame and open a debugger there."""

_EPILOG = """\
Options come before the script or module; all that follows is the program's.
Exit status: the program's own when nothing fails, 1 after a failure, 2 for
bad usage."""


class UsageError(Exception):
    """The command line cannot be carried out. The message says why."""


class Arguments(Settings):
    """The runner's options, and the command line of the program."""

    commands: list[str]
    report: str | None
    prompt: str
    debugger: str
    dump: str | None
    open: str | None
    watch: bool
    #: Whether `program[0]` names a module, not a path.
    module: bool
    #: The script or module, then its own arguments.
    program: list[str]
    #: In a process of `mp.spawn`: its number.
    rank: int | None = None
    #: A file that the first of those processes to open a prompt creates, so that no other does.
    prompt_claim: str | None = None


class _Parser(argparse.ArgumentParser):
    """Raises for a bad option, where argparse would exit."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see gradpdb --help)")


class _Version(argparse.Action):
    """`--version`."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object) -> None:  # type: ignore[override]
        from importlib.metadata import version  # slow to import, so only when asked

        print(f"gradpdb {version('gradpdb')}")
        parser.exit()


def _file(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("the file name is empty")
    return text


def _parser() -> tuple[argparse.ArgumentParser, set[str]]:
    """The parser, and the options that take a value."""
    parser = _Parser(
        prog="gradpdb",
        usage=_USAGE,
        description=_DESCRIPTION,
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    actions = [
        add("-m", dest="module", action="store_true", help="run a module, as python -m does"),
        add(
            "-c",
            dest="commands",
            metavar="CMD",
            action="append",
            default=[],
            help="run a prompt command on a failure; repeatable; needs no terminal",
        ),
        add(
            "--report",
            metavar="FILE",
            type=_file,
            help="on a failure, write a .json or .html report",
        ),
        add("--dump", metavar="FILE", type=_file, help="on a failure, save it for --open"),
        add("--open", metavar="FILE", type=_file, help="reopen a saved failure at the prompt"),
        add(
            "--prompt",
            choices=("auto", "always", "never"),
            default="auto",
            help="when to open the prompt; auto, the default, means on a terminal",
        ),
        add(
            "--debugger",
            choices=("auto", "pdb", "pdbpp", "ipython"),
            default="auto",
            help="the debugger that the prompt is built on (default: auto)",
        ),
        add(
            "--watch",
            action="store_true",
            help="for long PyTorch runs: record the first steps, then only a step that fails",
        ),
        *add_settings(parser),
        add("--version", action=_Version, nargs=0, help="show the version and exit"),
    ]
    return parser, {name for each in actions if each.nargs != 0 for name in each.option_strings}


def _split(words: Sequence[str], valued: set[str]) -> tuple[list[str], list[str]]:
    """Our words and the program's. argparse alone would read the program's options too."""
    index = 0
    while index < len(words):
        word, ours, rest = words[index], list(words[:index]), list(words[index + 1 :])
        if word.startswith("-m"):
            return [*ours, "-m"], rest if word == "-m" else [word[2:], *rest]
        if word == "--":
            return ours, rest
        if word == "-" or not word.startswith("-"):
            return ours, [word, *rest]
        index += 2 if word in valued else 1
    return list(words), []


def parse(words: Sequence[str]) -> Arguments:
    parser, valued = _parser()
    ours, program = _split(words, valued)
    arguments = parser.parse_args(ours, Arguments(program=program))
    if arguments.open:
        if program or arguments.module:
            parser.error("--open reopens a saved failure and runs no program")
        if arguments.dump:
            parser.error("--open and --dump do not go together; copy the file instead")
    elif not program:
        parser.error("-m needs a module's name" if arguments.module else "name a script to run")
    return arguments
