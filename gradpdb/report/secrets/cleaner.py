"""Clean values, sources and diagnoses, remembering each secret that was met on the way."""

import ast
import os
import re
import warnings
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ...model import Absent, Diagnosis
from .patterns import LITERAL, MARK, is_secret_name, named_literals, scrub, splice
from .source import secret_literals

SECRET = Absent("secret, left out")
ENVIRONMENT = Absent("the environment, left out")

#: A shorter secret is not searched for in other text: it would match by chance.
_SHORTEST_KNOWN = 6
_MOST_KNOWN = 200
#: `clean_locals` looks this far, which is further than any summary shows.
_DEPTH, _ITEMS, _CHARS = 4, 64, 10_000


def is_environment(value: Any) -> bool:
    """`os.environ`, or a dict that began as a copy of it."""
    cls = type(value)
    if issubclass(cls, type(os.environ)):
        return True
    if not issubclass(cls, dict) or 2 * dict.__len__(value) < len(os.environ):
        return False
    if dict.__len__(value) > 4 * len(os.environ) + 100:
        return False
    pairs = list(dict.items(value))
    shared = sum(type(k) is type(v) is str and k.isascii() and os.getenv(k) == v for k, v in pairs)
    return shared > 0 and 2 * shared >= len(os.environ)


def fields_of(value: Any) -> tuple[str, ...]:
    """The field names of a named tuple, read without running its code."""
    for base in type.__dict__["__mro__"].__get__(type(value)):
        fields = type.__dict__["__dict__"].__get__(base).get("_fields")
        if type(fields) is tuple and all(type(field) is str for field in fields):
            return fields if len(fields) == tuple.__len__(value) else ()
    return ()


