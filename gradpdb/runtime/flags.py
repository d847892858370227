"""The settings of recording as command-line options, for the runner and the magics."""

import argparse
from collections.abc import Callable

from ..model import Failure
from .options import CHECKS, DEFAULT_BUDGET, Options, parse_check, parse_ignore, parse_size


class Settings(argparse.Namespace):
    """What `add_settings` has a parser fill in."""

    check: str
    ignore: list[str]
    keep_going: bool
    keep_donation: bool
    budget: int

    def options(self, on_kept: Callable[[Failure], None]) -> Options:
        ignore = parse_ignore(self.ignore)
        return Options(
            self.check, self.budget, self.keep_going, on_kept, ignore, self.keep_donation
        )


def add_settings(
    parser: argparse.ArgumentParser, switch: str | type[argparse.Action] = "store_true"
) -> list[argparse.Action]:
    """`switch` is the action of the options that take no value."""
    add = parser.add_argument
    return [
        add(
            "--check",
            metavar="A,B",
            type=_checks,
            default="nonfinite",
            help=f"what counts as a failure: any of {', '.join(CHECKS)} (default: nonfinite)",
        ),
        add(
            "--ignore",
            metavar="MODULE",
            type=_module,
            action="append",
            default=[],
            help="NaN and inf are no failure while code of this module runs; repeatable",
        ),
        add(
            "--keep-going",
            action=switch,
            default=False,
            help="report NaN or inf once per culprit line, and let the program go on",
        ),
        add(
            "--keep-donation",
            action=switch,
            default=False,
            help="JAX: leave donation on, to save memory; a call that donates then gets no line",
        ),
        add(
            "--budget",
            metavar="SIZE",
            type=_size,
            default=DEFAULT_BUDGET,
            help="memory for locals that autograd does not keep anyway, such as 512MB "
            f"(default: {DEFAULT_BUDGET // 2**20}MB)",
        ),
    ]


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _checks(text: str) -> str:
    if unknown := [name for name in text.split(",") if name.strip() not in CHECKS]:
        choices = ", ".join(CHECKS)
        raise argparse.ArgumentTypeError(f"invalid choice: {unknown[0]!r} (choose from {choices})")
    return _accepted(parse_check, text)


def _module(text: str) -> str:
    return _accepted(parse_ignore, text)


def _accepted(parse: Callable[[str], object], text: str) -> str:
    try:
        parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text
