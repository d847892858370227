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
    "no-gradient",
    "wrong-gradient",
    "spike",
]


@dataclass(frozen=True)
class Culprit:
    """The line to blame, with summaries of its variables."""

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
    """One node of the chain from the failing node to its oldest ancestor, and where it was made."""

    node: str
    file: str | None
    line: int | None
    function: str | None = None

    def __str__(self) -> str:
        if self.file is None:
            return f"{self.node}, made while nothing was recorded"
        return f"{self.node} at {short_path(self.file)}:{self.line} in {self.function}"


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
    #: The dataset indices of the bad rows of the batch, where a `DataLoader` made it.
    samples: list[int] | None = None
    #: Which derivative failed: 1 for a plain gradient. None for a forward value, or if not known.
    order: int | None = None
    #: For `no-gradient`: the names of the parameters that got none.
    parameters: list[str] | None = None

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
