"""What the program's source says about a running call. Nothing else in gradpdb reads source text.

Every answer comes from the syntax tree, so a comment, an idle string or the spelling of a variable
never changes one. Where there is no source, or it does not parse, the answer is None, False or
empty.
"""

from .bytecode import statements_since
from .calls import (
    assigned_name,
    called_name,
    is_readable,
    is_subscript_store,
    keywords,
    writes_through,
)
from .flow import Flow, flow_into
from .literals import writes_out_nonfinite
from .names import (
    counting_variables,
    loop_variables,
    names_on_line,
    required_parameters,
    while_counters,
)
from .steps import StepStatements, is_in_inner_loop, step_between
from .stops import (
    Decision,
    Path,
    arguments_of,
    decision_behind,
    handlers_around,
    is_at_return,
    is_explicit_stop,
    operands_read,
)

__all__ = [
    "Decision",
    "Flow",
    "Path",
    "StepStatements",
    "arguments_of",
    "assigned_name",
    "called_name",
    "counting_variables",
    "decision_behind",
    "flow_into",
    "handlers_around",
    "is_at_return",
    "is_explicit_stop",
    "is_in_inner_loop",
    "is_readable",
    "is_subscript_store",
    "keywords",
    "loop_variables",
    "names_on_line",
    "operands_read",
    "required_parameters",
    "statements_since",
    "step_between",
    "while_counters",
    "writes_out_nonfinite",
    "writes_through",
]
