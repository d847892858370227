"""What torch's errors and warnings say. It gives them no classes, so their text is all there is."""

import re

import torch

MODIFIED_IN_PLACE = "modified by an inplace operation"
EXPECTED_A_TENSOR = "Expected a value of type 'Tensor'"
FREED = "backward through the graph a second time"
ANOMALY = "returned nan values in its"
REQUIRES_NO_GRAD = "does not require grad"
ABOUT_AN_INPUT = "differentiated Tensors"
UNUSED = "not have been used in the graph"
NO_DERIVATIVE = "is not implemented"
ONCE_DIFFERENTIABLE = "@once_differentiable"
REENTRANT_CHECKPOINT = "use_reentrant"
UNFINISHED_REDUCTION = "Expected to have finished reduction"
GLOO_CONNECTION = "gloo/transport"
ANOMALY_WARNING = re.compile(r"\s*(Error detected in|Previous calculation was induced by) ")

_VERSIONS = re.compile(r"is at version (\d+); expected version (\d+)")
_INPUT_INDEX = re.compile(r"at index (\d+)")
_HINT_IN_ANOMALY_MODE = (
    "Hint: the backtrace further above shows the operation that failed to compute its gradient. "
    "The variable in question was changed in there or anywhere later. Good luck!"
)
_USUAL_HINT = (
    "Hint: enable anomaly detection to find the operation that failed to compute its gradient, "
    "with torch.autograd.set_detect_anomaly(True"
    + (", check_nan=False)." if torch.__version__ >= "2.11" else ").")
)
_SHAPE = re.compile(r"\[[\w.]+ \[([\d, ]*)\]\]")
_QUOTING = "\nRuntimeError: "


def text_of(error: BaseException) -> str:
    """Without `str`, which may be the program's own code."""
    return error.args[0] if error.args and type(error.args[0]) is str else ""


def versions_in(message: str) -> tuple[int, int] | None:
    """The version that a saved tensor has, and the one that was expected."""
    found = _VERSIONS.search(message)
    return (int(found[1]), int(found[2])) if found else None


def shape_in(message: str) -> tuple[int, ...] | None:
    """That of the saved tensor which was modified."""
    found = _SHAPE.search(message)
    return tuple(map(int, re.findall(r"\d+", found[1]))) if found else None


def input_index_in(message: str) -> int | None:
    found = _INPUT_INDEX.search(message)
    return int(found[1]) if found else None


def undo_anomaly_wording(error: BaseException) -> None:
    """One of torch's messages ends differently in anomaly mode, which is gradpdb's doing."""
    if type(error) is RuntimeError and (message := text_of(error)):
        error.args = (message.replace(_HINT_IN_ANOMALY_MODE, _USUAL_HINT), *error.args[1:])


def gist_of(error: BaseException) -> tuple[type, str]:
    """What two runs of one fault share. Versions and addresses differ, as does torch's advice."""
    return type(error), re.sub(r"0x\w+|\d+", "", text_of(error))[:80]


def restore_in_script_error(error: RuntimeError, kind: str, text: str) -> None:
    """TorchScript's error ends with that of the op, which it left out or gave its class twice."""
    start, mark, quoted = text_of(error).rpartition(_QUOTING)
    if mark and text.strip() and not quoted.strip():
        error.args = (start + mark + text + quoted,)
    elif mark and quoted.startswith(f"{kind}: {text}"):
        ending = quoted[len(quoted.rstrip("\n")) :]
        error.args = (start + mark + text + ending,)
