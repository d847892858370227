"""Read what follows `%gradpdb`: the runner's settings, and a word or an expression."""

import argparse
import copy
import re
import shlex
from typing import NoReturn

from IPython.core.error import UsageError

from ..runtime.flags import Settings, add_settings
from ..runtime.options import DEFAULT_BUDGET

_HAS_OPTIONS = re.compile(r"((on|off)\s+)?--[a-z]")


class _Parser(argparse.ArgumentParser):
    """Raises for a bad option, where argparse would exit."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see %gradpdb --help)")


def _parser() -> _Parser:
    parser = _Parser(
        prog="%gradpdb",
        usage="%%gradpdb [on | off] [settings]\n       %%gradpdb EXPRESSION\n"
        "       %%%%gradpdb [settings]",
        description="A setting holds until it is changed; after %%gradpdb, for that cell.",
        add_help=False,
        allow_abbrev=False,
    )
    add_settings(parser, argparse.BooleanOptionalAction)
    return parser


def defaults() -> Settings:
    return _parser().parse_args([], Settings())


def help_text() -> str:
    return _parser().format_help().rstrip()


def parse(line: str, current: Settings) -> tuple[str, Settings | None]:
    """What the line holds besides settings; and, if it names any, `current` with those changed."""
    line = line.strip()
    plain = line.partition("#")[0].strip()
    if plain in ("", "on", "off", "--help"):
        return plain, None
    if not _HAS_OPTIONS.match(line):
        return line, None  # an expression, in which `#` may be part of a string
    parser = _parser()
    try:
        words = shlex.split(line, comments=True)
    except ValueError as error:
        parser.error(str(error).lower())
    settings, rest = parser.parse_known_args(words, copy.copy(current))
    if rest not in ([], ["on"], ["off"]):
        parser.error(f"{' '.join(rest)} is no setting of the magics")
    return "".join(rest), settings


def spelled(settings: Settings) -> str:
    """As one would type them. Those at their default are left out, except the check."""
    words = [f"--check {settings.check}", *(f"--ignore {name}" for name in settings.ignore)]
    words += ["--keep-going"] * settings.keep_going + ["--keep-donation"] * settings.keep_donation
    if settings.budget != DEFAULT_BUDGET:
        words.append(f"--budget {settings.budget / 2**20:.10g}MB")
    return " ".join(words)
