"""Linear-time walks over adjacency lists. None recurses: a graph may be one long chain."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping

Links = Mapping[int, Iterable[int]]


def postorder(starts: Iterable[int], links: Links, seen: set[int] | None = None) -> list[int]:
    """Everything in reach and not yet `seen`, each after what it links to."""
    seen = set() if seen is None else seen
    order = []
    for start in starts:
        if start in seen:
            continue
        seen.add(start)
        stack = [(start, iter(links[start]))]
        while stack:
            for each in stack[-1][1]:
                if each not in seen:
                    seen.add(each)
                    stack.append((each, iter(links[each])))
                    break
            else:
                order.append(stack.pop()[0])
    return order


def cycles(forward: Links, backward: Links) -> Iterator[list[int]]:
    """The strongly connected components that have several members."""
    seen: set[int] = set()
    for start in reversed(postorder(forward, forward)):
        if len(component := postorder([start], backward, seen)) > 1:
            yield component


def nearest(starts: Iterable[int], links: Callable[[int], Iterable[int]]) -> Iterator[int]:
    """Everything in reach, the nearest first."""
    queue = deque(dict.fromkeys(starts))
    seen = set(queue)
    while queue:
        yield (current := queue.popleft())
        for each in links(current):
            if each not in seen:
                seen.add(each)
                queue.append(each)


def route(start: int, end: int, links: Links, passable: Callable[[int], bool]) -> list[int]:
    """A shortest way from start to end, both included. Empty if there is none."""
    came_from = {start: start}
    queue = deque([start])
    while queue and end not in came_from:
        current = queue.popleft()
        for each in links[current]:
            if each not in came_from and (each == end or passable(each)):
                came_from[each] = current
                queue.append(each)
    if end not in came_from:
        return []
    way = [end]
    while way[-1] != start:
        way.append(came_from[way[-1]])
    return way[::-1]


def longest(start: int, links: Links) -> list[int]:
    """The longest way on from start, which comes first."""
    length: dict[int, int] = {}
    after: dict[int, int | None] = {}
    for each in postorder([start], links):
        done = (other for other in links[each] if other in length)
        best = after[each] = max(done, key=length.__getitem__, default=None)
        length[each] = 0 if best is None else length[best] + 1
    way = [start]
    while (following := after[way[-1]]) is not None:
        way.append(following)
    return way
