"""The lowest layer over a Pdb: show a place as its stack, and move within and between places."""

import io
import re
import sys
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any

from ..report.text import blank, printable, underline, write
from ..runtime import device_threads, session
from ..runtime.splice import unspliced
from .fake_frames import Duck, Sources, is_duck, is_own, is_root
from .places import CommandError, Entry, Place, Tour

# The layers are mixins: `bases` puts the real Pdb class below them.
_AnyPdb: Any = object
_COLOR = re.compile(r"\x1b\[[\d;]*m")


class _Stdout:
    """Whatever `sys.stdout` is now, without its errors: it may be closed, or ASCII only."""

    def write(self, text: str) -> int:
        write(sys.stdout, text)
        return len(text)

    def flush(self) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stdout, name)


def program_stack(entries: list[Entry], index: int) -> tuple[list[Entry], int]:
    """A real stack without whatever launched the program."""
    roots = [at for at in range(index) if is_root(entries[at][0])]
    first = roots[-1] + 1 if roots else 0
    return entries[first:], index - first


def without_own(entries: list[Entry], index: int) -> tuple[list[Entry], int]:
    kept = [entry for entry in entries if not is_own(entry[0])]
    if not kept:
        return entries, index
    return kept, max(0, sum(not is_own(frame) for frame, _ in entries[: index + 1]) - 1)