class Cleaner:
    """Remembers the secrets that it has met, so that it also finds them under other names."""

    def __init__(self) -> None:
        self.known: set[str] = set()
        for name, value in list(os.environ.items()):
            # In the environment, unlike in a model's code, a KEY or a TOKEN is a credential.
            if is_secret_name(name) or re.search(r"(?:^|_)(?:KEY|TOKEN|PASS|PAT)$", name):
                self.learn(value)

    def learn(self, secret: str) -> None:
        short = len(secret) < _SHORTEST_KNOWN or secret.lower() in ("password", "secret")
        if not short and len(self.known) < _MOST_KNOWN and secret not in MARK + repr(SECRET):
            self.known.add(secret[:_CHARS])
            self.known.add(repr(secret[:_CHARS])[1:-1])

    def text(self, text: str) -> str:
        """A message, a string or a line of source, with as many lines as it had."""
        for secret in sorted(self.known, key=len, reverse=True):
            text = text.replace(secret, MARK + "\n" * secret.count("\n"))
        return scrub(text)

    def string(self, value: str | bytes, secret: bool) -> str | bytes | Absent:
        """A string's stand-in. `secret` says that its name, or its container's, marks it."""
        text = value if isinstance(value, str) else value.decode("latin-1")
        if secret and text:
            self.learn(text)
            return SECRET
        cleaned = self.text(text)
        if cleaned.strip() == MARK:
            return SECRET
        return cleaned if isinstance(value, str) else cleaned.encode("latin-1")

    def source(self, lines: Sequence[str]) -> list[str]:
        """A whole file, line for line. Its syntax tree shows literals that span lines too."""
        cleaned = [line.rstrip("\r\n") for line in lines]
        literals = {_start(each): each for each in secret_literals("\n".join(cleaned))}
        for (first, column), literal in sorted(literals.items(), reverse=True):
            self.learn(literal.value if type(literal.value) is str else "")
            last = (literal.end_lineno or first + 1) - 1
            head = cleaned[first].encode()[:column].decode()
            tail = cleaned[last].encode()[literal.end_col_offset :].decode()
            cleaned[first : last + 1] = [f'{head}"{MARK}"'] + [""] * (last - first)
            cleaned[last] += tail
        whole = self.text("\n".join(line.replace("\n", " ") for line in cleaned))
        return [f"{line}\n" for line in whole.split("\n")] if lines else []

    def diagnosis(self, diagnosis: Diagnosis) -> Diagnosis:
        culprit = diagnosis.culprit
        if culprit is not None:
            shown = {name: self._named(name, text) for name, text in culprit.locals.items()}
            shown = {name: self._summary(text) for name, text in shown.items()}
            culprit = replace(culprit, locals=shown)
        return replace(
            diagnosis,
            summary=self.text(diagnosis.summary),
            culprit=culprit,
            trail=[replace(step, what=self.text(step.what)) for step in diagnosis.trail],
            hint=diagnosis.hint and self.text(diagnosis.hint),
            remarks=[self.text(remark) for remark in diagnosis.remarks],
        )

    def _named(self, name: str, summary: str) -> str:
        """A variable's summary, as `brief` made it, without what its name marks as secret."""
        if is_secret_name(name):
            found = [match.span() for match in LITERAL.finditer(summary) if len(match[0]) > 2]
        else:
            found = list(named_literals(summary))
        for start, end in found:
            self.learn(str(_literal(summary[start:end]) or ""))
        if found and found[0][0] == 0:
            return repr(SECRET)
        if summary.startswith("{") and is_environment(_literal(summary)):
            return repr(ENVIRONMENT)
        return splice(summary, iter(found))

    def _summary(self, summary: str) -> str:
        cleaned = self.text(summary)
        return repr(SECRET) if cleaned.strip("b'\".") == MARK else cleaned

    def value(self, value: Any, secret: bool, depth: int = _DEPTH) -> Any:
        """A copy that is fit to summarise. Objects stay: a summary shows only their class."""
        cls = type(value)
        if issubclass(cls, (str, bytes)):
            plain: Any = str if issubclass(cls, str) else bytes
            head = plain.__getitem__(value, slice(_CHARS))
            cleaned = self.string(head, secret)
            return value if cleaned == head else cleaned
        if is_environment(value):
            return ENVIRONMENT
        base: Any = next(
            (b for b in (dict, list, tuple, set, frozenset, deque) if issubclass(cls, b)), None
        )
        if base is None or base.__len__(value) > _ITEMS or depth == 0:
            return value
        old = list(dict.values(value) if base is dict else base.__iter__(value))
        names = names_in(value, base, old)
        new = [
            self.value(item, secret or is_secret_name(name), depth - 1)
            for name, item in zip(names, old, strict=False)
        ]
        keys = [self.value(key, False, 0) for key in names] if base is dict else []
        if all(a is b for a, b in zip(new + keys, old + names, strict=False)):
            return value
        return dict(zip(keys, new, strict=False)) if base is dict else base(new)


def names_in(container: Any, base: type, items: list[Any]) -> list[Any]:
    """What names each item: its key, its field, or the option before it in a command line."""
    if base is dict:
        return list(dict.keys(container))
    if base is tuple and (fields := fields_of(container)):
        return list(fields)
    pair = len(items) == 2  # as in `dict.items()`
    before = [None, *items][: len(items)]
    return [
        name if type(name) is str and (pair or name.startswith("-")) else None for name in before
    ]


def _literal(text: str) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):
            value = ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return None
    return value.decode("latin-1") if isinstance(value, bytes) else value


def _start(node: ast.Constant) -> tuple[int, int]:
    return node.lineno - 1, node.col_offset


def clean_text(text: str) -> str:
    return Cleaner().text(text)


def clean_diagnosis(diagnosis: Diagnosis) -> Diagnosis:
    return Cleaner().diagnosis(diagnosis)


def clean_locals(variables: dict[str, Any]) -> dict[str, Any]:
    """The same names, with an `Absent` in place of each secret that a summary could show."""
    cleaner = Cleaner()
    for _ in range(2):  # the second time, it knows the secrets of the later variables
        known = len(cleaner.known)
        cleaned = {n: cleaner.value(value, is_secret_name(n)) for n, value in variables.items()}
        if len(cleaner.known) == known:
            break
    return cleaned
