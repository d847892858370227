"""The files that a failure is written to: checked before the run, never left looking new."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from ..model import Failure
from ..runtime import ranks
from ..runtime.faults import contained, say
from .arguments import Arguments, UsageError


def _write_json(failure: Failure, path: str) -> None:
    from ..report import json_report

    json_report.write(failure.diagnosis, path)


def _write_html(failure: Failure, path: str) -> None:
    from ..report import picture
    from ..runtime.files import atomic

    page = picture.html(failure).encode("utf-8", "backslashreplace")
    with atomic(path) as file:
        file.write(page)


def _write_dump(failure: Failure, path: str) -> None:
    from ..report import dump

    dump.save(failure, path)


_REPORTS = {".json": _write_json, ".html": _write_html}
#: Near the start of every report that gradpdb writes.
_SIGNATURES = (b'"generator": "gradpdb"', b"<title>gradpdb: ")


@dataclass
class Output:
    """One file that the user has asked for."""

    what: str
    #: As the user typed it.
    name: str
    #: Absolute, since the program may change directory.
    path: str
    writer: Callable[[Failure, str], None]
    written: bool = False
    is_per_rank: bool = False
    #: In a process of `mp.spawn`, which may be part of no job: its number.
    rank: int | None = None
    #: A file that is newer than the run was written by a process that the program started.
    since: int = field(default_factory=time.time_ns)

    def _name_for_rank(self) -> None:
        """Late, since a process may learn only from its program that it is one of several."""
        if not self.is_per_rank and (path := ranks.own_file(self.path, self.rank)) != self.path:
            self.name = os.path.join(os.path.dirname(self.name), os.path.basename(path))
            self.path, self.is_per_rank = path, True

    def write(self, failure: Failure) -> None:
        self._name_for_rank()
        with contained(f"writing the {self.what}"):
            try:
                self.writer(failure, self.path)
            except OSError as error:
                say(f"gradpdb: cannot write the {self.what} {self.name}: {error.strerror or error}")
            else:
                self.written = True
                say(f"gradpdb: wrote the {self.what} to {self.name}")

    def settle(self) -> None:
        """The run is over. A file that it did not write must not pass for its result."""
        self._name_for_rank()
        if self.written or not os.path.isfile(self.path):
            return
        with suppress(OSError):
            if os.stat(self.path).st_mtime_ns > self.since:
                return
            with open(self.path, "rb") as file:
                start = file.read(4096)
            if not start:
                return
            # Other programs take a report's presence for a failure. Only our own are moved.
            ours = any(signature in start for signature in _SIGNATURES)
            if self.what == "report" and ours and not os.path.islink(self.path):
                os.replace(self.path, f"{self.path}.old")
                say(f"gradpdb: this run wrote no report; the earlier one is now {self.name}.old")
                return
        say(f"gradpdb: this run wrote no {self.what}; {self.name} is as it was before")


def outputs_of(arguments: Arguments) -> list[Output]:
    """What was asked for, or a UsageError if it could not be written."""
    outputs = []
    if name := arguments.report:
        writer = _REPORTS.get(os.path.splitext(name)[1].lower())
        if writer is None:
            raise UsageError(f"--report {name}: the name must end in .json or .html")
        outputs.append(Output("report", name, _absolute(name), writer))
    if name := arguments.dump:
        if name.endswith(".py"):
            raise UsageError(f"--dump {name}: that is a script's name; --dump needs a file name")
        outputs.append(Output("dump", name, _absolute(name), _write_dump))

    source = arguments.open or (None if arguments.module else arguments.program[0])
    taken = {os.path.realpath(source): "the input"} if source else {}
    for output in outputs:
        output.rank = arguments.rank
        target = os.path.realpath(output.path)
        problem = f"it is also {taken[target]}" if target in taken else _unwritable(target)
        if output.name.endswith(os.sep):
            problem = "it is a folder"
        if problem:
            raise UsageError(f"cannot write the {output.what} {output.name}: {problem}")
        taken[target] = f"the {output.what}"
    return outputs


def _absolute(name: str) -> str:
    path = os.path.expanduser(name)  # shells leave the tilde of `--report=~/r.json` alone
    return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)


def _unwritable(path: str) -> str | None:
    if os.path.isdir(path):
        return "it is a folder"
    if os.path.exists(path):
        if not os.access(path, os.W_OK):
            return "it is read-only"
        if not os.path.isfile(path):  # a device or a pipe is written in place
            return None
    folder = os.path.dirname(path)
    if not os.path.isdir(folder):
        return f"there is no folder {folder}"
    probe = os.path.join(folder, f".gradpdb-{os.urandom(8).hex()}.tmp")
    try:
        with suppress(FileNotFoundError):
            os.stat(path)  # a name that is too long shows here
        open(probe, "xb").close()
        os.unlink(probe)
    except OSError as error:
        return error.strerror
    return None
