"""What the program's source says about a running call. Nothing else in gradpdb reads source text.

Every answer comes from the syntax tree, so a comment, an idle string or the spelling of a variable
never changes one. Where there is no source, or it does not parse, the answer is None, False or
empty.
"""

from .calls import (
    assigned_name,
    called_name,
    is_readable,
    is_subscript_store,
    keywords,
    writes_through,
)
from .flow import Flow, flow_into
from .literals import spells_nonfinite, writes_out_nonfinite
from .names import loop_variables, names_on_line
from .steps import StepStatements, step_between

__all__ = [
    "Flow",
    "StepStatements",
    "assigned_name",
    "called_name",
    "flow_into",
    "is_readable",
    "is_subscript_store",
    "keywords",
    "loop_variables",
    "names_on_line",
    "spells_nonfinite",
    "step_between",
    "writes_out_nonfinite",
    "writes_through",
]
