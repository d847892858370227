"""Explain why NumPyro has found no valid starting point.

Its search is not checked, since it may reject any number of points. Once it gives up, the gradient
at the last point that it tried is computed again.
"""

from contextlib import suppress
from functools import partial
from typing import Any

import jax
import numpy as np

from ... import frames
from ...model import Finding
from ...runtime import session
from . import progress
from .blame import judge
from .calls import CheckedCall, gradient_label
from .events import finding_of
from .isolation import one_device
from .refusals import stopping
from .rerun import rerun

_SEARCH = "numpyro.infer.util", "initialize_model"
_GIVING_UP = "Cannot find valid initial parameters"


def explain(error: BaseException) -> Finding | None:
    entries = frames.entries_of(error.__traceback__)
    if type(error) is not RuntimeError or not entries or not session.options().checks_values:
        return None
    frame = entries[-1].tb_frame
    place = frame.f_globals.get("__name__"), frame.f_code.co_name
    if place != _SEARCH or not str(error).startswith(_GIVING_UP):
        return None
    # The user's code runs here, NumPyro's variables may be renamed, and the error stands anyway.
    with suppress(Exception), progress.announced("the model"):
        call = _last_attempt(frame.f_locals)
        call.take_names_from(frames.stack_of_traceback(error.__traceback__))
        run = rerun(call.again, "traced")
        with one_device():
            if (result := judge(run, call, session.options())) is not None:
                return stopping(finding_of(result, run, call), call, error)
    return None


def _last_attempt(variables: dict[str, Any]) -> CheckedCall:
    args, kwargs = variables["model_args"], variables["model_kwargs"]
    potential = variables["potential_fn"]
    if variables["dynamic_args"]:
        potential = potential(*args, **kwargs)
    is_valid = np.asarray(variables["is_valid"])  # one for each chain, if there are several
    chain = np.unravel_index(np.argmin(is_valid), is_valid.shape)
    point = jax.tree.map(lambda each: each[chain], variables["init_params"])

    def split(output: Any) -> Any:
        return [("loss", "the loss", output[0]), ("gradient", gradient_label("z"), output[1])]

    again = partial(jax.value_and_grad(potential), point)
    return CheckedCall(variables["model"], args, kwargs, again, split)
