"""The history of the loss and of each module's norms, as a table."""

from collections.abc import Callable

from ..explain import trend_words
from ..model import History, Moment

_MOST_MODULES = 40
_CELL = 9


def table(history: History, width: int, containing: str = "") -> list[str]:
    """One row for each module whose path contains that text; older calls make way for newer."""
    modules = dict.fromkeys(name for each in history for name in (*each.weights, *each.gradients))
    names = [name for name in modules if containing in name]
    left_out = len(names) - _MOST_MODULES
    names = _most_changed(history, names)
    margin = max(map(len, ("backward call", *names))) + 2
    shown = _columns(history, max((width - margin) // (_CELL + 1), 2))

    def row(label: str, number_of: Callable[[Moment], float | None]) -> str:
        cells = ("-" if (x := number_of(each)) is None else f"{x:.3g}" for each in shown)
        return f"{label:<{margin}}" + "".join(f" {cell:>{_CELL}}" for cell in cells)

    lines = [f"{'backward call':<{margin}}" + "".join(f" {each.number:>{_CELL}}" for each in shown)]
    lines += [row("loss", lambda each: each.loss), row("gradient norm", lambda each: each.gradient)]
    for name in names:
        lines.append(row(f"  {name}", lambda each, name=name: each.gradients.get(name)))  # type: ignore[misc]
    if any(each.weights for each in history):
        shown = [_last_weighed(history, each) for each in shown]
        lines.append(row("weight norm", lambda each: each.weight))
        for name in names:
            lines.append(row(f"  {name}", lambda each, name=name: each.weights.get(name)))  # type: ignore[misc]
    if left_out > 0:
        lines.append(
            f"{left_out} modules that changed less are left out: `params TEXT` picks some."
        )
    return lines + list(filter(None, [trend_words(history)]))


def _columns(history: History, count: int) -> list[Moment]:
    """Half for the newest calls, and half spread over the older ones."""
    if len(history) <= count:
        return list(history)
    spread = count // 2
    older, newest = history[: spread - count], history[spread - count :]
    return [*(older[n * len(older) // spread] for n in range(spread)), *newest]


def _last_weighed(history: History, moment: Moment) -> Moment:
    """Weights are measured when they change, and not at each backward call."""
    earlier = (each for each in reversed(history) if each.number <= moment.number)
    return next((each for each in earlier if each.weights), moment)


def _most_changed(history: History, names: list[str]) -> list[str]:
    """In their own order. A missing or bad gradient counts as the greatest change."""

    def change(name: str) -> float:
        first, last = (each.gradients.get(name, 0.0) for each in (history[0], history[-1]))
        return max(first / last, last / first) if first > 0 and last > 0 else float("inf")

    kept = set(sorted(names, key=change, reverse=True)[:_MOST_MODULES])
    return [name for name in names if name in kept]
