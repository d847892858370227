"""The layer that tells the user's frames from those of libraries: `where` and `mine`."""

from itertools import groupby
from pathlib import PurePath
from typing import Any

from ..model import short_path
from .fake_frames import is_duck, is_framework, is_own, is_own_file, owner
from .places import CommandError, Entry
from .stack import StackLayer

_SHORTEST_FOLD = 3


def _package(file: str) -> str:
    return PurePath(short_path(file)).parts[0].removesuffix(".py")


def _own_among(entries: list[Entry]) -> list[int]:
    return [at for at, (frame, _) in enumerate(entries) if owner(frame) == "user"]


class WhoseLayer(StackLayer):
    """Adds the commands that get past the frames of trainers and models."""

    def do_where(self, arg: str) -> None:
        """w(here) [all]
        Print the stack, the newest frame last. A run of frames in libraries is folded into one
        line, and the framework's own frames are left out. With `all`, every frame is listed.
        """
        tour, arg = self.tour, arg.strip()
        if arg not in ("", "all") and not arg.lstrip("-").isdecimal():  # a count, since 3.14
            raise CommandError("usage: where, or where all")
        if tour.level(-1) is not None or tour.level(+1) is not None:
            self.say(self.level_title())
        folds = {} if arg else self._folds()
        if not tour.place.parts and not folds and arg != "all":
            super().do_where(arg)
            return
        folded = {index for run in folds.values() for index in run}
        for index in range(len(self.stack)):
            if index in tour.place.parts:
                self.say(f"-- {tour.place.parts[index]}")
            if index in folds:
                files = (self.stack[each][0].f_code.co_filename for each in folds[index])
                packages = ", ".join(dict.fromkeys(map(_package, files)))
                self.say(f"  ... {len(folds[index])} frames in {packages}; `where all` lists them")
            elif arg == "all":
                self._print_with_hidden(index)
            elif index not in folded:
                self.print_frame(index)

    def _folds(self) -> dict[int, list[int]]:
        """By its first index, each long run of frames that are not the user's."""
        shown = {self.curindex, len(self.stack) - 1, *self.tour.place.parts}

        def is_foldable(index: int) -> bool:
            return index not in shown and owner(self.stack[index][0]) != "user"

        runs = (list(run) for folds, run in groupby(range(len(self.stack)), is_foldable) if folds)
        return {run[0]: run for run in runs if len(run) >= _SHORTEST_FOLD}

    def print_frame(self, index: int) -> None:
        self.print_stack_entry(self.stack[index])

    def _print_with_hidden(self, index: int) -> None:
        """The framework's frames have no variables to show, so they are only listed."""
        frame = self.stack[index][0]
        if index and not is_duck(frame):
            for each in self._hidden_callers(frame):
                self._say_hidden(each.f_code.co_filename, each.f_lineno, each.f_code.co_name)
        self.print_frame(index)
        for each in frame.hidden_callees if is_duck(frame) else ():
            if not is_own_file(each.file):
                self._say_hidden(each.file, each.line, each.function)

    def _hidden_callers(self, frame: Any) -> list[Any]:
        shown, found = [each for each, _ in self.stack], []
        while (frame := frame.f_back) is not None and is_framework(frame) and frame not in shown:
            found += [] if is_own(frame) else [frame]
        return found[::-1]

    def _say_hidden(self, file: str, line: int, function: str) -> None:
        self.say(f"    (hidden) {short_path(file)}({line}){function}()")

    def do_mine(self, arg: str) -> None:
        """mine
        Go to the nearest frame of your own code, past those of libraries.
        """
        here = self.curindex
        own = _own_among(self.stack)
        if here in own:
            self.say("This frame is your own already.")
            self.show_frame()
        elif own:
            # A caller first: that is the line which led here.
            self.select(max((at for at in own if at < here), default=own[0]))
        elif (call := self.tour.call) is not None and (own := _own_among(call.entries)):
            self.say("-- none of this stack is your own; this is that of the backward call")
            self.enter(call, own[-1])
        else:
            raise CommandError("no frame here is in your own code")

    do_w = do_bt = do_where
