"""The `(gradpdb)` prompt. Importing this is cheap: pdb and the commands load when one opens."""

import importlib.util
import select
import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any

from ..model import Failure, Graph, Node
from ..runtime.faults import contained, say

DEBUGGERS = ("auto", "pdb", "pdbpp", "ipython")
_PACKAGES = {"pdbpp": "pdbpp", "ipython": "IPython"}


def check_debugger(name: str) -> None:
    """Raise ValueError if the prompt cannot be built on this base."""
    if name not in DEBUGGERS:
        raise ValueError(f"unknown debugger {name!r}: choose from {', '.join(DEBUGGERS)}")
    package = _PACKAGES.get(name)
    if package and sys.modules.get(package) is None and not importlib.util.find_spec(package):
        raise ValueError(
            f"the debugger {name!r} is not installed: `pip install {name}`, or choose 'pdb'"
        )


def has_input() -> bool:
    """Whether somebody can type at a prompt, or has piped commands in already."""
    from ..report.text import is_terminal
    from .bases import in_kernel

    if in_kernel() or is_terminal(sys.stdin):
        return True
    try:
        return bool(select.select([sys.stdin], [], [], 0.25)[0])
    except (OSError, TypeError, ValueError):  # closed, or no file at all
        return False


def open_failure(
    failure: Failure,
    *,
    error: BaseException | None = None,
    commands: Sequence[str] = (),
    interactive: bool = True,
    debugger: str = "auto",
) -> None:
    """Open in the culprit's frame. Run `commands`, then read stdin if `interactive`."""
    check_debugger(debugger)
    with contained("opening the prompt"):
        from .bases import new_prompt
        from .places import Tour

        new_prompt(debugger, commands, interactive).post_mortem(Tour.of_failure(failure), error)


def open_traceback(
    error: BaseException,
    *,
    commands: Sequence[str] = (),
    interactive: bool = True,
    debugger: str = "auto",
) -> None:
    """The ordinary post-mortem, for an exception that is no autodiff failure."""
    check_debugger(debugger)
    if error.__traceback__ is None:
        say("gradpdb: this exception has no frames to open")
        return
    with contained("opening the prompt"):
        from .bases import new_prompt

        new_prompt(debugger, commands, interactive).post_mortem(None, error)


def open_node(graph: Graph, node: Node, *, debugger: str = "auto") -> None:
    """Open where a node was made. Nothing is running, so leaving the prompt just returns."""
    check_debugger(debugger)
    with contained("opening the prompt"):
        from .bases import new_prompt
        from .places import Tour

        new_prompt(debugger).post_mortem(Tour.of_node(graph, node), None)


def open_breakpoint(
    frame: FrameType, value: Any = None, remarks: Sequence[str] = (), *, debugger: str = "auto"
) -> None:
    """Stop a running program in `frame`; given an array or a node, open where that was made."""
    prompt = None
    with contained("opening the prompt"):
        from .bases import running_prompt

        prompt = running_prompt(debugger)
    if prompt is not None:
        prompt.breakpoint(frame, value, remarks)
