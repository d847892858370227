"""The answer, as plain data: small, picklable, and pinning no graph."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from .frame import short_path

FORMAT = 1

Kind = Literal[
    "backward-nonfinite",
    "forward-nonfinite",
    "inplace",
    "freed-graph",
    "disconnected",
    "backward-error",
    "filter",
]


@dataclass(frozen=True)
class Culprit:
    file: str
    line: int
    function: str
    op: str
    locals: dict[str, str]
    #: Inside JAX's loops and maps: the iteration, batch index or shard, outermost first.
    position: list[int] | None = None
    module: str | None = None


@dataclass(frozen=True)
class Step:
    """One sentence of the story. The place is None where no line is known."""

    file: str | None
    line: int | None
    function: str | None
    op: str
    what: str


@dataclass(frozen=True)
class Level:
    node: str
    file: str | None
    line: int | None
    function: str | None = None

    def __str__(self) -> str:
        if self.file is None:
            return f"{self.node}, made while nothing was recorded"
        return f"{self.node} at {short_path(self.file)}:{self.line} in {self.function}"


@dataclass(frozen=True)
class Clue:
    """What a backend saw at the culprit, in terms that every framework shares. Hints read it."""

    #: The forward op's plain name, such as `sqrt` or `linalg_eigh`.
    op: str = ""
    #: Whether the op's derivative went wrong, not its value.
    derivative: bool = False
    #: The op's operands at the bad element, in order, where they are known.
    operands: tuple[float, ...] = ()
    #: The value that came out there.
    result: float | None = None
    #: The dtype of that value.
    dtype: str = ""
    #: The losses of the last backward passes, oldest first.
    losses: tuple[float, ...] = ()
    #: The variable concerned, where one is known.
    name: str = ""
    #: Observations that are not numbers; `gradpdb.hints` lists them.
    facts: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Diagnosis:
    """Its attributes are the keys of the JSON report."""

    framework: str
    kind: Kind
    summary: str
    culprit: Culprit | None = None
    trail: list[Step] = field(default_factory=list)
    #: From the failing node to its oldest ancestor.
    levels: list[Level] = field(default_factory=list)
    hint: str | None = None
    #: Further sentences: limits of the evidence, ways to carry on.
    remarks: list[str] = field(default_factory=list)
    format: int = FORMAT

    def _to_json(self) -> dict[str, Any]:
        return {"format": self.format, **asdict(self)}

    def __str__(self) -> str:
        lines = [f"gradpdb: {self.summary}"]
        if self.culprit:
            culprit = self.culprit
            lines.append(f"  culprit: {culprit.file}:{culprit.line} in {culprit.function}")
        lines += [f"  {number}. {step.what}" for number, step in enumerate(self.trail, 1)]
        if self.hint:
            lines.append(f"  Try: {self.hint}")
        return "\n".join(lines)
