"""Name the arrays of a pytree by their paths, as the user would write them."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import jax
from jax.tree_util import DictKey, GetAttrKey, keystr

from ... import source
from ...model import Frame
from . import libraries

KeyPath = tuple[Any, ...]

_MOST_LINES = 20
_MOST_ATTRIBUTES = 100


def leaves_with_path(tree: Any) -> Iterator[tuple[KeyPath, Any]]:
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=libraries.is_packaging):
        if not libraries.is_packaging(node):
            yield path, node
        elif parts := libraries.contents(node):
            yield from ((path + rest, x) for part in parts for rest, x in leaves_with_path(part))
        else:
            yield from ((path, leaf) for leaf in jax.tree.leaves(node))


def labelled(label: str, tree: Any) -> list[tuple[str, Any]]:
    return [(label + keystr(path), leaf) for path, leaf in leaves_with_path(tree)]


def _word(key: Any) -> str | None:
    word = key.name if type(key) is GetAttrKey else key.key if type(key) is DictKey else None
    return word if isinstance(word, str) and word.isidentifier() else None


def result_label(function: str, path: Sequence[Any]) -> str:
    """`step(...)[1]`, or if the path has names in it, `emb.embedding in step(...)[0]`."""
    start = next((at for at, key in enumerate(path) if _word(key)), len(path))
    holder = f"{function}(...){keystr(tuple(path[:start]))}"
    dotted = "".join(f".{_word(key)}" if _word(key) else str(key) for key in path[start:])
    return f"{dotted[1:]} in {holder}" if dotted else holder


def names_in(frame: Frame) -> dict[int, str]:
    """By identity, the arrays in the variables of the frame's line, each by its shortest name."""
    found: list[tuple[str, Any]] = []
    for name in source.names_on_line(frame, _MOST_LINES):
        value = frame.locals.get(name, frame.globals.get(name))
        with suppress(Exception):  # flattening runs the class's own code
            if jax.tree_util.is_tree_node(type(value)) or hasattr(value, "dtype"):
                found += labelled(name, value)
            elif len(attributes := vars(value)) <= _MOST_ATTRIBUTES:  # as `self` is
                found += [x for key, v in attributes.items() for x in labelled(f"{name}.{key}", v)]
    found.sort(key=lambda each: -len(each[0]))
    return {id(leaf): name for name, leaf in found if hasattr(leaf, "dtype")}
