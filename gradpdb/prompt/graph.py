"""The layer with the commands that explain a failure and walk the graph."""

import glob
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from ..explain import order_words
from ..model import Failure, Graph, Node, Site, blamed_frame, brief, is_array, short_path
from ..report import text
from ..runtime import session
from .fake_frames import is_duck, variables_of
from .places import CALL, CommandError, Place, made_at, source_of
from .python import PythonLayer
from .values import first_bad, table

_MOST_LISTED = 40


def not_located(value: Any, in_snapshot: bool = False) -> str:
    """Why no node was found for a value."""
    if not session.recording():
        return "recording is off now, so a value cannot be traced to its node"
    if is_array(value) and in_snapshot:
        return (
            f"no node is known for this {brief(value)}. A snapshot keeps values without their "
            "graph: `inputs` and `goto N` lead to the nodes that made this line's operands"
        )
    if is_array(value):
        return f"no node is known for this {brief(value)}: it may be a leaf, or in no graph"
    return f"{brief(value)} is neither an array nor a node"


class GraphLayer(PythonLayer):
    """Adds the commands that tell the diagnosis and move between nodes."""

    def _failure(self) -> Failure:
        if self.tour.failure is None:
            raise CommandError(
                "there is no diagnosis: nothing has failed here. `why TENSOR` explains a NaN"
            )
        return self.tour.failure

    def _node(self) -> tuple[Graph, Node]:
        place = self.tour.subject()
        if place.graph is None or place.node is None:
            raise CommandError("there is no node here: `goto TENSOR` enters the one that made it")
        if place is not self.tour.place:
            self.say(f"No node is here. The one that failed is {made_at(place.graph, place.node)}.")
        return place.graph, place.node

    def _level(self, offset: int, at_the_end: str) -> None:
        node = self.tour.place.node
        if node is None:
            raise CommandError("there is no node here: `levels` lists those to go to")
        if (place := self.tour.level(offset)) is None:
            raise CommandError(at_the_end.format(node.label))
        self.enter(place, along_chain=True)

    def _number(
        self,
        graph: Graph | None,
        rows: Sequence[tuple[Site | Place | None, str]],
        current: Callable[[Any], bool] = lambda target: False,
    ) -> None:
        self.tour.numbered = [target for target, _ in rows]
        self.tour.numbered_in = graph
        for number, (target, line) in enumerate(rows[:_MOST_LISTED], 1):
            self.say(f"{'>' if current(target) else ' '} {number}. {line}")
        if len(rows) > _MOST_LISTED:
            self.say(f"  ... and so on, up to {len(rows)}")

    def do_why(self, arg: str) -> None:
        """why [EXPRESSION]
        Show the diagnosis: what happened, where, why, and what to try. Given a tensor, say where
        its NaN or inf came from; `trail`, `goto` and `origin` then follow that story.
        """
        if arg and not self._ask_about(arg):
            return
        failure = self._failure()
        self.tour.numbered, self.tour.numbered_in = list(failure.sites), failure.graph
        out = sys.stdout
        self.message(text.render(failure, width=text.width_of(out), color=text.wants_color(out)))

    def story_of(self, value: Any) -> Failure | None:
        return session.why(value)

    def _ask_about(self, expression: str) -> bool:
        """Make a value's story the one that the commands follow. False if it has none."""
        try:
            value = self._getval(expression)
        except (Exception, SystemExit):
            return False  # it has been reported
        try:
            failure = self.story_of(value)
        except TypeError:
            raise CommandError(f"{brief(value)} is neither an array nor a number") from None
        if failure is None:
            self.say(f"{expression} is finite.")
        else:
            self.tour.follow(failure)
        return failure is not None

    def do_trail(self, arg: str) -> None:
        """trail
        List the steps from cause to symptom, numbered for `goto`.
        """
        failure = self._failure()
        if not failure.diagnosis.trail:
            raise CommandError("this diagnosis has no steps")
        rows = []
        for step, site in zip(failure.diagnosis.trail, failure.sites, strict=False):
            where = f"{short_path(step.file)}:{step.line}" if step.file else ""
            rows.append((site, step.what + ("" if where in step.what else f"  ({where})")))
        self._number(failure.graph, rows, self.tour.is_at)

    def do_origin(self, arg: str) -> None:
        """origin
        Go back to the culprit; at a breakpoint, to where the prompt opened.
        """
        tour = self.tour
        if tour.failure is not None and tour.failure.culprit is None:
            self.say("The culprit is not known: back to where the prompt opened.")
        self.enter(tour.home)

    def do_goto(self, arg: str) -> None:
        """goto N | EXPRESSION
        Enter entry N of the last numbered list: that of `why`, `trail`, `levels`, `inputs` or
        `outputs`. Given a tensor or a node, enter the frame that made it.
        """
        tour = self.tour
        if not arg:
            raise CommandError("usage: goto N, or goto TENSOR")
        if arg.lstrip("-").isdecimal():
            if not tour.numbered:
                raise CommandError("nothing is numbered yet: try `inputs`, `outputs` or `levels`")
            if not 1 <= int(arg) <= len(tour.numbered):
                raise CommandError(f"the last list runs from 1 to {len(tour.numbered)}")
            target = tour.numbered[int(arg) - 1]
            if target is None:
                raise CommandError(f"step {arg} happened at no known line")
            place = tour.at(target, tour.numbered_in)
        else:
            try:
                value = self._getval(arg)
            except (Exception, SystemExit):
                return  # it has been reported
            if type(value) is Node and tour.place.graph is not None:  # `$node`, in a dump
                found: tuple[Graph, Node] | None = (tour.place.graph, value)
            else:
                found = session.locate(value, self._near())
            if found is None:
                raise CommandError(not_located(value, is_duck(self.curframe)))
            place = tour.at(Site((), found[1]), found[0])
        if place.graph is not None and place.node is not None:
            self.say(f"-- {made_at(place.graph, place.node)}")
        self.enter(place)

    def _near(self) -> list[object]:
        """Where to look for the uses of a tensor: the graphs and variables of this stop."""
        tour = self.tour
        frames = (frame for place in tour.places() for frame, _ in place.entries)
        return [tour.main_graph, tour.place.graph, *variables_of(frames)]

    def do_parent(self, arg: str) -> None:
        """parent
        Go one backward level older: to the node whose backward made this one.
        """
        self._level(-1, "Oldest level: {} has no parent")

    def do_child(self, arg: str) -> None:
        """child
        Go one backward level newer, along the chain to the failing node.
        """
        self._level(+1, "Newest level: the chain ends at {}")

    def do_levels(self, arg: str) -> None:
        """levels
        List the chain of backward levels, oldest first, and then the backward call.
        """
        tour = self.tour
        graph, chain = tour.place.graph, tour.chain
        if len(chain) < 2 or (tour.failure and tour.place is tour.home):
            main = tour.main_chain()
            graph, chain = (tour.main_graph, main) if main else (graph, chain)
        rows: list[tuple[Site | Place | None, str]] = []
        for node in chain if graph else ():
            assert graph is not None
            line = tour.describe_level(graph, node, chain)
            source = source_of(graph.stack(node))
            rows.append((Site((), node), line + (source and f"\n       {source[:200]}")))
        if call := tour.call or (tour.home if rows and tour.home.ordinary else None):
            frame, number = call.entries[call.start]
            name = CALL if tour.failure else "the running program"
            line = f"{name} at {short_path(frame.f_code.co_filename)}:{number}"
            order = tour.failure.diagnosis.order if tour.failure else None
            suffix = f", in which the {order_words(order)} failed" if order and order > 1 else ""
            rows.append((call, line + suffix))
        if not rows:
            self._node()
        self._number(graph, rows, tour.is_at)

    def do_inputs(self, arg: str) -> None:
        """inputs
        List the nodes that made this one's operands, numbered for `goto`.
        """
        graph, node = self._node()
        self._neighbours(graph, graph.inputs(node), f"{node.label} has no inputs in the graph.")

    def do_outputs(self, arg: str) -> None:
        """outputs
        List the nodes that used this one's result, numbered for `goto`.
        """
        graph, node = self._node()
        self._neighbours(graph, graph.outputs(node), f"No known node uses {node.label}.")

    def _neighbours(self, graph: Graph, nodes: list[Node], if_none: str) -> None:
        if not nodes:
            self.say(if_none)
            return
        self._number(graph, [(Site((), node), made_at(graph, node)) for node in nodes])

    def do_node(self, arg: str) -> None:
        """node
        Describe the current node: its module, its line, its level and its neighbours.
        """
        graph, node = self._node()
        facts = {"inputs": graph.inputs(node), "outputs": graph.outputs(node)}
        chain = self.tour.chain or self.tour.main_chain()
        self.say(self.tour.describe_level(graph, node, chain))
        if (frame := blamed_frame(graph.stack(node))) and frame.text:
            self.say(f"  line     {frame.text[:200]}")
        for name, nodes in facts.items():
            labels = ", ".join(each.label for each in nodes[:4]) or "none"
            self.say(f"  {name:<8} {labels}" + (f", ... ({len(nodes)})" if nodes[4:] else ""))
        if (size := graph.gradient_size(node)) is not None:
            self.say(f"  gradient norm {size:.6g}")

    def do_grads(self, arg: str) -> None:
        """grads
        Show the gradients that came into this node and those that it computed: shape, dtype,
        counts of NaN and inf, range, and the first bad elements.
        """
        graph, node = self._node()
        failed = self.tour.failed_elsewhere()
        if graph.grads(node) is None and failed and failed.node and graph.grads(failed.node):
            node = failed.node
            self.say(f"These are of the node that failed, {self._other(graph, node)}.")
        if (gradients := graph.grads(node)) is None:
            raise CommandError(
                f"the gradients of {node.label} are not at hand: they are kept where a failure "
                "passed, and `break_node` stops at any other node"
            )
        titles = {"grad_out": "incoming, for its results", "grad_in": "outgoing, for its operands"}
        for name, title in titles.items():
            values = {f"${name}[{at}]": each for at, each in enumerate(getattr(gradients, name))}
            self.say(f"{title}:", *(table(values) or ["  none"]))

    def do_saved(self, arg: str) -> None:
        """saved
        Show what this node kept for its backward, with the bad elements located. At a step that
        made no node, show the operands and the result that were kept as evidence. At a write
        in place, show what the node that failed had kept.
        """
        place, failed = self.tour.saver(), self.tour.failed_elsewhere()
        evidence = place.values
        if place.node is not None or not evidence:
            if place is failed and place.graph and place.node and self.tour.is_at_write():
                graph, node = place.graph, place.node
                self.say(f"The node that failed is {self._other(graph, node)}.")
                self.say("Its tensors are as they are now, after the write.")
            else:
                graph, node = self._node()
            saved, gradients = graph.saved(node), graph.grads(node)
            shown = (*saved, *(("grad_in[", "grad_out[") if gradients else ()))
            evidence = {name: each for name, each in evidence.items() if not name.startswith(shown)}
            if saved:
                bad = first_bad(gradients.grad_in) if gradients else None
                self.say(f"saved by {node.label}:", *table(saved, bad))
            elif not evidence:
                self.say(f"{node.label} saved nothing, or no longer has it.")
        if evidence:
            self.say("kept as evidence:", *table(evidence))
        if failed and failed.graph and failed.node and failed.node in self.tour.chain:
            other = self._other(failed.graph, failed.node)
            self.say(f"The node that failed has values of its own: {other}. `child` leads to it.")

    def _other(self, graph: Graph, node: Node) -> str:
        """Names a node whose values are shown, or offered, at another node's line."""
        part = f", a part of the {order_words(node.order)}" if node.order else ""
        return made_at(graph, node) + part

    def do_graph(self, arg: str) -> None:
        """graph [FILE]
        Draw the graph around this node as text, or into a .html, .svg or .dot file.
        """
        from ..report import picture

        failure, place = self.tour.failure, self.tour.place
        if place.node is None and failure and failure.graph:
            graph = failure.graph
            node = failure.node or next(iter(graph.roots()), None) or self._node()[1]
        else:
            graph, node = self._node()
        if failure and failure.graph is not graph:
            failure = None
        if not arg:
            self.say(picture.text(graph, node, failure, text.width_of(sys.stdout) or 100))
            return
        path = os.path.expanduser(arg.strip("\"'"))
        try:
            picture.write(path, graph, node, failure)
        except OSError as error:
            raise CommandError(f"cannot write {path}: {error.strerror or error}") from None
        except ValueError as error:
            raise CommandError(str(error)) from None
        self.say(f"wrote {path}")

    def complete_graph(self, word: str, *context: Any) -> list[str]:
        return [path + os.sep * os.path.isdir(path) for path in glob.glob(glob.escape(word) + "*")]

    complete_goto = complete_why = PythonLayer.completedefault