class StackLayer(_AnyPdb):
    """Makes a Pdb stand at one of gradpdb's places."""

    tour: Tour

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if kwargs.get("stdout") is None and len(args) < 3:
            self.stdout: Any = _Stdout()
        self.sources = Sources()
        #: The places for the next stop, where they are not those of the real stack.
        self.opening: Tour | None = None
        #: The frame that the program is stopped in. None after its death.
        self.running_frame: FrameType | None = None
        #: For each live frame that `live` put on the stack, the snapshot it replaced.
        self.snapshots: dict[Any, Duck] = {}

    def say(self, *lines: str) -> None:
        for line in lines:
            self.message(printable(line))

    @property
    def variables(self) -> Any:
        """The current frame's locals."""
        return self.curframe.f_locals if sys.version_info >= (3, 13) else self.curframe_locals

    def get_stack(
        self, frame: FrameType | None, traceback: TracebackType | None
    ) -> tuple[list[Entry], int]:
        """pdb asks for the stack at each stop."""
        tour, self.opening = self.opening, None
        self.running_frame = frame
        if tour is None:
            entries, index = super().get_stack(frame, unspliced(traceback))
            if frame is not None and entries[0][0].f_back is None:
                waiting = list(device_threads.outwards(entries[0][0]))[1:]
                entries[:0] = [(each, each.f_lineno) for each in reversed(waiting)]
                index += len(waiting)
            real = program_stack(entries, index)
            running = session.running() if frame is not None else None
            if running and real[0][real[1]][0] is frame:
                tour = Tour.of_backward(*running, *real)
            else:
                tour = Tour.of_stack(*without_own(*real))
        self.tour = tour
        self.snapshots = {}
        self.pin(tour.place.entries[tour.place.start][0])
        self.stack_changed(tour.place)
        return tour.place.entries, tour.place.start

    def stack_changed(self, place: Place) -> None:
        """For a base that keeps more than `stack`."""

    def pin(self, frame: Any) -> None:
        self.sources.pin(frame, self.canonic(frame.f_code.co_filename))

    def select(self, index: int) -> None:
        place = self.tour.place
        self.stack, self.curindex = place.entries, index
        self.curframe = place.entries[index][0]
        if sys.version_info < (3, 14):
            self.curframe_locals = self.curframe.f_locals
        self.lineno = None
        self.set_convenience_variable(self.curframe, "_frame", self.curframe)
        self.pin(self.curframe)
        self.show_frame()

    def show_frame(self) -> None:
        self.print_stack_entry(self.stack[self.curindex])

    def enter(self, place: Place, index: int | None = None, along_chain: bool = False) -> None:
        self.tour.move(place, along_chain)
        self.stack_changed(place)
        if along_chain:
            self.say(self.level_title())
        self.select(place.start if index is None else index)
        if place.frameless:
            self.say(self.why_frameless())

    def why_frameless(self) -> str:
        node = self.tour.place.node
        if node and node.leaf:
            return "A leaf is made by no operation, so it has no frames."
        return "There are no frames here: this was made while nothing was being recorded."

    def level_title(self) -> str:
        tour, place = self.tour, self.tour.place
        assert place.graph is not None and place.node is not None
        return f"-- {tour.describe_level(place.graph, place.node, tour.chain)}"

    def format_stack_entry(self, entry: Entry, *args: Any, **kwargs: Any) -> str:
        frame = entry[0]
        self.pin(frame)
        text: str = super().format_stack_entry(entry, *args, **kwargs)
        for name in (self.canonic(frame.f_code.co_filename), frame.f_code.co_name):
            text = text.replace(name, printable(name))
        if frame is self.curframe:
            return self._underlined(text)
        self.pin(self.curframe)  # the two may have run different versions of one file
        return text

    def _underlined(self, listing: str) -> str:
        """Add carets below the line that the base marked with its arrow."""
        if not is_duck(self.curframe) or not (carets := underline(self.curframe.frame)):
            return listing
        source = printable(self.curframe.frame.text)
        lines = listing.split("\n")
        for index, line in enumerate(lines):
            margin, found, rest = _COLOR.sub("", line).partition(source)
            if found and not rest.strip() and re.fullmatch(r"[\d\sB-]*[>❯][\d\s]*", margin):
                lines.insert(index + 1, blank(margin) + carets)
                break
        return "\n".join(lines)

    def _listing(self, command: Callable[[str], Any], arg: str) -> None:
        self.pin(self.curframe)
        if is_duck(self.curframe) and not self.curframe.frame.source:
            raise CommandError(f"the source of {self.curframe.frame.file} is not available")
        stdout, self.stdout = self.stdout, io.StringIO()
        try:
            command(arg)
        finally:
            listing, self.stdout = self.stdout.getvalue(), stdout
        stdout.write(self._underlined(listing))

    def do_list(self, arg: str) -> None:
        """l(ist) [first[, last] | .]
        List source around the current line, or go on from the last listing.
        The source is shown as it was when it ran.
        """
        self._listing(super().do_list, arg)

    def do_longlist(self, arg: str) -> None:
        """ll | longlist
        List the whole source of the current function, as it was when it ran.
        """
        self._listing(super().do_longlist, arg)

    def do_up(self, arg: str) -> None:
        """u(p) [count]
        Move to an older frame. At the end of a stack, go on into the parent node's.
        """
        self._walk(arg, -1, super().do_up)

    def do_down(self, arg: str) -> None:
        """d(own) [count]
        Move to a newer frame. At the end of a stack, go on into the child node's.
        """
        self._walk(arg, +1, super().do_down)

    def _walk(self, arg: str, direction: int, ordinary: Callable[[str], Any]) -> None:
        tour = self.tour
        if tour.place.ordinary:
            ordinary(arg)
            return
        try:
            count = int(arg or 1)
        except ValueError:
            raise CommandError(f"Invalid frame count ({arg})") from None
        first, start = tour.place, self.curindex
        index = start
        if count < 0:  # as in pdb: to the end of this stack
            index = 0 if direction < 0 else len(first.entries) - 1
        for _ in range(count):
            if 0 <= index + direction < len(tour.place.entries):
                index += direction
            elif (level := tour.level(direction)) is not None:
                tour.move(level, along_chain=True)
                index = 0 if direction > 0 else len(level.entries) - 1
            else:
                break
        if tour.place is not first:
            self.enter(tour.place, index, along_chain=True)
            return
        if index == start and count:
            raise CommandError("Oldest frame" if direction < 0 else "Newest frame")
        if first.part_at(index) != first.part_at(start):
            self.say(f"-- {first.part_at(index)}")
        self.select(index)

    def do_live(self, arg: str) -> None:
        """live
        Switch the current frame between its snapshot and the live frame.
        A snapshot has each name as it was bound when the node was made. The live frame is
        the same call as it is now, or at its last op. In both, attributes such as self.step are
        as they are now, and a tensor that was written to since is marked when it is shown.
        """
        frame = self.curframe
        other: Any = self.snapshots.get(frame)
        if other is not None:
            self.say("-- the snapshot: names as they were bound then")
        elif not is_duck(frame):
            raise CommandError("this frame is live, and has no snapshot")
        elif frame.frame.live is None:
            raise CommandError("only this one view of the frame exists")
        elif (now := frame.frame.live()) is None:
            raise CommandError("this call ended too long ago: only its snapshot is left")
        else:
            other = self._running(now.code, now.lasti) or Duck(now)
            self.snapshots[other] = frame
            self.say("-- the live frame: as it is now, or at its last op; `live` switches back")
        self.tour.place.entries[self.curindex] = (other, other.f_lineno)
        self.select(self.curindex)

    def _running(self, code: Any, lasti: int) -> FrameType | None:
        """The real frame, where it is certain which one that is: assignments then take effect."""
        found, frame = [], self.running_frame
        while frame is not None:
            if frame.f_code is code and frame.f_lasti == lasti:
                found.append(frame)
            frame = frame.f_back
        shown = any(frame in found for frame, _ in self.stack)
        return found[0] if len(found) == 1 and not shown else None

    do_l = do_list
    do_ll = do_longlist
    do_u = do_up
    do_d = do_down
